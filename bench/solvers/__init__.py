"""Public PyTorch solvers, set up as their users would. Each is imported only when it is built."""

from bench.solvers.electromagnetics import Electromagnetics
from bench.solvers.navier_stokes import NavierStokes
from bench.solvers.phase_field import PhaseField
from bench.solvers.simulation import Simulation
from bench.solvers.tortuosity import Tortuosity

SOLVERS: dict[str, type[Simulation]] = {
    solver.package: solver for solver in (Electromagnetics, NavierStokes, PhaseField, Tortuosity)
}
