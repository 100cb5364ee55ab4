"""The loop IR: one kernel as loops, conditions and barriers around straight-line code.

A kernel starts as one `Points` statement for each phase. Passes replace those with loops and
`Compute` statements, until no `Points` is left. The counter of axis n is `i<n>`, and the current
block starts at `b<n>`. Bounds and conditions are strings of C++ that use those names.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from autofuse._stencil.domain import Domain, Range, bounds
from autofuse._stencil.expression import Expr, Field, dense_strides
from autofuse._stencil.index import RangeTest, axis
from autofuse._stencil.planning.blocks import block_counts
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.point_groups import PointGroup
from autofuse._stencil.planning.rings import RegisterRings
from autofuse._stencil.planning.schedule import Schedule

Bound = int | str
AccumulatorStage = Literal["declare", "begin_row", "end_row", "store"]


@dataclass(frozen=True)
class Points:
    """Work that has no loops yet: a phase's assignments, for the groups that start in a box."""

    phase: int
    box: Sequence[Range]
    group: PointGroup


@dataclass(frozen=True)
class Compute:
    """The loads, the arithmetic and then the stores at the current point, which is in `domain`."""

    assignments: Sequence[Assignment]
    domain: Domain
    #: Whether a costly arm of a branch may be skipped with a jump. Vector code computes both arms.
    jumps: bool = True
    #: The fastest counter is a multiple of this, so that many adjacent elements can form a pack.
    lanes: int = 1
    #: For some targets, further conditions that must hold for the store to happen.
    only_if: Mapping[Expr, Sequence[str]] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Let:
    """Defines an integer constant."""

    name: str
    #: A Field stands for the total of that reduction.
    value: Bound | Field


@dataclass(frozen=True)
class For:
    """A loop from `first` to `last`, both included."""

    counter: str
    first: Bound
    last: Bound
    body: Sequence[Statement]
    step: Bound = 1
    #: A "blocks" loop is divided among CPU threads or CUDA blocks, and a "threads" loop among the
    #: threads of a CUDA block.
    kind: Literal["serial", "blocks", "threads"] = "serial"
    #: Ranges of the counter to skip, each only where its conditions hold.
    skips: Sequence[tuple[Range, Sequence[str]]] = ()
    #: The count for CUDA's `#pragma unroll`, or None to leave it to the compiler.
    unroll: int | None = None


@dataclass(frozen=True)
class If:
    """Runs `body` if all conditions hold. Without conditions it only opens a scope."""

    conditions: Sequence[str]
    body: Sequence[Statement]
    otherwise: Sequence[Statement] = ()
    #: Whether a warp takes `body` only if all of its threads would.
    by_warp: bool = False


@dataclass(frozen=True)
class IfAligned:
    """Runs `body` if the tensors' addresses are aligned for the packs that it uses."""

    body: Sequence[Statement]
    otherwise: Sequence[Statement]


@dataclass(frozen=True)
class VectorLoop:
    """A SIMD loop along the fastest axis, over the columns of the block that are in the domain."""

    compute: Compute
    #: If set, the loop runs whole vectors only, and the last one overlaps the one before it.
    lanes: int | None


@dataclass(frozen=True)
class EdgeVectors:
    """One vector at each column in `starts`. Loads that wrap or clamp are gathered lane by lane."""

    compute: Compute
    lanes: int
    starts: Sequence[int]


@dataclass(frozen=True)
class Barrier:
    """Waits for the other threads of the block."""


@dataclass(frozen=True)
class WriteShared:
    """Copies to shared memory the parts of this thread's rings that other warps will read."""


@dataclass(frozen=True)
class RotateRings:
    """Makes every slice in the rings one step older."""


@dataclass(frozen=True)
class AccumulatorStep:
    """Declares, updates or stores the accumulator of a reduction."""

    stage: AccumulatorStage
    field: Field


Statement = (
    (Points | Compute | Let | For | If | AccumulatorStep)
    | (VectorLoop | EdgeVectors)  # on a CPU
    | (IfAligned | Barrier | WriteShared | RotateRings)  # on a GPU
)


