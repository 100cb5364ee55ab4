"""Suites that measure one part of autofuse. Only these use its private modules."""

import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from autofuse import Report, Trial, autofuse
from autofuse._backends import stencil
from autofuse._backends.protocol import SCHEDULE, Artifact
from autofuse._backends.protocol import Job as BackendJob
from autofuse._cache import inventory, store
from autofuse._cache.entry import Entry
from autofuse._cache.keys import digest
from autofuse._capture.tracer import trace_graph
from autofuse._dispatch.graphs.compiler import GraphCompiler
from autofuse._dispatch.graphs.pending import PendingRace
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import replay_tape
from autofuse._tuning import timing
from bench.gallery import SLOWEST, Workload, copy_contender, gallery_sizes, tuned_contender
from bench.job import Job, Sizes, Suite, require
from bench.measure import Contender, check, synchronize
from bench.results import Ratio, Table
from bench.solvers import SOLVERS
from kernels.burgers import burgers_step
from kernels.jacobi import jacobi_sweeps

# Many short batches, for figures that are small differences and so suffer most from drift.
SHORT_BATCHES: dict[str, Any] = {"batch_seconds": 0.005, "rounds": 101}


def one_tensor(a: Tensor) -> Tensor:
    return a + a


def five_tensors(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    return a + b + c + d + e


def measure_dispatch(job: Job) -> None:
    """With eager as the only candidate, all that the decorator adds is the cost of dispatch."""
    if job.name in SOLVERS:
        return _measure_solver_dispatch(job)
    function: Any = one_tensor if job.name == "one_tensor" else five_tensors
    tensors = [torch.rand(job.n, device=job.device) for _ in range(function.__code__.co_argcount)]
    decorated = autofuse(function, candidates=["eager"])
    plain, call = partial(function, *tensors), partial(decorated, *tensors)
    call()
    if decorated.report().source == "fallback":
        raise RuntimeError(f"this would time the fallback: {decorated.report().reason}")
    contenders = {"eager": lambda: Contender(plain), "autofuse": lambda: Contender(call, call)}
    job.time(job.prepare(contenders, expected=plain), **SHORT_BATCHES)
    if (ours := job.row.seconds("autofuse")) and (eager := job.row.seconds("eager")):
        job.row.figures["added"] = (ours - eager) * 1e6


def _measure_solver_dispatch(job: Job) -> None:
    """The winner is replaced by one that computes nothing, which leaves the guards and writes."""

    def idle_winner(_: GraphCompiler, request: GraphRequest) -> CompiledGraph:
        graph = request.graph()
        outputs = replay_tape(graph, request.device)(*copy_inputs(request.inputs))
        trials = (Trial("eager", "ok", 1.0), Trial("idle", "ok", 0.0))
        return CompiledGraph(lambda *_: outputs, Report("idle", "tuned", None, trials), graph)

    def contender() -> Contender:
        require(job.name)
        solver = SOLVERS[job.name](job.n, job.device)
        decorated = autofuse(solver.method)
        for _ in range(3):
            solver.call(decorated)
        job.finish_race(decorated)
        return Contender(partial(solver.call, decorated))

    with mock.patch.object(GraphCompiler, "compile", idle_winner):
        job.time(job.prepare({"autofuse": contender}, expected=None), **SHORT_BATCHES)
    if seconds := job.row.seconds("autofuse"):
        job.row.figures["added"] = seconds * 1e6


def measure_tuning_share(job: Job) -> None:
    """Calls a kernel from a cold cache, and adds up the time that calls wait for the race."""
    workload, check_in = Workload(job.name, job.n, job.device), PendingRace.check_in
    waits, batches = list[float](), list[float]()

    def timed_check_in(race: PendingRace) -> None:
        synchronize()
        began = time.perf_counter()
        check_in(race)
        waits.append(time.perf_counter() - began)

    fused = job.fuse(workload.function)
    call = partial(fused, *workload.arguments)
    with job.exclusive(), mock.patch.object(PendingRace, "check_in", timed_check_in):
        call()
        end = time.perf_counter() + job.options.seconds
        while (began := time.perf_counter()) < end:
            for _ in range(200):
                call()
            synchronize()
            batches.append(time.perf_counter() - began)
    outcome = check(workload.answer_of(call), workload.expected, workload.tolerance)
    job.row.outcomes["autofuse"] = dataclasses.replace(outcome, samples=[b / 200 for b in batches])
    job.row.figures |= {
        "waited": f"{sum(waits) / (sum(batches) - sum(waits)):.1%}",
        "lost, noise included": f"{1 - statistics.median(batches) / statistics.mean(batches):.1%}",
        "candidates timed": ", ".join(t.name for t in fused.report(wait=False).trials if t.seconds),
    }


def measure_first_kernel(job: Job) -> None:
    """Decorates the kernel twice, and finishes only the second decorator's race."""
    workload = Workload(job.name, job.n, job.device)
    first = job.fuse(workload.function)
    contenders: dict[str, Callable[[], Contender]] = {
        "first kernel": partial(workload.contender, first, workload.arguments),
        "autofuse": partial(tuned_contender, job, workload),
    }
    # A race in the background would replace the first kernel. So would AUTOFUSE_MODE=frozen,
    # since a change of mode loads the winner from the cache.
    with mock.patch.object(PendingRace, "_may_begin", return_value=False):
        ready = job.prepare(contenders, lambda: workload.expected, workload.tolerance)
        job.time(ready)
    if first.report(wait=False).finished:
        raise RuntimeError("the race's winner was timed in place of the first kernel")
    exact = [name for name in ready if job.row.outcomes[name].deviation == 0]
    job.row.figures["equal to eager"] = ", ".join(exact)


def measure_fairness(job: Job) -> None:
    """Races a kernel against itself with autofuse's timer, so every win is a mistake."""
    workload, races = Workload(job.name, job.n, job.device), job.options.repeats or 100
    call, device = partial(workload.function, *workload.arguments), torch.device(job.device)
    with job.exclusive():
        wins = sum(
            timing.time_pair(
                *(timing.Stopwatch(call, device).batch for _ in range(2))
            ).challenger_wins
            for _ in range(races)
        )
    job.row.figures |= {"races": races, "won by the challenger": wins}


def measure_schedules(job: Job) -> None:
    """Times every build of the stencil fuser directly, without the decorator or its race."""
    workload = Workload(job.name, job.n, job.device)
    graph, inputs = trace_graph(workload.function, *workload.arguments)
    backend_job = BackendJob(graph, inputs, workload.tensors[0].device, job.options.lossy)

    def answer_of(runner: Callable[..., Any]) -> list[Tensor]:
        copies = copy_inputs(inputs)
        return [*runner(*copies), *(copies[index] for index in graph.written_inputs)]

    def contender(artifact: Artifact) -> Contender:
        runner = stencil.BACKEND.load(backend_job, artifact)
        return Contender(partial(runner, *copy_inputs(inputs)), partial(answer_of, runner))

    plain, contracted = (
        {each.details[SCHEDULE]: partial(contender, each) for each in backend.build(backend_job)}
        for backend in (stencil.BACKEND, stencil.CONTRACTED)
    )
    copy = partial(copy_contender, workload.bytes_moved, job.device)
    expected = partial(answer_of, replay_tape(graph, backend_job.device))
    job.time(job.prepare({"copy": copy, **plain, **contracted}, expected, workload.tolerance))
    if (ours := job.row.seconds(*contracted)) and (theirs := job.row.seconds(*plain)):
        job.row.figures["best plain / best contracted"] = theirs / ours


#: No two steps of `burgers` are alike, so that no kernel is compiled once for several.
BUILD_STEPS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "pointwise": lambda u, step: u * u * 0.25 + 1 / (step + 3),
    "differences": lambda u, step: (u.roll(1, step % 2) - u) * 0.5,
    "jacobi": lambda u, step: jacobi_sweeps(u, u, 1e-3),
    "burgers": lambda u, step: burgers_step(u, 1e-4 / (step + 1), 1e-2),
}


