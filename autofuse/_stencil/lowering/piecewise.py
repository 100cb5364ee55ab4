"""Simplifies and compares piecewise fields, which `cat`, `pad` and slice writes produce.

y = cat([u[-1:], u, u[:1]]): a branch between three loads      →      u[mod(i0 - 1, 100)]
"""

from __future__ import annotations

from collections.abc import Sequence

from autofuse._stencil.domain import Domain, full_box, interior_of
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import Expr, Field
from autofuse._stencil.index import Point, axes

#: Limits on compile time: how many fields are inlined into one expression, and how many boxes
#: `agree` compares.
_MOST_PIECES = 128
_MOST_BOXES = 1024


def as_wrapped_load(body: Expr, shape: Sequence[int]) -> Expr:
    """Replaces a body whose borders are periodic ghost cells with one load at a wrapped index.

    Otherwise every read of that field would be a tree of tests and loads. Any other body is
    returned unchanged.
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
    """The expression with the views and piecewise fields that it reads inlined."""
    remaining = iter(range(_MOST_PIECES))

    def read(field: Field, point: Point) -> Expr | None:
        is_piecewise = field.body is not None and field.body.op in ("branch", "load", "constant")
        return None if is_piecewise and next(remaining, None) is not None else field.load(point)

    return Evaluator(domain, read).value(expr, axes(len(domain.box)))


def agree(first: Expr, second: Expr, shape: Sequence[int]) -> bool:
    """Whether two expressions are provably equal at every point of the shape.

    It splits the shape at each branch until both are a single load or constant, and compares those.
    """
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
    """The field and point of a load, with a constant for each counter that has only one value."""
    own = zip(axes(len(domain.box)), domain.box, strict=True)
    point = tuple(domain.clamp(index, *span) for index, span in own)
    return load.detail[0], domain.substitute_all(load.detail[1], point)
