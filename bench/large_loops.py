"""Loops on grids far larger than the cache, against a copy of one step's bytes, XLA and Devito.

python -m bench.large_loops --peers xla
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autofuse import autofuse
from bench import loops
from bench.environment import empty_cache
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.summary import table
from bench.timer import BATCH_SECONDS, Loop, time_interleaved, torch_loop
from kernels import gray_scott, seismic
from kernels.case import Arguments, Device, tensors_in
from kernels.runner import deviation

#: Eager is compared on this many: two passes of the deepest blocking, and a remainder.
_CHECKED_STEPS = 19


def _ring(u: Tensor, distance: int) -> Any:
    return sum(u.roll(sign * distance, axis) for axis in range(3) for sign in (1, -1))


def heat_3d(u: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u = u + 0.1 * (_ring(u, 1) - 6 * u)
    return u


def wave_3d(u: Tensor, previous: Tensor, c2: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u, previous = 2 * u - previous + c2 * (4 / 3 * _ring(u, 1) - _ring(u, 2) / 12 - 7.5 * u), u
    return u


def reaction(u: Tensor, v: Tensor, dt: float, steps: int) -> tuple[Tensor, Tensor]:
    for _ in range(steps):
        u, v = gray_scott.gray_scott_step(u, v, dt)
    return u, v


def maxwell(ez: Tensor, hx: Tensor, hy: Tensor, steps: int) -> Tensor:
    """Yee's scheme in a metal box, in place."""
    for _ in range(steps):
        hx -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy += 0.5 * (ez[1:] - ez[:-1])
        ez[1:-1, 1:-1] += 0.5 * (hy[1:, 1:-1] - hy[:-1, 1:-1] - hx[1:-1, 1:] + hx[1:-1, :-1])
    return ez


def phase_separation(c: Tensor, steps: int) -> Tensor:
    """Cahn-Hilliard between walls that nothing crosses."""

    def laplacian(a: Tensor) -> Tensor:
        a = F.pad(a[None], (1, 1, 1, 1), mode="replicate")[0]
        return a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * a[1:-1, 1:-1]

    for _ in range(steps):
        c = c + 0.01 * laplacian(c**3 - c - 0.5 * laplacian(c))
    return c


def tsunami(height: Tensor, u: Tensor, v: Tensor, depth: Tensor, steps: int) -> tuple[Any, ...]:
    """Linear shallow water over a sea bed, with a tide, a gauge and the highest water."""
    highest, gauge = height.clone(), []
    for n in range(steps):
        u[1:-1] -= 0.3 * (height[1:] - height[:-1])
        v[:, 1:-1] -= 0.3 * (height[:, 1:] - height[:, :-1])
        height -= depth * (u[1:] - u[:-1] + v[:, 1:] - v[:, :-1])
        height[0] = 0.1 * math.sin(0.05 * n)
        highest = torch.maximum(highest, height)
        gauge.append(height[100, 200].clone())
    return highest, torch.stack(gauge)


def _mixture_inputs(n: int, steps: int, device: Device) -> Arguments:
    return 0.1 * _noise(device, n, n), steps


def _tsunami_inputs(n: int, steps: int, device: Device) -> Arguments:
    height = _noise(device, n, n)
    u, v = height.new_zeros(n + 1, n), height.new_zeros(n, n + 1)
    return height, u, v, 0.3 + 0.1 * height.tanh(), steps


def _noise(device: Device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)


def _heat_inputs(rank: int, n: int, steps: int, device: Device) -> Arguments:
    return _noise(device, *[n] * rank), steps


def _wave_inputs(rank: int, n: int, steps: int, device: Device) -> Arguments:
    u = _noise(device, *[n] * rank)
    return u, u.clone(), torch.full_like(u, 0.1), steps


def _reaction_inputs(n: int, steps: int, device: Device) -> Arguments:
    return *gray_scott.make_inputs(n, device=device), steps


def _maxwell_inputs(n: int, steps: int, device: Device) -> Arguments:
    return _noise(device, n, n), _noise(device, n, n - 1), _noise(device, n - 1, n), steps


class Case(NamedTuple):
    function: Callable[..., Any]
    make_inputs: Callable[[int, int, Device], Arguments]
    #: The fields that a step reads and those that it writes, together.
    fields: int
    #: Points along each axis.
    sizes: dict[str, int]


