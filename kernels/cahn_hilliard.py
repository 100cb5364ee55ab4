"""Phase separation on a periodic square: the Cahn–Hilliard equation, with a nine-point stencil."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

MOBILITY = 1.0
KAPPA = 0.5  # the energy of a gradient, which sets the width of an interface


def laplacian(a: Tensor, dx: float) -> Tensor:
    """The nine-point Laplacian. Its leading error is isotropic, so droplets stay round."""
    sides = sum(torch.roll(a, shift, dim) for dim in (0, 1) for shift in (1, -1))
    corners = sum(torch.roll(a, (i, j), (0, 1)) for i in (1, -1) for j in (1, -1))
    return (4 * sides + corners - 20 * a) / (6 * dx**2)


def cahn_hilliard_step(c: Tensor, dt: float, dx: float) -> Tensor:
    """One forward Euler step of c_t = M ∇²(c³ − c − κ ∇²c)."""
    potential = c**3 - c - KAPPA * laplacian(c, dx)
    return c + dt * MOBILITY * laplacian(potential, dx)


def make_inputs(
    n: int = 1024, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    """A mixture that has begun to separate, with domains about a dozen cells across."""
    x, y = angles(n, 2, device)
    k = max(1, n // 24)
    c = 0.1 + 0.5 * torch.sin(k * x + torch.sin(y)) * torch.cos(k * y) + 0.2 * torch.cos(x + 2 * y)
    return c.to(dtype), 0.02, 1.0


CASE = Case(cahn_hilliard_step, make_inputs, torch.float64, sizes(small=16, cpu=1024, cuda=4096))

if __name__ == "__main__":
    main(CASE)
