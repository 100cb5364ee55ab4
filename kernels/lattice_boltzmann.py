"""Lattice Boltzmann on a periodic square: D2Q9 with the BGK collision."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

VELOCITIES = ((0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1))
WEIGHTS = (4 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 36, 1 / 36, 1 / 36, 1 / 36)


def moments(f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The density and the velocity of the nine populations."""
    density = f.sum(0)
    ux = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / density
    uy = (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / density
    return density, ux, uy


def equilibrium(density: Tensor, ux: Tensor, uy: Tensor) -> list[Tensor]:
    speed_squared = ux**2 + uy**2
    populations = []
    for (cx, cy), weight in zip(VELOCITIES, WEIGHTS, strict=True):
        cu = cx * ux + cy * uy
        populations.append(weight * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * speed_squared))
    return populations


def lattice_boltzmann_step(f: Tensor, tau: float) -> Tensor:
    """Collides, then streams, the populations (9, n, n). The viscosity is (tau - 1/2) / 3."""
    f_eq = equilibrium(*moments(f))
    streamed = []
    for i, velocity in enumerate(VELOCITIES):
        collided = f[i] - (f[i] - f_eq[i]) / tau
        streamed.append(torch.roll(collided, velocity, dims=(0, 1)))
    return torch.stack(streamed)


def make_inputs(
    n: int = 512, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Arguments:
    """A Taylor–Green vortex."""
    x, y = angles(n, 2, device)
    speed = 0.05
    density = 1 + 0.75 * speed**2 * (torch.cos(2 * x) + torch.cos(2 * y))
    ux, uy = speed * torch.sin(x) * torch.cos(y), -speed * torch.cos(x) * torch.sin(y)
    return torch.stack(equilibrium(density, ux, uy)).to(dtype), 0.8


CASE = Case(lattice_boltzmann_step, make_inputs, torch.float32, sizes(small=16, cpu=512, cuda=4096))

if __name__ == "__main__":
    main(CASE)
