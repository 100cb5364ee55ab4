"""Describe what a traced call returned, so that later calls can return the same structure."""

from __future__ import annotations

from typing import Any

import torch

from autofuse._capture.purify import Buffer
from autofuse._capture.rebuild import StandIns
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import Refusal
from autofuse._capture.scalars import Proxy
from autofuse._capture.survey import Survey
from autofuse._graph import codec
from autofuse._graph.graph import Node


class ResultReader:
    def __init__(self, survey: Survey, stand_ins: StandIns) -> None:
        #: The new allocations that the result refers to: the Graph's outputs.
        self.outputs: list[Buffer] = []
        self.tensors: list[tuple[str, int, tuple[Node, ...]]] = []
        self._positions: dict[int, int] = {}
        self._objects = {
            id(stand_ins.containers.get(index, value)): index
            for index, value in enumerate(survey.objects.values)
        }
        self._new_containers: set[int] = set()

    def template(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is Proxy:
            return ("value", value.index)
        if isinstance(value, torch.Tensor):
            return ("tensor", self._tensor(value))
        if id(value) in self._objects:
            return ("object", self._objects[id(value)])
        if kind in (list, dict):
            if id(value) in self._new_containers:
                raise Refusal("it returns the same list or dict twice")
            self._new_containers.add(id(value))
        if kind is dict:
            return ("dict", self._templates(value), self._templates(value.values()))
        if kind in (tuple, list):
            return (kind.__name__, self._templates(value))
        if id(kind) in self._objects:
            return ("namedtuple", self._objects[id(kind)], self._templates(value))
        if kind is torch.Size or kind.__module__ == "torch.return_types":
            return ("torch", kind.__name__, self._templates(value))
        if kind is torch.device and value.index is not None:
            raise Refusal("it returns a device")
        try:
            codec.encode(value)
        except codec.NotPlain:
            raise Refusal(f"it returns a {kind.__name__}") from None
        return ("constant", value)

    def _templates(self, values: Any) -> tuple[Any, ...]:
        return tuple(map(self.template, values))

    def _tensor(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = len(self.tensors)
            view = Recorder.view(tensor)
            if view.buffer.input is not None:
                self.tensors.append(("input", view.buffer.input, view.chain))
            else:
                if view.buffer not in self.outputs:
                    self.outputs.append(view.buffer)
                self.tensors.append(("output", self.outputs.index(view.buffer), view.chain))
        return self._positions[id(tensor)]
