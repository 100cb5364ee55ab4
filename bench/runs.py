"""What tuning costs whole runs, from a cold cache.

    python -m bench.runs study long first

study: a convergence study, waiting included. long: tuning's share of one long run.
first: the first kernel of each gallery case against its final winner.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch

from bench.environment import empty_cache
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.summary import table
from bench.targets import Verdict
from bench.timer import BATCH_SECONDS, time_interleaved, torch_loop
from kernels import GALLERY
from kernels.case import tensors_in
from kernels.runner import simulate

STUDY_SIZES, STUDY_STEPS = (64, 96, 128, 192, 256, 384), 500


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with empty_cache(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _study_seconds(device: str, tuning: dict[str, Any] | None) -> float:
    case, start = GALLERY["weno5_step"], time.perf_counter()
    function = case.function
    if tuning is not None:
        from autofuse import autofuse

        function = autofuse(function, **tuning)
    for n in STUDY_SIZES:
        final = simulate(case, function, case.make_inputs(n, case.dtype, device), STUDY_STEPS)
        final[0].cpu()
    return time.perf_counter() - start


def study(options: argparse.Namespace) -> None:
    run = partial(_in_new_process, _study_seconds, options.device)
    eager, ours = run(None), run(autofuse_options(options))
    figure = f"{eager / ours:.2f}×, {ours:.1f} s against {eager:.1f} s"
    print(Verdict("a study on six grids at least 2× eager", eager >= 2 * ours, figure))


def _long_run(device: str, tuning: dict[str, Any], seconds: float) -> tuple[float, float, str]:
    """The share of time spent waiting for the race, the share of steps lost, and what was timed."""
    from autofuse import autofuse
    from autofuse._dispatch.pending import PendingRace

    case, waits, check_in = GALLERY["weno5_step"], list[float](), PendingRace.check_in

    def timed(race: PendingRace) -> None:
        synchronize()
        start = time.perf_counter()
        check_in(race)
        waits.append(time.perf_counter() - start)

    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    fused, batches = autofuse(case.function, **tuning), []
    arguments = case.make_inputs(256, case.dtype, device)
    fused(*arguments)
    end = time.perf_counter() + seconds
    with mock.patch.object(PendingRace, "check_in", timed):
        while (start := time.perf_counter()) < end:
            for _ in range(200):
                fused(*arguments)
            synchronize()
            batches.append(time.perf_counter() - start)
    lost = 1 - statistics.median(batches) / statistics.mean(batches)
    timed_names = [trial.name for trial in fused.report(wait=False).trials if trial.seconds]
    return sum(waits) / (sum(batches) - sum(waits)), lost, ", ".join(timed_names)


def long(options: argparse.Namespace) -> None:
    arguments = options.device, autofuse_options(options), options.seconds
    waited, lost, names = _in_new_process(_long_run, *arguments)
    figure = f"{waited:.1%} waited, {lost:.1%} lost with the machine's noise; timed {names}"
    print(Verdict("tuning takes at most 10% of the time in the function", waited <= 0.1, figure))


def first_and_final(
    name: str, size: str, options: argparse.Namespace, **others: Callable[..., Any]
) -> tuple[dict[str, float], dict[str, bool], str]:
    """Each one's seconds a call, whether it gives eager's bits, and the winner."""
    from autofuse import autofuse
    from autofuse._dispatch.pending import PendingRace

    case, device = GALLERY[name], options.device
    inputs = partial(case.make_inputs, case.sizes[device][size], case.dtype, device)
    functions: dict[str, Any] = dict(others)
    with empty_cache():
        for label in "first", "final":
            functions[label] = autofuse(case.function, **autofuse_options(options))
            functions[label](*inputs())
        winner = functions["final"].report().winner
        expected = tensors_in(simulate(case, case.function, inputs(), 1))
        is_exact = {
            label: all(map(torch.equal, tensors_in(simulate(case, f, inputs(), 1)), expected))
            for label, f in functions.items()
        }
        loops = {label: torch_loop(partial(f, *inputs()), device) for label, f in functions.items()}
        with mock.patch.object(PendingRace, "_may_begin", lambda _: False):  # "first" must stay
            timings = time_interleaved(loops, BATCH_SECONDS[device])
    return {label: timing.seconds for label, timing in timings.items()}, is_exact, winner


def first(options: argparse.Namespace) -> None:
    rows, ratios = [], []
    for name in options.cases:
        for size in "small", "large":
            seconds, is_exact, winner = first_and_final(name, size, options)
            ratios.append(seconds["first"] / seconds["final"])
            cells = (f"{seconds[k] * 1e6:,.1f}{' exact' * is_exact[k]}" for k in ("first", "final"))
            rows.append([f"{name}/{size}", *cells, winner])
    print(table(["µs a call", "first kernel", "final", "winner"], rows))
    mean = statistics.geometric_mean(ratios)
    print(Verdict("the first kernel within 1.3× of the winner", mean <= 1.3, f"{mean:.2f}×"))


def main() -> None:
    parts = {part.__name__: part for part in (study, long, first)}
    parser = parser_with_device_and_out("python -m bench.runs", __doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--cases", nargs="+", choices=list(GALLERY), default=list(GALLERY))
    parser.add_argument("--seconds", type=float, default=120, help="of the long run (default: 120)")
    add_autofuse_options(parser)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
