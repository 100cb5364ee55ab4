"""Gray–Scott reaction and diffusion, made periodic by circular padding."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

DIFFUSION_U = 0.16
DIFFUSION_V = 0.08
FEED = 0.035
KILL = 0.06


def laplacian(a: Tensor) -> Tensor:
    padded = F.pad(a[None, None], (1, 1, 1, 1), mode="circular")[0, 0]
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * a


def gray_scott_step(u: Tensor, v: Tensor, dt: float) -> tuple[Tensor, Tensor]:
    """One forward Euler step of the reaction U + 2V → 3V, on a grid of unit spacing."""
    reaction = u * v * v
    du = DIFFUSION_U * laplacian(u) - reaction + FEED * (1 - u)
    dv = DIFFUSION_V * laplacian(v) + reaction - (FEED + KILL) * v
    return u + dt * du, v + dt * dv


def make_inputs(
    n: int = 1024, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Arguments:
    x, y = angles(n, 2, device)
    seeds = torch.exp(2 * (torch.sin(2 * x) + torch.sin(y) - 2))
    return (1 - 0.5 * seeds).to(dtype), (0.25 * seeds).to(dtype), 0.9


CASE = Case(gray_scott_step, make_inputs, torch.float32, sizes(small=16, cpu=1024, cuda=4096))

if __name__ == "__main__":
    main(CASE)
