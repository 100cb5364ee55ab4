"""The choices that the cost model cannot be trusted with, and that a race settles."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    #: "cpu" or "cuda".
    target: str
    name: str
    #: Whether a stage may be kept in shared memory or in a cache-sized block.
    tiles: bool = True
    #: Scales the price of computing a value again. Below one, more is inlined.
    recompute: float = 1.0
    #: CUDA only: the most points that a thread computes together, sharing their loads.
    rows: int = 4
    #: CUDA only: the most neighbours in each of those rows, which are loaded and stored as one.
    lanes: int = 1
    #: CUDA only: the fewest points that a block spans along the fastest axis.
    width: int = 64
    #: CUDA only: whether to hold a thread to 64 registers, so that more run at once.
    few_registers: bool = True


#: The best guess comes first.
SCHEDULES = {
    "cpu": (
        Schedule("cpu", "tiled"),
        Schedule("cpu", "inlined", recompute=0.25),
        Schedule("cpu", "stored", tiles=False),
    ),
    "cuda": (
        Schedule("cuda", "tiled"),
        Schedule("cuda", "inlined", tiles=False, recompute=0.25),
        Schedule("cuda", "packed", tiles=False, recompute=0.25, rows=2, lanes=4, width=128),
        Schedule("cuda", "paired", tiles=False, recompute=0.25, rows=2, lanes=2),
        Schedule("cuda", "wide", recompute=0.25, rows=8, width=128),
        Schedule(
            "cuda", "stored", tiles=False, recompute=3.0, rows=2, width=256, few_registers=False
        ),
    ),
}
