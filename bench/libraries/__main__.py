"""Times matrix products and networks through autofuse, beside hand-picked torch options."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import asdict

from bench.environment import describe, empty_cache
from bench.libraries.cases import CASES
from bench.libraries.contest import PEERS, prepare, teams_for, time_prepared
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.processes import family, kill
from bench.ratios import fastest
from bench.results import Measurement, Outcome, write_json
from bench.summary import table
from bench.targets import Verdict

MOST_SLOWDOWN = 1.05
#: The processes take turns, so that a slow spell of the host does not fall on one alone.
TURNS = 3


class _Job:
    """One team of contenders on one case, in a process of its own."""

    def __init__(self, name: str, team: tuple[str, ...], options: argparse.Namespace) -> None:
        self.name, self._team, self._device = name, team, options.device
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))
        self._pid = self.process.submit(os.getpid)
        arguments = name, team, options.device, options.scale, autofuse_options(options)
        self.preparation = self.process.submit(prepare, *arguments)
        self._is_late = False

    def stop_if_late(self) -> None:
        self._is_late = not self.preparation.done()
        if self._is_late:
            kill(family(self._pid.result()))

    def timed(self) -> dict[str, Outcome]:
        if self._is_late:
            return dict.fromkeys(self._team, Outcome("timeout"))
        try:
            return self.process.submit(
                time_prepared, self.preparation.result(), self._device
            ).result()
        except Exception as error:
            return dict.fromkeys(self._team, Outcome("failed", str(error.__cause__ or error)))


def measure(options: argparse.Namespace) -> list[Measurement]:
    """All are prepared side by side. Then they are timed one process at a time."""
    multiprocessing.set_forkserver_preload(["torch"])
    rows = {name: Measurement(name, "library", 0, "float32") for name in options.cases}
    jobs, end = [], time.monotonic() + options.limit
    for name in rows:
        for team in teams_for(CASES[name], options.device):
            jobs.append(_Job(name, team, options))
            if options.device == "cpu":  # a second compiler would disturb autofuse's race
                wait([jobs[-1].preparation], end - time.monotonic())
    wait([job.preparation for job in jobs], end - time.monotonic())
    for job in jobs:
        job.stop_if_late()
    turns = [[job.timed() for job in jobs] for _ in range(TURNS)]
    for job, timings in zip(jobs, zip(*turns, strict=True), strict=True):
        outcomes = {name: _median([each[name] for each in timings]) for name in timings[0]}
        rows[job.name].outcomes |= outcomes
        for contender, outcome in outcomes.items():
            figure = f"{outcome.seconds * 1e6:,.1f} µs" if outcome.seconds else outcome.status
            account = outcome.reason or outcome.details.get("report", "")
            print(f"{job.name}, {contender}: {figure}\n{account}".strip(), flush=True)
    for job in jobs:
        job.process.shutdown(wait=False)
    return list(rows.values())


def _median(outcomes: list[Outcome]) -> Outcome:
    return sorted(outcomes, key=lambda outcome: outcome.seconds or 0)[len(outcomes) // 2]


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
    with empty_cache():
        rows = measure(options)
    targets = [str(verdict(row)) for row in rows]
    results = {"measurements": [asdict(row) for row in rows], "targets": targets}
    write_json(options.out / "libraries.json", {"environment": describe(options.device), **results})
    print("", as_table(rows), "", *targets, sep="\n", flush=True)


if __name__ == "__main__":
    main()
