"""evoxels: a forward Euler step of the Allen–Cahn equation, on a shrinking grain."""

from importlib import import_module
from typing import Any

import torch

from bench.solvers.simulation import Function, Simulation
from kernels.case import sizes
from kernels.grid import angles


class PhaseField(Simulation):
    package = "evoxels"
    sizes = sizes(small=16, cpu=100, cuda=256)

    def __init__(self, n: int, device: str) -> None:
        voxelfields, voxelgrid, pdes, timesteppers = (
            import_module(f"{self.package}.{name}")
            for name in ("voxelfields", "voxelgrid", "pdes", "timesteppers")
        )
        voxels = voxelfields.VoxelFields((n, n, n), domain_size=(n, n, n))
        grid = voxelgrid.VoxelGridTorch(voxels.grid_info(), "float32", device)
        self.stepper = timesteppers.ForwardEuler(pdes.TwoPhaseAllenCahn(grid), dt=0.05)
        x, y, z = angles(n, 3, device)
        radius = torch.sqrt((x - 3) ** 2 + (y - 3.1) ** 2 + 1.5 * (z - 3.3) ** 2)
        self.phase = torch.sigmoid(3 * (2 - radius)).float()[None]
        self.time = 0.0
        self.hot = self.stepper.step

    def call(self, function: Function) -> None:
        self.following = function(self.time, self.phase)
        self.time += self.stepper.dt

    def step(self, function: Function) -> None:
        self.call(function)
        self.phase = self.following

    def state(self) -> dict[str, Any]:
        return {"phase": self.phase}
