"""Every example that takes one time step, by the name of its module."""

from kernels import (
    burgers,
    cahn_hilliard,
    elastic,
    euler,
    fdtd,
    gray_scott,
    heat,
    jacobi,
    lattice_boltzmann,
    mhd,
    shallow_water,
    spectral,
    wave,
    weno5,
    weno5_step,
)
from kernels.case import Case

GALLERY: dict[str, Case] = {
    "weno5": weno5.CASE,
    "weno5_step": weno5_step.CASE,
    "burgers": burgers.CASE,
    "euler": euler.CASE,
    "heat": heat.CASE,
    "wave": wave.CASE,
    "shallow_water": shallow_water.CASE,
    "lattice_boltzmann": lattice_boltzmann.CASE,
    "fdtd": fdtd.CASE,
    "jacobi": jacobi.CASE,
    "gray_scott": gray_scott.CASE,
    "spectral": spectral.CASE,
    "mhd": mhd.CASE,
    "cahn_hilliard": cahn_hilliard.CASE,
    "elastic": elastic.CASE,
}
