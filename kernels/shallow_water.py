"""Rotating shallow water in a closed basin, on an Arakawa C-grid.

The depth h is (n, n), at cell centres. The velocities u, (n + 1, n), and v, (n, n + 1), are on the
faces, and are zero on the walls.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

GRAVITY = 9.81
CORIOLIS = 2.0


def mean_x(a: Tensor) -> Tensor:
    return 0.5 * (a[1:] + a[:-1])


def mean_y(a: Tensor) -> Tensor:
    return 0.5 * (a[:, 1:] + a[:, :-1])


def diff_x(a: Tensor) -> Tensor:
    return a[1:] - a[:-1]


def diff_y(a: Tensor) -> Tensor:
    return a[:, 1:] - a[:, :-1]


def shallow_water_step(
    h: Tensor, u: Tensor, v: Tensor, dt: float, dx: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One forward-backward step of the vector-invariant equations, with free-slip walls."""
    flux_x = F.pad(mean_x(h) * u[1:-1], (0, 0, 1, 1))
    flux_y = F.pad(mean_y(h) * v[:, 1:-1], (1, 1))
    h_new = h - dt / dx * (diff_x(flux_x) + diff_y(flux_y))

    vorticity = CORIOLIS + F.pad(diff_x(v[:, 1:-1]) - diff_y(u[1:-1]), (1, 1, 1, 1)) / dx
    bernoulli = GRAVITY * h_new + 0.5 * (mean_x(u**2) + mean_y(v**2))
    du = mean_y(vorticity[1:-1] * mean_x(v)) - diff_x(bernoulli) / dx
    dv = -mean_x(vorticity[:, 1:-1] * mean_y(u)) - diff_y(bernoulli) / dx
    return h_new, u + dt * F.pad(du, (0, 0, 1, 1)), v + dt * F.pad(dv, (1, 1))


def make_inputs(
    n: int = 1024, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    """A mound of water beside a gyre."""
    x, y = angles(n, 2, device)
    h = 1 + 0.05 * torch.exp(-((x - 2) ** 2) - (y - 3) ** 2)
    stream = F.pad(mean_x(mean_y(0.03 * torch.sin(x / 2) * torch.sin(y / 2))), (1, 1, 1, 1))
    u, v = -diff_y(stream) * n, diff_x(stream) * n
    return h.to(dtype), u.to(dtype), v.to(dtype), 0.1 / n, 1 / n


CASE = Case(shallow_water_step, make_inputs, torch.float64, sizes(small=16, cpu=1024, cuda=4096))

if __name__ == "__main__":
    main(CASE)