_FLAT, _CUBE = {"cpu": 4096, "cuda": 4096}, {"cpu": 256, "cuda": 480}
CASES = {
    "heat": Case(loops.heat, partial(_heat_inputs, 2), 2, {"cpu": 4096, "cuda": 8192}),
    "wave": Case(loops.wave, partial(_wave_inputs, 2), 4, _FLAT),
    "seismic": Case(seismic.shot, seismic.make_inputs, 4, _FLAT),
    "reaction": Case(reaction, _reaction_inputs, 4, _FLAT),
    "maxwell": Case(maxwell, _maxwell_inputs, 6, _FLAT),
    "heat_3d": Case(heat_3d, partial(_heat_inputs, 3), 2, _CUBE),
    "wave_3d": Case(wave_3d, partial(_wave_inputs, 3), 4, _CUBE),
    # These were written after the compiler was tuned, and have no twins.
    "phase_separation": Case(phase_separation, _mixture_inputs, 2, _FLAT),
    "tsunami": Case(tsunami, _tsunami_inputs, 9, _FLAT),
}


def _peers(name: str, case: Case, n: int, options: argparse.Namespace) -> dict[str, Loop]:
    arguments = case.make_inputs(n, options.steps, options.device)
    source = torch.ones(arguments[0].numel() * case.fields // 2, device=options.device)
    found = {"copy": torch_loop(partial(torch.empty_like(source).copy_, source), options.device)}
    if "xla" in options.peers and name not in ("phase_separation", "tsunami"):
        found["XLA"] = loops.xla_twin(name, arguments)[0]
    if "devito" in options.peers and name.startswith(("heat", "wave")):
        from bench import devito_loops

        found["Devito"] = Loop(devito_loops.tuned(name, arguments), lambda _: None)
    return found


def measure(name: str, options: argparse.Namespace) -> tuple[list[str], dict[str, float]]:
    """A row of the table, and each peer's time as a multiple of ours."""
    case, device = CASES[name], options.device
    n = options.size or case.sizes[device]
    short, long = (
        partial(case.make_inputs, n, steps, device) for steps in (_CHECKED_STEPS, options.steps)
    )
    with empty_cache():
        fused, start = autofuse(case.function, **autofuse_options(options)), time.perf_counter()
        tensors_in(fused(*long()))[0].flatten()[0].item()
        first = time.perf_counter() - start
        winner = fused.report(wait=not options.first_kernel).winner
        error = deviation(tensors_in(fused(*short())), tensors_in(case.function(*short())))
        contenders = _peers(name, case, n, options)
        contenders["ours"] = torch_loop(partial(fused, *long()), device)
        timings = time_interleaved(contenders, BATCH_SECONDS[device])
    each = {k: t.seconds / (1 if k == "copy" else options.steps) for k, t in timings.items()}
    ours = each.pop("ours")
    cells = [f"{each.get(peer, math.nan) * 1e6:,.1f}" for peer in ("copy", "XLA", "Devito")]
    wait = first - ours * options.steps
    row = [f"{name} {n}, {winner}", f"{ours * 1e6:,.1f}", *cells, f"{ours / each['copy']:.2f}"]
    print(*(row := [*row, f"{wait:.1f}", f"{error:.0e}"]), sep=" | ", flush=True)
    return row, {peer: seconds / ours for peer, seconds in each.items()}


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = parser_with_device_and_out("python -m bench.large_loops", __doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--size", type=int, metavar="N", help="(default: each case's own)")
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--peers", nargs="+", choices=["xla", "devito"], default=[])
    parser.add_argument("--first-kernel", action="store_true", help="do not finish the races")
    add_autofuse_options(parser)
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    rows, ratios = zip(*(measure(name, options) for name in options.cases), strict=True)
    columns = ["µs a step", "autofuse", "copy", "XLA", "Devito", "of a copy", "wait, s"]
    print(table([*columns, "from eager"], list(rows)))
    for peer in ("XLA", "Devito"):
        if found := [each[peer] for each in ratios if peer in each]:
            print(f"{statistics.geometric_mean(found):.2f}× {peer}, as a geometric mean")


if __name__ == "__main__":
    main()
