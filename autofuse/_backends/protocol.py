"""The interface between a backend and the rest of autofuse.

A backend has two methods. `build` compiles a Job into Artifacts, and `load` turns an Artifact into
a Runner. They may run in different processes, days apart, because the cache stores the winning
Artifact. A backend need not check or time anything: the race does that, and survives its crashes.

This backend is complete. It compiles nothing, and runs the Graph's nodes one by one:

    from autofuse._backends.protocol import Artifact, Unavailable
    from autofuse._backends.pure_function import PureFunction
    from autofuse._graph.replay import replay

    class Interpreter:
        def build(self, job):
            if job.device.type != "cpu":
                raise Unavailable("it runs only on the CPU")
            yield Artifact(b"")

        def load(self, job, artifact):
            pure = PureFunction(job)  # the Graph as a function from tensors to tensors
            function = replay(pure.nodes, len(pure.parameters), pure.results, job.device)
            return pure.runner(function, boxed=False)  # adds the writes to the inputs

    BACKEND = Interpreter()

A backend whose compiler generates its own arithmetic starts `build` with
`pure_function.require_same_arithmetic(job.graph)`, which declines operators whose faults the
verifier could miss.

"Adding a backend" in docs/architecture.md says how to register and test it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from autofuse._graph.graph import Graph

#: Called with the Graph's inputs, it carries out the Graph's writes and returns its outputs.
#:  - The outputs are new tensors, with the strides that the Graph gives.
#:  - Writes bump the version counters of the inputs, as in-place operators do.
#:  - If it raises, it must have changed no input.
#:  - Several threads may call it at once.
Runner = Callable[..., Sequence[torch.Tensor]]

# Optional keys of `Artifact.details`:
#: Why a fuser fused nothing in this Graph. (A backend that never fuses does not set it.) The
#: build is still verified, since a fuser can corrupt a graph without fusing it. It is then
#: reported as "unavailable", and not timed.
UNFUSED = "unfused"
#: True if this build loads faster than the backend's earlier builds, so that it wins a tie.
LOADS_FASTER = "loads_faster"
#: Inductor's kind of build: a "package", or "source", which needs a compiler when it is loaded.
FORM = "form"
#: The backend's own name for the loop schedule of this build. See `Job.best_schedule`.
SCHEDULE = "schedule"
#: For a build that uses fused multiply-adds: the SCHEDULE of the fastest build that does not.
PLAIN_SCHEDULE = "plain_schedule"
#: How many iterations of a loop the build computes in one pass through memory, if several.
STEPS_A_PASS = "steps_a_pass"


class Unavailable(Exception):
    """The backend cannot run this Graph on this machine. The report shows the message."""


@dataclass(frozen=True)
class Job:
    """A Graph to compile, with the inputs of one call. Most backends need only the first three."""

    graph: Graph
    #: A tensor or a float for each input of the Graph. A backend must not change them.
    inputs: Sequence[Any]
    #: A GPU comes with its index, and need not be the current device.
    device: torch.device
    #: Whether rewrites that change more than rounding are allowed.
    lossy: bool = False
    #: Whether results must be eager's bit for bit.
    bitwise: bool = False
    #: The SCHEDULE that was fastest so far, in this race or for a similar call, if there is one.
    best_schedule: str = ""
    #: Whether the race already has a build of that schedule, so that `build` can leave it out.
    has_best: bool = False
    #: A time limit for each run of a compiler. None in the worker, where the race sets the limit.
    build_seconds: float | None = None
    #: Whether the inputs were made from samples of the real ones.
    is_sampled: bool = False


@dataclass(frozen=True)
class Artifact:
    """One build: all that `load` needs, apart from the Job, to run it in another process."""

    #: For example a shared library. It must not be a pickle, and is empty if `load` does the work.
    payload: bytes
    #: Plain JSON. The report shows "code" (generated source), "kernels" (how many) and
    #: "aten_calls" (operator names) where they are present.
    details: dict[str, Any] = field(default_factory=dict)


class Backend(Protocol):
    def build(self, job: Job) -> Iterator[Artifact]:
        """Yield one or more builds to race, the most promising first, or raise Unavailable."""

    def load(self, job: Job, artifact: Artifact) -> Runner:
        """Make a build callable. Warm it up here if it compiles during its first calls."""
