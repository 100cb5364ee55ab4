"""Compressible Euler equations on a periodic square: WENO5, Rusanov fluxes and RK3."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.finite_volume import face_states, net_inflow, rk3
from kernels.grid import angles
from kernels.runner import main

GAMMA = 1.4


def flux_and_speed(q: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The physical flux along x (dim 1) or y (dim 2), and the fastest wave's speed."""
    density, momentum_x, momentum_y, energy = q[0], q[1], q[2], q[3]
    pressure = (GAMMA - 1) * (energy - 0.5 * (momentum_x**2 + momentum_y**2) / density)
    velocity = q[dim] / density
    flux = [q[dim], momentum_x * velocity, momentum_y * velocity, (energy + pressure) * velocity]
    flux[dim] = flux[dim] + pressure
    return torch.stack(flux), velocity.abs() + torch.sqrt(GAMMA * pressure / density)


def face_flux(q: Tensor, dim: int) -> Tensor:
    left, right = face_states(q, dim)
    flux_left, speed_left = flux_and_speed(left, dim)
    flux_right, speed_right = flux_and_speed(right, dim)
    speed = torch.maximum(speed_left, speed_right)
    return 0.5 * (flux_left + flux_right - speed * (right - left))


def rhs(q: Tensor, dx: float) -> Tensor:
    return net_inflow(face_flux(q, 1), face_flux(q, 2), dx)


def euler_step(q: Tensor, dt: float, dx: float) -> Tensor:
    """One step of density, two momenta and energy, stacked as (4, n, n)."""
    return rk3(rhs, q, dt, dx)


def conserved(density: Tensor, u: Tensor, v: Tensor, pressure: Tensor | float) -> Tensor:
    energy = pressure / (GAMMA - 1) + 0.5 * density * (u**2 + v**2)
    return torch.stack([density, density * u, density * v, energy])


def make_inputs(
    n: int = 256, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    """A Kelvin–Helmholtz instability: a dense band slides through a light gas."""
    x, y = angles(n, 2, device)
    band = torch.tanh(4 * torch.sin(y))
    q = conserved(1.5 + 0.5 * band, 0.5 * band, 0.05 * torch.sin(2 * x), 2.5)
    return q.to(dtype), 0.15 / n, 1 / n


CASE = Case(euler_step, make_inputs, torch.float64, sizes(small=16, cpu=256, cuda=1024))

if __name__ == "__main__":
    main(CASE)
