"""The OpenMP runtime that torch runs on. A second one would fight it for the cores."""

from __future__ import annotations

import ctypes
import functools

import torch


@functools.cache
def openmp() -> ctypes.CDLL | None:
    """GNU's, LLVM's and Intel's all have GNU's entry points. None for a torch without OpenMP."""
    # In the loader's own order: one that was preloaded comes before torch's dependencies.
    libraries = (ctypes.CDLL(name) for name in (None, torch._C.__file__))
    return next((each for each in libraries if hasattr(each, "GOMP_parallel")), None)


def openmp_places() -> set[int]:
    """The cores that OMP_PROC_BIND and the like deal out to threads, whether started or not."""
    runtime, cores = openmp(), set[int]()
    for place in range(runtime.omp_get_num_places() if runtime else 0):
        assert runtime is not None
        numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, numbers)
        cores.update(numbers)
    return cores
