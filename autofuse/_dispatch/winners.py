"""A Graph that is to be raced, and the result as a cache entry."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autofuse._backends import EAGER, REGISTRY, backend_at
from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._cache import keys
from autofuse._cache.entry import WINNER, Entry
from autofuse._errors import MissingTool
from autofuse._graph import codec, effects
from autofuse._graph.graph import Graph
from autofuse._report import Origin, Report, Trial
from autofuse._verdict import Limits


@dataclass
class Request:
    """A Graph that a call needs, and what a race for it would need of that call."""

    call: str
    digest: str
    #: A warm start does not call it.
    graph: Callable[[], Graph]
    inputs: Sequence[Any]
    device: torch.device
    budget: float = 0.0
    #: "forward" or "backward", for a pass of a call with gradients.
    role: str | None = None
    #: The user's names for the tensors, and the numbers that the Graph may hold, and the others.
    labels: Sequence[str] = ()
    numbers: dict[str, str] = dataclasses.field(default_factory=dict)
    symbols: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Raises Refusal if the trace is not to be trusted. It comes before a race or a recording.
    check: Callable[[], None] = lambda: None
    #: Stores the trace, and says whether another process has stored one since it was taken.
    publish: Callable[[], None] = lambda: None
    is_outdated: Callable[[], bool] = lambda: False
    #: Times a runner against the user's own function, where that can be done.
    duel: Callable[[Runner], Any] = lambda runner: None

    def job(self, lossy: bool = False) -> Job:
        return Job(self.graph(), self.inputs, self.device, lossy)


class Compiled(NamedTuple):
    #: None leaves the work to the user's own function.
    runner: Runner | None
    report: Report
    graph: Graph
    #: Whether the runner sees to autocast and the default device itself.
    manages_modes: bool = False
    #: Whether it may have written to an input by the time that it runs out of memory.
    writes_early: bool = False


@dataclass(frozen=True)
class Winner:
    name: str
    graph: Graph
    artifact: Artifact
    trials: tuple[Trial, ...]
    #: The thread count that it was timed with. None on a GPU.
    threads: int | None
    #: The budget, if it cut the race short, and the candidates that it cut.
    exhausted_budget: float | None = None
    unfinished: tuple[str, ...] = ()
    lacked_compiler: bool = False
    #: If the winner is not portable, the fastest build that is.
    spare: tuple[str, Artifact] | None = None
    limits: Limits | None = None
    #: The seconds of a whole call, served by it and by eager, if they were measured.
    call_seconds: tuple[float, float] | None = None
    #: The numbers that it was traced with, by label, to explain a miss.
    numbers: dict[str, str] = dataclasses.field(default_factory=dict)

    def to_entry(self, key: keys.Key, call: str) -> tuple[Entry, dict[str, bytes]]:
        content = {
            "call": call,
            "winner": self.name,
            "spare": self.spare[0] if self.spare else None,
            "compiles_on_load": compiles_on_load(self.name, self.artifact),
            "threads": self.threads,
            "trials": [
                {field: codec.encode(value) for field, value in dataclasses.asdict(trial).items()}
                for trial in self.trials
            ],
            "exhausted_budget": self.exhausted_budget,
            "unfinished": list(self.unfinished),
            "lacked_compiler": self.lacked_compiler,
            "call_seconds": self.call_seconds and list(self.call_seconds),
            "numbers": self.numbers,
        }
        if self.limits:
            content["limits"] = dataclasses.asdict(self.limits)
        parts = {"graph": json.dumps(codec.encode_graph(self.graph)).encode()}
        builds = {"": self.artifact} | ({"spare_": self.spare[1]} if self.spare else {})
        for prefix, artifact in builds.items():
            parts[f"{prefix}details"] = json.dumps(artifact.details).encode()
            parts[f"{prefix}artifact"] = artifact.payload
        variant = [hashlib.sha256(parts["graph"]).hexdigest(), self.threads]
        return Entry.new(WINNER, key, variant, content, parts), parts

    @staticmethod
    def read(entry: Entry) -> Winner:
        def artifact(prefix: str) -> Artifact:
            details = json.loads(entry.part(f"{prefix}details"))
            return Artifact(entry.part(f"{prefix}artifact"), details)

        content = entry.content
        return Winner(
            name=content["winner"],
            graph=codec.decode_graph(json.loads(entry.part("graph"))),
            artifact=artifact(""),
            trials=trials_of(entry),
            threads=content["threads"],
            exhausted_budget=content["exhausted_budget"],
            unfinished=tuple(content["unfinished"]),
            lacked_compiler=content["lacked_compiler"],
            spare=(content["spare"], artifact("spare_")) if content["spare"] else None,
            limits=Limits(**content["limits"]) if "limits" in content else None,
            call_seconds=content.get("call_seconds") and tuple(content["call_seconds"]),
            numbers=content.get("numbers", {}),
        )

    def with_spare_serving(self) -> Winner:
        assert self.spare is not None
        return dataclasses.replace(self, name=self.spare[0], artifact=self.spare[1], spare=None)

    def report(self, source: Origin, call: str) -> Report:
        details = self.artifact.details
        generated: dict[str, Any] = {name: details.get(name) for name in ("code", "kernels")}
        generated["aten_calls"] = tuple(details.get("aten_calls", ()))
        return Report(
            self.name,
            source,
            None,
            self.trials,
            **generated,
            _call=call,
            _limits=self.limits,
            _call_seconds=self.call_seconds,
        )


def trials_of(entry: Entry) -> tuple[Trial, ...]:
    return tuple(
        Trial(**{field: codec.decode(value) for field, value in trial.items()})
        for trial in entry.content["trials"]
    )


def digest_of(entry: Entry) -> str:
    """Of its Graph, as `Trace.graph_digest` gives it."""
    return entry.parts["graph"]


def is_outgrown(entry: Entry, budget: float) -> bool:
    """Whether a race here and now would try more than the entry's did."""
    exhausted = entry.content["exhausted_budget"]
    if exhausted is not None and exhausted < budget:
        return True
    return entry.content["lacked_compiler"] and has_compiler()


def has_compiler() -> bool:
    from autofuse._stencil import cxx

    try:
        return bool(cxx.command())
    except MissingTool:
        return False


def compiles_on_load(name: str, artifact: Artifact) -> bool:
    return REGISTRY[name].compiles_on_load or artifact.details.get("form") == "source"


def fixes_thread_count(name: str, graph: Graph) -> bool:
    """Inductor writes the count into its C++, and sizes the buffers of reductions by it."""
    return graph.device == "cpu" and name.startswith("inductor")


def is_portable(name: str, artifact: Artifact, graph: Graph) -> bool:
    """Whether a build serves without a compiler, and with any thread count."""
    return not (compiles_on_load(name, artifact) or fixes_thread_count(name, graph))


def load(name: str, job: Job, artifact: Artifact) -> Runner | None:
    """None for eager, where the user's own function serves."""
    if name == EAGER:
        return None
    with effects.generators_kept(job.graph, job.device):  # a backend may warm up
        runner = backend_at(REGISTRY[name].location).load(job, artifact)
    # An earlier eager call may have saved these, and its backward pass would refuse a new version.
    if unversioned := effects.unversioned_inputs(job.graph):
        return lambda *xs: runner(*(x.data if i in unversioned else x for i, x in enumerate(xs)))
    return runner
