"""Records a runner's launches as a CUDA graph, and replays them for the calls that fit."""

from __future__ import annotations

import dataclasses
import gc
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends import seeds
from autofuse._backends.protocol import Job, Runner
from autofuse._graph import effects
from autofuse._graph.memory import storage_id
from autofuse._threads import is_only_thread

#: Each takes as long as hundreds of calls, so inputs that keep moving must not cause them for ever.
MOST_RECORDINGS = 16
#: An input that keeps its address for this many calls, as a parameter does, is read where it lies.
CALLS_WATCHED = 4
#: Up to this many are always copied: some move on every step, and one launch copies them all.
FEW_INPUTS = 8


class Watch:
    """Decides when to record, and which inputs the recording pins to their addresses.

    The others are copied into fixed buffers, which is possible only for the `copyable` ones.
    """

    def __init__(self, inputs: Sequence[int], copyable: Collection[int]) -> None:
        self._large = [index for index in inputs if index not in copyable]
        self._inputs = inputs if len(copyable) > FEW_INPUTS else self._large
        self._recordings = self._calls = 0
        self._pinned: list[int] = []
        self._addresses: list[int] = []
        #: The addresses of the latest calls, while it is watching.
        self._seen: list[list[int]] = []

    def fits(self, addresses: list[int]) -> bool:
        return [addresses[index] for index in self._pinned] == self._addresses

    def to_record(self, addresses: list[int]) -> list[int] | None:
        """If it is time for a new recording, the inputs that it is to pin.

        Never beside another thread, which would raise if it drew on the GPU or waited for it.
        """
        if not self._recordings:
            if not is_only_thread():
                return None
            self._seen = [addresses]
            return self._pin(self._large, addresses)
        self._calls += 1
        # Inputs may settle late, as after a check on copies, so it looks again ever more rarely.
        is_due = self._calls >= 4 * CALLS_WATCHED and self._calls.bit_count() == 1
        if self._recordings == MOST_RECORDINGS or (
            not (self._seen or is_due) and self.fits(addresses)
        ):
            return None
        self._seen.append(addresses)
        if len(self._seen) < CALLS_WATCHED:
            return None
        seen, self._seen = self._seen, []
        still = [i for i in self._inputs if all(call[i] == addresses[i] for call in seen)]
        if not set(still).issuperset(self._large) or not is_only_thread():
            return None
        if self.fits(addresses) and set(self._pinned).issuperset(still):
            return None
        is_last = self._recordings == MOST_RECORDINGS - 1  # so it has to do for all later calls
        return self._pin(self._large if is_last else still, addresses)

    def _pin(self, pinned: list[int], addresses: list[int]) -> list[int]:
        self._recordings += 1
        self._pinned, self._addresses = pinned, [addresses[index] for index in pinned]
        return pinned


