"""Race PyTorch's fusers on a function, check them against eager, and keep the fastest."""

from autofuse._cluster.api import tune
from autofuse._diagnosis.timeit import timeit
from autofuse._dispatch.decorator import autofuse
from autofuse._report import Report, Trial

__all__ = ["Report", "Trial", "autofuse", "timeit", "tune"]
