"""Rewrites a field so that it reads stages only at constant shifts from its own point.

    v[i] = u[1] if i == 0 else u[i]      →      u[i + 1] if i == 0 else u[i]
    v[i] = u[clamp(i - 1, 0, 9)]         →      u[i] if i == 0 else u[i - 1]
    v[i] = u[(i - 1) % 10]               →      u[i + 9] if i == 0 else u[i - 1]

A tile with a halo can then serve every read, even at walls and periodic edges. `streaming.py`
defines stages.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, NamedTuple

from autofuse._stencil.domain import Domain, Range, full_box, interior_of
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import Expr, Field
from autofuse._stencil.index import UNBOUNDED, Index, Point, RangeTest, axes, axis, fixed, replaced
from autofuse._stencil.planning.kernel import LONGEST_SHIFT, NotStreamed

#: The most components of a field, such as the 27 of a lattice Boltzmann model.
_MOST_COMPONENTS = 32
#: How many points a field may differ from the grid by. On a shard, the first of several unrolled
#: steps is that much larger than the last.
_WIDEST_MARGIN = 128
#: The most expressions in one field's body, five times as many as the Euler equations need. Strided
#: updates, as in red-black sweeps, have no stages, so their body grows steeply with each step.
_MOST_EXPRESSIONS = 4000


class GridShape(NamedTuple):
    """The extents that a streamed kernel's large fields have, give or take a margin.

    They are in the order of the fields' shapes, not of their strides.
    """

    extents: tuple[int, ...]

    def axes_of(self, field: Field) -> list[int]:
        """The field's axes that run along the grid, or none if it does not cover the grid."""
        found: list[int] = []
        components = 1
        for number, extent in enumerate(field.shape):
            wanted = self.extents[len(found)] if len(found) < len(self.extents) else -UNBOUNDED
            if abs(extent - wanted) <= max(2, min(_WIDEST_MARGIN, wanted // 4)):
                found.append(number)
            else:
                components *= extent
        return found if len(found) == len(self.extents) and components <= _MOST_COMPONENTS else []

    def extents_of(self, field: Field) -> tuple[int, ...]:
        return tuple(field.shape[number] for number in self.axes_of(field))


def with_constant_shifts(
    field: Field, grid: GridShape, stages: Mapping[Field, Field], near_stages: Collection[Field]
) -> Expr:
    """The field's body, with everything but the stages inlined.

    A load of a key of `stages` becomes a load of its value. `near_stages` holds the other fields
    that read a stage, directly or not.
    """
    assert field.body is not None
    context = _ShiftContext(field, grid, stages, near_stages, {}, {})
    evaluator = _BoxEvaluator.of(context, full_box(field.shape))
    return evaluator.value(field.body, axes(len(field.shape)))


class _ShiftContext(NamedTuple):
    field: Field
    grid: GridShape
    stages: Mapping[Field, Field]
    near_stages: Collection[Field]
    evaluators: dict[tuple[Range, ...], _BoxEvaluator]
    unique: dict[Any, Expr]


class _BoxEvaluator(Evaluator):
    """Evaluates a body within one box of the field's points, splitting the box at each branch."""

    def __init__(self, context: _ShiftContext, box: Sequence[Range]) -> None:
        super().__init__(Domain(full_box(context.field.shape)), self._read_memory)
        self._context, self._box, self._unique = context, Domain(box), context.unique

    @staticmethod
    def of(context: _ShiftContext, box: Sequence[Range]) -> _BoxEvaluator:
        if tuple(box) not in context.evaluators:
            context.evaluators[tuple(box)] = _BoxEvaluator(context, box)
        return context.evaluators[tuple(box)]

    def _within(self, number: int, span: Range) -> _BoxEvaluator:
        box = self._box.box
        return _BoxEvaluator.of(self._context, [*box[:number], span, *box[number + 1 :]])

    def _read_memory(self, field: Field, point: Point) -> Expr | None:
        if field in self._context.stages:
            return self._context.stages[field].load(point)
        if field.body is None:
            return field.load(point)
        if field.is_stored or field.body.op == "copy":
            raise NotStreamed("the grid reads the result of a reduction or a scatter")
        return None

    def _evaluate(self, expr: Expr, point: Point) -> Generator[tuple[Expr, Point], Expr, Expr]:
        if len(self._unique) > _MOST_EXPRESSIONS:
            raise NotStreamed("too much of it would be inlined")
        if expr.op == "branch":
            test = self._domain.substitute_test(expr.detail, point)
            if (outcome := self._box.decide(test)) is not None:
                return (yield expr.args[0 if outcome else 1], point)
            if test.subject.axis is not None:
                return self._branch(test, expr.args, point)
        elif expr.op == "load":
            source, at = expr.detail[0], self._domain.substitute_all(expr.detail[1], point)
            if (found := self._load_by_pieces(source, at)) is not None:
                return found
        return (yield from super()._evaluate(expr, point))

    def _branch(self, test: RangeTest, arms: Sequence[Expr], point: Point) -> Expr:
        number = test.subject.axis
        assert number is not None
        first, last = self._box.box[number]
        low, high = max(first, test.lowest), min(last, test.highest)
        rest = (high + 1 if low == first else first, low - 1 if high == last else last)
        inside = self._within(number, (low, high)).value(arms[0], point)
        return self._choice(test, inside, self._within(number, rest).value(arms[1], point))

    def _choice(self, test: RangeTest, inside: Expr, outside: Expr) -> Expr:
        if inside is outside:
            return inside
        return self._intern("branch", inside.dtype, (inside, outside), test)

    def _load_by_pieces(self, source: Field, at: Point) -> Expr | None:
        """The load as branches between constant shifts.

        None if its indices are shifts already, or if it depends on no stage.
        """
        field, grid, stages, near_stages, *_ = self._context
        if source not in stages and source not in near_stages:
            return None
        for own, theirs in zip(grid.axes_of(field), grid.axes_of(source), strict=False):
            if at[theirs].axis == own:
                continue
            result, identity = None, axes(len(field.shape))
            for span, shift in reversed(_pieces(at[theirs], own, self._box.box)):
                load = source.load(replaced(at, theirs, axis(own).shifted(shift)))
                value = self._within(own, span).value(load, identity)
                is_before = RangeTest(axis(own), -UNBOUNDED, span[1])
                result = value if result is None else self._choice(is_before, value, result)
            return result
        return None


def _pieces(index: Index, number: int, box: Sequence[Range]) -> list[tuple[Range, int]]:
    """Splits axis `number` into ranges where the index is `i<number> + shift`, with each shift."""
    identity, (first, last) = axes(len(box)), box[number]
    interior = interior_of(box)
    inner = interior.substitute(index, identity)
    low, high = interior.box[number] if inner.axis == number else (last + 1, last)
    if index.axes() - {number} or (low - first) + (last - high) > 2 * LONGEST_SHIFT:
        raise NotStreamed("a field is read far from the point that is computed")

    def one_by_one(positions: range) -> list[tuple[Range, int]]:
        def shift(x: int) -> int:
            return Domain(box).substitute(index, replaced(identity, number, fixed(x))).offset - x

        groups = ((list(xs), each) for each, xs in itertools.groupby(positions, shift))
        return [((xs[0], xs[-1]), each) for xs, each in groups]

    middle = [((low, high), inner.offset)] * (low <= high)
    return [*one_by_one(range(first, low)), *middle, *one_by_one(range(high + 1, last + 1))]
