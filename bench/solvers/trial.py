"""One contender on one solver, beside an eager twin. It needs a process of its own.

Dynamo remembers which frames it gave up on, so two of its users in a process affect each other.
"""

import time
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from autofuse import autofuse
from bench.results import Outcome
from bench.solvers import SOLVERS
from bench.solvers.simulation import Simulation
from bench.timer import BATCH_SECONDS, Loop, Timing, time_interleaved, torch_loop
from kernels.case import tensors_in
from kernels.runner import allowed_deviation, deviation

# Enough for torch.compile to reach its limit of recompilations, so that none is timed.
WARM_UP_STEPS = 24

# Kept between being prepared and being timed.
_loops: dict[str, Loop] = {}


def prepare(solver: str, n: int, device: str, contender: str, tuning: dict[str, Any]) -> Outcome:
    ours, twin = (SOLVERS[solver](n, device) for _ in range(2))
    function: Any = (
        autofuse(ours.hot, **tuning) if contender == "autofuse" else torch.compile(ours.hot)
    )
    began = time.perf_counter()
    for _ in range(WARM_UP_STEPS):
        ours.step(function)
        if contender == "autofuse":
            function.report()  # which finishes the races
    seconds = time.perf_counter() - began
    for _ in range(WARM_UP_STEPS):
        twin.step(twin.hot)

    outcome = compare(ours, twin)
    outcome.preparation_seconds = seconds
    if contender == "autofuse":
        report = function.report()
        outcome.details.update(winner=report.winner, reason=report.reason, report=str(report))
    _loops["eager"] = torch_loop(partial(twin.call, twin.hot), device)
    _loops[contender] = torch_loop(partial(ours.call, function), device)
    return outcome


def compare(ours: Simulation, twin: Simulation) -> Outcome:
    actual, expected = tree_flatten(ours.state())[0], tree_flatten(twin.state())[0]

    def outline(leaves: list[Any]) -> list[Any]:
        return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves]

    if outline(actual) != outline(expected):
        return Outcome("wrong", f"left {outline(actual)} where eager leaves {outline(expected)}")
    error, dtype = (
        deviation(tensors_in(actual), tensors_in(expected)),
        tensors_in(expected)[0].dtype,
    )
    outcome = Outcome("ok", deviation=error, details={"dtype": str(dtype).removeprefix("torch.")})
    if not error <= allowed_deviation(dtype):
        outcome.status, outcome.reason = "wrong", f"differs from eager by {error:.1e}"
    return outcome


def time_prepared(device: str) -> dict[str, Timing]:
    return time_interleaved(_loops, BATCH_SECONDS[device])
