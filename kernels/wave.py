"""Acoustic waves in a periodic cube: eighth order in space, leapfrog in time."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

# The second derivative's weights at distances 0 to 4.
WEIGHTS = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)


def laplacian(p: Tensor, dx: float) -> Tensor:
    total = 3 * WEIGHTS[0] * p
    for dim in range(3):
        for k in range(1, 5):
            total = total + WEIGHTS[k] * (torch.roll(p, k, dim) + torch.roll(p, -k, dim))
    return total / dx**2


def wave_step(p: Tensor, p_old: Tensor, speed: Tensor, dt: float, dx: float) -> Tensor:
    """The next pressure field under p_tt = c² ∇²p."""
    return 2 * p - p_old + (speed * dt) ** 2 * laplacian(p, dx)


def make_inputs(
    n: int = 128, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Arguments:
    """A pulse at rest in a layered medium."""
    x, y, z = angles(n, 3, device)
    pulse = torch.exp(-3 * (torch.cos(x) + torch.cos(y) + torch.cos(z) + 3)).to(dtype)
    speed = 1.5 + 0.5 * torch.tanh(3 * torch.sin(z + 0.3 * torch.sin(x)))
    return pulse, pulse.clone(), speed.to(dtype), 0.2 / n, 1 / n


def advance(arguments: Arguments, p_new: Tensor) -> Arguments:
    p, _, *constants = arguments
    return p_new, p, *constants


CASE = Case(wave_step, make_inputs, torch.float32, sizes(small=16, cpu=128, cuda=384), advance)

if __name__ == "__main__":
    main(CASE)
