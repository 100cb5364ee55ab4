"""The schedules: settings that the cost model cannot choose reliably, and that are raced instead.

The names are stored in caches and shown in reports.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    #: "cpu" or "cuda".
    target: str
    name: str
    #: Whether fields may be kept in tiles.
    tiles: bool = True
    #: Scales the cost of recomputing a value. Below one, more is inlined.
    recompute: float = 1.0
    #: The most rows in a PointGroup.
    rows: int = 4
    #: CUDA only: the most adjacent points in each of those rows, which use vector loads and stores.
    lanes: int = 1
    #: CUDA only: the fewest points that a block spans along the fastest axis.
    width: int = 64
    #: CUDA only: how many threads a multiprocessor must hold at once, which limits their registers.
    resident_threads: int | None = 1024
    #: If not 0, the schedule is streamed, and one kernel computes up to this many time steps.
    steps: int = 0
    #: CPU only: the most bytes for the tiles of one block.
    tile_bytes: int = 256 << 10
    #: Streamed CUDA only: the warps of a block in 3D, and the fewest waves of blocks. A wave is as
    #: many blocks as the GPU runs at once.
    warps: int = 16
    waves: int = 1


#: The usual schedules of each target, the most promising first.
SCHEDULES = {
    "cpu": (
        Schedule("cpu", "tiled", rows=1),
        Schedule("cpu", "inlined", recompute=0.25, rows=4),
        Schedule("cpu", "stored", tiles=False, rows=2),
    ),
    "cuda": (
        Schedule("cuda", "tiled"),
        Schedule("cuda", "inlined", tiles=False, recompute=0.25),
        Schedule("cuda", "packed", tiles=False, recompute=0.25, rows=2, lanes=4, width=128),
        Schedule("cuda", "paired", tiles=False, recompute=0.25, rows=2, lanes=2),
        Schedule("cuda", "wide", recompute=0.25, rows=8, width=128),
        Schedule(
            "cuda", "stored", tiles=False, recompute=3.0, rows=2, width=256, resident_threads=None
        ),
    ),
}

_streamed_on_gpu = functools.partial(Schedule, "cuda", rows=2, lanes=4, steps=8)
#: Schedules for grids that overflow the cache. Each takes as many steps as its tiles have room for.
STREAMED = {
    "cpu": (
        Schedule("cpu", "streamed", rows=1, steps=8, tile_bytes=1 << 20),
        Schedule("cpu", "streamed_small", rows=1, steps=8),
        Schedule("cpu", "streamed_shallow", rows=1, steps=4, tile_bytes=512 << 10),
    ),
    "cuda": (
        _streamed_on_gpu("streamed", resident_threads=384, warps=16),
        _streamed_on_gpu("streamed_shallow", resident_threads=512, warps=12),
        _streamed_on_gpu("streamed_deep", resident_threads=256, warps=8, rows=4),
        _streamed_on_gpu("streamed_narrow", resident_threads=512, warps=8, rows=4, lanes=2),
    ),
}
