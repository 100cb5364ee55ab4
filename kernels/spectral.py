"""Two-dimensional Navier–Stokes in vorticity form: pseudo-spectral, on a box of side 2π."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Case, Device, sizes
from kernels.grid import angles
from kernels.runner import main

VISCOSITY = 1e-2


def advection(w_hat: Tensor, kx: Tensor, ky: Tensor, n: int) -> Tensor:
    """The transform of -u·∇ω, dealiased by the two-thirds rule."""
    stream_hat = w_hat / (kx**2 + ky**2).clamp(min=1)
    u = torch.fft.irfft2(1j * ky * stream_hat, s=(n, n))
    v = torch.fft.irfft2(-1j * kx * stream_hat, s=(n, n))
    w_x = torch.fft.irfft2(1j * kx * w_hat, s=(n, n))
    w_y = torch.fft.irfft2(1j * ky * w_hat, s=(n, n))
    resolved = (kx.abs() < n / 3) & (ky.abs() < n / 3)
    return torch.fft.rfft2(-(u * w_x + v * w_y)) * resolved


def spectral_step(w: Tensor, kx: Tensor, ky: Tensor, dt: float) -> Tensor:
    """One step: forward Euler for advection, Crank–Nicolson for viscosity."""
    n = w.shape[0]
    w_hat = torch.fft.rfft2(w)
    damping = 0.5 * dt * VISCOSITY * (kx**2 + ky**2)
    w_hat = ((1 - damping) * w_hat + dt * advection(w_hat, kx, ky, n)) / (1 + damping)
    return torch.fft.irfft2(w_hat, s=(n, n))


def make_inputs(
    n: int = 512, dtype: torch.dtype = torch.float64, device: Device = "cpu"
) -> Arguments:
    x, y = angles(n, 2, device)
    w = torch.sin(x) * torch.sin(y) + 0.5 * torch.cos(2 * x + y) + 0.3 * torch.sin(3 * y)
    kx = torch.fft.fftfreq(n, 1 / n, dtype=dtype, device=device)
    ky = torch.fft.rfftfreq(n, 1 / n, dtype=dtype, device=device)
    return w.to(dtype), kx[:, None], ky[None, :], 0.2 / n


CASE = Case(spectral_step, make_inputs, torch.float64, sizes(small=16, cpu=1024, cuda=2048))

if __name__ == "__main__":
    main(CASE)
