"""Turns a field into the stores of one loop nest: which axes are loops, and which are unrolled."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable

from autofuse._stencil.domain import Domain, interior_of, whole
from autofuse._stencil.expression import Field, postorder
from autofuse._stencil.index import LARGEST_INDEX, Point, axes, axis, fixed
from autofuse._stencil.lowering.contraction import SHORT
from autofuse._stencil.planning.kernel import Store

#: An axis this short is unrolled whatever it stands for: it is too short for a vector or a warp.
_TINY = 4


def component_extents(fields: Iterable[Field]) -> set[int]:
    """The lengths of the short axes that the program takes apart or puts together."""
    singled_out: dict[int, set[int]] = defaultdict(set)
    for field in fields:
        for expr in postorder([field.body] if field.body else []):
            if expr.op == "branch" and expr.detail.subject.axis is not None:
                singled_out[field.shape[expr.detail.subject.axis]].add(expr.detail.highest)
            elif expr.op == "load":
                source, point = expr.detail
                for index, extent in zip(point, source.shape, strict=True):
                    if not index.terms:
                        singled_out[extent].add(index.offset)
                    elif index.atom and index.atom.kind == "table":
                        singled_out[extent].update(index.atom.parameters)
    return {n for n, seen in singled_out.items() if n <= SHORT and len(seen) >= n - 1}


def loop_axes(field: Field, components: Collection[int]) -> list[int]:
    """The field's axes that become loops, from the slowest in memory to the fastest."""
    looped = sorted(
        (n for n, size in enumerate(field.shape) if size > 1), key=field.shape.__getitem__
    )
    unrolled = 1
    for number in looped[:-1]:
        extent = field.shape[number]
        is_short = extent <= _TINY or extent in components
        if is_short and extent < field.shape[looped[-1]] and unrolled * extent <= SHORT:
            unrolled *= extent
            looped.remove(number)
    return sorted(looped, key=lambda number: -field.stride[number])


def loop_extents(field: Field, looped: Iterable[int]) -> tuple[int, ...]:
    return tuple(field.shape[number] for number in looped) or (1,)


def stores_of(field: Field, components: Collection[int]) -> list[Store]:
    looped = loop_axes(field, components)
    extents = loop_extents(field, looped)
    choices = [
        [axis(looped.index(number))] if number in looped else map(fixed, range(extent))
        for number, extent in enumerate(field.shape)
    ]
    return [_pushed(Store(field, point, extents)) for point in itertools.product(*choices)]


def _pushed(store: Store) -> Store:
    """Where the field is a roll of something computed, roll the address and not the computation.

    Then components that are rolled in different directions still share their work.
    """
    field, point, extents = store
    domain = Domain(whole(extents))
    destination = list(axes(len(extents)))
    for index in _point_computed(field, point, domain):
        if index.atom and index.atom.kind == "mod":
            _, operand, (period,), _ = index.atom
            if operand.axis is not None and period == extents[operand.axis]:
                back = axis(operand.axis).shifted(-operand.offset)
                destination[operand.axis] = domain.mod(back, period)
    return Store(field, domain.move(point, tuple(destination)), extents)


def _point_computed(field: Field, point: Point, domain: Domain) -> Point:
    """Follows copies back, away from the boundary, to the point at which arithmetic happens."""
    interior = interior_of(domain.box)
    expr = field.body
    while expr is not None and all(index.size <= LARGEST_INDEX for index in point):
        if expr.op == "load":
            expr, point = expr.detail[0].body, domain.move(expr.detail[1], point)
        elif expr.op != "branch":
            return point
        elif (outcome := interior.decide(interior.move_test(expr.detail, point))) is not None:
            expr = expr.args[0 if outcome else 1]
        else:
            break
    return ()
