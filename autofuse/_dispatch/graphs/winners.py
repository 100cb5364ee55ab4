"""The result of a Graph's race so far, and its form as a cache entry."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autofuse._backends import EAGER, REGISTRY, STENCIL, backend_at
from autofuse._backends.protocol import (
    FORM,
    PLAIN_SCHEDULE,
    SCHEDULE,
    STEPS_A_PASS,
    Artifact,
    Job,
    Runner,
)
from autofuse._cache import keys
from autofuse._cache.entry import WINNER, Entry
from autofuse._collector import collector_paused
from autofuse._graph import codec, effects
from autofuse._graph.graph import Graph
from autofuse._report import Origin, Report, Trial
from autofuse._verdict import Limits


@dataclass(frozen=True)
class Winner:
    name: str
    graph: Graph
    artifact: Artifact
    trials: tuple[Trial, ...]
    #: The thread count that it was timed with. None on a GPU.
    threads: int | None
    #: The budget, if it cut the race short.
    exhausted_budget: float | None = None
    #: The candidates that the budget cut, or that still wait for their turn.
    unfinished: tuple[str, ...] = ()
    #: A digest of the compiler that it was raced with.
    tools: str | None = None
    #: If the winner needs a compiler to load, or one thread count: the fastest build that does not.
    portable_fallback: tuple[str, Artifact] | None = None
    #: The least time that this machine's launches, memory and arithmetic allow for the Graph.
    limits: Limits | None = None
    #: The seconds of a whole call, served by it and by eager, if they were measured.
    call_seconds: tuple[float, float] | None = None
    #: The numbers that it was traced with, by label, to explain a miss.
    numbers: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The function's time over that of a replay of its operators, and the seconds that a fused call
    #: adds to its runner's. A later race, which cannot call the function, estimates from these.
    call_costs: tuple[float, float] | None = None
    #: The seconds that calls have earned for the race, and that it has not used.
    earned_seconds: float = 0.0
    #: Whether it has matched eager in a user's process, on real inputs.
    is_checked: bool = True
    #: Whether other programs disturbed most of the timings.
    was_busy: bool = False
    #: The function's source file, for `cache list`. It is no part of the key.
    file: str | None = None

    def is_waiting(self) -> bool:
        """Whether some candidates have not had their turn yet."""
        return bool(self.unfinished) and self.exhausted_budget is None

    def to_race(self, budget: float) -> tuple[str, ...]:
        """The candidates that a race here and now, with this budget, would try."""
        cut = self.unfinished if (self.exhausted_budget or 0) < budget else ()
        has_new_tools = tools() not in (None, self.tools)
        lost = (t.name for t in self.trials if t.status in ("failed", "unavailable"))
        return tuple(dict.fromkeys([*cut, *(lost if has_new_tools else ())]))

    def to_race_in_background(self) -> tuple[str, ...]:
        """The candidates for a background race. It has no budget, and repeats disturbed timings."""
        timed = [trial.name for trial in self.trials[1:] if trial.seconds]
        return self.to_race(math.inf) or tuple(timed if self.was_busy else ())

    def why_no_kernel(self) -> str | None:
        """Why the stencil compiler could build nothing, if so."""
        lost = (
            t for t in self.trials if t.name == STENCIL and t.status in ("failed", "unavailable")
        )
        return next((trial.reason for trial in lost), None)

    def with_disproved(self, disproved: Sequence[Trial]) -> Winner:
        """With these trials, of candidates that failed on real inputs and are not to race again."""
        lost = {trial.name: trial for trial in disproved}
        if own := lost.get(self.name):  # this build of it has passed
            passed = next(trial for trial in self.trials if trial.name == self.name)
            reason = f"another of its builds lost: {own.reason}"
            lost[self.name] = dataclasses.replace(passed, reason=reason)
        trials = (lost.get(trial.name, trial) for trial in self.trials)
        unfinished = tuple(name for name in self.unfinished if name not in lost)
        return dataclasses.replace(self, trials=tuple(trials), unfinished=unfinished)

    def seconds(self) -> tuple[float, float]:
        """The time of a call that it serves, and of the same call in eager."""
        timed = {trial.name: trial.seconds or 1e-6 for trial in self.trials}
        return self.call_seconds or (timed[self.name], timed[EAGER])

    def to_entry(self, key: keys.Key, call: str) -> tuple[Entry, dict[str, bytes]]:
        content = {
            "call": call,
            "file": self.file,
            "winner": self.name,
            "spare": self.portable_fallback[0] if self.portable_fallback else None,
            "compiles_on_load": compiles_on_load(self.name, self.artifact),
            "threads": self.threads,
            "trials": [
                {field: codec.encode(value) for field, value in dataclasses.asdict(trial).items()}
                for trial in self.trials
            ],
            "exhausted_budget": self.exhausted_budget,
            "unfinished": list(self.unfinished),
            "tools": self.tools,
            "schedule": None if STENCIL in self.unfinished else self._schedule_for_first_kernels(),
            "call_costs": self.call_costs and list(self.call_costs),
            "earned_seconds": self.earned_seconds,
            "is_checked": self.is_checked,
            "was_busy": self.was_busy,
            "call_seconds": self.call_seconds and list(self.call_seconds),
            "numbers": self.numbers,
        }
        if self.limits:
            content["limits"] = dataclasses.asdict(self.limits)
        parts = {"graph": json.dumps(codec.encode_graph(self.graph)).encode()}
        builds = {"": self.artifact} | (
            {"spare_": self.portable_fallback[1]} if self.portable_fallback else {}
        )
        for prefix, artifact in builds.items():
            parts[f"{prefix}details"] = json.dumps(artifact.details).encode()
            parts[f"{prefix}artifact"] = artifact.payload
        variant = [hashlib.sha256(parts["graph"]).hexdigest(), self.threads]
        return Entry.new(WINNER, key, variant, content, parts), parts

    def _schedule_for_first_kernels(self) -> str | None:
        details = self.artifact.details
        return details.get(PLAIN_SCHEDULE) or details.get(SCHEDULE)

    @staticmethod
    @collector_paused()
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
            tools=content.get("tools"),
            call_costs=content.get("call_costs") and tuple(content["call_costs"]),
            earned_seconds=content.get("earned_seconds", 0.0),
            is_checked=content.get("is_checked", True),
            was_busy=content.get("was_busy", False),
            portable_fallback=(content["spare"], artifact("spare_")) if content["spare"] else None,
            limits=Limits(**content["limits"]) if "limits" in content else None,
            call_seconds=content.get("call_seconds") and tuple(content["call_seconds"]),
            numbers=content.get("numbers", {}),
            file=content.get("file"),
        )

    def with_portable_fallback(self) -> Winner:
        assert self.portable_fallback is not None
        return dataclasses.replace(
            self,
            name=self.portable_fallback[0],
            artifact=self.portable_fallback[1],
            portable_fallback=None,
        )

    def report(self, source: Origin, call: str) -> Report:
        details = self.artifact.details
        generated: dict[str, Any] = {name: details.get(name) for name in ("code", "kernels")}
        generated["aten_calls"] = tuple(details.get("aten_calls", ()))
        generated["_aten_reasons"] = details.get("aten_reasons", {})
        generated["_steps_a_pass"] = details.get(STEPS_A_PASS, 1)
        return Report(
            self.name,
            source,
            None,
            self.trials,
            **generated,
            finished=not self.is_waiting(),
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
    """The digest of the entry's Graph, as `Trace.graph_digest` gives it."""
    return entry.parts["graph"]


