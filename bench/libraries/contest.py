"""What one process does for one case. cuDNN's plans outlive its flags, so those get their own."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autofuse import autofuse
from bench.libraries.cases import CASES, Case, Network, Wrap
from bench.results import Outcome
from bench.timer import BATCH_SECONDS, Loop, time_interleaved, torch_loop
from kernels.runner import deviation

_COMPILERS, _CUDNN_FLAGS = ("eager", "compile", "reduce-overhead"), ("cudnn-benchmark", "no-cudnn")
#: `reduce-overhead` with eager's random numbers, which it otherwise replaces with its own.
_SAME_DRAWS = ("same-draws",)
#: CUDA graphs, torch's and ours, are recorded again once the addresses have settled.
WARM_UP_CALLS = 24
_ROUNDS = 5
PEERS = [*_COMPILERS, *_CUDNN_FLAGS, *_SAME_DRAWS]

# Kept here between being prepared and being timed.
_loops: dict[str, Loop] = {}


def teams_for(case: Case, device: str) -> list[tuple[str, ...]]:
    teams: list[tuple[str, ...]] = [_COMPILERS, ("autofuse",)]
    if device == "cuda" and isinstance(case, Network):
        teams += [_CUDNN_FLAGS, *[_SAME_DRAWS] * (case.training and case.has_dropout)]
    return teams


def prepare(
    name: str, team: tuple[str, ...], device: str, batch_share: float, tuning: dict[str, Any]
) -> dict[str, Outcome]:
    """Warms each contender up, and compares it with eager."""
    case, fused = CASES[name], []

    def fuse(function: Any) -> Any:
        lossy: Any = {"lossy": True, "tolerance": case.allowed_deviation()} if case.lossy else {}
        fused.append(autofuse(function, **tuning, **lossy))
        return fused[0]

    wraps: dict[str, Wrap] = {
        "autofuse": fuse,
        "compile": partial(torch.compile, dynamic=False),
        "reduce-overhead": partial(torch.compile, dynamic=False, mode="reduce-overhead"),
        "same-draws": partial(
            torch.compile,
            dynamic=False,
            options={"triton.cudagraphs": True, "fallback_random": True},
        ),
    }
    torch.backends.cudnn.benchmark = "cudnn-benchmark" in team
    expected = case.workload(_unchanged, device, batch_share).outcome()
    if case.lossy and "autofuse" not in team:
        torch.set_float32_matmul_precision("high")
    outcomes = {}
    for contender in team:
        began = time.monotonic()
        workload = case.workload(wraps.get(contender, _unchanged), device, batch_share)
        around = _without_cudnn if contender == "no-cudnn" else _unchanged
        step = around(workload.step)
        for _ in range(WARM_UP_CALLS):
            step()
        error = deviation(around(workload.outcome)(), expected)
        # torch.compile drops out other elements than eager, so only autofuse is held to it.
        is_right = contender != "autofuse" or error <= case.allowed_deviation()
        outcomes[contender] = Outcome(
            "ok" if is_right else "wrong",
            deviation=error,
            preparation_seconds=time.monotonic() - began,
        )
        _loops[contender] = torch_loop(step, device)
    for report in (each.report() for each in fused):
        winners = [graph.winner for graph in report.graphs if report.source != "fallback"]
        outcomes["autofuse"].details = {"winners": winners or ["fell back"], "report": str(report)}
    return outcomes


def time_prepared(outcomes: dict[str, Outcome], device: str) -> dict[str, Outcome]:
    """One after another, as the processes are: a slower neighbour would let a hot GPU cool."""
    for contender, loop in _loops.items():
        timing = time_interleaved({contender: loop}, BATCH_SECONDS[device], _ROUNDS)[contender]
        outcomes[contender].seconds, outcomes[contender].spread = timing.seconds, timing.spread
    return outcomes


def _unchanged(function: Any) -> Any:
    return function


def _without_cudnn(function: Callable[[], Any]) -> Callable[[], Any]:
    def call() -> Any:
        torch.backends.cudnn.enabled = False
        try:
            return function()
        finally:
            torch.backends.cudnn.enabled = True

    return call
