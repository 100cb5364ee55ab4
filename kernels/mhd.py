"""Ideal magnetohydrodynamics on a periodic square: minmod slopes, HLL fluxes and Heun's method.

The state is (8, n, n): density, three momenta, energy and three components of the magnetic field.
Nothing cleans the field's divergence, beyond the diffusion of the HLL flux.
"""

import math
import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.finite_volume import net_inflow
from kernels.grid import angles
from kernels.runner import main

GAMMA = 5 / 3


def primitive(q: Tensor) -> Tensor:
    """The primitive variables of a state: density, velocity, pressure and magnetic field."""
    density, field = q[:1], q[5:]
    velocity = q[1:4] / density
    pressure = (GAMMA - 1) * (q[4:5] - 0.5 * (density * velocity**2 + field**2).sum(0))
    return torch.cat([density, velocity, pressure, field])


def conserved(w: Tensor) -> Tensor:
    """The inverse of `primitive`."""
    density, velocity, pressure, field = w[:1], w[1:4], w[4:5], w[5:]
    energy = pressure / (GAMMA - 1) + 0.5 * (density * velocity**2 + field**2).sum(0)
    return torch.cat([density, density * velocity, energy, field])


def physical_flux(w: Tensor, q: Tensor, axis: int) -> Tensor:
    """The flux along x (axis 0) or y (axis 1) of the state `q`, whose primitive form is `w`."""
    velocity, field = w[1:4], w[5:]
    total_pressure = w[4] + 0.5 * (field**2).sum(0)
    flux = q * velocity[axis]
    flux[1:4] -= field * field[axis]
    flux[1 + axis] += total_pressure
    flux[4] += total_pressure * velocity[axis] - field[axis] * (velocity * field).sum(0)
    flux[5:] -= velocity * field[axis]
    return flux


def fast_speed(w: Tensor, axis: int) -> Tensor:
    """The speed of the fast magnetosonic wave."""
    sound_squared = GAMMA * w[4] / w[0]
    sum_of_squares = sound_squared + (w[5:] ** 2).sum(0) / w[0]
    discriminant = (sum_of_squares**2 - 4 * sound_squared * w[5 + axis] ** 2 / w[0]).clamp(min=0)
    return torch.sqrt(0.5 * (sum_of_squares + torch.sqrt(discriminant)))


def minmod(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a * b > 0, torch.sign(a) * torch.minimum(a.abs(), b.abs()), 0.0)


def hll_flux(w: Tensor, axis: int) -> Tensor:
    """The numerical flux through the face between cells i and i + 1."""
    dim = 1 + axis
    slope = minmod(w - torch.roll(w, 1, dim), torch.roll(w, -1, dim) - w)
    left, right = w + 0.5 * slope, torch.roll(w - 0.5 * slope, -1, dim)
    fast_left, fast_right = fast_speed(left, axis), fast_speed(right, axis)
    s_left = torch.minimum(left[dim] - fast_left, right[dim] - fast_right)
    s_right = torch.maximum(left[dim] + fast_left, right[dim] + fast_right)

    q_left, q_right = conserved(left), conserved(right)
    f_left, f_right = physical_flux(left, q_left, axis), physical_flux(right, q_right, axis)
    between = s_right * f_left - s_left * f_right + s_left * s_right * (q_right - q_left)
    between = between / (s_right - s_left)
    return torch.where(s_left >= 0, f_left, torch.where(s_right <= 0, f_right, between))


def rhs(q: Tensor, dx: float) -> Tensor:
    w = primitive(q)
    return net_inflow(hll_flux(w, 0), hll_flux(w, 1), dx)


def mhd_step(q: Tensor, dt: float, dx: float) -> Tensor:
    """One second-order step of the eight conserved fields."""
    predicted = q + dt * rhs(q, dx)
    return 0.5 * (q + predicted + dt * rhs(predicted, dx))


def make_inputs(
    n: int = 256, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    """The Orszag–Tang vortex, with a guide field along z."""
    x, y = angles(n, 2, device)
    one = torch.ones_like(x)
    velocity = [-torch.sin(y), torch.sin(x), 0 * one]
    field = [b / math.sqrt(4 * math.pi) for b in (-torch.sin(y), torch.sin(2 * x), 0.5 * one)]
    w = torch.stack([25 / (36 * math.pi) * one, *velocity, 5 / (12 * math.pi) * one, *field])
    return conserved(w).to(dtype), 0.1 / n, 1 / n


CASE = Case(mhd_step, make_inputs, torch.float64, sizes(small=16, cpu=256, cuda=1024))

if __name__ == "__main__":
    main(CASE)
