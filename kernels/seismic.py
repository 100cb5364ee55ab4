"""One seismic shot: a source, a line of receivers, and the traces that they record."""

import math
import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Device
from kernels.simulation import Simulation, main


def laplacian(u: Tensor) -> Tensor:
    """The fourth-order Laplacian, on a periodic grid of unit spacing."""
    near = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
    far = u.roll(2, 0) + u.roll(-2, 0) + u.roll(2, 1) + u.roll(-2, 1)
    return 4 / 3 * near - far / 12 - 5 * u


def shot(c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The pressure at each receiver and time. `c2` is the squared Courant number."""
    u, previous, traces = torch.zeros_like(c2), torch.zeros_like(c2), []
    for t in range(len(wavelet)):
        u, previous = 2 * u - previous + c2 * laplacian(u), u
        u[20, 30] += wavelet[t]
        traces.append(u[rows, columns])
    return torch.stack(traces)


def make_inputs(n: int, steps: int, device: Device) -> Arguments:
    """A Ricker wavelet over two layers."""
    c2 = torch.full((n, n), 0.1, device=device)
    c2[n // 2 :] = 0.2
    phase = (math.pi * (torch.arange(steps, device=device) - 60) / 50) ** 2
    columns = torch.arange(0, n, 4, device=device)
    return c2, (1 - 2 * phase) * torch.exp(-phase), torch.full_like(columns, 5), columns


SIMULATION = Simulation(shot, make_inputs, steps=1000)

if __name__ == "__main__":
    main(SIMULATION)
