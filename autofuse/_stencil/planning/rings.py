"""How a GPU block keeps the tiles of a streamed kernel in registers.

The block walks along axis 0. A thread has a patch of each slice: `lanes` neighbours, in each of
`rows` rows if there are three axes. It keeps the latest few patches of each tile in a ring. A value
of another thread comes by a shuffle along the fastest axis, and else through shared memory.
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

_REGISTERS, _MOST_REGISTERS = 1 << 16, 255
#: For addresses and the arithmetic of one patch, and besides for a window and its stores.
_WORKING_REGISTERS, _EXPORTING_REGISTERS = 40, 16
#: The least share of a block's threads that its halo leaves for results.
_LEAST_USEFUL = 0.6
#: The steps from loading a slice to its first use, by the rank of a slice.
_LOADS_AHEAD = {1: 2, 2: 1}


@dataclass(frozen=True)
class RegisterRings:
    rows: int
    lanes: int
    warps: int
    #: For each phase, how many slices ahead of phase 0 it is.
    leads: dict[int, int]
    lengths: dict[Tile, int]
    #: What other warps read: each a tile, an age in steps, and a row of the patch.
    shared: list[tuple[Tile, int, int]]
    #: How far the block's threads reach beyond its own points. On axis 0, its first step.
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
            # Shared memory is written as a step begins, and a load needs some steps to arrive.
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
        """The offsets of a thread's points from its first, on all axes but axis 0."""
        return list(itertools.product(*map(range, (self.rows, self.lanes)[3 - len(self.halo) :])))

    @property
    def covered(self) -> tuple[int, ...]:
        """The extents of a slice of the block, with its halo."""
        return (self.warps * self.rows, WARP * self.lanes)[3 - len(self.halo) :]

    @property
    def useful(self) -> list[int]:
        """And without."""
        spans = zip(self.covered, self.halo[1:], strict=True)
        return [extent - (high - low) for extent, (low, high) in spans]

    def resident_blocks(self, schedule: Schedule) -> int:
        """In one multiprocessor."""
        return max((schedule.resident_threads or 0) // (WARP * self.warps), 1)

    def fits_hardware(self, nest: Nest, schedule: Schedule) -> bool:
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
