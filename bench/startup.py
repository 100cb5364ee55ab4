"""Measures the time to a first result in a new process, with a cold cache and a warm one.

The clock starts once torch is imported and the inputs exist. Eager shows the floor.
"""

import argparse
import json
import statistics
import sys
from typing import Any

from bench.environment import describe, usable_cores
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.results import write_json
from bench.solvers import SOLVERS
from bench.starts import Start, Starter
from bench.summary import table
from bench.targets import Verdict
from kernels import GALLERY

WARM_RATIO, COLD_RATIO, SOLVER_RATIO = 20, 5, 3
SIZES = ("small", "large")

Starts = dict[str, dict[str, list[Start]]]
"""By workload and then by contender: the cold start, and the warm ones after it."""


def seconds(starts: list[Start], cache: str) -> float | None:
    times = [start.get("seconds") for start in (starts[:1] if cache == "cold" else starts[1:])]
    return statistics.median(filter(None, times)) if times and all(times) else None


def ratios(results: Starts, cache: str) -> dict[str, float]:
    """How many times sooner than torch.compile, for the workloads where both have a time."""
    found = {}
    for label, row in results.items():
        ours, theirs = (seconds(row.get(name, []), cache) for name in ("autofuse", "compile"))
        if ours and theirs:
            found[label] = theirs / ours
    return found


def judge_cold(results: Starts) -> Verdict:
    target = (
        f"first result from a cold cache {COLD_RATIO}× sooner than torch.compile, and none later"
    )
    if not (found := ratios(results, "cold")):
        return Verdict(target, None)
    mean, worst = statistics.geometric_mean(found.values()), min(found, key=found.__getitem__)
    figure = f"{mean:.2f}× as soon, lowest {worst} {found[worst]:.2f}×"
    # Neither a quick fallback nor a start that is missing from the mean may help autofuse.
    untuned = [
        label
        for label, row in results.items()
        if "autofuse" in row and row["autofuse"][0].get("source") != "tuned"
    ]
    if untuned:
        figure += f"; no tuned result for {', '.join(untuned)}"
    wanted = len(GALLERY) * len(SIZES)
    gaps = f"{len(found)} of {wanted} workloads" if len(found) < wanted else ""
    is_soon = all(
        ratio >= (SOLVER_RATIO if label.startswith("solver:") else 1)
        for label, ratio in found.items()
    )
    return Verdict(target, mean >= COLD_RATIO and is_soon and not untuned, figure, gaps)


def judge_warm(results: Starts) -> Verdict:
    target = f"first result from a warm cache at least {WARM_RATIO}× sooner than torch.compile"
    if not (found := ratios(results, "warm")):
        return Verdict(target, None)
    worst = min(found, key=found.__getitem__)
    latest = {label: results[label]["autofuse"][-1] for label in found}
    # A fallback starts fast too, and a warm start must take no trace.
    met = found[worst] >= WARM_RATIO and all(
        s["source"] == "cache" and not s.get("imported") for s in latest.values()
    )
    served = f"{latest[worst]['winner']} from {latest[worst]['source']}"
    return Verdict(target, met, f"{found[worst]:.1f}× for {worst}, with {served}")


def as_table(results: Starts, contenders: list[str], cache: str) -> str:
    def cell(starts: list[Start]) -> str:
        time = seconds(starts, cache)
        return f"{time:.3f}" if time else starts[-1].get("error", "–") if starts else "–"

    found = ratios(results, cache)
    lines = [
        [
            label,
            *(cell(row.get(name, [])) for name in contenders),
            f"{found[label]:.2f}×" if label in found else "–",
            row.get("autofuse", [{}])[0].get("winner", "–"),
        ]
        for label, row in results.items()
    ]
    return table([f"{cache} cache, seconds", *contenders, "sooner", "winner"], lines)


def _parse_options() -> argparse.Namespace:
    parser = parser_with_device_and_out("python -m bench.startup", __doc__)
    for flag, choices, default in [
        ("case", [*GALLERY, *(f"solver:{name}" for name in SOLVERS)], "weno5_step"),
        ("size", SIZES, "small"),
    ]:
        parser.add_argument(
            f"--{flag}s",
            f"--{flag}",
            nargs="+",
            choices=[*choices, "all"],
            default=[default],
            metavar="NAME",
            help=f"all, or any of {', '.join(choices)} (default: {default})",
        )
    parser.add_argument("--repeats", type=int, default=3, help="warm starts (default: 3)")
    parser.add_argument("--cold-only", action="store_true", help="no warm starts, and no eager")
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="starts that run at once, each confined to an equal share of the cores (default: 1)",
    )
    parser.add_argument(
        "--limit", type=float, default=300, metavar="SECONDS", help="for one start (default: 300)"
    )
    parser.add_argument(
        "--deadline", type=float, metavar="SECONDS", help="leave out what has not ended by then"
    )
    parser.add_argument("--resume", action="store_true", help="keep what --out already holds")
    add_autofuse_options(parser)
    options = parser.parse_args()
    if min(options.repeats, options.jobs, options.limit, options.deadline or 1) <= 0:
        parser.error("--repeats, --jobs, --limit and --deadline must be positive")
    if options.jobs > (most := usable_cores() if sys.platform == "linux" else 1):
        parser.error(f"--jobs can be at most {most} here")
    options.cases = list(GALLERY) if "all" in options.cases else options.cases
    options.sizes = list(SIZES) if "all" in options.sizes else options.sizes
    return options


def main() -> None:
    options = _parse_options()
    path = options.out / "startup.json"
    contenders = ["eager"] * (not options.cold_only) + ["autofuse", "compile"]
    results: Starts = {}
    if options.resume and path.exists():
        results = json.loads(path.read_text(encoding="utf-8"))["starts"]
    tasks = [
        (name, case, size)
        for case in options.cases
        for size in options.sizes
        for name in contenders
        if name not in results.setdefault(f"{case}/{size}", {})
    ]
    tuning = json.dumps(autofuse_options(options))
    repeats = 0 if options.cold_only else options.repeats
    starter = Starter(options.jobs, repeats, options.limit, options.deadline)
    cores = usable_cores() // options.jobs
    record: dict[str, Any] = {"environment": describe(options.device), "cores_a_start": cores}
    for position, starts in starter.run([[*task, options.device, tuning] for task in tasks]):
        name, case, size = tasks[position]
        print(f"{case}/{size}, {name}:", starts[0].get("seconds", starts[0]), file=sys.stderr)
        results[f"{case}/{size}"][name] = starts
        verdicts = [str(judge(results)) for judge in (judge_cold, judge_warm)]
        write_json(path, {**record, "starts": results, "targets": verdicts})
    print(as_table(results, contenders, "cold"), judge_cold(results), sep="\n\n")
    if repeats:
        print("", as_table(results, contenders, "warm"), "", judge_warm(results), sep="\n")


if __name__ == "__main__":
    main()
