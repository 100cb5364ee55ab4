"""A call of many small launches, replayed as one CUDA graph."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autofuse._backends import stencil
from autofuse._backends.protocol import Artifact, Backend, Job, Runner, Unavailable
from autofuse._graph.memory import byte_span, overlaps_itself

#: Copying in, replaying and copying out are three launches themselves.
FEWEST_LAUNCHES = 4
#: Of inputs and outputs. Beyond it the copies cost more than launches, and so does the memory.
MOST_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class CudaGraph:
    inner: Backend

    def build(self, job: Job) -> Iterator[Artifact]:
        graph = job.graph
        if job.device.type != "cuda":
            raise Unavailable("CUDA graphs need a GPU")
        if not hasattr(torch, "_foreach_copy_"):
            raise Unavailable("this torch is too old: it needs torch 2.1 or later")
        specs = [*graph.inputs, *(node.spec for node in graph.nodes)]
        if graph.writes or any(s is None or getattr(s, "device", "cuda") != "cuda" for s in specs):
            raise Unavailable("the call writes to an argument, or takes a changing or CPU value")
        moved = [spec for spec in (*graph.inputs, *map(graph.spec, graph.outputs)) if spec]
        if sum(map(byte_span, moved)) > MOST_BYTES or any(map(overlaps_itself, moved)):
            raise Unavailable("its tensors are too large to copy, or are broadcast views")
        artifact = next(iter(self.inner.build(job)))
        if artifact.details["kernels"] + len(artifact.details["aten_calls"]) < FEWEST_LAUNCHES:
            raise Unavailable("the call has few launches already")
        yield artifact

    def load(self, job: Job, artifact: Artifact) -> Runner:
        return _Replay(self.inner.load(job, artifact), job)


class _Replay:
    """The graph owns fixed buffers. Outputs are copied out, so a later call cannot change them."""

    def __init__(self, runner: Runner, job: Job) -> None:
        self._runner, self._device = runner, job.device
        self._lock = threading.Lock()
        self._inputs = [_like(tensor).copy_(tensor) for tensor in job.inputs]
        self._stream = torch.cuda.current_stream(job.device)
        self._graph = torch.cuda.CUDAGraph()
        side = torch.cuda.Stream(job.device)
        side.wait_stream(self._stream)
        with torch.cuda.device(job.device):
            with torch.cuda.stream(side):
                runner(*self._inputs)  # libraries make their plans on the first call
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self._outputs = runner(*self._inputs)

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if torch.cuda.is_current_stream_capturing():  # the user's own graph takes the launches
            return self._runner(*inputs)
        with self._lock:
            stream = torch.cuda.current_stream(self._device)
            if stream != self._stream:  # the last call may still be using the buffers
                stream.wait_stream(self._stream)
                self._stream = stream
            if inputs:
                torch._foreach_copy_(self._inputs, inputs)
            self._graph.replay()
            return [_like(output).copy_(output) for output in self._outputs]


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


STENCIL = CudaGraph(stencil.BACKEND)
