"""Stores a call's inputs in little space, so that it can be raced later or on another machine.

Layouts are kept exactly, small tensors whole, and large tensors as samples on a coarse grid.
Tensors of one shape are sampled at the same points, and short axes stay whole. So what holds at
every point, such as a positive pressure, also holds in the inputs that are made from the samples.
"""

from __future__ import annotations

import ctypes
import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse import _torch
from autofuse._graph import codec, effects, settings
from autofuse._graph.analysis import checked_inputs
from autofuse._graph.graph import Graph, TensorSpec
from autofuse._graph.memory import overlaps_itself, pack, unpack
from autofuse._threads import is_only_thread

#: A tensor with more elements is cut down to about this many.
MAX_ELEMENTS = 4096
_SHORT_AXIS = 32
#: The most bytes of inputs that cannot be sampled, such as indices.
MAX_WHOLE_BYTES = 256 << 20
#: A SavedCall keeps all of its inputs whole if together they are no larger than this.
_SMALL_BYTES = 1 << 20


@dataclass(frozen=True)
class Samples:
    #: Plain JSON: the "layout", the storages' sizes in bytes ("stretches"), and the "shapes".
    description: dict[str, Any]
    #: The samples' elements, in order, compressed.
    data: bytes

    @staticmethod
    def of(inputs: Sequence[Any], whole: Collection[int], compresses: bool = True) -> Samples:
        """The inputs at the positions in `whole` keep every value."""
        storages, layout = pack(inputs)
        shapes: list[list[int] | None] = []
        chunks = []
        for position, value in enumerate(inputs):
            if not isinstance(value, torch.Tensor) or not value.numel():
                shapes.append(None)
                continue
            sample = _each_element_once(value)
            if position not in whole:
                sample = _resampled(sample, _coarse(sample.shape))
            shapes.append(list(sample.shape))
            flat = torch.empty(sample.numel(), dtype=sample.dtype, device="cpu")
            flat.view(sample.shape).copy_(sample)
            # Not `.numpy()`, because an older torch does not work with NumPy 2.
            chunks.append(ctypes.string_at(flat.data_ptr(), _torch.nbytes(flat)))
        description = {
            "layout": codec.encode(layout),
            "stretches": [storage.numel() for storage in storages],
            "shapes": shapes,
        }
        return Samples(description, zlib.compress(b"".join(chunks), int(compresses)))

    def is_whole(self, inputs: Sequence[Any]) -> bool:
        """Whether `inputs`, as made from these samples, hold all of the real values."""
        pairs = zip(inputs, self.description["shapes"], strict=True)
        return all(
            shape in (None, list(_each_element_once(x).shape)) for x, shape in pairs if shape
        )

    def inputs(self, device: torch.device) -> list[Any]:
        """Full-size inputs with the original layout, filled from the samples."""
        zero = torch.zeros(1, dtype=torch.uint8, device="cpu")
        storages = [zero.expand(size) for size in self.description["stretches"]]
        inputs = unpack(storages, codec.decode(self.description["layout"]), device)
        data, start, pairs = zlib.decompress(self.data), 0, []
        for value, shape in zip(inputs, self.description["shapes"], strict=True):
            if shape is not None:
                stop = start + math.prod(shape) * value.element_size()
                sample = torch.frombuffer(bytearray(data[start:stop]), dtype=torch.uint8)
                pairs.append((_each_element_once(value), sample.view(value.dtype).view(shape)))
                start = stop
        # Whole tensors last, since they may share memory with sampled ones.
        for target, sample in sorted(pairs, key=lambda pair: pair[0].shape == pair[1].shape):
            target.copy_(_resampled(sample.to(target.device), target.shape))
        return inputs


@dataclass(frozen=True)
class SavedCall:
    """What a later race needs to know of a call, without holding on to the user's tensors."""

    samples: Samples
    is_whole: bool
    settings: dict[str, Any]
    threads: int

    @staticmethod
    def of(graph: Graph, inputs: Sequence[Any]) -> SavedCall | None:
        """None if the inputs that cannot be sampled are too large."""
        everything = set(range(len(inputs)))
        is_whole = bytes_of(inputs, everything) <= _SMALL_BYTES
        whole = everything if is_whole else checked_inputs(graph)
        if bytes_of(inputs, whole) > MAX_WHOLE_BYTES:
            return None
        samples = Samples.of(inputs, whole, compresses=False)
        return SavedCall(samples, is_whole, settings.current(), torch.get_num_threads())

    def suits_this_process(self, graph: Graph) -> bool:
        """Whether torch still has the call's settings, and no other thread would notice a run."""
        is_same = (self.settings, self.threads) == (settings.current(), torch.get_num_threads())
        return is_same and (is_only_thread() or not effects.has_draws(graph))


def bytes_of(inputs: Sequence[Any], positions: Collection[int]) -> int:
    tensors = (inputs[i] for i in positions if isinstance(inputs[i], torch.Tensor))
    return sum(_torch.nbytes(_each_element_once(tensor)) for tensor in tensors)


def _each_element_once(tensor: torch.Tensor) -> torch.Tensor:
    """A view without the repeats of a broadcast or overlapping tensor."""
    for axis, step in enumerate(tensor.stride()):
        if step == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    spec = TensorSpec.of(tensor)
    return tensor.as_strided((spec.span,), (1,)) if overlaps_itself(spec) else tensor


def _coarse(shape: Sequence[int]) -> list[int]:
    sizes = list(shape)
    while math.prod(sizes) > MAX_ELEMENTS:
        long = [axis for axis, size in enumerate(shape) if size > _SHORT_AXIS and sizes[axis] > 2]
        axis = max(long or range(len(sizes)), key=sizes.__getitem__)
        sizes[axis] = (sizes[axis] + 1) // 2
    return sizes


def _resampled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Nearest-neighbour resampling, for any dtype and any number of axes."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            nearest = (2 * torch.arange(new, device=tensor.device) + 1) * old // (2 * new)
            tensor = tensor.index_select(axis, nearest)
    return tensor
