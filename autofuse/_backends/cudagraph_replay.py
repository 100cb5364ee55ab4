"""Captures a Runner's launches as a CUDA graph, and replays that graph for later calls.

A CUDA graph works on fixed addresses. So each input is either copied into a static buffer before
a replay, or is "pinned": read in place, which works only while the caller passes the same address.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends import attention_rng
from autofuse._backends.protocol import Job, Runner
from autofuse._collector import collector_paused
from autofuse._graph import effects
from autofuse._graph.memory import storage_id
from autofuse._threads import is_only_thread

#: A capture takes as long as hundreds of calls, so their number is limited.
MOST_CAPTURES = 16
#: An input is pinned once it has kept its address for this many calls, as a parameter does.
CALLS_OBSERVED = 4
#: Up to this many copyable inputs are never pinned, because one launch copies them all.
FEW_INPUTS = 8


class CapturePolicy:
    """Decides when to capture, and which inputs to pin. Any that is not `copyable` is pinned."""

    def __init__(self, inputs: Sequence[int], copyable: Collection[int]) -> None:
        self._large = [index for index in inputs if index not in copyable]
        self._inputs = inputs if len(copyable) > FEW_INPUTS else self._large
        self._captures = self._calls = 0
        self._pinned: list[int] = []
        self._addresses: list[int] = []
        #: The inputs' addresses in the latest calls, while a new capture is being considered.
        self._seen: list[list[int]] = []

    def fits(self, addresses: list[int]) -> bool:
        """Whether the pinned inputs are where they were during the capture."""
        return [addresses[index] for index in self._pinned] == self._addresses

    def inputs_to_pin(self, addresses: list[int]) -> list[int] | None:
        """The inputs to pin if this call should make a new capture, or else None.

        There is no capture while another thread runs, since its CUDA calls could then raise.
        """
        if not self._captures:
            if not is_only_thread():
                return None
            self._seen = [addresses]
            return self._pin(self._large, addresses)
        self._calls += 1
        # Addresses may become stable only later, so look again after 16, 32, 64, ... calls.
        is_due = self._calls >= 4 * CALLS_OBSERVED and self._calls.bit_count() == 1
        if self._captures == MOST_CAPTURES or (not (self._seen or is_due) and self.fits(addresses)):
            return None
        self._seen.append(addresses)
        if len(self._seen) < CALLS_OBSERVED:
            return None
        seen, self._seen = self._seen, []
        stable = [i for i in self._inputs if all(call[i] == addresses[i] for call in seen)]
        if not set(stable).issuperset(self._large) or not is_only_thread():
            return None
        if self.fits(addresses) and set(self._pinned).issuperset(stable):
            return None
        is_last = self._captures == MOST_CAPTURES - 1  # the last one must fit as many as it can
        return self._pin(self._large if is_last else stable, addresses)

    def _pin(self, pinned: list[int], addresses: list[int]) -> list[int]:
        self._captures += 1
        self._pinned, self._addresses = pinned, [addresses[index] for index in pinned]
        return pinned


class SharedOutputs:
    """Outputs that are returned without a copy. A replay would overwrite them while in use."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._storages = [storage_id(tensor) for tensor in tensors]
        self._holders_when_unused = self._holders()

    def _holders(self) -> list[int]:
        return list(map(_torch.storage_holders, self._storages))

    def are_in_use(self) -> bool:
        return self._holders() != self._holders_when_unused

    def aliases(self) -> list[torch.Tensor]:
        return [tensor.data for tensor in self._tensors]


class _BatchedCopy:
    """Copies the tensors at some positions of one list to another, in one launch for each dtype."""

    def __init__(self, positions: Collection[int], like: Any) -> None:
        self._batches: dict[torch.dtype, list[int]] = {}
        for position in positions:
            self._batches.setdefault(like[position].dtype, []).append(position)

    def __call__(self, targets: Any, sources: Any) -> None:
        for batch in self._batches.values():
            if len(batch) == 1:
                targets[batch[0]].copy_(sources[batch[0]])
            else:
                torch._foreach_copy_([targets[i] for i in batch], [sources[i] for i in batch])


@dataclasses.dataclass(frozen=True)
class _Capture:
    graph: Any
    results: Sequence[torch.Tensor]
    allocators: Sequence[Callable[[], torch.Tensor]]
    saved: SharedOutputs
    copy_in: _BatchedCopy
    copy_out: _BatchedCopy
    copy_back: _BatchedCopy
    written_in_place: list[int]


