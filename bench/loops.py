"""Whole simulations with the decorator round the time loop, against eager and XLA's compiled loop.

python -m bench.loops --sizes 256 512
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autofuse import autofuse
from bench.environment import empty_cache
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.summary import table
from bench.timer import BATCH_SECONDS, Loop, time_interleaved, torch_loop
from kernels import cavity, conjugate_gradients, particle_in_cell, seismic
from kernels.case import Arguments, Device, tensors_in
from kernels.runner import deviation
from kernels.simulation import Simulation


def heat(u: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u = u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
    return u


def wave(u: Tensor, previous: Tensor, c2: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u, previous = 2 * u - previous + c2 * seismic.laplacian(u), u
    return u


def _noise(n: int, device: Device) -> Tensor:
    return torch.randn(n, n, generator=torch.Generator().manual_seed(0)).to(device)


def _wave_inputs(n: int, steps: int, device: Device) -> Arguments:
    return _noise(n, device), _noise(n, device), torch.full((n, n), 0.1, device=device), steps


SIMULATIONS = {
    "heat": Simulation(heat, lambda n, steps, device: (_noise(n, device), steps), steps=1000),
    "wave": Simulation(wave, _wave_inputs, steps=1000),
    "seismic": seismic.SIMULATION,
    "conjugate_gradients": conjugate_gradients.SIMULATION,
    "cavity": cavity.SIMULATION,
    "particle_in_cell": particle_in_cell.SIMULATION,
}
#: Eager runs the whole loop once, for the answer, and is timed on that run.
_COLUMNS = ["µs a step", "eager", "XLA", "autofuse", "× XLA", "× eager", "wait, s", "from eager"]


def _timed(call: Callable[[], Any]) -> tuple[list[Tensor], float]:
    start = time.perf_counter()
    result = [each.cpu() for each in tensors_in(call())]
    return result, time.perf_counter() - start


def xla_twin(name: str, arguments: Arguments) -> tuple[Loop, list[Tensor]]:
    import jax

    from bench import jax_loops

    jax.config.update("jax_enable_x64", True)
    given = (jax.numpy.asarray(a.cpu().numpy()) if torch.is_tensor(a) else a for a in arguments)
    call = getattr(jax_loops, name)(*given)
    result = [torch.from_numpy(np.array(each)) for each in jax.tree.leaves(call())]
    return Loop(call, jax.block_until_ready), result


def measure(name: str, n: int, options: argparse.Namespace) -> tuple[list[str], float, float]:
    """A row of the table, and how many times as fast as XLA and as eager autofuse is."""
    simulation, device = SIMULATIONS[name], options.device
    steps = options.steps or simulation.steps
    inputs = partial(simulation.make_inputs, n, steps, device)
    simulation.function(*simulation.make_inputs(n, 2, device))
    expected, eager = _timed(partial(simulation.function, *inputs()))
    xla, theirs = xla_twin(name, inputs())
    with empty_cache():
        fused = autofuse(simulation.function, **autofuse_options(options))
        ours, first = _timed(partial(fused, *inputs()))
        report = fused.report(wait=not options.first_kernel)
        loops = {"xla": xla, "ours": torch_loop(partial(fused, *inputs()), device)}
        timings = time_interleaved(loops, BATCH_SECONDS[device])
    seconds = [eager, timings["xla"].seconds, timings["ours"].seconds]
    ratios = seconds[1] / seconds[2], eager / seconds[2]
    errors = f"{deviation(ours, expected):.0e}; XLA {deviation(theirs, expected):.0e}"
    cells = [*(f"{each / steps * 1e6:,.1f}" for each in seconds), *(f"{r:.2f}" for r in ratios)]
    row = [f"{name} {n}², {report.winner}", *cells, f"{first - seconds[2]:.1f}", errors]
    print(*row, sep=" | ", flush=True)
    return row, *ratios


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = parser_with_device_and_out("python -m bench.loops", __doc__)
    parser.add_argument("--cases", nargs="+", choices=list(SIMULATIONS), default=list(SIMULATIONS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[256, 512], metavar="N")
    parser.add_argument("--steps", type=int, help="(default: each case's own)")
    parser.add_argument("--first-kernel", action="store_true", help="do not finish the races")
    add_autofuse_options(parser)
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    results = [measure(name, n, options) for n in options.sizes for name in options.cases]
    rows, over_xla, over_eager = zip(*results, strict=True)
    means = (f"{statistics.geometric_mean(each):.2f}" for each in (over_xla, over_eager))
    print(table(_COLUMNS, [*rows, ["geometric mean", "", "", "", *means, "", ""]]))


if __name__ == "__main__":
    main()
