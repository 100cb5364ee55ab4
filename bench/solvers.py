"""Public PyTorch solvers, set up as their users would set them up.

Each solver's package is imported only when the solver is built.
"""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch

from kernels.case import sizes
from kernels.grid import angles

Function = Callable[..., Any]


class Solver(ABC):
    """Building a solver may change torch's default dtype, default device and grad mode."""

    #: The name to import.
    package: ClassVar[str]
    #: Points along each axis, as in `sizes["cuda"]["large"]`.
    sizes: ClassVar[Mapping[str, Mapping[str, int]]]
    #: The solver's own method, which is all that a user would decorate.
    method: Function

    @abstractmethod
    def __init__(self, n: int, device: str) -> None: ...

    @abstractmethod
    def call(self, function: Function) -> None:
        """Calls `function`, which is `method` or a compiled form of it. This is what is timed."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Every result and every attribute that a call changes."""

    def step(self, function: Function) -> None:
        """A call, and whatever else a time loop does before the next."""
        self.call(function)


class Electromagnetics(Solver):
    """A point source in a box of absorbing layers, with a detector that logs every step."""

    package = "fdtd"
    sizes = sizes(small=16, cpu=100, cuda=256)

    def __init__(self, n: int, device: str) -> None:
        fdtd = import_module(self.package)
        # Importing fdtd does both of these, but only once in a process.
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
        self.method = grid.step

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


class NavierStokes(Solver):
    """Advection, diffusion and drag in torch-cfd's finite-volume solver, on a periodic square."""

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
        self.method = self.equation.to(device).explicit_terms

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


class PhaseField(Solver):
    """A forward Euler step of the Allen–Cahn equation, on a shrinking grain."""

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
        self.method = self.stepper.step

    def call(self, function: Function) -> None:
        self.following = function(self.time, self.phase)
        self.time += self.stepper.dt

    def step(self, function: Function) -> None:
        self.call(function)
        self.phase = self.following

    def state(self) -> dict[str, Any]:
        return {"phase": self.phase}


class Tortuosity(Solver):
    """Red-black over-relaxation of diffusion through a porous solid."""

    package = "taufactor"
    sizes = sizes(small=16, cpu=100, cuda=256)

    def __init__(self, n: int, device: str) -> None:
        pores = np.random.default_rng(0).random((n, n, n)) < 0.7
        self.solver = import_module(self.package).PeriodicSolver(pores.astype(int), device=device)
        self.method = self.solver.solve

    def call(self, function: Function) -> None:
        # A sweep has no method of its own, so this runs `solve` for one sweep of each colour. It
        # must never converge, or later calls would do nothing; and it prints that it has not.
        with redirect_stdout(io.StringIO()):
            function(iter_limit=self.solver.iter + 2, verbose=False, conv_crit=0)

    def state(self) -> dict[str, Any]:
        solver = self.solver
        return {"field": solver.field, "sweeps": solver.iter, "converged": bool(solver.converged)}


SOLVERS: dict[str, type[Solver]] = {
    solver.package: solver for solver in (Electromagnetics, NavierStokes, PhaseField, Tortuosity)
}
