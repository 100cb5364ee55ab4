"""The state of a race: which build leads, and how each candidate has done so far."""

from __future__ import annotations

from dataclasses import dataclass

from autofuse._backends import REGISTRY
from autofuse._report import Trial
from autofuse._tuning.timing import MARGIN
from autofuse._tuning.worker_client import CandidateRejected


@dataclass(frozen=True)
class Build:
    """One Artifact of the candidate `name`. The worker knows it by its `number`."""

    name: str
    number: int
    deviation: float = 0.0
    #: Its time as a multiple of eager's. A ratio stays valid when the machine's speed drifts.
    relative: float = 1.0
    spread: float = 0.0


class Standings:
    def __init__(self, eager: Build) -> None:
        self.leader = eager
        self.eager_seconds = 0.0
        #: Each candidate's fastest correct build.
        self.best = {eager.name: eager}
        self.rejections: dict[str, CandidateRejected] = {}
        #: These builds are timed for the report, but may not serve: the first need `lossy=True`,
        #: and the second fail only the check in `at_rest.py`.
        self.needs_lossy: dict[str, Build] = {}
        self.not_at_rest: dict[str, Build] = {}

    def add(self, build: Build, wins: bool, loads_faster: bool) -> None:
        """Enter a correct build. It `wins` if its timing showed it to be reliably the faster."""
        leader, ratio = self.leader, build.relative / self.leader.relative
        if build.name == leader.name:  # the winning candidate stays, so the median is enough
            wins = ratio < (1 + MARGIN if loads_faster else 1 - MARGIN)
        elif _frees_host(build.name, leader.name):
            wins = ratio < 1 + MARGIN
        if wins:
            self.leader = self.best[build.name] = build
        elif build.name != leader.name:
            both = (self.best.get(build.name, build), build)
            self.best[build.name] = min(both, key=lambda each: each.relative)

    def seconds(self, build: Build) -> float:
        return build.relative * self.eager_seconds

    def is_behind(self, name: str, factor: float) -> bool:
        """Whether a candidate was timed at more than `factor` times the leader's time."""
        return name in self.best and self.best[name].relative > factor * self.leader.relative

    def ranking(self) -> list[Build]:
        """The leader comes first even where another build's median is a little lower."""
        return sorted(self.best.values(), key=lambda b: (b.name != self.leader.name, b.relative))

    def trial(self, name: str) -> Trial:
        """The report's row for a candidate that has had its turn."""
        rejection = self.rejections.get(name)
        if build := self.needs_lossy.get(name):
            return Trial(name, "skipped", None, build.deviation, self._gain_if_lossy(build))
        if build := self.best.get(name):
            note = None
            if rejection and rejection.status == "skipped":
                note = f"its other builds were not tried: {rejection.reason}"
            elif rejection:
                note = f"another of its builds lost: {rejection.reason}"
            return Trial(name, "ok", self.seconds(build), build.deviation, note, build.spread)
        if rejection is None:
            return Trial(name, "unavailable", reason="it has no build for this graph")
        build = self.not_at_rest.get(name)
        seconds, spread = (self.seconds(build), build.spread) if build else (None, None)
        return Trial(name, rejection.status, seconds, rejection.deviation, rejection.reason, spread)

    def _gain_if_lossy(self, build: Build) -> str:
        gain = self.leader.relative / build.relative
        if gain <= 1 + MARGIN:
            return "it needs lossy=True, and would not win"
        return (
            f"with lossy=True it would be {gain:.1f}x as fast as {self.leader.name},"
            f" at a deviation of {build.deviation:.1e}"
        )


def _frees_host(challenger: str, leader: str) -> bool:
    """Whether the challenger launches the leader's own kernels with less work on the CPU."""
    ours, theirs = REGISTRY[challenger], REGISTRY[leader]
    has_same_kernels = ours.variant_of in (leader, theirs.variant_of)
    return has_same_kernels and ours.frees_host and not theirs.frees_host
