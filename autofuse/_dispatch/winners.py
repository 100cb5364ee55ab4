"""A race's result as a cache entry, and as a Route that serves calls."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import torch

from autofuse._backends import EAGER, REGISTRY, backend_at
from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._cache import keys, store
from autofuse._capture.binding import Binding
from autofuse._capture.survey import Survey
from autofuse._dispatch.plan import Hazards, Route
from autofuse._graph import codec, settings
from autofuse._graph.graph import Graph
from autofuse._graph.memory import device_of
from autofuse._graph.operators import base_name
from autofuse._report import Origin, Report, Trial


@dataclass(frozen=True)
class Winner:
    name: str
    graph: Graph
    binding: Binding
    artifact: Artifact
    trials: tuple[Trial, ...]
    #: The budget, if it cut the race short. A larger one then races again.
    exhausted_budget: float | None

    def publish(self, key: keys.Key, call: str) -> None:
        content = {
            "call": call,
            "winner": self.name,
            "trials": [
                {field: codec.encode(value) for field, value in dataclasses.asdict(trial).items()}
                for trial in self.trials
            ],
            "exhausted_budget": self.exhausted_budget,
            "binding": self.binding.to_json(),
        }
        parts = {
            "graph": json.dumps(codec.encode_graph(self.graph)).encode(),
            "details": json.dumps(self.artifact.details).encode(),
            "artifact": self.artifact.payload,
        }
        store.publish(key, keys.digest(self.binding.scalars.to_json())[:32], content, parts)

    @staticmethod
    def read(entry: store.Entry) -> Winner:
        content = entry.content
        return Winner(
            name=content["winner"],
            graph=codec.decode_graph(json.loads(entry.part("graph"))),
            binding=Binding.from_json(content["binding"]),
            artifact=Artifact(entry.part("artifact"), json.loads(entry.part("details"))),
            trials=tuple(
                Trial(**{field: codec.decode(value) for field, value in trial.items()})
                for trial in content["trials"]
            ),
            exhausted_budget=content["exhausted_budget"],
        )

    def report(self, source: Origin, call: str) -> Report:
        details = self.artifact.details
        generated: dict[str, Any] = {name: details.get(name) for name in ("code", "kernels")}
        left = tuple(details.get("aten_calls", ()))
        return Report(
            self.name, source, None, self.trials, **generated, aten_calls=left, _call=call
        )

    def route(self, runner: Runner | None, report: Report, tensor_count: int) -> Route:
        if runner is None:
            return Route(self.binding.scalars, report)
        uses_cudnn = any(base_name(node.op) == "convolution" for node in self.graph.nodes)
        return Route(
            self.binding.scalars,
            report,
            runner,
            self.binding,
            len(self.graph.outputs),
            Hazards.of(self.graph, tensor_count),
            settings.current() if uses_cudnn and self.graph.device == "cuda" else None,
        )


def job_for(graph: Graph, binding: Binding, survey: Survey, lossy: bool) -> Job:
    tensors = survey.tensors.values
    inputs = binding.graph_inputs(device_of(tensors), tensors, survey.numbers.values)
    detached = [item.detach() if isinstance(item, torch.Tensor) else item for item in inputs]
    return Job(graph, detached, device_of(tensors), lossy)


def load(name: str, job: Job, artifact: Artifact) -> Runner | None:
    """None for eager, where the user's own function serves."""
    return None if name == EAGER else backend_at(REGISTRY[name].location).load(job, artifact)
