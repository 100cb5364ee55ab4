"""A Graph as a function, so that it can be dispatched, raced and cached like any other."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch

from autofuse._capture.binding import Binding
from autofuse._capture.refusal import Refusal
from autofuse._capture.scalars import ScalarProgram
from autofuse._graph import codec
from autofuse._graph.graph import Graph, TensorSpec
from autofuse._graph.replay import replay_with_strides


class Ready:
    """It takes the Graph's inputs, tensors first, and returns the tuple of its outputs."""

    def __init__(self, name: str, graph: Graph, device: torch.device) -> None:
        self.__name__ = name
        self._graph = graph
        self._run = replay_with_strides(graph, device)
        self.digest = hashlib.sha256(json.dumps(codec.encode_graph(graph)).encode()).hexdigest()

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return self._run(*inputs)

    def captured(self, tensors: list[torch.Tensor]) -> tuple[Graph, Binding]:
        """What tracing a call would give."""
        graph = self._graph
        if [spec for spec in graph.inputs if spec] != list(map(TensorSpec.of, tensors)):
            raise Refusal("its tensors are not laid out as they were when it was traced")
        positions = range(len(graph.outputs))
        return graph, Binding(
            scalars=ScalarProgram(inputs=list(range(graph.inputs.count(None)))),
            draws=(),
            tensors=tuple(("output", position, ()) for position in positions),
            result=("tuple", tuple(("tensor", position) for position in positions)),
        )
