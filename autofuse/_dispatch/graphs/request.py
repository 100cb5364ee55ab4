"""What goes into compiling a Graph, and what comes out."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autofuse._backends.protocol import Job, Runner
from autofuse._graph import codec
from autofuse._graph.graph import Graph
from autofuse._options import Options
from autofuse._report import Report


@dataclasses.dataclass
class GraphRequest:
    """A Graph that a call needs, with the call's own inputs for it."""

    #: For messages, such as "step(float64[64, 64] on cpu)".
    call: str
    #: Of the Graph's JSON. The cache finds its entries by this.
    digest: str
    #: It is decoded only on demand, which a warm start saves.
    graph: Callable[[], Graph]
    inputs: Sequence[Any]
    device: torch.device
    #: The seconds that its race may take. With none, only the cache can serve it.
    budget: float = 0.0
    #: "forward", "backward", "shard" or "edges", for a Graph that is derived from the trace's own.
    role: str | None = None

    # These explain a miss under AUTOFUSE_MODE=require.
    #: The user's names for the input tensors.
    labels: Sequence[str] = ()
    #: By the user's names: the numbers that the Graph holds, and those that it takes at run time.
    numbers: dict[str, str] = dataclasses.field(default_factory=dict)
    symbols: dict[str, str] = dataclasses.field(default_factory=dict)

    # These need the trace or the user's function, which only the caller has.
    #: Raises Refusal if a second trace, on other data, gives another Graph.
    check_trace: Callable[[], None] = lambda: None
    #: Stores the trace in the cache.
    publish_trace: Callable[[], None] = lambda: None
    #: Whether another process has stored a trace since this one was taken.
    is_outdated: Callable[[], bool] = lambda: False
    #: Times the whole call with a runner against the user's function. None if that cannot be done.
    time_call: Callable[..., Any] = lambda runner, rough=False: None
    is_whole_call: bool = False

    def for_graph(self, graph: Graph, inputs: Sequence[Any], **changes: Any) -> GraphRequest:
        """The request for a Graph that is derived from this one."""
        digest = hashlib.sha256(json.dumps(codec.encode_graph(graph)).encode()).hexdigest()
        return dataclasses.replace(
            self, digest=digest, graph=lambda: graph, inputs=inputs, **changes
        )

    def job(self, options: Options) -> Job:
        return Job(self.graph(), self.inputs, self.device, options.lossy, options.tolerance == 0)


class CompiledGraph(NamedTuple):
    #: None leaves the work to the user's own function.
    runner: Runner | None
    report: Report
    graph: Graph
    #: Whether the runner itself turns off autocast and the default device.
    manages_modes: bool = False
    #: Whether it may have written to an input by the time that it raises.
    writes_early: bool = False
    #: The PendingRaces that its calls earn time for.
    races: Sequence[Any] = ()
    #: Gives its report as those races now stand.
    redescribe: Callable[[], Report] | None = None
    #: Whether the runner builds further Graphs as it needs them. It then counts their calls itself,
    #: and its `races` and its report grow.
    has_lazy_graphs: bool = False
    #: For a loop: the sliced inputs of which the runner works on copies.
    packed_inputs: Sequence[int] = ()
    #: Whether the runner is a ScannedLoop, which has gradients or runs under a transform.
    is_scan: bool = False

    def current_report(self) -> Report:
        return self.redescribe() if self.redescribe else self.report
