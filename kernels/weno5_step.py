"""WENO5 together with its periodic padding: one field in, its face values out."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.runner import main
from kernels.weno5 import advect, five_views, initial_field, pad_periodic, weno5


def weno5_step(q: Tensor) -> Tensor:
    """The upwind value on the right-hand face of every cell."""
    return weno5(*five_views(pad_periodic(q)))


def make_inputs(
    n: int = 1024, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    return (initial_field(n, dtype, device),)


def advance(arguments: Arguments, faces: Tensor) -> Arguments:
    return (advect(arguments[0], faces),)


SIZES = sizes(small=16, cpu=1024, cuda=4096)
SIZES["cuda"]["medium"] = 1024
CASE = Case(weno5_step, make_inputs, torch.float64, SIZES, advance)

if __name__ == "__main__":
    main(CASE)