def _repeated(step: Callable[[Tensor, int], Tensor], u: Tensor, count: int) -> Tensor:
    for number in range(count):
        u = step(u, number)
    return u


def measure_build_time(job: Job) -> None:
    """Builds the first schedule for a graph of about n nodes."""
    step, u = BUILD_STEPS[job.name], torch.rand(512, 512, device=job.device)
    nodes_a_step = len(trace_graph(_repeated, step, u, 1)[0].nodes)
    graph, inputs = trace_graph(_repeated, step, u, max(round(job.n / nodes_a_step), 1))
    with job.exclusive():
        began = time.perf_counter()
        artifact = next(stencil.BACKEND.build(BackendJob(graph, inputs, u.device)))
        job.row.figures["build"] = time.perf_counter() - began
    job.row.figures |= {"nodes": len(graph.nodes), "kernels": artifact.details["kernels"]}


def _fill_cache(root: Path, model: Entry, size: int) -> None:
    """Half the entries are other shapes of the model's function, and half are other functions."""
    parts = model.all_parts()
    for number in range(1, size):
        code = model.key.code if number % 2 else digest(number)
        key = dataclasses.replace(model.key, code=code, signature={"tensors": number})
        other = dataclasses.replace(model, key=key)
        # Written directly, since publishing waits for the disk and would take minutes.
        path = root / other.place
        path.parent.mkdir(parents=True)
        path.write_bytes(other.to_bytes())
        for name, data in parts.items():
            path.with_name(other.file_of(name)).write_bytes(data)


