"""The OpenMP runtime that torch uses. Our kernels share it, as two would compete for cores."""

from __future__ import annotations

import ctypes
import functools

import torch


@functools.cache
def openmp() -> ctypes.CDLL | None:
    """The loaded runtime, or None. Those of GNU, LLVM and Intel all have GNU's entry points."""
    # In the loader's own order: one that was preloaded comes before torch's dependencies.
    libraries = (ctypes.CDLL(name) for name in (None, torch._C.__file__))
    return next((each for each in libraries if hasattr(each, "GOMP_parallel")), None)


def openmp_places() -> set[int]:
    """The cores to which OMP_PROC_BIND and the like bind threads, including threads not yet
    started.
    """
    runtime, cores = openmp(), set[int]()
    for place in range(runtime.omp_get_num_places() if runtime else 0):
        assert runtime is not None
        numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, numbers)
        cores.update(numbers)
    return cores
