"""fdtd: a point source in a box of absorbing layers, with a detector that logs every step."""

from importlib import import_module
from typing import Any

import torch

from bench.solvers.simulation import Function, Simulation
from kernels.case import sizes


class Electromagnetics(Simulation):
    package = "fdtd"
    sizes = sizes(small=16, cpu=100, cuda=256)

    def __init__(self, n: int, device: str) -> None:
        fdtd = import_module(self.package)
        # Its import does both, but only once in a process.
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        fdtd.set_backend("torch.cuda" if device == "cuda" else "torch")

        self.grid = grid = fdtd.Grid((n, n, n), grid_spacing=1e-7)
        thickness, middle = min(10, n // 4), n // 2
        for side in (slice(0, thickness), slice(-thickness, None)):
            grid[side, :, :] = fdtd.PML()
            grid[:, side, :] = fdtd.PML()
            grid[:, :, side] = fdtd.PML()
        grid[middle, middle, middle] = fdtd.PointSource(period=20, name="source")
        grid[thickness:-thickness, middle + 1, middle] = fdtd.LineDetector(name="detector")
        self.hot = grid.step

    def call(self, function: Function) -> None:
        function()

    def state(self) -> dict[str, Any]:
        grid = self.grid
        memories = ("phi_E", "phi_H", "psi_Ex", "psi_Ey", "psi_Ez", "psi_Hx", "psi_Hy", "psi_Hz")
        return {
            "steps": grid.time_steps_passed,
            "fields": [grid.E, grid.H],
            "detected": [torch.stack(grid.detector.E), torch.stack(grid.detector.H)],
            # As one tensor: some are zero by symmetry, and have no scale of their own.
            "layers": torch.cat(
                [getattr(layer, name).flatten() for layer in grid.boundaries for name in memories]
            ),
        }
