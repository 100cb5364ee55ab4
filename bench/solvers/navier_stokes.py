"""torch-cfd: advection, diffusion and drag in its finite-volume solver, on a periodic square."""

import math
from importlib import import_module
from typing import Any

import torch

from bench.solvers.simulation import Function, Simulation
from kernels.case import sizes
from kernels.grid import angles


class NavierStokes(Simulation):
    package = "torch_cfd"
    sizes = sizes(small=32, cpu=1024, cuda=4096)

    def __init__(self, n: int, device: str) -> None:
        boundaries, fvm, grids = (
            import_module(f"{self.package}.{name}") for name in ("boundaries", "fvm", "grids")
        )
        torch.set_default_dtype(torch.float64)
        grid = grids.Grid((n, n), domain=((0, 2 * math.pi),) * 2, device=torch.device(device))
        periodic = boundaries.periodic_boundary_conditions(grid.ndim)
        x, y = angles(n, 2, device)
        vortices = (
            torch.sin(x) * torch.cos(y) + 0.3 * torch.sin(2 * y + 1),
            0.2 * torch.cos(3 * x + 2) - torch.cos(x) * torch.sin(y),
        )
        self.velocity = grids.GridVariableVector(
            tuple(
                grids.GridVariable(component[None], face, grid, periodic)
                for component, face in zip(vortices, grid.cell_faces, strict=True)
            )
        )
        self.dt = 0.1 / n
        self.equation = fvm.NavierStokes2DFVMProjection(1e-3, grid, (periodic, periodic), drag=0.1)
        self.hot = self.equation.to(device).explicit_terms

    def call(self, function: Function) -> None:
        self.tendency = function(self.velocity, self.dt)

    def step(self, function: Function) -> None:
        self.call(function)
        for component, rate in zip(self.velocity, self.tendency, strict=True):
            component.data.add_(rate.data, alpha=self.dt)

    def state(self) -> dict[str, Any]:
        return {
            name: [(type(vector).__name__, v.data, v.offset, repr(v.bc)) for v in vector]
            for name, vector in [("velocity", self.velocity), ("tendency", self.tendency)]
        }
