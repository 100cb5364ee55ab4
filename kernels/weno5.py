"""Fifth-order WENO reconstruction (Jiang and Shu), called on five shifted views of a field."""

import math
import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

EPSILON = 1e-6
COURANT = 0.1


def weno5(qmm: Tensor, qm: Tensor, q0: Tensor, qp: Tensor, qpp: Tensor) -> Tensor:
    """The upwind value on the face between cells q0 and qp."""
    # Three third-order estimates, each from three neighbouring cells.
    candidate1 = 1 / 3 * qmm - 7 / 6 * qm + 11 / 6 * q0
    candidate2 = -1 / 6 * qm + 5 / 6 * q0 + 1 / 3 * qp
    candidate3 = 1 / 3 * q0 + 5 / 6 * qp - 1 / 6 * qpp

    # How rough the field is under each estimate. A rough one gets almost no weight.
    beta1 = 13 / 12 * (qmm - 2 * qm + q0) ** 2 + 0.25 * (qmm - 4 * qm + 3 * q0) ** 2
    beta2 = 13 / 12 * (qm - 2 * q0 + qp) ** 2 + 0.25 * (qm - qp) ** 2
    beta3 = 13 / 12 * (q0 - 2 * qp + qpp) ** 2 + 0.25 * (3 * q0 - 4 * qp + qpp) ** 2

    w1 = 0.1 / (beta1 + EPSILON) ** 2
    w2 = 0.6 / (beta2 + EPSILON) ** 2
    w3 = 0.3 / (beta3 + EPSILON) ** 2
    return (w1 * candidate1 + w2 * candidate2 + w3 * candidate3) / (w1 + w2 + w3)


def pad_periodic(x: Tensor) -> Tensor:
    return torch.cat([x[:, [-2]], x[:, [-1]], x, x[:, [0]], x[:, [1]]], dim=1)


def five_views(q: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return q[:, :-4], q[:, 1:-3], q[:, 2:-2], q[:, 3:-1], q[:, 4:]


def advect(q: Tensor, faces: Tensor) -> Tensor:
    """One finite-volume step of transport along the rows."""
    return q - COURANT * (faces - torch.roll(faces, 1, dims=1))


def initial_field(n: int, dtype: torch.dtype, device: Device) -> Tensor:
    """A smooth wave with a raised disc, whose edge exercises the nonlinear weights."""
    y, x = angles(n, 2, device)
    disc = (x - math.pi) ** 2 + (y - math.pi) ** 2 < 2
    return (torch.sin(x + 0.5) * torch.cos(y) + disc).to(dtype)


def make_inputs(
    n: int = 1024, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    return five_views(pad_periodic(initial_field(n, dtype, device)))


def advance(views: Arguments, faces: Tensor) -> Arguments:
    return five_views(pad_periodic(advect(views[2], faces)))


CASE = Case(weno5, make_inputs, torch.float64, sizes(small=16, cpu=1024, cuda=1024), advance)

if __name__ == "__main__":
    main(CASE)
