"""Wraps another backend, to replay a call of many small launches as one CUDA graph.

This module decides which Graphs qualify. `cudagraph_replay.py` captures and replays them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from autofuse._backends import attention_rng, stencil
from autofuse._backends.cudagraph_replay import Replay
from autofuse._backends.protocol import Artifact, Backend, Job, Runner, Unavailable
from autofuse._graph.graph import Graph, Ref
from autofuse._graph.memory import byte_span, overlaps_itself
from autofuse._graph.operators import is_view

#: Copying in, replaying and copying out are three launches themselves.
FEWEST_LAUNCHES = 4
#: The most bytes to copy in, and to copy out. More would cost more time than the launches do.
MOST_BYTES = 16 << 20
#: A long Graph saves more launches, so it may copy out MOST_BYTES more for each this many nodes.
_LONG_GRAPH = 256


@dataclasses.dataclass(frozen=True)
class CudaGraph:
    inner: Backend
    #: Whether the inner backend runs the tape, and not the pure nodes.
    on_tape: bool = False

    def build(self, job: Job) -> Iterator[Artifact]:
        self._check(job)
        artifact = next(iter(self.inner.build(job)))
        details = artifact.details
        if details.get("host", {}).get("runs_natively"):
            raise Unavailable("the stencil fuser already runs this loop as CUDA graphs")
        if "kernels" in details:
            _require_launches(details["kernels"] + len(details["aten_calls"]))
        yield artifact

    def load(self, job: Job, artifact: Artifact) -> Runner:
        self._check(job)
        shares_saved = _bytes(job.graph, job.graph.outputs) > MOST_BYTES
        return Replay(
            self.inner.load(job, artifact), job, _copyable_inputs(job.graph), shares_saved
        )

    def _check(self, job: Job) -> None:
        graph = job.graph
        if job.device.type != "cuda" or torch.version.hip:
            raise Unavailable("CUDA graphs need an NVIDIA GPU")
        if not hasattr(torch, "_foreach_copy_"):
            raise Unavailable("this torch is too old: it needs torch 2.1 or later")
        forms = [
            (graph.nodes, graph.results),
            *[(graph.tape.nodes, graph.tape.outputs)] * self.on_tape,
        ]
        if None in graph.inputs or any(
            attention_rng.has_others_on_cpu(graph.inputs, *f) for f in forms
        ):
            raise Unavailable("the call takes a changing number, or has a value on the CPU")
        results = graph.outputs[: len(graph.outputs) - graph.saved_outputs]
        writes_fit = set(graph.written_inputs) <= set(_copyable_inputs(graph))
        room = MOST_BYTES * (1 + len(graph.nodes) // _LONG_GRAPH)
        if _bytes(graph, results) > room or not writes_fit:
            raise Unavailable("its results are too large to copy")
        _require_launches(sum(not is_view(node.op) for node in graph.nodes))


def _require_launches(count: int) -> None:
    if count < FEWEST_LAUNCHES:
        raise Unavailable("the call has few launches already")


def _bytes(graph: Graph, refs: Sequence[Ref]) -> int:
    return sum(byte_span(graph.spec(ref)) for ref in refs)


def _copyable_inputs(graph: Graph) -> list[int]:
    """The inputs that get static buffers: written ones, then the smallest, up to MOST_BYTES."""
    specs = {
        i: spec
        for i, spec in enumerate(graph.inputs)
        if spec and spec.device == "cuda" and not overlaps_itself(spec)
    }
    written, copied, room = graph.written_inputs, [], MOST_BYTES
    for index in sorted(specs, key=lambda i: (i not in written, byte_span(specs[i]))):
        if (room := room - byte_span(specs[index])) >= 0:
            copied.append(index)
    return copied


STENCIL = CudaGraph(stencil.BACKEND)
