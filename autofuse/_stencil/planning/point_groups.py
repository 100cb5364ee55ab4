"""Unroll-and-jam: computes several nearby points in one body, so that they share their loads.

y[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j]      3 loads for 1 point
with y[i + 1, j] in the same body                  4 loads for 2 points
"""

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
    """The points of one body: `rows` rows, `step` apart along `axis`, of `lanes` adjacent points.

    The lanes lie along the fastest axis.
    """

    rank: int
    axis: int
    rows: int
    step: int = 1
    lanes: int = 1

    @property
    def points(self) -> int:
        return self.rows * self.lanes

    def directions(self) -> list[tuple[int, int, int]]:
        """The axis, reach and step of each direction in which the group has several points."""
        both = (self.axis, self.rows, self.step), (self.rank - 1, self.lanes, 1)
        return [(axis, (count - 1) * step, step) for axis, count, step in both if count > 1]

    def reach(self, axis: int | None) -> int:
        """The distance from the group's first point to its last, along an axis."""
        return sum(reach for along, reach, _ in self.directions() if along == axis)

    def stride(self, axis: int) -> int:
        """The distance from one group to the next, along an axis."""
        return self.reach(axis) + 1 if self.step == 1 else 1

    def starts_within(self, box: Sequence[Range]) -> list[Range]:
        """The first points of the groups that lie wholly inside a box."""
        return [(first, last - self.reach(n)) for n, (first, last) in enumerate(box)]

    def starts_touching(self, holes: Sequence[RangeTest]) -> list[RangeTest]:
        """The first points of the groups that overlap these holes."""
        return [
            RangeTest(at, lowest - self.reach(at.axis), highest) for at, lowest, highest in holes
        ]

    def counts(self, shape: Sequence[int], halo: blocks.Halo) -> list[int]:
        """How many groups cover a block and its halo, along each axis."""
        counts = blocks.padded(shape, halo)
        for axis, reach, step in self.directions():
            counts[axis] = -(-counts[axis] // (reach // step + 1))
        return counts

    def unroll_and_jam(self, body: Sequence[Assignment], starts: Domain) -> list[Assignment]:
        """The assignments for all points of a group, with common subexpressions shared.

        `starts` is the domain of the group's first point.
        """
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
    """The cost of evaluating the assignments once."""
    return sum(map(price, postorder(assignment.value for assignment in body)))
