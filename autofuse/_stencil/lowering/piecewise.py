"""Reasons about fields that are pieced together from others, by `cat`, `pad` or slice writes."""

from __future__ import annotations

from collections.abc import Sequence

from autofuse._stencil.domain import Domain, full_box, interior_of
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import Expr, Field
from autofuse._stencil.index import Point, axes

#: Limits on the effort: the pieces that one point is followed through, and the boxes checked.
_MOST_PIECES = 128
_MOST_BOXES = 1024


def as_wrapped_load(body: Expr, shape: Sequence[int]) -> Expr:
    """One load, if the body repeats its interior in its borders. Otherwise the body.

    As pieces, every read of periodic ghost cells would be a tree of tests and loads.
    """
    interior = interior_of(full_box(shape))
    inside = _inlined(body, interior)
    if inside.op != "load" or interior.holes:
        return body
    domain = Domain(full_box(shape))
    wrapped = tuple(
        domain.mod(index.shifted(-first), last - first + 1).shifted(first) if extent > 1 else index
        for index, (first, last), extent in zip(axes(len(shape)), interior.box, shape, strict=True)
    )
    source, point = inside.detail
    guess = source.load(domain.substitute_all(point, wrapped))
    return guess if agree(body, guess, shape) else body


def _inlined(expr: Expr, domain: Domain) -> Expr:
    """The expression, with the views and piecewise fields that it reads written out."""
    remaining = iter(range(_MOST_PIECES))

    def read(field: Field, point: Point) -> Expr | None:
        is_piecewise = field.body is not None and field.body.op in ("branch", "load", "constant")
        return None if is_piecewise and next(remaining, None) is not None else field.load(point)

    return Evaluator(domain, read).value(expr, axes(len(domain.box)))


def agree(first: Expr, second: Expr, shape: Sequence[int]) -> bool:
    """Cuts the shape at every test until both are a single load or number, and compares those."""
    boxes = [full_box(shape)]
    for _ in range(_MOST_BOXES):
        if not boxes:
            return True
        domain = Domain(boxes.pop())
        both = _inlined(first, domain), _inlined(second, domain)
        test = next((expr.detail for expr in both if expr.op == "branch"), None)
        if test is not None and (number := test.subject.axis) is not None:
            low, high = domain.box[number]
            cut = test.lowest if test.lowest > low else test.highest + 1
            for span in (cut, high), (low, cut - 1):
                boxes.append([*domain.box[:number], span, *domain.box[number + 1 :]])
        elif all(expr.op == "constant" for expr in both):
            if repr(both[0].detail) != repr(both[1].detail):
                return False
        elif any(expr.op != "load" for expr in both) or len({_pinned(e, domain) for e in both}) > 1:
            return False
    return False


def _pinned(load: Expr, domain: Domain) -> tuple[Field, Point]:
    """Its field and point, where an axis that has only one position is that number."""
    own = zip(axes(len(domain.box)), domain.box, strict=True)
    point = tuple(domain.clamp(index, *span) for index, span in own)
    return load.detail[0], domain.substitute_all(load.detail[1], point)
