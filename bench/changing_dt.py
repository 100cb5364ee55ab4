"""Calls a function and two methods with a new dt each time, counting races and watching memory."""

import gc
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor

from autofuse import autofuse
from autofuse._dispatch import tune
from bench.environment import describe, empty_cache
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.results import write_json
from bench.summary import table
from bench.targets import Verdict
from kernels import heat
from kernels.runner import allowed_deviation, deviation

MOST_RACES = 2
# Over 90,000 calls this is 12 bytes each: less than any Python object.
MOST_GROWTH_MIB = 1
# Large enough that fusing a method pays, or this would watch the fallback.
POINTS = {"function": 32, "method": 32, "timed method": 48}


class Conductor:
    def __init__(self, u: Tensor, dt: float, dx: float) -> None:
        self.u, self.dt, self.dx = u, dt, dx

    def step(self) -> None:
        self.following = heat.heat_step(self.u, self.dt, self.dx)

    def timed_step(self) -> None:
        """Reading the clock splits the call."""
        self.step()
        self.finished = time.perf_counter()


@dataclass(frozen=True)
class Run:
    winner: str
    races: int
    early_mib: float
    """Resident memory after a tenth of the calls."""
    late_mib: float
    deviation: float
    """Of the last call from eager's, which a stale dt would fail."""


def measure(kind: str, calls: int, device: str, tuning: dict[str, Any]) -> Run:
    u, longest, dx = heat.make_inputs(POINTS[kind], torch.float64, device)
    solver = Conductor(u, longest, dx)
    methods = {"method": solver.step, "timed method": solver.timed_step}
    fused: Any = autofuse(methods.get(kind, heat.heat_step), **tuning)

    def call_method(dt: float) -> Tensor:
        solver.dt = dt
        fused()
        return solver.following

    call: Callable[[float], Any] = call_method if kind in methods else partial(fused, u, dx=dx)
    with mock.patch.object(tune, "race", wraps=tune.race) as race:
        for count in range(calls):
            dt = longest * (1 - 0.5 * count / calls)
            result = call(dt)
            if count == calls // 10:
                early = _resident_mib()
        late = _resident_mib()
    error = deviation([result], [heat.heat_step(u, dt, dx)])
    return Run(fused.report().winner, race.call_count, early, late, error)


def _resident_mib() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def verdicts(kind: str, run: Run) -> list[Verdict]:
    growth = run.late_mib - run.early_mib
    is_served = run.winner != "eager" and run.deviation <= allowed_deviation(torch.float64)
    return [
        Verdict(f"{kind}, still fused and right at the end", is_served, run.winner),
        Verdict(f"{kind}, at most {MOST_RACES} races", run.races <= MOST_RACES, str(run.races)),
        Verdict(f"{kind}, memory stays flat", growth <= MOST_GROWTH_MIB, f"{growth:+.2f} MiB"),
    ]


def main() -> None:
    parser = parser_with_device_and_out("python -m bench.changing_dt", __doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="(default: 100000)")
    add_autofuse_options(parser)
    options = parser.parse_args()
    if options.calls < 100:
        parser.error("--calls must be at least 100, so that the first tenth covers the tuning")
    runs = {}
    for kind in POINTS:
        with empty_cache():
            runs[kind] = measure(kind, options.calls, options.device, autofuse_options(options))
    targets = [str(verdict) for kind, run in runs.items() for verdict in verdicts(kind, run)]
    write_json(
        options.out / "changing_dt.json",
        {
            "environment": describe(options.device),
            "calls": options.calls,
            "runs": {kind: asdict(run) for kind, run in runs.items()},
            "targets": targets,
        },
    )
    lines = [
        [kind, str(run.races), f"{run.early_mib:.1f}", f"{run.late_mib:.1f}"]
        for kind, run in runs.items()
    ]
    header = [f"{options.calls:,} calls", "races", "MiB early", "MiB late"]
    print(table(header, lines), "", *targets, sep="\n")


if __name__ == "__main__":
    main()
