"""The steps of a race: building, loading, verifying and timing. They run in the worker process."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from autofuse._backends import backend_at
from autofuse._backends.protocol import UNFUSED, Artifact, Job, Runner, Unavailable
from autofuse._errors import summarise
from autofuse._threads import adopting_threads
from autofuse._tuning import contention, probes, roofline, timing
from autofuse._tuning.verify import NotAtRest, Verifier, Wrong

#: The causes of a rejection that the race acts on: the candidate ran out of time, memory or disk
#: space, its process was killed, or it failed only the check in `at_rest.py`.
Cause = Literal["time", "memory", "disk", "killed", "at rest"]


class PairResult(TypedDict):
    """A challenger's timing against the leader."""

    leader_seconds: float
    seconds: float
    spread: float
    ratio: float
    wins: bool
    #: Whether other programs were using the machine. None if the timing was too short to tell.
    was_busy: bool | None


class CandidateRunner:
    """Each step is a method whose arguments and result are plain JSON.

    The race gives each build a number. Its Artifact is saved in `folder` under that number, so
    that a new worker can load it after a crash.
    """

    def __init__(self, job: Job, tolerance: float | None, folder: Path) -> None:
        self._job = dataclasses.replace(job, bitwise=tolerance == 0)
        self._folder = folder
        self._verifier = Verifier(job, tolerance)
        self._builds: dict[str, Iterator[Artifact]] = {}
        self._runners: dict[int, Runner] = {}
        self._scratch = timing.scratch_inputs(job)

    def reply_to(self, step: str, arguments: Sequence[Any]) -> dict[str, Any]:
        """Run a step. The reply holds its "value", or the fields of a CandidateRejected."""
        try:
            with adopting_threads():
                return {"value": getattr(self, step)(*arguments)}
        except Exception as error:
            return rejection_for(error)

    def build(self, number: int, location: str, best_schedule: str = "") -> bool:
        """Save the next build of the backend at `location`. False if it has no more."""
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
        """The build's deviation from eager. `finite_only` leaves out inputs with NaN and inf."""
        on = probes.probes_for(self._job.graph)
        on = [probe for probe in on if not (finite_only and probe.kind == probes.NON_FINITE.kind)]
        deviation = self._verifier.check(self._runners[number], on)
        if reason := saved_artifact(self._folder, number).details.get(UNFUSED):
            raise Unavailable(reason)
        return deviation

    def deviation(self, number: int) -> float:
        """The build's deviation from eager, with no tolerance applied."""
        on = [probes.REAL, probes.PERTURBED]
        return Verifier(self._job, math.inf).check(self._runners[number], on)

    def time(self, number: int) -> tuple[float, float]:
        """The seconds of one call, and their spread."""
        return self._stopwatch(number).alone()

    def time_pair(self, leader: int, challenger: int) -> PairResult:
        load = contention.LoadMeter(self._job.device)
        pair = timing.time_pair(self._stopwatch(leader).batch, self._stopwatch(challenger).batch)
        return PairResult(
            leader_seconds=pair.leader.seconds,
            seconds=pair.challenger.seconds,
            spread=pair.challenger.spread,
            ratio=pair.ratio,
            wins=pair.challenger_wins,
            was_busy=load.was_busy(),
        )

    def time_copy(self) -> float:
        return roofline.copy_seconds_of(self._job)

    def limits(self, with_arithmetic: bool) -> dict[str, Any]:
        return dataclasses.asdict(roofline.limits_of(self._job, with_arithmetic))

    def _stopwatch(self, number: int) -> timing.Stopwatch:
        return timing.stopwatch_for(self._job, self._runners[number], self._scratch)


def rejection_for(error: Exception) -> dict[str, Any]:
    """The fields of the CandidateRejected that an exception in a step leads to."""
    if isinstance(error, Unavailable):
        return {"status": "unavailable", "reason": str(error)}
    cause: Cause | None = None
    if isinstance(error, Wrong):
        cause = "at rest" if isinstance(error, NotAtRest) else None
        wrong = {"status": "wrong", "reason": str(error), "deviation": error.deviation}
        return {**wrong, "cause": cause}
    # Compilers and CUDA's libraries report these as plain RuntimeErrors, so only the text tells.
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        cause = "memory"
    elif "No space left" in str(error):
        cause = "disk"
    return {"status": "failed", "reason": summarise(error), "cause": cause}


def save_artifact(folder: Path, number: int, artifact: Artifact) -> None:
    (folder / f"{number}.bin").write_bytes(artifact.payload)
    (folder / f"{number}.json").write_text(json.dumps(artifact.details))


def saved_artifact(folder: Path, number: int) -> Artifact:
    details = json.loads((folder / f"{number}.json").read_text())
    return Artifact((folder / f"{number}.bin").read_bytes(), details)
