"""Advection and diffusion of a dye in a stirred periodic box: a solver that is an object."""

import math
import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Device
from kernels.grid import angles
from kernels.runner import allowed_deviation, deviation


class StirredDye:
    """c_t + ∇·(u c) = κ ∇²c − r c, in finite volumes, by second-order Adams–Bashforth."""

    def __init__(self, n: int = 1024, device: Device = "cpu") -> None:
        x, y = angles(n, 2, device)
        self.dx = 2 * math.pi / n
        self.dt = 0.1 * self.dx
        self.diffusivity = 0.5 * self.dx
        self.decay_rate = 0.0
        self.dye = torch.exp(2 * (torch.cos(x - 2) + torch.cos(y - 3) - 2))
        # Each shear is constant along its own direction, so neither has a divergence.
        self.shear_x, self.shear_y = torch.sin(y), torch.sin(x)
        self.previous_rate = torch.zeros_like(self.dye)
        self.time = 0.0
        self.steps = 0

    def outflow(self, velocity: Tensor, dim: int) -> Tensor:
        ahead = torch.roll(self.dye, -1, dim)
        flux = velocity * (ahead + self.dye) / 2 - self.diffusivity * (ahead - self.dye) / self.dx
        return (flux - torch.roll(flux, 1, dim)) / self.dx

    def step(self) -> None:
        u, v = math.cos(self.time) * self.shear_x, math.sin(self.time) * self.shear_y
        rate = -self.outflow(u, 0) - self.outflow(v, 1)
        if self.decay_rate > 0:
            rate -= self.decay_rate * self.dye
        if self.steps == 0:
            self.previous_rate = rate
        self.dye += self.dt * (1.5 * rate - 0.5 * self.previous_rate)
        self.previous_rate = rate
        self.time += self.dt
        self.steps += 1


def main(steps: int = 50) -> None:
    from autofuse import autofuse

    device = "cuda" if torch.cuda.is_available() else "cpu"
    solver, reference = StirredDye(device=device), StirredDye(device=device)
    step = autofuse(solver.step)
    for _ in range(steps):
        step()
        reference.step()
    print(step.report())
    error = deviation([solver.dye], [reference.dye])
    print(f"deviation from eager after {solver.steps} steps: {error:.1e}")
    if not error <= allowed_deviation(solver.dye.dtype):
        raise SystemExit("the result differs from eager's by more than rounding")


if __name__ == "__main__":
    main()