def is_waiting(entry: Entry) -> bool:
    """Whether some candidates of its race have not had their turn."""
    return bool(entry.content.get("unfinished")) and entry.content["exhausted_budget"] is None


def tools() -> str | None:
    """A digest that changes when the C++ compiler does. None if there is no compiler."""
    named = os.environ.get("CXX", "").split()
    found = filter(None, map(shutil.which, named[:1] or ("g++", "c++", "clang++")))
    path = next(found, None)
    return path and keys.digest([named, os.stat(path).st_size, int(os.stat(path).st_mtime)])[:16]


def compiles_on_load(name: str, artifact: Artifact) -> bool:
    return REGISTRY[name].compiles_on_load or artifact.details.get(FORM) == "source"


def is_for_one_thread_count(name: str, graph: Graph) -> bool:
    """Inductor writes the count into its C++, and sizes the buffers of reductions by it."""
    return graph.device == "cpu" and name.startswith("inductor")


def is_portable(name: str, artifact: Artifact, graph: Graph) -> bool:
    """Whether a build serves without a compiler, and with any thread count."""
    return not (compiles_on_load(name, artifact) or is_for_one_thread_count(name, graph))


def load(name: str, job: Job, artifact: Artifact) -> Runner | None:
    """The runner of a build. None for eager, where the user's own function serves."""
    if name == EAGER:
        return None
    with effects.generators_kept(job.graph, job.device):  # a backend may warm up
        runner = backend_at(REGISTRY[name].location).load(job, artifact)
    # An earlier eager call may have saved these, and its backward pass would refuse a new version.
    if unversioned := effects.unversioned_inputs(job.graph):
        return lambda *xs: runner(*(x.data if i in unversioned else x for i, x in enumerate(xs)))
    return runner
