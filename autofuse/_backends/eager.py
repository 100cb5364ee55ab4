"""The reference: the operators that the user's function ran, in its order."""

from __future__ import annotations

from collections.abc import Iterator

from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._graph.replay import replay_tape


class Eager:
    def build(self, job: Job) -> Iterator[Artifact]:
        yield Artifact(b"")

    def load(self, job: Job, artifact: Artifact) -> Runner:
        return replay_tape(job.graph, job.device)


BACKEND = Eager()
