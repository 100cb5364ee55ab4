"""Times matrix products and networks through autofuse, beside hand-picked torch options."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict

from bench.environment import describe
from bench.libraries.cases import CASES
from bench.libraries.contest import PEERS, prepare, teams_for, time_prepared
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.processes import family, kill
from bench.ratios import fastest
from bench.results import Measurement, Outcome, write_json
from bench.summary import table
from bench.targets import Verdict

MOST_SLOWDOWN = 1.05


def measure(options: argparse.Namespace) -> list[Measurement]:
    """All are prepared side by side. Then they are timed one process at a time."""
    device, spawn = options.device, multiprocessing.get_context("spawn")
    rows = {name: Measurement(name, "library", 0, "float32") for name in options.cases}
    end = time.monotonic() + options.limit
    with ExitStack() as stack:
        jobs = []
        for name, team in ((n, team) for n in rows for team in teams_for(CASES[n], device)):
            process = stack.enter_context(ProcessPoolExecutor(1, spawn))
            pid = process.submit(os.getpid)
            work = process.submit(
                prepare, name, team, device, options.scale, autofuse_options(options)
            )
            if device == "cpu":  # a second compiler would disturb autofuse's race
                wait([work], end - time.monotonic())
            jobs.append((rows[name], team, process, pid, work))
        _, late = wait([work for *_, work in jobs], end - time.monotonic())
        kill(p for *_, pid, work in jobs if work in late for p in family(pid.result()))
        for row, team, process, _, work in jobs:
            if work in late:
                row.outcomes |= dict.fromkeys(team, Outcome("timeout"))
            elif error := work.exception():
                row.outcomes |= dict.fromkeys(
                    team, Outcome("failed", str(error.__cause__ or error))
                )
            else:
                row.outcomes |= process.submit(time_prepared, work.result(), device).result()
    return list(rows.values())


def verdict(row: Measurement) -> Verdict:
    target = f"{row.case} within {MOST_SLOWDOWN - 1:.0%} of the best torch option"
    ours, best = row.seconds("autofuse"), fastest(row, PEERS)
    if ours is None or best is None:
        return Verdict(target, False, "autofuse, or every peer, has no time")
    missing = ", ".join(name for name in row.outcomes if row.seconds(name) is None)
    figure = f"{ours / best[0]:.2f} times as long as {best[1]}"
    return Verdict(target, ours <= MOST_SLOWDOWN * best[0], figure, missing and f"no {missing}")


def as_table(rows: list[Measurement]) -> str:
    def cell(row: Measurement, contender: str) -> str:
        if seconds := row.seconds(contender):
            return f"{seconds * 1e6:,.1f}"
        return row.outcomes[contender].status if contender in row.outcomes else ""

    lines = [
        [
            row.case,
            *(cell(row, contender) for contender in (*PEERS, "autofuse")),
            f"{row.outcomes['autofuse'].deviation or 0:.0e}",
            ", ".join(row.outcomes["autofuse"].details.get("winners", [])),
        ]
        for row in rows
    ]
    return table(["µs a call", *PEERS, "autofuse", "deviation", "winners"], lines)


def main() -> None:
    parser = parser_with_device_and_out("python -m bench.libraries", __doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=list(CASES), default=list(CASES), metavar="CASE"
    )
    parser.add_argument("--scale", type=float, default=1, help="of each batch and matrix side")
    parser.add_argument("--limit", type=float, default=1800, help="seconds to prepare all cases")
    add_autofuse_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="autofuse-bench-") as cache:
        os.environ["AUTOFUSE_CACHE"] = cache
        rows = measure(options)
    targets = [str(verdict(row)) for row in rows]
    results = {"measurements": [asdict(row) for row in rows], "targets": targets}
    write_json(options.out / "libraries.json", {"environment": describe(options.device), **results})
    for row in rows:
        reasons = dict.fromkeys(filter(None, (outcome.reason for outcome in row.outcomes.values())))
        print(row.case, row.outcomes["autofuse"].details.get("report", ""), *reasons, "", sep="\n")
    print(as_table(rows), "", *targets, sep="\n")


if __name__ == "__main__":
    main()
