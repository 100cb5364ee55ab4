"""Geometry of blocks and halos.

A kernel's grid is cut into equal *blocks*, each computed by one CPU thread or one CUDA block. The
*halo* is the border that a tile needs around its block: ((-1, 1),) for a three-point stencil.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from autofuse._stencil.domain import Range

#: For each axis, the offsets from a block's first and last points to those of its tile.
Halo = tuple[Range, ...]


def reach(halo: Halo, shifts: Sequence[int]) -> Halo:
    """The halo that a tile needs, if a loop with `halo` reads it at `shifts`."""
    return tuple((low + s, high + s) for (low, high), s in zip(halo, shifts, strict=True))


def union(halos: Iterable[Halo]) -> Halo:
    return tuple(
        (min(low for low, _ in spans), max(high for _, high in spans))
        for spans in zip(*halos, strict=True)
    )


def padded(block: Sequence[int], halo: Halo) -> list[int]:
    return [size + high - low for size, (low, high) in zip(block, halo, strict=True)]


def redundancy(block: Sequence[int], halo: Halo) -> float:
    """The points of a block with its halo, divided by the points of the block alone."""
    return math.prod(padded(block, halo)) / math.prod(block)


def tile_bytes(block: Sequence[int], tiles: Iterable[tuple[Halo, int]]) -> int:
    """Each tile is given by its halo and the bytes of one element."""
    return sum(math.prod(padded(block, halo)) * size for halo, size in tiles)


def grown(
    block: Sequence[int],
    extents: Sequence[int],
    tiles: Sequence[tuple[Halo, int]],
    most_points: int,
    most_bytes: float,
) -> list[int]:
    """Doubles the block while it fits the limits, each time along the axis that adds least halo."""
    block = list(block)
    while True:
        options = [
            [*block[:number], min(2 * block[number], extents[number]), *block[number + 1 :]]
            for number in reversed(range(len(block)))
            if block[number] < extents[number]
        ]
        options = [
            option
            for option in options
            if math.prod(option) <= most_points and tile_bytes(option, tiles) <= most_bytes
        ]
        if not options:
            return block
        block = min(options, key=lambda option: tile_bytes(option, tiles) / math.prod(option))


def block_counts(extents: Sequence[int], block: Sequence[int]) -> list[int]:
    return [-(-extent // size) for extent, size in zip(extents, block, strict=True)]
