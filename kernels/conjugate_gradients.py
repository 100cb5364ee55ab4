"""Conjugate gradients for a screened Poisson equation on a periodic grid."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Device
from kernels.simulation import Simulation, main


def operator(p: Tensor) -> Tensor:
    """(0.0001 − ∇²) p, which is symmetric and positive definite."""
    return 4.0001 * p - (p.roll(1, 0) + p.roll(-1, 0) + p.roll(1, 1) + p.roll(-1, 1))


def solve(b: Tensor, iterations: int, tolerance: float) -> Tensor:
    """The x for which `operator(x)` is `b`, to within a residual of `tolerance`."""
    # The solution, its residual and the search direction.
    x, r, p = torch.zeros_like(b), b.clone(), b.clone()
    rr = (r * r).sum()
    for _ in range(iterations):
        ap = operator(p)
        alpha = rr / (p * ap).sum()
        x = x + alpha * p
        r = r - alpha * ap
        new_rr = (r * r).sum()
        if new_rr.sqrt() < tolerance:
            break
        p, rr = r + new_rr / rr * p, new_rr
    return x


def make_inputs(n: int, steps: int, device: Device) -> Arguments:
    b = torch.randn(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return b.to(device), steps, 1e-10


SIMULATION = Simulation(solve, make_inputs, steps=200)

if __name__ == "__main__":
    main(SIMULATION)
