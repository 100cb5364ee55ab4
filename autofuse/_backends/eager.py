"""The reference backend. It replays the Graph's tape: the operators exactly as eager ran them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._graph.replay import Substitutes, replay_tape, replay_with_strides


class Eager:
    def build(self, job: Job) -> Iterator[Artifact]:
        yield Artifact(b"")

    def load(self, job: Job, artifact: Artifact) -> Runner:
        return replay_tape(job.graph, job.device)


@dataclasses.dataclass(frozen=True)
class Substituting(Eager):
    """Replays the tape with other functions in place of some operators, for eager's variants."""

    #: Gives the replacement for each operator's name, or raises Unavailable.
    substitutes: Callable[[Job], Substitutes]

    def load(self, job: Job, artifact: Artifact) -> Runner:
        return replay_with_strides(job.graph, job.device, self.substitutes(job))


BACKEND = Eager()
WITH_STRIDES = Substituting(lambda job: {})
