"""Chooses the loop nest that stores a field: which axes are loops, and which are unrolled.

q of shape (3, 100), with a formula for each component
                →      one loop over 100 that stores q[0, i0], q[1, i0] and q[2, i0]
y of shape (100,), after `y[::2] = ...`
                →      one loop over 50 that stores y[2*i0] and y[2*i0 + 1]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from autofuse._stencil.domain import Domain, full_box, interior_of
from autofuse._stencil.expression import Field
from autofuse._stencil.index import LARGEST_INDEX, Index, Point, axes, axis, fixed
from autofuse._stencil.planning.kernel import Store
from autofuse._stencil.planning.structure import MOST_COMPONENTS, TINY_EXTENT, FieldStructure

#: Limits unrolling: the most work for all stores of one field at one point of the loop.
_MOST_UNROLLED_WORK = 3000
_PLAIN = FieldStructure(frozenset(), {}, is_stencil_operand=False)


def stores_of(field: Field, structure: FieldStructure = _PLAIN, work: float = 0) -> list[Store]:
    """The field's stores. The first has the largest extents. `work` is the cost of one element."""
    looped, periods = _loops(field, structure, work)

    def choices(number: int) -> Iterable[tuple[Index, int]]:
        """Each index that the axis takes in some store, with the extent of its loop."""
        extent, period = field.shape[number], periods.get(number, 1)
        if number not in looped:
            return ((fixed(position), 1) for position in range(extent))
        counter = axis(looped.index(number)).scaled(period)
        return ((counter.shifted(k), len(range(k, extent, period))) for k in range(period))

    stores = []
    for chosen in itertools.product(*map(choices, range(len(field.shape)))):
        point = tuple(index for index, _ in chosen)
        extents = tuple(chosen[n][1] for n in looped) or (1,)
        stores.append(_with_rolled_address(Store(field, point, extents)))
    return stores


def _loops(
    field: Field, structure: FieldStructure, work: float
) -> tuple[list[int], dict[int, int]]:
    """The axes that become loops, slowest first, and the factor by which some are unrolled."""
    looped = [number for number, extent in enumerate(field.shape) if extent > 1]
    looped.sort(key=lambda number: -field.stride[number])
    longest, count = max(field.shape, default=1), 1

    def is_affordable(times: int) -> bool:
        is_cheap = count * times <= TINY_EXTENT or count * times * work <= _MOST_UNROLLED_WORK
        return is_cheap and count * times <= MOST_COMPONENTS

    for number in reversed(looped.copy()):
        extent = field.shape[number]
        is_too_short_to_vectorise = number == looped[-1] and extent <= TINY_EXTENT
        is_wanted = number in structure.components or is_too_short_to_vectorise
        if is_wanted and extent < longest and is_affordable(extent):
            count *= extent
            looped.remove(number)
    periods = {}
    for number in reversed(looped):
        if (period := structure.periods.get(number)) and is_affordable(period):
            count *= period
            periods[number] = period
    return looped, periods


def _with_rolled_address(store: Store) -> Store:
    """If the field is a roll of a computed value, moves the roll from the load to the store.

    `y[i] = f[(i - 1) % n]` becomes `y[(i + 1) % n] = f[i]`. Components that are rolled in different
    directions, as in lattice Boltzmann streaming, then still share the work of computing f.
    """
    field, point, extents = store
    domain = Domain(full_box(extents))
    destination = list(axes(len(extents)))
    for index in _point_computed(field, point, domain):
        if index.atom and index.atom.kind == "mod":
            _, operand, (period,), _ = index.atom
            if operand.axis is not None and period == extents[operand.axis]:
                back = axis(operand.axis).shifted(-operand.offset)
                destination[operand.axis] = domain.mod(back, period)
    return Store(field, domain.substitute_all(point, tuple(destination)), extents)


def _point_computed(field: Field, point: Point, domain: Domain) -> Point:
    """Follows loads and branches, away from the boundary, to the point where arithmetic happens."""
    interior = interior_of(domain.box)
    expr = field.body
    while expr is not None and all(index.size <= LARGEST_INDEX for index in point):
        if expr.op == "load":
            expr, point = expr.detail[0].body, domain.substitute_all(expr.detail[1], point)
        elif expr.op != "branch":
            return point
        elif (outcome := interior.decide(interior.substitute_test(expr.detail, point))) is not None:
            expr = expr.args[0 if outcome else 1]
        else:
            break
    return ()
