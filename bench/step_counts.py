"""Whether the wait for a first result, and the memory, depend on the number of steps.

python -m bench.step_counts --steps 100 1000000
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from autofuse import autofuse
from bench.environment import empty_cache
from bench.loops import SIMULATIONS
from bench.memory import peak_bytes
from bench.options import parser_with_device_and_out
from bench.summary import table
from kernels.case import tensors_in

_COLUMNS = ["", "first result, s", "the run, s", "wait, s", "one step more, s", "peak, MiB"]


def measure(name: str, n: int, steps: int, device: str) -> list[str]:
    simulation = SIMULATIONS[name]
    fused = autofuse(simulation.function)

    def seconds(steps: int) -> float:
        inputs, start = simulation.make_inputs(n, steps, device), time.perf_counter()
        tensors_in(fused(*inputs))[0].cpu()
        return time.perf_counter() - start

    with empty_cache():
        first, run, other = seconds(steps), seconds(steps), seconds(steps + 1)
        peak = peak_bytes(partial(fused, *simulation.make_inputs(n, steps, device)), device)
    times = (f"{each:.3f}" for each in (first, run, first - run, other))
    return [f"{name} {n}², {steps:,} steps", *times, f"{peak / 2**20:.1f}"]


def main() -> None:
    parser = parser_with_device_and_out("python -m bench.step_counts", __doc__)
    parser.add_argument("--cases", nargs="+", choices=list(SIMULATIONS), default=["wave"])
    parser.add_argument("--size", type=int, default=256, metavar="N")
    parser.add_argument("--steps", nargs="+", type=int, default=[100, 1_000_000])
    options, rows = parser.parse_args(), []
    for name in options.cases:
        for steps in options.steps:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(measure, name, options.size, steps, options.device)
                rows.append(job.result())
    print(table(_COLUMNS, rows))


if __name__ == "__main__":
    main()
