"""Lays out the tiles of a streamed CUDA kernel as ring buffers in registers.

The block walks along axis 0, one slice at a step. Each thread owns a *patch* of the slice: `lanes`
adjacent points, in each of `rows` rows if the grid has three axes. For each tile, the thread keeps
its last few patches in a ring. A neighbouring thread's value comes by a warp shuffle along the
fastest axis, and through shared memory along the middle axis.

    tile of a[i0 - 1, i1], a[i0, i1], a[i0 + 1, i1]      →      a[2], a[1], a[0], a ring of 3
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from autofuse._stencil.expression import postorder
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.kernel import Tile
from autofuse._stencil.planning.nest import Nest
from autofuse._stencil.planning.schedule import Schedule
from autofuse._stencil.planning.threads import PACK_BYTES, SHARED_BYTES, WARP

#: The registers of a multiprocessor, and the most that one thread may have.
_REGISTERS, _MOST_REGISTERS = 1 << 16, 255
#: Registers set aside for addresses and arithmetic, and those that exports need in addition.
_WORKING_REGISTERS, _EXPORTING_REGISTERS = 40, 16
#: The smallest fraction of a block's points that must lie outside its halo.
_LEAST_USEFUL = 0.6
#: How many steps before its first use a slice is loaded, by the rank of a slice.
_LOADS_AHEAD = {1: 2, 2: 1}


@dataclass(frozen=True)
class RegisterRings:
    rows: int
    lanes: int
    warps: int
    #: For each phase, how many slices ahead of phase 0 it is.
    leads: dict[int, int]
    #: How many slices the ring of each tile holds.
    lengths: dict[Tile, int]
    #: The values that other warps read. Each is a tile, an age in steps, and a row of the patch.
    shared: list[tuple[Tile, int, int]]
    #: How far the block's threads reach beyond its own points. On axis 0, the block's first step.
    halo: blocks.Halo

    @staticmethod
    def of(nest: Nest, schedule: Schedule) -> RegisterRings:
        is_flat = len(nest.own_point) == 2
        rows, warps = (1, 1) if is_flat else (schedule.rows, schedule.warps)
        widest = max(tile.field.tile_itemsize for tile in nest.tiles)
        lanes = min(schedule.lanes, PACK_BYTES // widest)
        leads = {phase: halo[0][1] for phase, halo in nest.halos.items()}
        reads = [
            (phase, expr.detail[0], [index.offset for index in expr.detail[1]])
            for phase in sorted(nest.generic_bodies)
            for expr in postorder(each.value for each in nest.generic_bodies[phase])
            if expr.op == "tile"
        ]
        for phase, tile, (ahead, *across) in reads:
            source = nest.tiles[tile]
            # Shared memory is written at the start of a step, and a load takes steps to arrive.
            is_load = all(each.value.op == "load" for each in nest.generic_bodies[source])
            delay = max(not is_flat and across[0] != 0, is_load * _LOADS_AHEAD[len(across)])
            leads[source] = max(leads[source], leads[phase] + ahead + delay)
        lengths = dict.fromkeys(nest.tiles, 1)
        shared: dict[tuple[Tile, int, int], None] = {}
        for phase, tile, (ahead, *across) in reads:
            age = leads[nest.tiles[tile]] - leads[phase] - ahead
            lengths[tile] = max(lengths[tile], age + 1)
            others = () if is_flat else range(across[0], across[0] + rows)
            shared |= {(tile, age, row % rows): None for row in others if not 0 <= row < rows}
        first = min(halo[0][0] - leads[phase] for phase, halo in nest.halos.items())
        _, *middle, (low, high) = blocks.union(nest.halos.values())
        halo = ((first, 0), *middle, (low - low % lanes, high + -high % lanes))
        return RegisterRings(rows, lanes, warps, leads, lengths, list(shared), halo)

    @property
    def patch(self) -> list[tuple[int, ...]]:
        """The offsets of a thread's points from its first point, on every axis but axis 0."""
        return list(itertools.product(*map(range, (self.rows, self.lanes)[3 - len(self.halo) :])))

    @property
    def covered(self) -> tuple[int, ...]:
        """The extents of a slice of the block, with its halo."""
        return (self.warps * self.rows, WARP * self.lanes)[3 - len(self.halo) :]

    @property
    def useful(self) -> list[int]:
        """The extents of a slice of the block, without its halo."""
        spans = zip(self.covered, self.halo[1:], strict=True)
        return [extent - (high - low) for extent, (low, high) in spans]

    def resident_blocks(self, schedule: Schedule) -> int:
        """How many blocks one multiprocessor runs at once."""
        return max((schedule.resident_threads or 0) // (WARP * self.warps), 1)

    def fits_hardware(self, nest: Nest, schedule: Schedule) -> bool:
        """Whether registers and shared memory suffice, and the halo leaves enough points."""

        def words(tile: Tile) -> int:
            return tile.field.tile_itemsize // 4

        held = sum((length - 1) * words(tile) for tile, length in self.lengths.items())
        threads = self.resident_blocks(schedule) * self.warps * WARP
        working = _WORKING_REGISTERS + _EXPORTING_REGISTERS * bool(nest.exports)
        shared = sum(4 * words(tile) for tile, _, _ in self.shared) * self.warps * WARP * self.lanes
        return (
            held * len(self.patch) + working <= min(_REGISTERS // threads, _MOST_REGISTERS)
            and shared <= (SHARED_BYTES if nest.totals else 48 << 10)
            and min(self.useful) > 0
            and math.prod(self.useful) >= _LEAST_USEFUL * math.prod(self.covered)
        )
