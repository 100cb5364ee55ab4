"""Sees through periodic ghost cells, however they were filled: by `cat`, by `pad` or by writes.

As pieces, every read of them is a tree of tests and loads. As a wrapped index it is one load.
"""

from __future__ import annotations

from collections.abc import Sequence

from autofuse._stencil.domain import Domain, Range, interior_of, whole
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import Expr, Field
from autofuse._stencil.index import Point, axes

#: Limits on the effort: the pieces that one point is followed through, and the boxes checked.
_MOST_PIECES = 64
_MOST_BOXES = 256


def as_wrapped_load(body: Expr, shape: Sequence[int]) -> Expr:
    """One load, if the body repeats its interior in its borders. Otherwise the body."""
    interior = interior_of(whole(shape))
    inside = _traced(body, interior)
    if inside.op != "load" or interior.holes:
        return body
    domain = Domain(whole(shape))
    wrapped = tuple(
        domain.mod(index.shifted(-first), last - first + 1).shifted(first) if extent > 1 else index
        for index, (first, last), extent in zip(axes(len(shape)), interior.box, shape, strict=True)
    )
    source, point = inside.detail
    guess = source.load(domain.move(point, wrapped))
    return guess if _agree(body, guess, domain.box) else body


def _traced(expr: Expr, domain: Domain) -> Expr:
    """The expression, with the piecewise fields that it reads written out."""
    remaining = iter(range(_MOST_PIECES))

    def read(field: Field, point: Point) -> Expr | None:
        is_piecewise = field.body is not None and field.body.op == "branch"
        return None if is_piecewise and next(remaining, None) is not None else field.load(point)

    return Evaluator(domain, read).value(expr, axes(len(domain.box)))


def _agree(body: Expr, guess: Expr, box: list[Range]) -> bool:
    """Cuts the box at the body's tests until each part is a single load, and compares those."""
    boxes = [box]
    for _ in range(_MOST_BOXES):
        if not boxes:
            return True
        domain = Domain(boxes.pop())
        found = _traced(body, domain)
        if found.op == "branch" and (number := found.detail.subject.axis) is not None:
            first, last = domain.box[number]
            cut = found.detail.lowest if found.detail.lowest > first else found.detail.highest + 1
            for span in (cut, last), (first, cut - 1):
                boxes.append([*domain.box[:number], span, *domain.box[number + 1 :]])
        elif found.op != "load" or _pinned(found, domain) != _pinned(guess, domain):
            return False
    return False


def _pinned(load: Expr, domain: Domain) -> tuple[Field, Point]:
    """Its field and point, where an axis that has only one position is that number."""
    own = zip(axes(len(domain.box)), domain.box, strict=True)
    point = tuple(domain.clamp(index, *span) for index, span in own)
    return load.detail[0], domain.move(load.detail[1], point)
