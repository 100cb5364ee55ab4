"""Where candidates are built, checked and timed. It lives in the worker, and speaks plain JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autofuse._backends import backend_at
from autofuse._backends.protocol import UNFUSED, Artifact, Job, Runner, Unavailable
from autofuse._errors import summarise
from autofuse._graph.memory import copy_inputs
from autofuse._threads import adopting_threads
from autofuse._tuning import contention, probes, timing
from autofuse._tuning.floor import floor_seconds
from autofuse._tuning.roofline import limits_of
from autofuse._tuning.verify import Verifier, Wrong


class CandidateRunner:
    """A build is known by a number. Its artifact is saved in `folder`, so it outlives a crash."""

    def __init__(self, job: Job, tolerance: float | None, folder: Path) -> None:
        self._job = dataclasses.replace(job, bitwise=tolerance == 0)
        self._folder = folder
        self._verifier = Verifier(job, tolerance)
        self._builds: dict[str, Iterator[Artifact]] = {}
        self._runners: dict[int, Runner] = {}
        self._scratch = copy_inputs(job.inputs) if job.graph.writes else job.inputs

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Carry out one step. A candidate's failure is an answer like any other."""
        try:
            with adopting_threads():
                return {"value": getattr(self, request["step"])(*request["arguments"])}
        except Unavailable as error:
            return {"status": "unavailable", "reason": str(error)}
        except Wrong as error:
            return {"status": "wrong", "reason": str(error), "deviation": error.deviation}
        except Exception as error:
            return {"status": "failed", "reason": summarise(error)}

    def build(self, number: int, location: str, best_schedule: str = "") -> bool:
        """Save the backend's next build, if it has one."""
        if location not in self._builds:
            job = dataclasses.replace(self._job, best_schedule=best_schedule, has_best=True)
            self._builds[location] = iter(backend_at(location).build(job))
        artifact = next(self._builds[location], None)
        if artifact is not None:
            save_artifact(self._folder, number, artifact)
        return artifact is not None

    def load(self, number: int, location: str) -> None:
        if number not in self._runners:
            artifact = saved_artifact(self._folder, number)
            self._runners[number] = backend_at(location).load(self._job, artifact)

    def verify(self, number: int, finite_only: bool = False) -> float:
        on = probes.probes_for(self._job.graph)
        on = [probe for probe in on if not (finite_only and probe.kind == probes.NON_FINITE.kind)]
        deviation = self._verifier.check(self._runners[number], on)
        if reason := saved_artifact(self._folder, number).details.get(UNFUSED):
            raise Unavailable(reason)
        return deviation

    def deviation(self, number: int) -> float:
        """However large it is."""
        on = [probes.REAL, probes.PERTURBED]
        return Verifier(self._job, math.inf).check(self._runners[number], on)

    def time(self, number: int) -> timing.Timing:
        return self._stopwatch(number).alone()

    def on_host(self, number: int) -> float:
        return self._stopwatch(number).on_host()

    def duel(self, leader: int, challenger: int) -> tuple[timing.Duel, list[bool]]:
        """With whether the machine was busy, if that can be told."""
        with contention.watched(self._job.device) as was_busy:
            duel = timing.duel(self._stopwatch(leader).batch, self._stopwatch(challenger).batch)
        return duel, was_busy

    def floor(self) -> float:
        return floor_seconds(self._job)

    def limits(self, with_arithmetic: bool) -> dict[str, Any]:
        return dataclasses.asdict(limits_of(self._job, with_arithmetic))

    def _stopwatch(self, number: int) -> timing.Stopwatch:
        return timing.stopwatch_for(self._job, self._runners[number], self._scratch)


def save_artifact(folder: Path, number: int, artifact: Artifact) -> None:
    (folder / f"{number}.bin").write_bytes(artifact.payload)
    (folder / f"{number}.json").write_text(json.dumps(artifact.details))


def saved_artifact(folder: Path, number: int) -> Artifact:
    details = json.loads((folder / f"{number}.json").read_text())
    return Artifact((folder / f"{number}.bin").read_bytes(), details)
