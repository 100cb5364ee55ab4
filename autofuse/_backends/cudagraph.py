"""A call of many small launches, replayed as one CUDA graph."""

from __future__ import annotations

import dataclasses
import gc
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends import stencil
from autofuse._backends.protocol import Artifact, Backend, Job, Runner, Unavailable
from autofuse._graph import effects
from autofuse._graph.graph import GETITEM, Graph, Ref
from autofuse._graph.memory import byte_span, overlaps_itself, storage_id
from autofuse._graph.operators import is_view

#: Copying in, replaying and copying out are three launches themselves.
FEWEST_LAUNCHES = 4
#: Copied in, and copied out. Beyond it the copies cost more than launches, and so does the memory.
MOST_BYTES = 16 << 20
#: A graph may copy as much out again for every this many nodes, since it saves more launches.
_LONG_GRAPH = 256
#: Each takes as long as hundreds of calls, so inputs that keep moving must not cause them for ever.
MOST_RECORDINGS = 16


@dataclasses.dataclass(frozen=True)
class CudaGraph:
    inner: Backend
    #: Whether the inner backend runs the tape, and not the pure nodes.
    on_tape: bool = False

    def build(self, job: Job) -> Iterator[Artifact]:
        self._check(job)
        artifact = next(iter(self.inner.build(job)))
        details = artifact.details
        if "kernels" in details:
            _require_launches(details["kernels"] + len(details["aten_calls"]))
        yield artifact

    def load(self, job: Job, artifact: Artifact) -> Runner:
        self._check(job)
        return _Replay(self.inner.load(job, artifact), job)

    def _check(self, job: Job) -> None:
        graph = job.graph
        if job.device.type != "cuda":
            raise Unavailable("CUDA graphs need a GPU")
        if not hasattr(torch, "_foreach_copy_"):
            raise Unavailable("this torch is too old: it needs torch 2.1 or later")
        taped = [node for node in graph.tape.nodes if self.on_tape and node.op != GETITEM]
        specs = [*graph.inputs, *(node.spec for node in (*graph.nodes, *taped))]
        if any(spec is None or getattr(spec, "device", "cuda") != "cuda" for spec in specs):
            raise Unavailable("the call takes a changing number, or has a value on the CPU")
        results = graph.outputs[: len(graph.outputs) - graph.saved_outputs]
        writes_fit = set(graph.written_inputs) <= set(_copied_inputs(graph))
        room = MOST_BYTES * (1 + len(graph.nodes) // _LONG_GRAPH)
        if _bytes(graph, results) > room or not writes_fit:
            raise Unavailable("its results are too large to copy")
        _require_launches(sum(not is_view(node.op) for node in graph.nodes))


def _require_launches(count: int) -> None:
    if count < FEWEST_LAUNCHES:
        raise Unavailable("the call has few launches already")


def _bytes(graph: Graph, refs: Sequence[Ref]) -> int:
    return sum(byte_span(graph.spec(ref)) for ref in refs)


def _copied_inputs(graph: Graph) -> list[int]:
    """The written ones and then the smallest, while there is room."""
    specs = {i: spec for i, spec in enumerate(graph.inputs) if spec and not overlaps_itself(spec)}
    written, copied, room = graph.written_inputs, [], MOST_BYTES
    for index in sorted(specs, key=lambda i: (i not in written, byte_span(specs[i]))):
        if (room := room - byte_span(specs[index])) >= 0:
            copied.append(index)
    return copied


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
    """Copies some items of one list to another, in one launch for each dtype."""

    def __init__(self, graph: Graph, refs: dict[int, Ref]) -> None:
        self._batches: dict[torch.dtype, list[int]] = {}
        for position, ref in refs.items():
            self._batches.setdefault(graph.spec(ref).dtype, []).append(position)

    def __call__(self, targets: Any, sources: Any) -> None:
        for batch in self._batches.values():
            torch._foreach_copy_([targets[i] for i in batch], [sources[i] for i in batch])


@dataclasses.dataclass(frozen=True)
class _Recording:
    graph: Any
    addresses: list[int]
    results: Sequence[torch.Tensor]
    saved: Loan


class _Replay:
    """Small inputs are copied into fixed buffers, and large ones are read where they lie.

    Results are copied out, so a later call cannot change them. What is saved for a backward pass is
    only lent if it is large. The inner runner serves while that is out, or a large input has moved.
    """

    def __init__(self, runner: Runner, job: Job) -> None:
        graph = self._graph = job.graph
        self._runner, self._device = runner, job.device
        self._lock = threading.Lock()
        self._buffers = {index: _like(job.inputs[index]) for index in _copied_inputs(graph)}
        self._in_place = [i for i in range(len(graph.inputs)) if i not in self._buffers]
        lends = _bytes(graph, graph.outputs) > MOST_BYTES
        self._copied_out = len(graph.outputs) - graph.saved_outputs * lends
        self._copy_in = _Copier(graph, {index: Ref(index) for index in self._buffers})
        self._copy_back = _Copier(graph, {index: Ref(index) for index in graph.written_inputs})
        self._copy_out = _Copier(graph, dict(enumerate(graph.outputs[: self._copied_out])))
        self._stream, self._side = (
            torch.cuda.current_stream(job.device),
            torch.cuda.Stream(job.device),
        )
        self._recording: _Recording | None = None
        self._recordings = 0
        self._previous: list[int] | None = None
        if not self._in_place:
            self._record(job.inputs, [])

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if not torch.cuda.is_current_stream_capturing():  # or the user's graph takes the launches
            with self._lock:
                if recording := self._recording_for(inputs):
                    self._copy_in(self._buffers, inputs)
                    recording.graph.replay()
                    results = [_like(result) for result in recording.results]
                    self._copy_out(results, recording.results)
                    self._copy_back(inputs, self._buffers)
                    return results + recording.saved.lend()
        return self._runner(*inputs)

    def _recording_for(self, inputs: Sequence[Any]) -> _Recording | None:
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:  # the last call may still be using the buffers
            stream.wait_stream(self._stream)
            self._stream = stream
        addresses = [inputs[index].data_ptr() for index in self._in_place]
        has_settled, self._previous = self._previous in (None, addresses), addresses
        if self._recording and self._recording.addresses == addresses:
            return None if self._recording.saved.is_out() else self._recording
        if has_settled and self._recordings < MOST_RECORDINGS:
            return self._record(inputs, addresses)
        return None

    def _record(self, inputs: Sequence[Any], addresses: list[int]) -> _Recording:
        self._recording, self._recordings = None, self._recordings + 1
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        arguments = [self._buffers.get(index, value) for index, value in enumerate(inputs)]
        self._copy_in(self._buffers, inputs)
        self._side.wait_stream(self._stream)
        with _torch.tuning_state(), torch.cuda.device(self._device), torch.cuda.stream(self._side):
            with effects.generators_kept(self._graph, self._device):
                self._runner(*arguments)  # libraries make their plans on the first call
            gc.disable()  # freeing another graph would spoil the capture
            try:
                with torch.cuda.graph(graph, stream=self._side, capture_error_mode="thread_local"):
                    outputs = self._runner(*arguments)
            finally:
                if collecting:
                    gc.enable()
        self._stream.wait_stream(self._side)
        results, saved = outputs[: self._copied_out], outputs[self._copied_out :]
        self._recording = _Recording(graph, addresses, results, Loan(saved))
        return self._recording


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


STENCIL = CudaGraph(stencil.BACKEND)
