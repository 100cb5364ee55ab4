"""Jacobi relaxation of Poisson's equation on a square with fixed boundary values."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

SWEEPS = 6


def jacobi_sweeps(u: Tensor, source: Tensor, dx: float) -> Tensor:
    """Six sweeps towards -∇²u = source."""
    for _ in range(SWEEPS):
        neighbours = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u = u.clone()
        u[1:-1, 1:-1] = 0.25 * (neighbours + dx**2 * source[1:-1, 1:-1])
    return u


def make_inputs(
    n: int = 1024, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Arguments:
    """A rough first guess, as a multigrid smoother would meet it."""
    x, y = angles(n, 2, device)
    guess = 1 + 0.1 * x + 0.2 * torch.sin(0.3 * n * x) * torch.cos(0.2 * n * y)
    source = 50 * torch.sin(x) * torch.sin(2 * y)
    return guess.to(dtype), source.to(dtype), 1 / n


CASE = Case(jacobi_sweeps, make_inputs, torch.float32, sizes(small=16, cpu=1024, cuda=4096))

if __name__ == "__main__":
    main(CASE)
