"""Where tensors lie in memory: faithful copies, and overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autofuse._graph.graph import TensorSpec

# Copies start at the same offset within a block of this many bytes as their originals do.
_ALIGNMENT = 64
_MAX_OVERLAP_WORK = 100_000


def byte_span(spec: TensorSpec) -> int:
    return spec.span * spec.dtype.itemsize


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def copy_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Copies with the originals' strides, alignment and overlap. Other values pass through.

    Only the stretches of storage that the tensors reach are copied, since a field is often one
    slice of a long history.
    """
    copies = list(inputs)
    for positions, start, stop in _stretches(inputs):
        first = inputs[positions[0]]
        original = torch.empty(0, dtype=torch.uint8, device=first.device)
        original.set_(first.untyped_storage(), start, (stop - start,))
        storage = original.clone().untyped_storage()
        for position in positions:
            tensor = inputs[position]
            offset = tensor.storage_offset() - start // tensor.element_size()
            copies[position] = tensor.new_empty(0).set_(
                storage, offset, tensor.shape, tensor.stride()
            )
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, torch.Tensor) and tensor.numel() == 0:
            copies[position] = tensor.new_empty_strided(tensor.shape, tensor.stride())
    return copies


def _stretches(inputs: Sequence[Any]) -> list[tuple[list[int], int, int]]:
    """Groups of tensors whose bytes touch, each with the range of its storage that it covers."""
    ranges = []
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            start = tensor.storage_offset() * tensor.element_size()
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
            size = spec.dtype.itemsize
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
