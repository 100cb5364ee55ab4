"""Times forward plus backward of gallery kernels under eager, torch.compile and autofuse."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from autofuse import autofuse
from bench.contenders import WARM_UP_CALLS
from bench.environment import describe, empty_cache
from bench.memory import peak_bytes
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.ratios import speed_up
from bench.results import Measurement, Outcome, write_json
from bench.summary import table
from bench.targets import Verdict
from bench.timer import BATCH_SECONDS, Loop, time_interleaved, torch_loop
from kernels import GALLERY
from kernels.case import tensors_in
from kernels.runner import allowed_deviation, deviation

SIZES = {"shallow_water": {"cpu": 1024, "cuda": 2048}, "wave": {"cpu": 128, "cuda": 384}}
LEAST_SPEED_UP = 1.3

# A case's process keeps its loops here, between being prepared and being timed.
_loops: dict[str, Loop] = {}


def prepare(name: str, n: int, device: str, tuning: dict[str, Any]) -> Measurement:
    """Warms each contender up, and checks its results and gradients against eager's."""
    case = GALLERY[name]
    arguments = case.make_inputs(n, case.dtype, device)
    inputs = tensors_in(arguments)
    torch.manual_seed(0)
    cotangents = [torch.randn_like(output) for output in tensors_in(case.function(*arguments))]
    # The gradient by the wave speed holds the Laplacian of a smooth field, which is mostly
    # cancellation: without a ripple, two right answers in float32 would share few digits.
    for tensor in inputs:
        tensor.add_(torch.rand_like(tensor), alpha=0.01).requires_grad_()

    def forward_and_backward(function: Callable[..., Any]) -> list[torch.Tensor]:
        outputs = tensors_in(function(*arguments))
        gradients = torch.autograd.grad(outputs, inputs, cotangents)
        return [*(output.detach() for output in outputs), *gradients]

    fused = autofuse(case.function, **tuning)
    contenders: dict[str, Callable[..., Any]] = {
        "eager": case.function,
        "autofuse": fused,
        "compile": torch.compile(case.function, dynamic=False),
    }
    expected = forward_and_backward(case.function)
    row = Measurement(name, "gradient", n, str(case.dtype).removeprefix("torch."))
    for contender, function in contenders.items():
        call = partial(forward_and_backward, function)
        for _ in range(WARM_UP_CALLS):
            call()
        error = deviation(call(), expected)
        row.outcomes[contender] = Outcome(
            "ok" if error <= allowed_deviation(case.dtype) else "wrong",
            deviation=error,
            peak_bytes=peak_bytes(call, device),
        )
        _loops[contender] = torch_loop(call, device)
    report = fused.report()
    winners = list(dict.fromkeys(graph.winner for graph in report.graphs)) or ["fell back"]
    row.outcomes["autofuse"].details = {"winners": winners, "report": str(report)}
    return row


def time_prepared(row: Measurement, device: str) -> Measurement:
    for contender, timing in time_interleaved(_loops, BATCH_SECONDS[device]).items():
        row.outcomes[contender].seconds = timing.seconds
        row.outcomes[contender].spread = timing.spread
    return row


def measure(options: argparse.Namespace) -> list[Measurement]:
    """A process for each case. They are timed one at a time, once all are prepared."""
    device, tuning = options.device, autofuse_options(options)
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        prepared = []
        for name in options.cases:
            process = stack.enter_context(ProcessPoolExecutor(1, spawn))
            row = process.submit(prepare, name, options.n or SIZES[name][device], device, tuning)
            if device == "cpu":  # a second compiler would disturb autofuse's race
                row.result()
            prepared.append((process, row))
        ready = [(process, row.result()) for process, row in prepared]
        return [process.submit(time_prepared, row, device).result() for process, row in ready]


def verdicts(row: Measurement) -> list[Verdict]:
    speed = f"{row.case}, forward plus backward at least {LEAST_SPEED_UP}× torch.compile"
    memory = f"{row.case}, peak memory no more than torch.compile's"
    if row.outcomes["autofuse"].status != "ok":
        return [Verdict(speed, False, "the answer is wrong")]
    ratio = speed_up(row, ["compile"])
    ours, theirs = row.outcomes["autofuse"].peak_bytes, row.outcomes["compile"].peak_bytes
    if ratio is None or ours is None or theirs is None:
        return [Verdict(speed, None), Verdict(memory, None)]
    return [
        Verdict(speed, ratio >= LEAST_SPEED_UP, f"{ratio:.2f}×"),
        Verdict(memory, ours <= theirs, f"{ours:,} bytes against {theirs:,}"),
    ]


def as_table(rows: list[Measurement]) -> str:
    lines = [
        [
            f"{row.case}, n = {row.n}, {row.dtype}",
            ", ".join([contender, *outcome.details.get("winners", [])]),
            outcome.status,
            f"{(outcome.seconds or 0) * 1e6:,.1f}",
            f"{(outcome.peak_bytes or 0) / 2**20:,.1f}",
            f"{outcome.deviation:.0e}",
        ]
        for row in rows
        for contender, outcome in row.outcomes.items()
    ]
    return table(["case", "contender", "answer", "µs a call", "peak MiB", "deviation"], lines)


def main() -> None:
    parser = parser_with_device_and_out("python -m bench.gradients", __doc__)
    parser.add_argument("--cases", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--n", type=int, help="points along each axis (default: large)")
    add_autofuse_options(parser)
    options = parser.parse_args()
    with empty_cache():
        rows = measure(options)
    targets = [str(verdict) for row in rows for verdict in verdicts(row)]
    write_json(
        options.out / "gradients.json",
        {
            "environment": describe(options.device),
            "measurements": [asdict(row) for row in rows],
            "targets": targets,
        },
    )
    print(*(row.outcomes["autofuse"].details["report"] for row in rows), sep="\n\n", end="\n\n")
    print(as_table(rows), "", *targets, sep="\n")


if __name__ == "__main__":
    main()
