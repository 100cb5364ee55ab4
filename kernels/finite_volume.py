"""The parts that the finite-volume solvers share: periodic WENO5 and Runge–Kutta."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernels.weno5 import weno5


def face_states(q: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The states left and right of the face between cells i and i + 1."""
    qmm = torch.roll(q, 2, dim)
    qm = torch.roll(q, 1, dim)
    qp = torch.roll(q, -1, dim)
    qpp = torch.roll(q, -2, dim)
    qppp = torch.roll(q, -3, dim)
    return weno5(qmm, qm, q, qp, qpp), weno5(qppp, qpp, qp, q, qm)


def net_inflow(flux_x: Tensor, flux_y: Tensor, dx: float) -> Tensor:
    """Minus the divergence of face fluxes, where x and y are the last two axes."""
    return (torch.roll(flux_x, 1, -2) - flux_x + torch.roll(flux_y, 1, -1) - flux_y) / dx


def rk3(rhs: Callable[[Tensor, float], Tensor], q: Tensor, dt: float, dx: float) -> Tensor:
    """Shu and Osher's strong-stability-preserving third-order step."""
    q1 = q + dt * rhs(q, dx)
    q2 = 0.75 * q + 0.25 * (q1 + dt * rhs(q1, dx))
    return 1 / 3 * q + 2 / 3 * (q2 + dt * rhs(q2, dx))
