"""TauFactor: red-black over-relaxation of diffusion through a porous solid."""

import io
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import numpy as np

from bench.solvers.simulation import Function, Simulation
from kernels.case import sizes

# The sweep is the body of the loop in `solve`, and no method of its own. A call does each colour.
SWEEPS = 2


class Tortuosity(Simulation):
    package = "taufactor"
    sizes = sizes(small=16, cpu=100, cuda=256)

    def __init__(self, n: int, device: str) -> None:
        pores = np.random.default_rng(0).random((n, n, n)) < 0.7
        self.solver = import_module(self.package).PeriodicSolver(pores.astype(int), device=device)
        self.hot = self.solver.solve

    def call(self, function: Function) -> None:
        # It must never converge, or later calls would do nothing; and it prints that it has not.
        with redirect_stdout(io.StringIO()):
            function(iter_limit=self.solver.iter + SWEEPS, verbose=False, conv_crit=0)

    def state(self) -> dict[str, Any]:
        solver = self.solver
        return {"field": solver.field, "sweeps": solver.iter, "converged": bool(solver.converged)}
