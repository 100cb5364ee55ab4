"""The result of planning: a sequence of kernels and ATen calls.

A Kernel is one loop nest over a grid, cut into blocks. It *stores* some fields in memory, and may
keep others in *tiles*: scratch buffers for one block and its halo, in the cache on a CPU and in
shared memory on a GPU. This is Halide's `compute_at`. Every other field is inlined.

A block runs in *phases*. The highest phase fills its tiles first, lower phases read those, and
phase 0 does the stores. *Levels* order whole kernels in the same way, with level 0 last.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autofuse._stencil.expression import Field
from autofuse._stencil.index import ZERO, Point, atomic, axis, congruent
from autofuse._stencil.lowering.program import AtenCall, LoweredProgram

#: The largest shift at which a loop may read a tile.
LONGEST_SHIFT = 16


class NotStreamed(Exception):
    """The fields cannot all be computed by one streamed kernel. The message says why."""


class Store(NamedTuple):
    """Writes `field[point]` at each point of the loop whose counters are below `extents`."""

    field: Field
    point: Point
    extents: tuple[int, ...]


class Tile(NamedTuple):
    """Holds `field[point]` for the points of one block and of a halo around it."""

    field: Field
    point: Point


class TilePlacement(NamedTuple):
    """When and how a kernel computes the tiles of one field."""

    #: The stores are phase 0. Higher phases run earlier.
    phase: int
    #: The loop's axes along which the halo wraps around the field.
    periodic: frozenset[int]


@dataclass
class ExportWindow:
    """The box of the grid in which a streamed kernel stores its exports.

    Along axis n it runs from the minimum of `lowest[n]` to the maximum of `highest[n]`. Each
    position is a number, or a reduction over index data that an earlier kernel computes.
    """

    lowest: list[set[int | Field]] = dataclasses.field(default_factory=list)
    highest: list[set[int | Field]] = dataclasses.field(default_factory=list)
    #: The reductions among those positions.
    reductions: list[Field] = dataclasses.field(default_factory=list)


@dataclass(eq=False)
class Kernel:
    #: Kernels run from the highest level down. None reads what another of its level stores.
    level: int
    #: From the slowest axis to the fastest.
    extents: tuple[int, ...]
    stores: list[Store] = dataclasses.field(default_factory=list)
    tiled: dict[Field, TilePlacement] = dataclasses.field(default_factory=dict)
    #: Whether tiles serve every read of a tiled field. See `streaming.py`.
    is_streamed: bool = False
    #: Stores of tiled fields, which happen only within `window`.
    exports: list[Store] = dataclasses.field(default_factory=list)
    window: ExportWindow = dataclasses.field(default_factory=ExportWindow)

    @property
    def points(self) -> int:
        return math.prod(self.extents)

    @property
    def reductions(self) -> list[Field]:
        return list(dict.fromkeys(store.field for store in self.stores if store.field.is_reduction))

    @property
    def scatters(self) -> bool:
        """Whether the kernel is a scatter. Such a kernel stores nothing else."""
        return any(store.field.scatters_into for store in self.stores)

    def fits(self, extents: Sequence[int]) -> bool:
        """Whether a field of these extents is close enough in size to share the loop.

        The fields of a staggered grid differ by a few points, for example.
        """
        return len(extents) == len(self.extents) and all(
            abs(ours - theirs) <= max(2, min(8, ours // 8))
            for ours, theirs in zip(self.extents, extents, strict=True)
        )

    def add(self, stores: Sequence[Store]) -> None:
        self.extents = tuple(map(max, self.extents, stores[0].extents))
        self.stores.extend(stores)


@dataclass
class KernelPlan:
    program: LoweredProgram
    #: In the order in which they run.
    steps: list[Kernel | AtenCall]
    #: The level of the kernel that stores each stored field.
    levels: dict[Field, int]
    target: str


class TileAccess(NamedTuple):
    """A load, described as a shift from the loop's own point, so that a tile can serve it."""

    #: For each axis of the field, the loop's axis that it follows, or None if it is fixed.
    follows: tuple[int | None, ...]
    #: For each axis of the loop, the distance from the loop's own point.
    shifts: tuple[int, ...]
    #: The loop's axes along which the load wraps around the field.
    wrapped: frozenset[int]

    def tile(self, field: Field, point: Point, periodic: Collection[int]) -> Tile:
        held = []
        for number, index, extent in zip(self.follows, point, field.shape, strict=True):
            if number is None:
                held.append(index if extent > 1 else ZERO)
            else:
                held.append(
                    atomic("mod", axis(number), extent) if number in periodic else axis(number)
                )
        return Tile(field, tuple(held))


def tile_access(field: Field, point: Point, rank: int) -> TileAccess | None:
    """None unless the load stays near the loop's own point along every axis of the loop."""
    follows: list[int | None] = []
    shifts: dict[int, int] = {}
    wrapped = set()
    for index, extent in zip(point, field.shape, strict=True):
        if extent == 1 or not index.terms:
            follows.append(None)
            continue
        is_near = index.axis is not None and abs(index.offset) <= min(LONGEST_SHIFT, extent // 2)
        near = index if is_near else congruent(index, extent)
        if near.axis is None or near.axis in shifts or abs(near.offset) > LONGEST_SHIFT:
            return None
        follows.append(near.axis)
        shifts[near.axis] = near.offset
        wrapped.update([] if is_near else [near.axis])
    if len(shifts) < rank:
        return None
    return TileAccess(tuple(follows), tuple(shifts[n] for n in range(rank)), frozenset(wrapped))
