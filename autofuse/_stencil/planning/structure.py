"""Finds the axes along which a field's formula changes, which `stores.py` then unrolls.

stack([rho, rho * v, e])      →      axis 0 holds components
y[::2] = a                    →      axis 0 has period 2
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autofuse._stencil.expression import Expr, Field, postorder
from autofuse._stencil.index import Index, Point

#: The most components that are unrolled. A column of a tridiagonal solver can be this tall.
MOST_COMPONENTS = 128
#: An axis this short may hold components even if the program does not index each of them.
TINY_EXTENT = 4
_LONGEST_PERIOD = 4


@dataclass(frozen=True)
class FieldStructure:
    #: The short axes along which the formula differs, or along which computed values are broadcast.
    components: frozenset[int]
    #: For each axis along which the formula alternates, as after a strided write, the period.
    periods: dict[int, int]
    #: Whether the field is read at several shifts.
    is_stencil_operand: bool


def analyse(fields: Sequence[Field]) -> dict[Field, FieldStructure]:
    bodies = {field: postorder([field.body]) for field in fields if field.body}
    short = _component_extents(bodies)
    shifts: dict[Field, set[tuple[int, ...]]] = defaultdict(set)
    for expr in (expr for body in bodies.values() for expr in body if expr.op == "load"):
        source, point = expr.detail
        shifts[source].add(tuple(index.interior_shift for index in point))

    found: dict[Field, FieldStructure] = {}
    for field, body in bodies.items():
        uneven: set[int] = set()
        periods: dict[int, int] = {}
        for expr in body:
            if expr.op == "branch":
                uneven |= expr.detail.subject.axes()
                _add_periods(periods, _own_periods([expr.detail.subject]))
            elif expr.op == "load":
                source, point = expr.detail
                uneven |= _uneven_axes(field, source, point, found.get(source))
                _add_periods(periods, _own_periods(point))
                if source in found and not found[source].is_stencil_operand:
                    inherited = found[source].periods.items()
                    _add_periods(periods, ((point[n].axis, period) for n, period in inherited))
        components = frozenset(number for number in uneven if field.shape[number] in short)
        periods = {n: period for n, period in periods.items() if field.shape[n] > 2 * period}
        found[field] = FieldStructure(components, periods, len(shifts[field]) > 1)
    return found


def _component_extents(bodies: dict[Field, list[Expr]]) -> set[int]:
    """The lengths of the short axes that the program indexes or builds element by element."""
    singled_out: dict[int, set[int]] = defaultdict(set)
    for field, body in bodies.items():
        for expr in body:
            if expr.op == "branch" and expr.detail.subject.axis is not None:
                singled_out[field.shape[expr.detail.subject.axis]].add(expr.detail.highest)
            # A long sum reads each element of its last level, but those are not components.
            elif expr.op == "load" and not expr.detail[0].is_stored:
                source, point = expr.detail
                for index, extent in zip(point, source.shape, strict=True):
                    if not index.terms:
                        singled_out[extent].add(index.offset)
                    elif index.atom and index.atom.kind == "table":
                        singled_out[extent].update(index.atom.parameters)
    named = {n for n, seen in singled_out.items() if n <= MOST_COMPONENTS and len(seen) >= n - 1}
    return named | set(range(TINY_EXTENT + 1))


def _uneven_axes(
    field: Field, source: Field, point: Point, known: FieldStructure | None
) -> set[int]:
    """The axes of `field` whose unrolling would simplify this load or share its work."""
    uneven: set[int] = set()
    for number, index in enumerate(point):
        is_fixed_there = source.elements is not None or (known and number in known.components)
        if is_fixed_there or any(atom.kind != "axis" for atom in index.atoms()):
            uneven |= index.axes()
    if known and 2 * source.numel * MOST_COMPONENTS > field.numel:
        # The source is computed, and is broadcast along the axes that the point lacks.
        uneven |= set(range(len(field.shape))).difference(*(index.axes() for index in point))
    return uneven


def _own_periods(indices: Iterable[Index]) -> Iterable[tuple[int | None, int]]:
    atoms = (atom for index in indices for atom in index.atoms())
    return ((a.operand.axis, a.parameters[0]) for a in atoms if a.kind in ("div", "mod"))


def _add_periods(periods: dict[int, int], more: Iterable[tuple[int | None, int]]) -> None:
    for number, period in more:
        if (
            number is not None
            and (both := math.lcm(period, periods.get(number, 1))) <= _LONGEST_PERIOD
        ):
            periods[number] = both
