"""Coordinates for initial conditions."""

import math

import torch

from kernels.case import Device


def angles(n: int, dimensions: int, device: Device) -> tuple[torch.Tensor, ...]:
    """2π times the cell centres of the unit box, in float64: one array for each axis."""
    centres = (torch.arange(n, dtype=torch.float64, device=device) + 0.5) / n
    return torch.meshgrid([2 * math.pi * centres] * dimensions, indexing="ij")