class Loan:
    """Tensors that are handed out without a copy, and whether all have come back."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._storages = [storage_id(tensor) for tensor in tensors]
        self._at_rest = self._holders()

    def _holders(self) -> list[int]:
        return list(map(_torch.storage_holders, self._storages))

    def is_out(self) -> bool:
        return self._holders() != self._at_rest

    def lend(self) -> list[torch.Tensor]:
        return [tensor.data for tensor in self._tensors]


class _Copier:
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
class _Recording:
    graph: Any
    results: Sequence[torch.Tensor]
    allocators: Sequence[Callable[[], torch.Tensor]]
    saved: Loan
    copy_in: _Copier
    copy_out: _Copier
    copy_back: _Copier
    written_in_place: list[int]


class Replay:
    """Results are copied out, so a later call cannot change them. With `lends`, what is saved for a
    backward pass is not. The runner itself serves while that is out, or a pinned input has moved.
    """

    def __init__(self, runner: Runner, job: Job, copyable: Collection[int], lends: bool) -> None:
        self._runner, self._graph, self._device = runner, job.graph, job.device
        self._copied_out = len(job.graph.outputs) - job.graph.saved_outputs * lends
        self._buffers = {
            i: each.new_empty_strided(each.shape, each.stride())
            for i, each in enumerate(job.inputs)
            if i in copyable
        }
        self._given = seeds.Given(job.graph, job.device)
        self._drawn = seeds.Drawn(job.graph, job.device)
        on_gpu = [i for i in range(len(job.inputs)) if i not in self._given.buffers]
        self._lock, self._watch = threading.Lock(), Watch(on_gpu, copyable)
        self._stream = torch.cuda.current_stream(job.device)
        self._current_device = _torch.current_device_getter()
        self._current_stream = _torch.current_stream_getter()
        self._side = torch.cuda.Stream(job.device)
        self._recording: _Recording | None = None

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self._current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self(*inputs)
        if not torch.cuda.is_current_stream_capturing():  # or the user's graph takes the launches
            with self._lock:
                if recording := self._recording_for(inputs):
                    return self._replay(recording, inputs)
        return self._runner(*inputs)

    def _replay(self, recording: _Recording, inputs: Sequence[Any]) -> list[torch.Tensor]:
        results = [allocate() for allocate in recording.allocators]
        recording.copy_in(self._buffers, inputs)
        if self._given.buffers:
            self._given.send(inputs)
        generator = self._drawn.state() if self._drawn.positions else None
        recording.graph.replay()
        recording.copy_out(results, recording.results)
        recording.copy_back(inputs, self._buffers)
        if recording.written_in_place:
            _torch.version_bumper()([inputs[index] for index in recording.written_in_place])
        results += recording.saved.lend()
        if generator:
            self._drawn.put_on_cpu(results, generator)
        return results

    def _recording_for(self, inputs: Sequence[Any]) -> _Recording | None:
        if self._current_stream(self._device.index) != self._stream.cuda_stream:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._stream)  # the last call may still be using the buffers
            self._stream = stream
        addresses = list(map(torch.Tensor.data_ptr, inputs))
        if (pinned := self._watch.to_record(addresses)) is not None:
            self._recording = None  # which frees its memory, and stays so if recording fails
            self._recording = self._record(inputs, pinned)
        recording = self._recording
        if recording and self._watch.fits(addresses) and not recording.saved.is_out():
            return recording
        return None

    def _record(self, inputs: Sequence[Any], pinned: list[int]) -> _Recording:
        written = self._graph.written_inputs
        # Recording is outside inference mode, and so cannot write to an inference tensor.
        copied = [
            i
            for i in self._buffers
            if i not in pinned or (i in written and inputs[i].is_inference())
        ]
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        _Copier(self._buffers, inputs)(self._buffers, inputs)
        self._side.wait_stream(self._stream)
        with _torch.tuning_state(), torch.cuda.stream(self._side):
            with effects.generators_kept(self._graph, self._device), self._drawn.learning() as made:
                # Libraries make their plans on the first call. It writes only to the buffers.
                made += self._runner(*(self._buffers.get(i, x) for i, x in enumerate(inputs)))
            made.clear()
            fixed = {i: self._buffers[i] for i in copied} | self._given.buffers
            arguments = [fixed.get(i, each) for i, each in enumerate(inputs)]
            gc.disable()  # freeing another graph would spoil the capture
            try:
                with torch.cuda.graph(graph, stream=self._side, capture_error_mode="thread_local"):
                    outputs = self._runner(*arguments)
            finally:
                if collecting:
                    gc.enable()
        self._stream.wait_stream(self._side)
        return _Recording(
            graph,
            results=outputs[: self._copied_out],
            allocators=[
                _torch.allocator(each.shape, each.stride(), each.dtype, self._device)
                for each in outputs[: self._copied_out]
            ],
            saved=Loan(outputs[self._copied_out :]),
            copy_in=_Copier(copied, inputs),
            copy_out=_Copier(range(self._copied_out), outputs),
            copy_back=_Copier([index for index in written if index in copied], inputs),
            written_in_place=[index for index in written if index not in copied],
        )
