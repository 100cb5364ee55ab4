"""Inviscid Burgers equation on a periodic square: WENO5, Rusanov fluxes and RK3."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.finite_volume import face_states, net_inflow, rk3
from kernels.grid import angles
from kernels.runner import main


def face_flux(u: Tensor, dim: int) -> Tensor:
    left, right = face_states(u, dim)
    speed = torch.maximum(left.abs(), right.abs())
    return 0.25 * (left**2 + right**2) - 0.5 * speed * (right - left)


def rhs(u: Tensor, dx: float) -> Tensor:
    return net_inflow(face_flux(u, 0), face_flux(u, 1), dx)


def burgers_step(u: Tensor, dt: float, dx: float) -> Tensor:
    """One step of u_t + (u²/2)_x + (u²/2)_y = 0."""
    return rk3(rhs, u, dt, dx)


def make_inputs(
    n: int = 512, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    x, y = angles(n, 2, device)
    return (0.25 + 0.5 * torch.sin(x + y)).to(dtype), 0.4 / n, 1 / n


CASE = Case(burgers_step, make_inputs, torch.float64, sizes(small=16, cpu=1024, cuda=2048))

if __name__ == "__main__":
    main(CASE)
