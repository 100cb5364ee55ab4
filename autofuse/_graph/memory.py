"""Where tensors lie in memory: faithful copies, and overlap."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._graph.graph import TensorSpec
from autofuse._graph.operators import place

# Copies start at the same offset within a block of this many bytes as their originals do.
_ALIGNMENT = 64
_MAX_OVERLAP_WORK = 100_000


def byte_span(spec: TensorSpec) -> int:
    return spec.span * _torch.itemsize(spec.dtype)


def contiguous(spec: TensorSpec) -> TensorSpec:
    sizes = [max(size, 1) for size in spec.shape]
    strides = (math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return dataclasses.replace(spec, stride=tuple(strides))


def dense_like(spec: TensorSpec) -> TensorSpec:
    """The layout of a clone."""
    shadow = torch.empty_strided(spec.shape, spec.stride, device="meta")
    return dataclasses.replace(spec, stride=torch.empty_like(shadow).stride())


def storage_id(tensor: torch.Tensor) -> int:
    return _torch.id_of_storage(_torch.storage_of(tensor))


def pack(inputs: Sequence[Any]) -> tuple[list[torch.Tensor], tuple[Any, ...]]:
    """The stretches of storage that the tensors reach, as bytes, and where each value lies.

    A field is often one slice of a long history, so whole storages would be far too much.
    """
    layout = [
        (TensorSpec.of(value), None, 0) if isinstance(value, torch.Tensor) else value
        for value in inputs
    ]
    stretches: list[torch.Tensor] = []
    for positions, start, stop in _stretches(inputs):
        first = inputs[positions[0]]
        for position in positions:
            tensor = inputs[position]
            offset = tensor.storage_offset() - start // tensor.element_size()
            layout[position] = (TensorSpec.of(tensor), len(stretches), offset)
        stretch = torch.empty(0, dtype=torch.uint8, device=first.device)
        stretches.append(stretch.set_(_torch.storage_of(first), start, (stop - start,), (1,)))
    return stretches, tuple(layout)


def unpack(
    stretches: Sequence[torch.Tensor], layout: Sequence[Any], device: torch.device
) -> list[Any]:
    """New tensors with the packed ones' values, strides, alignment and overlap."""
    storages: dict[int, Any] = {}

    def rebuilt(spec: TensorSpec, stretch: int | None, offset: int) -> torch.Tensor:
        where = place(spec.device, device)
        if stretch is None:
            return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=where)
        if stretch not in storages:
            storages[stretch] = _torch.storage_of(stretches[stretch].to(where, copy=True))
        empty = torch.empty(0, dtype=spec.dtype, device=where)
        return empty.set_(storages[stretch], offset, spec.shape, spec.stride)

    return [rebuilt(*item) if isinstance(item, tuple) else item for item in layout]


def device_of(inputs: Sequence[Any]) -> torch.device:
    """Where a call runs: on the GPU of its first tensor that has one."""
    gpus = (value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda)
    return next(gpus, torch.device("cpu"))


def copy_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Faithful copies of the tensors. Numbers pass through."""
    return unpack(*pack(inputs), device_of(inputs))


def restrided(tensor: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == stride:
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def _stretches(inputs: Sequence[Any]) -> list[tuple[list[int], int, int]]:
    """Groups of tensors whose bytes touch, each with the range of its storage that it covers."""
    ranges = []
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            start = int(tensor.storage_offset()) * tensor.element_size()
            stop = start + byte_span(TensorSpec.of(tensor))
            ranges.append((storage_id(tensor), start - start % _ALIGNMENT, stop, position))
    stretches: list[tuple[list[int], int, int]] = []
    previous_storage = None
    for storage, start, stop, position in sorted(ranges):
        if storage == previous_storage and start < stretches[-1][2]:
            positions, first, last = stretches.pop()
            stretches.append(([*positions, position], first, max(last, stop)))
        else:
            stretches.append(([position], start, stop))
        previous_storage = storage
    return stretches


def overlaps_itself(spec: TensorSpec) -> bool:
    """False only if no two elements can share an address."""
    reach = 1
    for step, size in sorted(zip(spec.stride, spec.shape, strict=True)):
        if size > 1:
            if step < reach:
                return spec.numel > 0
            reach += (size - 1) * step
    return False


def may_overlap(first: TensorSpec, second: TensorSpec, distance: int) -> bool:
    """Whether two tensors share a byte when the second starts `distance` bytes after the first.

    It is exact for interleaved views, such as two components of one field.
    """

    class Placed:
        def __init__(self, spec: TensorSpec, address: int) -> None:
            size = _torch.itemsize(spec.dtype)
            # NumPy only does arithmetic on the address here, and never reads it.
            self.__array_interface__ = {
                "version": 3,
                "data": (address, True),
                "typestr": f"|V{size}",
                "shape": spec.shape,
                "strides": tuple(step * size for step in spec.stride),
            }

    origin = _ALIGNMENT + abs(distance)
    arrays = np.asarray(Placed(first, origin)), np.asarray(Placed(second, origin + distance))
    return np.may_share_memory(*arrays, max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]