@dataclass(frozen=True)
class LoopKernel:
    """A kernel in the loop IR, with the decisions that the passes have made so far."""

    nest: Nest
    layouts: Layouts
    schedule: Schedule
    body: Sequence[Statement]
    #: The extents of one block.
    block: Sequence[int]
    #: On a CPU, the threads that the blocks were sized for. On a GPU, the threads of one block.
    threads: int = 1
    #: On a GPU: how many CUDA blocks process the grid's blocks in turn. None means one for each.
    workers: int | None = None
    #: Whether each tile is a sliding window of a few slices, instead of the whole block.
    slides: bool = False
    #: Along each axis, how far the last point group may reach past the end of a tile.
    overshoot: Sequence[int] = ()
    #: If set, the tiles are in a GPU's registers.
    rings: RegisterRings | None = None

    @staticmethod
    def of(nest: Nest, layouts: Layouts, schedule: Schedule) -> LoopKernel:
        alone = PointGroup(len(nest.own_point), 0, 1)
        body = [Points(phase, nest.box(phase), alone) for phase in nest.phases]
        return LoopKernel(nest, layouts, schedule, body, nest.kernel.extents)

    @property
    def block_count(self) -> int:
        return math.prod(block_counts(self.nest.kernel.extents, self.block))

    def in_blocks(self, block: Sequence[int], each: Sequence[Statement]) -> LoopKernel:
        """The kernel whose body is a loop that runs `each` for every block of this shape."""
        counts = block_counts(self.nest.kernel.extents, block)
        digits = zip(split("number", counts), block, strict=True)
        origins = [Let(f"b{n}", f"{digit} * {size}") for n, (digit, size) in enumerate(digits)]
        loop = For("number", 0, math.prod(counts) - 1, [*origins, *each], kind="blocks")
        return dataclasses.replace(self, block=block, body=[loop])

    def rewritten(self, rule: Callable[[Statement], Sequence[Statement] | None]) -> LoopKernel:
        """Replaces each statement with the rule's result unless that is None, innermost first."""

        def rewrite(body: Sequence[Statement]) -> list[Statement]:
            result: list[Statement] = []
            for statement in body:
                if isinstance(statement, If | IfAligned):
                    statement = dataclasses.replace(
                        statement, otherwise=rewrite(statement.otherwise)
                    )
                if isinstance(statement, For | If | IfAligned):
                    statement = dataclasses.replace(statement, body=rewrite(statement.body))
                replacement = rule(statement)
                result += [statement] if replacement is None else replacement
            return result

        return dataclasses.replace(self, body=rewrite(self.body))

    def with_points(self, rule: Callable[[Points], Sequence[Statement]]) -> LoopKernel:
        """Replaces each Points statement with the rule's result."""
        return self.rewritten(lambda each: rule(each) if isinstance(each, Points) else None)


Pass = Callable[[LoopKernel], LoopKernel]


def inside(box: Sequence[Range], holes: Sequence[RangeTest], domain: Domain) -> list[str]:
    """The conditions under which a point of the domain is in a box and in none of its holes."""

    def sides(test: RangeTest) -> list[str]:
        counter = f"i{test.subject.axis}"
        return comparisons(counter, test, bounds(test.subject, domain.box))

    within = (side for n, span in enumerate(box) for side in sides(RangeTest(axis(n), *span)))
    return [*within, *(f"!({' && '.join(sides(hole)) or 'true'})" for hole in holes)]


def comparisons(text: str, test: RangeTest, known: Range) -> list[str]:
    """The C++ comparisons for a test of `text`, without those that its `known` range implies."""
    if test.lowest == test.highest:
        return [f"{text} == {test.lowest}"]
    sides = [f"{text} >= {test.lowest}"] * (known[0] < test.lowest)
    return sides + [f"{text} <= {test.highest}"] * (known[1] > test.highest)


def split(number: str, extents: Sequence[int]) -> Iterator[str]:
    """C++ expressions that convert a flat number to a position in a row-major box."""
    for extent, stride in zip(extents, dense_strides(extents), strict=True):
        quotient = f"{number} / {stride}" if stride > 1 else number
        is_first = stride * extent == math.prod(extents)
        yield "0" if extent == 1 else quotient if is_first else f"{quotient} % {extent}"
