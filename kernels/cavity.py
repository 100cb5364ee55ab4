"""Flow in a lid-driven cavity: the projection method, with Jacobi sweeps for the pressure."""

import sys

import torch
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from kernels.case import Arguments, Device
from kernels.simulation import Simulation, main

INSIDE = (slice(1, -1), slice(1, -1))  # every point but the walls


def neighbours(f: Tensor) -> Tensor:
    """The sum of the four neighbours of each inside point."""
    return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]


def ddx(f: Tensor, dx: float) -> Tensor:
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * dx)


def ddy(f: Tensor, dx: float) -> Tensor:
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * dx)


def tendency(f: Tensor, u: Tensor, v: Tensor, viscosity: float, dx: float) -> Tensor:
    """The rate of change of the velocity component `f`, from viscosity and advection."""
    advection = u[INSIDE] * ddx(f, dx) + v[INSIDE] * ddy(f, dx)
    return viscosity * (neighbours(f) - 4 * f[INSIDE]) / dx**2 - advection


class Cavity:
    """The velocity (u, v) and the pressure p in a unit square whose top wall slides."""

    def __init__(self, n: int, device: Device, viscosity: float = 0.01, sweeps: int = 40) -> None:
        self.u, self.v, self.p = (torch.zeros(n, n, device=device) for _ in range(3))
        self.u[-1] = 1.0
        self.dx, self.viscosity, self.sweeps, self.t = 1 / (n - 1), viscosity, sweeps, 0.0

    def time_step(self) -> float:
        """A step short enough that advection and viscosity are both stable."""
        speed = (self.u.abs() + self.v.abs()).max().item()
        return min(0.4 * self.dx / speed, 0.2 * self.dx**2 / self.viscosity)

    def solve_pressure(self, source: Tensor) -> None:
        p = self.p
        for _ in range(self.sweeps):
            p[INSIDE] = (neighbours(p) - source) / 4
            p[:, 0], p[:, -1] = p[:, 1], p[:, -2]
            p[0], p[-1] = p[1], 0.0

    def step(self) -> None:
        u, v, dx, dt = self.u, self.v, self.dx, self.time_step()
        du, dv = (tendency(f, u, v, self.viscosity, dx) for f in (u, v))
        u[INSIDE] += dt * du
        v[INSIDE] += dt * dv
        self.solve_pressure((ddx(u, dx) + ddy(v, dx)) * (dx**2 / dt))
        u[INSIDE] -= dt * ddx(self.p, dx)
        v[INSIDE] -= dt * ddy(self.p, dx)
        self.t += dt

    def run(self, steps: int) -> tuple[Tensor, Tensor]:
        """The velocity after this many more steps."""
        for _ in range(steps):
            self.step()
        return self.u, self.v


def make_inputs(n: int, steps: int, device: Device) -> Arguments:
    return Cavity(n, device), steps


SIMULATION = Simulation(Cavity.run, make_inputs, steps=50)

if __name__ == "__main__":
    main(SIMULATION)
