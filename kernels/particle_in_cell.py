"""Two electron beams in a periodic plasma: particle-in-cell, with Ampère's law for the field."""

import math
import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Device
from kernels.simulation import Simulation, main

PARTICLES_PER_CELL = 32


def push(x: Tensor, v: Tensor, e: Tensor, dt: float, steps: int) -> tuple[Tensor, Tensor]:
    """Moves the particles at `x` through the electric field `e`. Lengths are in cells."""
    cells = len(e)
    for _ in range(steps):
        corner = x.floor()
        weight, left = x - corner, corner.long() % cells
        right = (left + 1) % cells
        v = v - dt * (e[left] * (1 - weight) + e[right] * weight)
        x = x + dt * v
        current = torch.zeros_like(e)
        current.index_add_(0, left, v * (1 - weight))
        current.index_add_(0, right, v * weight)
        e = e + dt / PARTICLES_PER_CELL * (current - current.mean())
    return v, e


def make_inputs(n: int, steps: int, device: Device) -> Arguments:
    """n² particles in two opposite beams, stored in random order."""
    cells = n * n // PARTICLES_PER_CELL
    order = torch.randperm(n * n, generator=torch.Generator().manual_seed(0))
    x = (order.double() + 0.5) / PARTICLES_PER_CELL
    v = torch.where(order % 2 == 0, 1.0, -1.0) + 0.01 * torch.sin(2 * math.pi * x / 16)
    return x.to(device), v.to(device), torch.zeros(cells, dtype=x.dtype, device=device), 0.05, steps


SIMULATION = Simulation(push, make_inputs, steps=200)

if __name__ == "__main__":
    main(SIMULATION)
