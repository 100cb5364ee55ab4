"""The older name of `SIMULATIONS`."""

from bench.simulations import SIMULATIONS as CASES

__all__ = ["CASES"]
