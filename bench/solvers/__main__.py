"""Times public solvers under eager, torch.compile and autofuse. Writes solvers.md and .json."""

import argparse
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.util import find_spec

from bench.environment import describe, empty_cache
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.results import Measurement, write_json
from bench.solvers import SOLVERS, summary
from bench.solvers.process import TrialProcess

CONTENDERS = ("autofuse", "compile")


def main() -> None:
    options = _parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # leave no trial behind
    rows = [
        Measurement(name, size, _points(name, options.device, size), dtype="")
        for size in options.sizes
        for name in options.cases
        if (options.device, size) != ("cpu", "million")
    ]
    trials = [(row, contender) for row in rows for contender in options.contenders]
    with empty_cache():
        try:
            for first in range(0, len(trials), options.jobs):
                _run_together(trials[first : first + options.jobs], options)
        finally:
            _save(rows, options)
            print(summary.as_markdown(rows, options.device), flush=True)


def _points(solver: str, device: str, size: str) -> int:
    """A million cells is the CPU's large size. On a GPU it is too few to hide a launch."""
    sizes = SOLVERS[solver].sizes
    return sizes["cpu"]["large"] if size == "million" else sizes[device][size]


def _run_together(trials: list[tuple[Measurement, str]], options: argparse.Namespace) -> None:
    """Prepares them side by side, then times each while the others are idle."""
    settings = options.device, autofuse_options(options), options.limit
    with ExitStack() as stack:
        running = [
            stack.enter_context(closing(TrialProcess(row, contender, *settings)))
            for row, contender in trials
        ]
        for process in running:
            process.wait_until_prepared()
        for process in running:
            process.time()
            outcome = process.row.outcomes[process.contender]
            print(process.row.label, process.contender, outcome.status, file=sys.stderr, flush=True)


def _save(rows: list[Measurement], options: argparse.Namespace) -> None:
    data = {
        "environment": describe(options.device),
        "measurements": [asdict(row) for row in rows],
        "geometric_mean": summary.geometric_means(rows),
        "targets": [str(verdict) for verdict in summary.verdicts(rows)],
    }
    write_json(options.out / "solvers.json", data)
    (options.out / "solvers.md").write_text(
        summary.as_markdown(rows, options.device), encoding="utf-8"
    )


def _parse_options() -> argparse.Namespace:
    parser = parser_with_device_and_out("python -m bench.solvers", __doc__)
    for flag, choices in [("cases", SOLVERS), ("sizes", summary.SIZES), ("contenders", CONTENDERS)]:
        parser.add_argument(f"--{flag}", nargs="+", choices=list(choices), default=list(choices))
    add_autofuse_options(parser)
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="trials that prepare at once. Timing is exclusive, but autofuse's races then share "
        "the machine (default: 1)",
    )
    parser.add_argument(
        "--limit",
        type=float,
        default=600,
        metavar="SECONDS",
        help="time allowed to prepare one contender, and again to time it (default: 600)",
    )
    options = parser.parse_args()
    if min(options.jobs, options.limit) <= 0:
        parser.error("--jobs and --limit must be positive")
    if missing := [name for name in options.cases if find_spec(name) is None]:
        parser.error(f"not installed: {', '.join(missing)}. Run pip install -e '.[solvers]'")
    return options


if __name__ == "__main__":
    main()
