"""Prints the tiles of a streamed CUDA kernel, which are in registers. See `planning/rings.py`."""

from __future__ import annotations

from autofuse._stencil.emit.scalars import TYPES
from autofuse._stencil.emit.symbols import Symbols
from autofuse._stencil.index import Point
from autofuse._stencil.loops.ir import LoopKernel
from autofuse._stencil.planning.kernel import Tile

HELPERS = """
template <class T, int AGES, int POINTS> INLINE void rotate(T (&ring)[AGES][POINTS]) {
  #pragma unroll
  for (int age = AGES - 1; age > 0; --age)
    #pragma unroll
    for (int point = 0; point < POINTS; ++point) ring[age][point] = ring[age - 1][point];
}
"""


class RingSymbols(Symbols):
    """`tile<n>[age][point]` is a register, and `shared<n>[thread]` a row of a thread's patch."""

    def __init__(self, kernel: LoopKernel) -> None:
        super().__init__(kernel)
        assert kernel.rings is not None
        self._rings, self._threads = kernel.rings, kernel.threads
        self._shared = {key: f"shared{n}" for n, key in enumerate(kernel.rings.shared)}

    def tile_arrays(self) -> list[str]:
        rings = self._rings
        registers = (
            f"{TYPES[tile.field.dtype]} {name}[{rings.lengths[tile]}][{len(rings.patch)}] = {{}};"
            for tile, name in self._tiles.items()
        )
        shared = (
            f"__shared__ {self._pack(tile)} {name}[{self._threads}];"
            for (tile, _, _), name in self._shared.items()
        )
        return [*registers, *shared]

    def rotation(self) -> list[str]:
        return [f"rotate({name});" for name in self._tiles.values()]

    def shared_writes(self) -> list[str]:
        lines, lanes = [], self._rings.lanes
        for (tile, age, row), name in self._shared.items():
            parts = (f"{self._tiles[tile]}[{age}][{row * lanes + lane}]" for lane in range(lanes))
            lines.append(f"{name}[threadIdx.x] = {self._pack(tile)}{{{{{', '.join(parts)}}}}};")
        return lines

    def _pack(self, tile: Tile) -> str:
        return f"Pack<{TYPES[tile.field.dtype]}, {self._rings.lanes}>"

    def _tile_element(self, tile: Tile, point: Point) -> str:
        rings = self._rings
        age = rings.leads[self._nest.tiles[tile]] - point[0].offset
        warps, row = divmod(point[1].offset, rings.rows) if len(point) == 3 else (0, 0)
        threads, lane = divmod(point[-1].offset, rings.lanes)
        if warps:  # At the block's edges this wraps around, to a value that no result needs.
            other = f"(threadIdx.x + {(32 * warps + threads) % self._threads}) % {self._threads}"
            return f"{self._shared[tile, age, row]}[{other}].at[{lane}]"
        own = f"{self._tiles[tile]}[{age}][{row * rings.lanes + lane}]"
        if not threads:
            return own
        return f"__shfl_{'down' if threads > 0 else 'up'}_sync(~0u, {own}, {abs(threads)})"
