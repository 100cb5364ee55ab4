"""Maxwell's equations in a metal cube: Yee's scheme, updated in place, with c = 1.

E lies on the cells' edges and H on their faces, so each of the six fields has its own shape.
"""

import math
import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.runner import main


def fdtd_step(
    ex: Tensor, ey: Tensor, ez: Tensor, hx: Tensor, hy: Tensor, hz: Tensor, dt: float, dx: float
) -> None:
    """Advances H, then E. Tangential E on the walls is never written, and stays zero."""
    c = dt / dx
    hx -= c * (ez[:, 1:] - ez[:, :-1] - ey[:, :, 1:] + ey[:, :, :-1])
    hy -= c * (ex[:, :, 1:] - ex[:, :, :-1] - ez[1:] + ez[:-1])
    hz -= c * (ey[1:] - ey[:-1] - ex[:, 1:] + ex[:, :-1])
    ex[:, 1:-1, 1:-1] += c * (
        hz[:, 1:, 1:-1] - hz[:, :-1, 1:-1] - hy[:, 1:-1, 1:] + hy[:, 1:-1, :-1]
    )
    ey[1:-1, :, 1:-1] += c * (
        hx[1:-1, :, 1:] - hx[1:-1, :, :-1] - hz[1:, :, 1:-1] + hz[:-1, :, 1:-1]
    )
    ez[1:-1, 1:-1, :] += c * (
        hy[1:, 1:-1, :] - hy[:-1, 1:-1, :] - hx[1:-1, 1:, :] + hx[1:-1, :-1, :]
    )


def make_inputs(
    n: int = 128, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Arguments:
    """The cavity's (1, 1, 1) mode, at a phase where both E and H are present."""
    nodes = torch.linspace(0, math.pi, n + 1, dtype=torch.float64, device=device)
    sin, cos = torch.sin(nodes), torch.cos(0.5 * (nodes[1:] + nodes[:-1]))
    sin[-1] = 0

    def mode(amplitude: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return (amplitude * x[:, None, None] * y[:, None] * z).to(dtype)

    # Each triple of amplitudes sums to zero, which makes its field divergence-free.
    electric = mode(1, cos, sin, sin), mode(2, sin, cos, sin), mode(-3, sin, sin, cos)
    magnetic = mode(2, sin, cos, cos), mode(-3, cos, sin, cos), mode(1, cos, cos, sin)
    return *electric, *magnetic, 0.5 / n, 1 / n


CASE = Case(fdtd_step, make_inputs, torch.float32, sizes(small=16, cpu=128, cuda=256))

if __name__ == "__main__":
    main(CASE)
