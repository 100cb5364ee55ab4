"""Elastic waves in a cube: velocity and stress on a staggered grid, fourth order, in place.

Every array is (n, n, n). Normal stresses lie at the cells' centres, each velocity half a cell
further along its own axis, and each shear stress half a cell further along both of its axes. The
medium is smooth, so it is not averaged between these points. The two outer layers stay zero.
"""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

INNER = (slice(2, -2),) * 3
NEAR, FAR = 9 / 8, -1 / 24  # the weights of the fourth-order staggered difference


def shifted(a: Tensor, axis: int, offset: int) -> Tensor:
    """The values `offset` cells along `axis` from each inner point."""
    index = list(INNER)
    index[axis] = slice(2 + offset, a.shape[axis] - 2 + offset)
    return a[tuple(index)]


def ahead(a: Tensor, axis: int) -> Tensor:
    """dx times the derivative, half a cell ahead of the inner points."""
    near = shifted(a, axis, 1) - shifted(a, axis, 0)
    return NEAR * near + FAR * (shifted(a, axis, 2) - shifted(a, axis, -1))


def behind(a: Tensor, axis: int) -> Tensor:
    """dx times the derivative, half a cell behind the inner points."""
    near = shifted(a, axis, 0) - shifted(a, axis, -1)
    return NEAR * near + FAR * (shifted(a, axis, 1) - shifted(a, axis, -2))


def elastic_step(
    vx: Tensor,
    vy: Tensor,
    vz: Tensor,
    sxx: Tensor,
    syy: Tensor,
    szz: Tensor,
    sxy: Tensor,
    sxz: Tensor,
    syz: Tensor,
    density: Tensor,
    lam: Tensor,
    mu: Tensor,
    dt: float,
    dx: float,
) -> None:
    """Advances the velocities, then the stresses. `lam` and `mu` are Lamé's parameters."""
    c = dt / dx
    buoyancy = c / density[INNER]
    vx[INNER] += buoyancy * (ahead(sxx, 0) + behind(sxy, 1) + behind(sxz, 2))
    vy[INNER] += buoyancy * (behind(sxy, 0) + ahead(syy, 1) + behind(syz, 2))
    vz[INNER] += buoyancy * (behind(sxz, 0) + behind(syz, 1) + ahead(szz, 2))

    exx, eyy, ezz = behind(vx, 0), behind(vy, 1), behind(vz, 2)
    dilation = c * lam[INNER] * (exx + eyy + ezz)
    shear = c * mu[INNER]
    sxx[INNER] += dilation + 2 * shear * exx
    syy[INNER] += dilation + 2 * shear * eyy
    szz[INNER] += dilation + 2 * shear * ezz
    sxy[INNER] += shear * (ahead(vx, 1) + ahead(vy, 0))
    sxz[INNER] += shear * (ahead(vx, 2) + ahead(vz, 0))
    syz[INNER] += shear * (ahead(vy, 2) + ahead(vz, 1))


def make_inputs(
    n: int = 96, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Arguments:
    """A source with both slip and expansion, in rock that stiffens with depth."""
    x, y, z = angles(n, 3, device)
    source = torch.zeros_like(x)
    source[INNER] = torch.exp(-2 * (torch.cos(x) + torch.cos(y) + torch.cos(z) + 3))[INNER]
    fields = [size * source for size in (0.1, -0.2, 0.3, 1.0, 0.8, 0.6, 0.5, -0.4, 0.3)]
    layers = torch.tanh(2 * (z - 3) + 0.5 * torch.sin(x))
    medium = [1.2 + 0.2 * layers, 1.5 + 0.5 * layers, 1 + 0.4 * layers]
    return *(array.to(dtype) for array in fields + medium), 0.2 / n, 1 / n


CASE = Case(elastic_step, make_inputs, torch.float32, sizes(small=16, cpu=96, cuda=256))

if __name__ == "__main__":
    main(CASE)