def measure_cache_lookup(job: Job) -> None:
    """Finds one entry among n."""
    u = torch.ones(8, device=job.device)

    def first_call() -> Tensor:
        return autofuse(one_tensor, candidates=["eager"])(u)

    # Under --out, since the temporary folder is often not on the filesystem of interest.
    with tempfile.TemporaryDirectory(prefix="cache-", dir=job.options.out) as root:
        os.environ["AUTOFUSE_CACHE"] = root
        first_call()
        (item,) = inventory.items([Path(root)])
        assert item.entry is not None
        key = item.entry.key
        _fill_cache(Path(root), item.entry, job.n)
        os.environ["AUTOFUSE_MODE"] = "require"  # a miss would raise
        contenders = {
            "find and read": lambda: Contender(lambda: next(iter(store.find(key))).all_parts()),
            "first call": lambda: Contender(first_call, first_call),
        }
        job.time(job.prepare(contenders, partial(one_tensor, u)), **SHORT_BATCHES)


def _dispatch_sizes(device: str) -> Sizes:
    single_graphs = ("fdtd", "torch_cfd", "evoxels")  # taufactor's call is split
    solvers = {name: {"": SOLVERS[name].sizes[device]["small"]} for name in single_graphs}
    return {"one_tensor": {"": 8}, "five_tensors": {"": 8}, **solvers}


DISPATCH = Suite(
    "the time that the decorator adds to each call",
    _dispatch_sizes,
    ("eager", "autofuse"),
    measure_dispatch,
    Table("µs a call"),
)
TUNING_SHARE = Suite(
    "the share of a long run that waits for the race in the background",
    lambda device: {"weno5_step": {"": 256}},
    (),
    measure_tuning_share,
    Table("µs a call"),
)
FIRST_KERNEL = Suite(
    "the kernel that serves the first call, against the winner of the finished race",
    gallery_sizes,
    ("first kernel", "autofuse"),
    measure_first_kernel,
    Table("µs a call", {"× first kernel": Ratio(["first kernel"])}),
    slowest=SLOWEST,
)
FAIRNESS = Suite(
    "how often the race's timer lets a candidate beat an identical one",
    lambda device: {name: {"": 16} for name in ("weno5", "heat", "shallow_water", "gray_scott")},
    (),
    measure_fairness,
    Table("kernel"),
)
SCHEDULES = Suite(
    "every schedule of the stencil fuser on each kernel, plain and contracted",
    gallery_sizes,
    (),
    measure_schedules,
    Table("µs a call"),
)
BUILD_TIME = Suite(
    "the stencil fuser's time to build one schedule, for 1,000 and 10,000 nodes",
    lambda device: {name: {"1000": 1000, "10000": 10_000} for name in BUILD_STEPS},
    (),
    measure_build_time,
    Table("seconds"),
)
CACHE_LOOKUP = Suite(
    "a hit in a cache of 10 entries, and in one of 10,000",
    lambda device: {"entries": {"10": 10, "10000": 10_000}},
    ("find and read", "first call"),
    measure_cache_lookup,
    Table("µs"),
)
