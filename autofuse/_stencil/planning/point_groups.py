"""Several points that are computed together, so that they share loads and arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autofuse._stencil.domain import Domain, Range
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import postorder
from autofuse._stencil.index import Point, RangeTest, axes, replaced
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.costs import price
from autofuse._stencil.planning.nest import Assignment


class PointGroup(NamedTuple):
    """`rows` points, `step` apart on an axis, each with `lanes` along the fastest axis."""

    rank: int
    axis: int
    rows: int
    step: int = 1
    lanes: int = 1

    @property
    def points(self) -> int:
        return self.rows * self.lanes

    def directions(self) -> list[tuple[int, int, int]]:
        """For each direction in which it has several points: the axis, the reach and the step."""
        both = (self.axis, self.rows, self.step), (self.rank - 1, self.lanes, 1)
        return [(axis, (count - 1) * step, step) for axis, count, step in both if count > 1]

    def reach(self, axis: int | None) -> int:
        return sum(reach for along, reach, _ in self.directions() if along == axis)

    def stride(self, axis: int) -> int:
        """From one run to the next."""
        return self.reach(axis) + 1 if self.step == 1 else 1

    def starts_within(self, box: Sequence[Range]) -> list[Range]:
        """The first points of the runs that lie wholly in a box."""
        return [(first, last - self.reach(n)) for n, (first, last) in enumerate(box)]

    def starts_touching(self, holes: Sequence[RangeTest]) -> list[RangeTest]:
        """The first points of the runs that touch these slabs."""
        return [
            RangeTest(at, lowest - self.reach(at.axis), highest) for at, lowest, highest in holes
        ]

    def counts(self, shape: Sequence[int], halo: blocks.Halo) -> list[int]:
        """How many cover a block and its halo, along each axis."""
        counts = blocks.padded(shape, halo)
        for axis, reach, step in self.directions():
            counts[axis] = -(-counts[axis] // (reach // step + 1))
        return counts

    def unroll_and_jam(self, body: Sequence[Assignment], starts: Domain) -> list[Assignment]:
        """The assignments of all its points, with what they have in common done once."""
        points: list[Point] = [axes(self.rank)]
        for axis, reach, step in self.directions():
            shifts = range(0, reach + 1, step)
            points = [replaced(p, axis, p[axis].shifted(s)) for p in points for s in shifts]
        evaluator, together = Evaluator(starts), []
        for point in points:
            for target, value, guards in body:
                place = evaluator.value(target, point)
                moved = tuple(starts.substitute_test(guard, point) for guard in guards)
                together.append(Assignment(place, evaluator.value(value, point), moved))
        return together


def work(body: Sequence[Assignment]) -> float:
    return sum(map(price, postorder(assignment.value for assignment in body)))
