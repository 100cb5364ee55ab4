"""Heat equation in a periodic cube: the seven-point stencil."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

DIFFUSIVITY = 0.5


def laplacian(u: Tensor, dx: float) -> Tensor:
    neighbours = (
        torch.roll(u, 1, 0)
        + torch.roll(u, -1, 0)
        + torch.roll(u, 1, 1)
        + torch.roll(u, -1, 1)
        + torch.roll(u, 1, 2)
        + torch.roll(u, -1, 2)
    )
    return (neighbours - 6 * u) / dx**2


def heat_step(u: Tensor, dt: float, dx: float) -> Tensor:
    """One forward Euler step of u_t = κ ∇²u."""
    return u + dt * DIFFUSIVITY * laplacian(u, dx)


def make_inputs(
    n: int = 128, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Arguments:
    x, y, z = angles(n, 3, device)
    hot_spot = torch.exp(2 * (torch.cos(x - 1) + torch.cos(y - 2) + torch.cos(z - 3) - 3))
    dx = 1 / n
    return (1 + hot_spot).to(dtype), 0.125 * dx**2 / DIFFUSIVITY, dx


CASE = Case(heat_step, make_inputs, torch.float32, sizes(small=16, cpu=128, cuda=384))

if __name__ == "__main__":
    main(CASE)
