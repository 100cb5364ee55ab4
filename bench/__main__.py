"""Times the gallery under autofuse and its peers, and writes results.md and results.json."""

import argparse
import math
import shlex
import signal
import sys
import tempfile
import time

from bench import summary
from bench.contenders import CONTENDERS, contenders_for
from bench.coordinator import Coordinator, Task
from bench.environment import describe, usable_cores
from bench.job import Assignment
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.results import Measurement, Results
from kernels import GALLERY

# The slowest to compile start first, so that they do not finish last on an idle machine.
SLOW_TO_COMPILE = (
    "mhd",
    "elastic",
    "euler",
    "burgers",
    "lattice_boltzmann",
    "wave",
    "shallow_water",
    "fdtd",
)


def main() -> None:
    started = time.time()
    options = _parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # leave no stopped job behind
    options.out.mkdir(parents=True, exist_ok=True)
    results = _starting_results(options)
    results.commands.append(shlex.join(["python", "-m", "bench", *sys.argv[1:]]))

    def save() -> None:
        results.save(options.out / "results.json", summary.as_data(results))
        (options.out / "results.md").write_text(summary.as_markdown(results), encoding="utf-8")

    def record(measurement: Measurement) -> None:
        results.add(measurement)
        save()
        progress = f"{time.time() - started:4.0f} s  {measurement.label}"
        print(progress, measurement.error or "timed", file=sys.stderr, flush=True)

    tasks = _tasks(options, results, started + options.deadline)
    with tempfile.TemporaryDirectory(prefix="autofuse-bench-") as cache:
        coordinator = Coordinator(
            jobs=options.jobs,
            limit=options.limit,
            environment=_job_defaults(options, cache),
            record=record,
        )
        try:
            coordinator.run(tasks, options.out / "jobs.log")
        except KeyboardInterrupt:
            raise SystemExit("interrupted: --resume continues from here") from None
        finally:
            save()
            print(summary.as_markdown(results), flush=True)


def _parse_options() -> argparse.Namespace:
    parser = parser_with_device_and_out("python -m bench", __doc__)
    for flag, choices in [("cases", GALLERY), ("sizes", summary.SIZES), ("contenders", CONTENDERS)]:
        parser.add_argument(
            f"--{flag}",
            nargs="+",
            choices=list(choices),
            default=list(choices),
            metavar="NAME",
            help=f"any of {', '.join(choices)} (default: all)",
        )
    add_autofuse_options(parser)
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="workloads that compile at once. Timing is always exclusive, but the tuning that "
        "Inductor and autofuse do while they compile then shares the machine (default: 1)",
    )
    parser.add_argument(
        "--limit",
        type=float,
        default=300,
        metavar="SECONDS",
        help="time allowed to prepare one contender (default: 300)",
    )
    parser.add_argument(
        "--deadline",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="abandon preparation this long after the start, and time what is ready",
    )
    parser.add_argument("--resume", action="store_true", help="keep what --out already holds")
    options = parser.parse_args()
    if min(options.jobs, options.limit, options.deadline) <= 0:
        parser.error("--jobs, --limit and --deadline must be positive")
    return options


def _starting_results(options: argparse.Namespace) -> Results:
    environment = describe(options.device)
    path = options.out / "results.json"
    if not (options.resume and path.exists()):
        (options.out / "jobs.log").unlink(missing_ok=True)
        return Results(environment)
    results = Results.load(path)
    if changed := [key for key in environment if results.environment.get(key) != environment[key]]:
        raise SystemExit(f"cannot resume: {path} was measured with another {', '.join(changed)}")
    return results


def _tasks(options: argparse.Namespace, results: Results, deadline: float) -> list[Task]:
    tuning = autofuse_options(options)
    tasks = []
    for name in dict.fromkeys([*SLOW_TO_COMPILE, *GALLERY]):
        case = GALLERY[name]
        for size, n in case.sizes[options.device].items():
            if name not in options.cases or size not in options.sizes:
                continue
            wanted = [c for c in contenders_for(options.device, size) if c in options.contenders]
            measurement = Measurement(name, size, n, str(case.dtype).removeprefix("torch."))
            earlier = results.measurements.get(measurement.label)
            if earlier is None or not earlier.covers(wanted):
                assignment = Assignment(name, n, options.device, wanted, tuning, deadline)
                tasks.append(Task(assignment, measurement))
    return tasks


def _job_defaults(options: argparse.Namespace, cache: str) -> dict[str, str]:
    """Environment variables for the jobs. The user's own settings override them."""
    return {
        "AUTOFUSE_CACHE": cache,
        "AUTOFUSE_QUIET": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, usable_cores() // options.jobs)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **({"JAX_PLATFORMS": "cpu"} if options.device == "cpu" else {}),
    }


if __name__ == "__main__":
    main()