class Replay:
    """A Runner that replays a CUDA graph, and calls the inner `runner` whenever it cannot.

    Outputs are copied out, so a later call cannot change them. With `shares_saved`, the outputs
    that are saved for a backward pass are not copied, and there is no replay while they are in use.
    """

    def __init__(
        self, runner: Runner, job: Job, copyable: Collection[int], shares_saved: bool
    ) -> None:
        self._runner, self._graph, self._device = runner, job.graph, job.device
        self._copied_out = len(job.graph.outputs) - job.graph.saved_outputs * shares_saved
        self._buffers = {
            i: each.new_empty_strided(each.shape, each.stride())
            for i, each in enumerate(job.inputs)
            if i in copyable
        }
        self._rng_inputs = attention_rng.InputStates(job.graph, job.device)
        self._rng_outputs = attention_rng.OutputStates(job.graph, job.device)
        on_gpu = [i for i in range(len(job.inputs)) if i not in self._rng_inputs.buffers]
        self._lock, self._policy = threading.Lock(), CapturePolicy(on_gpu, copyable)
        self._stream = torch.cuda.current_stream(job.device)
        self._current_device = _torch.current_device_getter()
        self._current_stream = _torch.current_stream_getter()
        self._side = torch.cuda.Stream(job.device)
        self._capture: _Capture | None = None

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self._current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self(*inputs)
        if not torch.cuda.is_current_stream_capturing():  # the user's capture needs the launches
            with self._lock:
                if capture := self._capture_for(inputs):
                    return self._replay(capture, inputs)
        return self._runner(*inputs)

    def _replay(self, capture: _Capture, inputs: Sequence[Any]) -> list[torch.Tensor]:
        results = [allocate() for allocate in capture.allocators]
        capture.copy_in(self._buffers, inputs)
        if self._rng_inputs.buffers:
            self._rng_inputs.send(inputs)
        generator = self._rng_outputs.state() if self._rng_outputs.positions else None
        capture.graph.replay()
        capture.copy_out(results, capture.results)
        capture.copy_back(inputs, self._buffers)
        if capture.written_in_place:
            _torch.version_bumper()([inputs[index] for index in capture.written_in_place])
        results += capture.saved.aliases()
        if generator:
            self._rng_outputs.put_on_cpu(results, generator)
        return results

    def _capture_for(self, inputs: Sequence[Any]) -> _Capture | None:
        if self._current_stream(self._device.index) != self._stream.cuda_stream:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._stream)  # the last call may stable be using the buffers
            self._stream = stream
        addresses = list(map(torch.Tensor.data_ptr, inputs))
        if (pinned := self._policy.inputs_to_pin(addresses)) is not None:
            self._capture = None  # free the old graph first, and never use it if the capture fails
            self._capture = self._new_capture(inputs, pinned)
        capture = self._capture
        if capture and self._policy.fits(addresses) and not capture.saved.are_in_use():
            return capture
        return None

    def _new_capture(self, inputs: Sequence[Any], pinned: list[int]) -> _Capture:
        written = self._graph.written_inputs
        # The capture runs outside inference mode, and so cannot write to an inference tensor.
        copied = [
            i
            for i in self._buffers
            if i not in pinned or (i in written and inputs[i].is_inference())
        ]
        graph = torch.cuda.CUDAGraph()
        _BatchedCopy(self._buffers, inputs)(self._buffers, inputs)
        self._side.wait_stream(self._stream)
        with _torch.tuning_state(), torch.cuda.stream(self._side):
            with (
                effects.generators_kept(self._graph, self._device),
                self._rng_outputs.calibrating() as made,
            ):
                # Warm up, so that libraries make their plans. This writes only to the buffers.
                made += self._runner(*(self._buffers.get(i, x) for i, x in enumerate(inputs)))
            made.clear()
            fixed = {i: self._buffers[i] for i in copied} | self._rng_inputs.buffers
            arguments = [fixed.get(i, each) for i, each in enumerate(inputs)]
            with (
                collector_paused(),  # freeing another CUDA graph would invalidate the capture
                torch.cuda.graph(graph, stream=self._side, capture_error_mode="thread_local"),
            ):
                outputs = self._runner(*arguments)
        self._stream.wait_stream(self._side)
        return _Capture(
            graph,
            results=outputs[: self._copied_out],
            allocators=[
                _torch.allocator(each.shape, each.stride(), each.dtype, self._device)
                for each in outputs[: self._copied_out]
            ],
            saved=SharedOutputs(outputs[self._copied_out :]),
            copy_in=_BatchedCopy(copied, inputs),
            copy_out=_BatchedCopy(range(self._copied_out), outputs),
            copy_back=_BatchedCopy([index for index in written if index in copied], inputs),
            written_in_place=[index for index in written if index not in copied],
        )
