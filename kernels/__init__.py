"""Example PDE solvers in plain PyTorch. Run one with `./run heat` or `python -m kernels.heat`.

One time step (listed in `gallery.py`, run by `runner.py`):
    weno5, weno5_step, burgers, euler, mhd, heat, wave, elastic, fdtd, shallow_water,
    lattice_boltzmann, jacobi, gray_scott, cahn_hilliard, spectral
A whole time loop (run by `simulation.py`):
    seismic, conjugate_gradients, cavity, particle_in_cell
Complete programs:
    stirred_dye (a method that changes its object), inversion (gradients), sharded_heat (torchrun)
"""

from typing import TYPE_CHECKING, Any

from kernels.case import Case

if TYPE_CHECKING:
    from kernels.gallery import GALLERY

__all__ = ["GALLERY", "Case"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `python -m kernels.heat` does not import its own module twice.
    if name == "GALLERY":
        from kernels.gallery import GALLERY

        return GALLERY
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
