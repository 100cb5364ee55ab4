"""Whole simulations in plain PyTorch, beside those in `kernels/`. `jax_loops.py` has their twins.

This module imports neither autofuse nor a peer, because `fresh_process.py` times imports.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels import cavity, conjugate_gradients, gray_scott, particle_in_cell, seismic
from kernels.case import Arguments, Device
from kernels.simulation import Simulation


def heat_step(u: Tensor) -> Tensor:
    return u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)


def heat(u: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u = heat_step(u)
    return u


def wave_step(u: Tensor, previous: Tensor, c2: Tensor) -> Tensor:
    return 2 * u - previous + c2 * seismic.laplacian(u)


def wave(u: Tensor, previous: Tensor, c2: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u, previous = wave_step(u, previous, c2), u
    return u


def _neighbours_3d(u: Tensor, distance: int) -> Any:
    return sum(u.roll(sign * distance, axis) for axis in range(3) for sign in (1, -1))


def heat_3d(u: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u = u + 0.1 * (_neighbours_3d(u, 1) - 6 * u)
    return u


def wave_3d(u: Tensor, previous: Tensor, c2: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        laplacian = 4 / 3 * _neighbours_3d(u, 1) - _neighbours_3d(u, 2) / 12 - 7.5 * u
        u, previous = 2 * u - previous + c2 * laplacian, u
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


def _noise(device: Device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)


def _heat_inputs(dimensions: int, n: int, steps: int, device: Device) -> Arguments:
    return _noise(device, *[n] * dimensions), steps


def _wave_inputs(dimensions: int, n: int, steps: int, device: Device) -> Arguments:
    u = _noise(device, *[n] * dimensions)
    return u, u.clone(), torch.full_like(u, 0.1), steps


def _reaction_inputs(n: int, steps: int, device: Device) -> Arguments:
    return *gray_scott.make_inputs(n, device=device), steps


def _maxwell_inputs(n: int, steps: int, device: Device) -> Arguments:
    return _noise(device, n, n), _noise(device, n, n - 1), _noise(device, n - 1, n), steps


def _mixture_inputs(n: int, steps: int, device: Device) -> Arguments:
    return 0.1 * _noise(device, n, n), steps


def _tsunami_inputs(n: int, steps: int, device: Device) -> Arguments:
    height = _noise(device, n, n)
    u, v = height.new_zeros(n + 1, n), height.new_zeros(n, n + 1)
    return height, u, v, 0.3 + 0.1 * height.tanh(), steps


SIMULATIONS = {
    "heat": Simulation(heat, partial(_heat_inputs, 2)),
    "wave": Simulation(wave, partial(_wave_inputs, 2)),
    "seismic": seismic.SIMULATION,
    "conjugate_gradients": conjugate_gradients.SIMULATION,
    "cavity": cavity.SIMULATION,
    "particle_in_cell": particle_in_cell.SIMULATION,
    "reaction": Simulation(reaction, _reaction_inputs),
    "maxwell": Simulation(maxwell, _maxwell_inputs),
    "heat_3d": Simulation(heat_3d, partial(_heat_inputs, 3)),
    "wave_3d": Simulation(wave_3d, partial(_wave_inputs, 3)),
    "phase_separation": Simulation(phase_separation, _mixture_inputs),
    "tsunami": Simulation(tsunami, _tsunami_inputs),
}


# Three of them again, as a Python loop round a step that the caller may have compiled.


def heat_by_steps(step: Callable[[Tensor], Tensor], u: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u = step(u)
    return u


def shot_by_steps(
    step: Callable[..., Tensor], c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor
) -> Tensor:
    u, previous, traces = torch.zeros_like(c2), torch.zeros_like(c2), []
    for t in range(len(wavelet)):
        u, previous = step(u, previous, c2), u
        u[20, 30] += wavelet[t]
        traces.append(u[rows, columns])
    return torch.stack(traces)


def conjugate_gradients_step(x: Tensor, r: Tensor, p: Tensor, rr: Tensor) -> tuple[Tensor, ...]:
    ap = conjugate_gradients.operator(p)
    alpha = rr / (p * ap).sum()
    x, r = x + alpha * p, r - alpha * ap
    new_rr = (r * r).sum()
    return x, r, r + new_rr / rr * p, new_rr


def conjugate_gradients_by_steps(
    step: Callable[..., tuple[Tensor, ...]], b: Tensor, iterations: int, tolerance: float
) -> Tensor:
    x, r, p, rr = torch.zeros_like(b), b.clone(), b.clone(), (b * b).sum()
    for _ in range(iterations):
        x, r, p, rr = step(x, r, p, rr)
        if math.sqrt(rr.item()) < tolerance:
            break
    return x


#: The loop, and the step that it takes as its first argument.
BY_STEPS: dict[str, tuple[Callable[..., Tensor], Callable[..., Any]]] = {
    "heat": (heat_by_steps, heat_step),
    "seismic": (shot_by_steps, wave_step),
    "conjugate_gradients": (conjugate_gradients_by_steps, conjugate_gradients_step),
}
