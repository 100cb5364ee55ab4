"""What the race needs from a candidate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from autofuse._graph.graph import Graph

#: Takes a Graph's inputs, carries out its writes (bumping version counters) and returns its
#: outputs. It may be called from several threads. If it raises, it has changed no input.
Runner = Callable[..., Sequence[torch.Tensor]]

#: In an Artifact's details: why the build is not what its name promises. The race checks it all the
#: same, because a fuser can corrupt a graph without fusing it, but never times it.
UNFUSED = "unfused"
#: In an Artifact's details: it loads faster than the backend's earlier builds, so it wins a tie.
LOADS_FASTER = "loads_faster"
#: In an Artifact's details: the backend's own name for this one of its builds.
SCHEDULE = "schedule"
#: Likewise, how many of a loop's steps it takes in each pass through memory, if several.
STEPS_A_PASS = "steps_a_pass"


class Unavailable(Exception):
    """This backend cannot take this Graph here. The message says why."""


@dataclass(frozen=True)
class Job:
    """A Graph and one call of it."""

    graph: Graph
    #: Real tensors and floats, which a backend may read but must not change.
    inputs: Sequence[Any]
    #: With its index, for a GPU. It need not be the current device.
    device: torch.device
    #: Whether rewrites that change more than rounding are allowed.
    lossy: bool = False
    #: Whether results must be eager's bit for bit.
    bitwise: bool = False
    #: The SCHEDULE that has been fastest so far, if any, and whether it needs no new build.
    best_schedule: str = ""
    has_best: bool = False
    #: For one run of a compiler, where nothing else would stop it.
    build_seconds: float | None = None
    #: Whether the inputs were made up from samples of the real ones.
    is_sampled: bool = False


@dataclass(frozen=True)
class Artifact:
    """All that another process needs, beside the Graph, to run a build. It is never a pickle."""

    payload: bytes
    #: Plain JSON. The report shows "code" (generated source), "kernels" (how many) and
    #: "aten_calls" (operator names) where they are present.
    details: dict[str, Any] = field(default_factory=dict)


class Backend(Protocol):
    def build(self, job: Job) -> Iterator[Artifact]:
        """Yield one or more builds to race, the most promising first, or raise Unavailable."""

    def load(self, job: Job, artifact: Artifact) -> Runner:
        """Make a build callable, at its steady-state speed from the first call."""
