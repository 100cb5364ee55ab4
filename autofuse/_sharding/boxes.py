"""Boxes of a tensor's elements, which may wrap round its ends, and which rank owns which."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

#: A start and a stop. On an axis of extent n, 0 <= start < n, and a stop beyond n wraps round.
Span = tuple[int, int]
Box = tuple[Span, ...]
#: For each dimension of the mesh, the tensor's axis that is sharded along it, or None.
Axes = tuple[int | None, ...]
#: Boxes that are further apart than this are not merged.
_WIDEST_GAP = 2


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, extent) for extent in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def with_span(box: Box, axis: int, span: Span) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def pads_around(inner: Box, outer: Box) -> tuple[int, ...]:
    """The argument with which `F.pad` grows `inner` to `outer`."""
    sides = [(a - c, d - b) for (a, b), (c, d) in zip(inner, outer, strict=True)]
    return tuple(side for pair in reversed(sides) for side in pair)


def wrapped(start: int, stop: int, extent: int) -> Span:
    return start % extent, start % extent + stop - start


def unwrapped(span: Span, extent: int) -> list[Span]:
    """One span, or the two on either side of the wrap."""
    return [span] if span[1] <= extent else [(span[0], extent), (0, span[1] - extent)]


def holds(outer: Box, inner: Box, shape: Sequence[int]) -> bool:
    """Whether `outer` contains all of `inner`."""
    return all(
        b - a == n or (c - a) % n + d - c <= b - a
        for (a, b), (c, d), n in zip(outer, inner, shape, strict=True)
    )


def meet(first: Box, second: Box, shape: Sequence[int]) -> bool:
    """Whether they share an element."""
    return all(
        (c - a) % n < b - a or (a - c) % n < d - c
        for (a, b), (c, d), n in zip(first, second, shape, strict=True)
    )


def _hull(first: Span, second: Span, extent: int) -> Span:
    """The shortest span that contains both."""
    options = (
        (a, max(b, a + (c - a) % extent + d - c))
        for (a, b), (c, d) in ((first, second), (second, first))
    )
    start, stop = min(options, key=lambda span: span[1] - span[0])
    return (0, extent) if stop - start >= extent else (start, stop)


def clusters(boxes: Iterable[Box], shape: Sequence[int]) -> list[Box]:
    """Merge boxes that lie close together. A distant one, such as a receiver's, stays apart."""
    found: list[Box] = []
    for box in sorted(set(boxes), key=lambda box: (-math.prod(shape_of(box)), box)):
        for place, other in enumerate(found):
            hull = tuple(map(_hull, box, other, shape))
            apart = math.prod(shape_of(box)) + math.prod(shape_of(other))
            extents = zip(*map(shape_of, (hull, box, other)), strict=True)
            is_near = all(both <= ours + theirs + _WIDEST_GAP for both, ours, theirs in extents)
            if is_near and math.prod(shape_of(hull)) <= 1.25 * apart + 16:
                found[place] = hull
                break
        else:
            found.append(box)
    return found


class Rank(NamedTuple):
    """A place in a mesh."""

    mesh_shape: tuple[int, ...]
    coordinate: tuple[int, ...]

    def shard(self, shape: Sequence[int], axes: Axes) -> Box:
        """The box that this rank owns, as `torch.chunk` cuts. It may be empty."""
        box = whole(shape)
        for axis, count, place in zip(axes, self.mesh_shape, self.coordinate, strict=True):
            if axis is not None:
                (start, stop), size = box[axis], -(-shape_of(box)[axis] // count)
                first = min(start + place * size, stop)
                box = with_span(box, axis, (first, min(first + size, stop)))
        return box

    def owners(self, shape: Sequence[int], axes: Axes, axis: int) -> Iterator[tuple[Span, Rank]]:
        """The shards along one axis that are not empty, in order, each with the nearest owner."""
        places = zip(axes, self.mesh_shape, self.coordinate, strict=True)
        choices = (range(count) if along == axis else [own] for along, count, own in places)
        for coordinate in itertools.product(*choices):
            owner = self._replace(coordinate=coordinate)
            start, stop = owner.shard(shape, axes)[axis]
            if start < stop:
                yield (start, stop), owner
