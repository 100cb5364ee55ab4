"""Memory layouts: copies that keep strides, alignment and aliasing, and tests for overlap."""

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
    """The blocks of storage that the tensors cover, as byte tensors, and a layout for `unpack`.

    The layout has (spec, block's index, offset) for a tensor, and any other value as it is. Whole
    storages would be too large, since a field is often one slice of a long history.
    """
    layout = [
        (TensorSpec.of(value), None, 0) if isinstance(value, torch.Tensor) else value
        for value in inputs
    ]
    blocks: list[torch.Tensor] = []
    for positions, start, stop in _storage_ranges(inputs):
        first = inputs[positions[0]]
        for position in positions:
            tensor = inputs[position]
            offset = tensor.storage_offset() - start // tensor.element_size()
            layout[position] = (TensorSpec.of(tensor), len(blocks), offset)
        block = torch.empty(0, dtype=torch.uint8, device=first.device)
        blocks.append(block.set_(_torch.storage_of(first), start, (stop - start,), (1,)))
    return blocks, tuple(layout)


def unpack(
    blocks: Sequence[torch.Tensor], layout: Sequence[Any], device: torch.device
) -> list[Any]:
    """New tensors with the packed ones' values, strides, alignment and overlap."""
    storages: dict[int, Any] = {}

    def rebuilt(spec: TensorSpec, block: int | None, offset: int) -> torch.Tensor:
        where = place(spec.device, device)
        if block is None:
            return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=where)
        if block not in storages:
            storages[block] = _torch.storage_of(blocks[block].to(where, copy=True))
        empty = torch.empty(0, dtype=spec.dtype, device=where)
        return empty.set_(storages[block], offset, spec.shape, spec.stride)

    return [rebuilt(*item) if isinstance(item, tuple) else item for item in layout]


def device_of(inputs: Sequence[Any]) -> torch.device:
    """Where a call runs: on the GPU of its first tensor that has one."""
    gpus = (value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda)
    return next(gpus, torch.device("cpu"))


def copy_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Copies of the tensors, with the same strides, alignment and overlap. Numbers pass through."""
    return unpack(*pack(inputs), device_of(inputs))


def restrided(tensor: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == stride:
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def _storage_ranges(inputs: Sequence[Any]) -> list[tuple[list[int], int, int]]:
    """Group the tensors whose bytes overlap. Each group has their positions and its byte range."""
    ranges = []
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            start = int(tensor.storage_offset()) * tensor.element_size()
            stop = start + byte_span(TensorSpec.of(tensor))
            ranges.append((storage_id(tensor), start - start % _ALIGNMENT, stop, position))
    blocks: list[tuple[list[int], int, int]] = []
    previous_storage = None
    for storage, start, stop, position in sorted(ranges):
        if storage == previous_storage and start < blocks[-1][2]:
            positions, first, last = blocks.pop()
            blocks.append(([*positions, position], first, max(last, stop)))
        else:
            blocks.append(([position], start, stop))
        previous_storage = storage
    return blocks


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


def shares_memory(first: Any, second: Any) -> bool:
    """Whether the address ranges of two tensors or NumPy arrays intersect."""
    (low, high), (other_low, other_high) = _addresses(first), _addresses(second)
    return low < other_high and other_low < high


def _addresses(value: Any) -> tuple[int, int]:
    strides: Sequence[int]
    if type(value) is np.ndarray:
        start, size, strides = value.__array_interface__["data"][0], value.itemsize, value.strides
    else:
        value = _torch.memory_of(value)
        start, size = value.data_ptr(), value.element_size()
        strides = [step * size for step in value.stride()]
    reach = [(count - 1) * step for count, step in zip(value.shape, strides, strict=True)]
    return start + sum(r for r in reach if r < 0), start + sum(r for r in reach if r > 0) + size


def tensors_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors on one device share a byte."""
    first, second = _torch.memory_of(first), _torch.memory_of(second)
    if not (first.numel() and second.numel() and shares_memory(first, second)):
        return False
    distance = second.data_ptr() - first.data_ptr()
    return may_overlap(TensorSpec.of(first), TensorSpec.of(second), distance)
