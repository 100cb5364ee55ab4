"""Measures one suite. Prints each row once it is measured, and saves SUITE.md and SUITE.json."""

import argparse
import dataclasses
import fnmatch
import math
import os
import shlex
import signal
import sys
import time
from pathlib import Path

import torch

from bench import gallery, gradients, internals, loops, networks, scaling, sharded, starts
from bench.job import Options, Suite
from bench.results import Results, Row, describe_environment
from bench.scheduler import OVERTIME_SECONDS, Scheduler, Task

SUITES: dict[str, Suite] = {
    "kernels": gallery.KERNELS,
    "answer": starts.ANSWER,
    "loops": loops.LOOPS,
    "large-loops": loops.LARGE_LOOPS,
    "gradients": gradients.KERNEL_GRADIENTS,
    "loop-gradients": gradients.LOOP_GRADIENTS,
    "sharded": sharded.SHARDED,
    "scaling": scaling.SCALING,
    "solvers": gallery.PUBLIC_SOLVERS,
    "networks": networks.NETWORKS,
    "startup": starts.STARTUP,
    "solver-startup": starts.SOLVER_STARTUP,
    "study": starts.STUDY,
    "first-kernel": internals.FIRST_KERNEL,
    "tuning-share": internals.TUNING_SHARE,
    "dispatch": internals.DISPATCH,
    "fairness": internals.FAIRNESS,
    "schedules": internals.SCHEDULES,
    "build-time": internals.BUILD_TIME,
    "cache-lookup": internals.CACHE_LOOKUP,
}


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["chart"]:
        from bench import chart  # late, since it needs matplotlib

        return chart.main(arguments[1:])

    began, parser = time.time(), _parser()
    given = parser.parse_args(arguments)
    suite = SUITES[given.suite]
    values = {field.name: getattr(given, field.name) for field in dataclasses.fields(Options)}
    options = Options(**values | {"deadline": began + given.deadline})
    if min(given.jobs, given.limit, given.deadline, given.steps or 1) <= 0:
        parser.error("--jobs, --limit, --deadline and --steps must be positive")
    if not set(given.contenders or ()) <= set(suite.contenders):
        parser.error(f"the contenders of {given.suite} are: {', '.join(suite.contenders)}")
    try:
        rows = select_rows(suite, options.device, given.cases, given.sizes)
    except ValueError as error:
        parser.error(str(error))

    options.out.mkdir(parents=True, exist_ok=True)
    path, log = options.out / f"{given.suite}.json", options.out / f"{given.suite}.log"
    results = Results(describe_environment(options.device))
    if given.resume and path.exists():
        earlier = Results.load(path)
        if earlier.environment != results.environment:
            parser.error(f"cannot resume: {path} was measured with {earlier.environment}")
        results = earlier
    results.commands.append(shlex.join(["python", "-m", "bench", *arguments]))
    is_first_rank = os.environ.get("RANK", "0") == "0"  # under torchrun, the others stay silent
    if is_first_rank and not given.resume:
        log.unlink(missing_ok=True)

    def table() -> str:
        environment = ", ".join(f"{k}: {v}" for k, v in results.environment.items() if v)
        measured = [results.rows[row.label] for row in rows if row.label in results.rows]
        return f"{environment}\n\n{suite.table.markdown(measured)}\n"

    def record(row: Row) -> None:
        results.add(row)
        if is_first_rank:
            print(f"{time.time() - began:4.0f} s  {suite.table.line(row)}", flush=True)
            results.save(path)
            path.with_suffix(".md").write_text(table(), encoding="utf-8")

    complete = {label for label, row in results.rows.items() if row.is_complete}
    tasks = make_tasks(suite, [row for row in rows if row.label not in complete], given.contenders)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no paused worker is left
    try:
        Scheduler(suite.measure, options, log, record).run(tasks)
    except KeyboardInterrupt:
        raise SystemExit("interrupted: --resume continues from here") from None
    finally:
        if is_first_rank:
            print(f"\n{table()}", flush=True)


def select_rows(
    suite: Suite, device: str, patterns: list[str] | None, sizes: list[str] | None
) -> list[Row]:
    """An empty row for each case that was asked for, with those of one size together."""
    cases = suite.cases(device)
    names = list(cases)
    if patterns:
        if unknown := [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]:
            raise ValueError(f"no case matches {unknown[0]}. The cases are: {', '.join(names)}")
        names = [name for name in names if any(fnmatch.fnmatch(name, p) for p in patterns)]
    known = list(dict.fromkeys(size for name in names for size in cases[name]))
    if unknown := [size for size in sizes or () if size not in known and not size.isdigit()]:
        raise ValueError(f"the size {unknown[0]} is neither a number nor one of {known}")
    return [
        Row(name, size, int(size) if size.isdigit() else cases[name][size])
        for size in sizes or known
        for name in names
        if size.isdigit() or size in cases[name]
    ]


def make_tasks(suite: Suite, rows: list[Row], wanted: list[str] | None) -> list[Task]:
    everyone = frozenset(suite.contenders)
    groups = [everyone.difference(*suite.isolated), *map(frozenset, suite.isolated)]
    if wanted:
        groups = [chosen for group in groups if (chosen := group.intersection(wanted))]
    order = [*suite.slowest, *(row.name for row in rows)]
    rows = sorted(rows, key=lambda row: order.index(row.name))
    return [Task(row, everyone - group) for row in rows for group in groups]


def _parser() -> argparse.ArgumentParser:
    suites = "\n".join(f"  {name:16}{suite.description}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog=f"suites:\n{suites}\n\n`python -m bench chart` draws the results of `kernels`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, defaults = parser.add_argument, Options()
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    add("suite", nargs="?", choices=list(SUITES), default="kernels", metavar="SUITE")
    add("--device", choices=devices, default=devices[0])
    add("--out", type=Path, default=defaults.out, help="(default: bench/results)")
    add("--cases", nargs="+", metavar="NAME", help="names, or patterns such as 'conv*'")
    add("--sizes", nargs="+", metavar="SIZE", help="small, large, or the points along each axis")
    add("--contenders", nargs="+", metavar="NAME", help="(default: all of the suite's)")
    add("--steps", type=int, help="of a simulation (default: each case's own)")
    add("--repeats", type=int, help="warm starts (default: 3), or races of fairness (100)")
    add("--seconds", type=float, default=defaults.seconds, help="of tuning-share's run (60)")
    add("--candidates", nargs="+", metavar="NAME", help="passed to autofuse")
    add("--budget", type=float, metavar="SECONDS", help="passed to autofuse")
    add("--first-kernel", action="store_true", help="time autofuse without finishing its races")
    add("--lossy", action="store_true", help="build the schedules as lossy=True would")
    add(
        "--jobs",
        type=int,
        default=defaults.jobs,
        help="cases to prepare at once. Timing stays exclusive, but the tuning that Inductor and "
        "autofuse do while they prepare then shares the machine (default: 1)",
    )
    add(
        "--limit",
        type=float,
        default=defaults.limit,
        metavar="SECONDS",
        help="for preparing one contender, and for timing one case (default: 600)",
    )
    add(
        "--deadline",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="stop preparing this long after the start. What is ready is then timed, within "
        f"{OVERTIME_SECONDS:.0f} s more",
    )
    add("--resume", action="store_true", help="measure only the cases that --out lacks")
    return parser


if __name__ == "__main__":
    main(sys.argv[1:])
