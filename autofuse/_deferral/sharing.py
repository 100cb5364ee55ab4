"""Memory that something other than torch can read or write, without any call that shows."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from autofuse._deferral.reach import reach
from autofuse._deferral.watch import TORCH

#: They keep arrays of their own on a tensor's memory, and work on them in compiled code.
_LIBRARIES = ("cupy", "mpi4py.MPI", "numba.cuda", "petsc4py", "pycuda", "taichi", "warp")
#: Below this size, running a tensor's operators at once is cheaper than a search for arrays.
_WORTH_A_SEARCH = 1 << 16


def outside_user() -> str | None:
    """A library in this process that may use tensors' memory unseen."""
    imported = (name for name in _LIBRARIES if name in sys.modules)
    return next(imported, None) or next(filter(_takes_tensors, _shared_objects()), None)


def _shared_objects() -> list[str]:
    with open("/proc/self/maps", "rb") as maps:
        files = {os.fsdecode(line.partition(b" /")[2].rstrip()) for line in maps if b".so" in line}
    torch_folder = os.path.realpath(TORCH) + os.sep
    return sorted(path for path in map("/".__add__, files) if not path.startswith(torch_folder))


@functools.cache
def _takes_tensors(path: str) -> bool:
    """Whether it is an extension that unwraps Python's tensors itself, as pybind11 ones do."""
    try:
        if not hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "THPVariableClass"):
            return False
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
            return text.find(b"THPVariable") >= 0 or text.find(b"type_casterIN2at6Tensor") >= 0
    except OSError:
        return False


class Arrays:
    """Whether a tensor that came from NumPy, or went to it, still has an array within reach."""

    def __init__(self) -> None:
        self._verdicts: dict[int, tuple[weakref.ref[Any], bool]] = {}
        #: Whether a tensor that was searched for has gone again, as those made in each call do.
        self._some_are_passing = False

    def forget(self, tensor: torch.Tensor) -> None:
        self._verdicts.pop(id(tensor.untyped_storage()), None)

    def share(self, tensor: torch.Tensor, roots: Callable[[], Iterable[Any]]) -> bool:
        storage = tensor.untyped_storage()
        key = id(storage)
        if not tensor.is_cpu:
            return False
        if key not in self._verdicts:
            if storage.nbytes() < _WORTH_A_SEARCH and self._some_are_passing:
                return True
            memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
            view = np.ctypeslib.as_array(memory)
            is_shared = any(np.may_share_memory(view, array) for array in reach(roots()).arrays)
            self._verdicts[key] = (weakref.ref(storage, self._expiry(key)), is_shared)
        return self._verdicts[key][1]

    def _expiry(self, key: int) -> Callable[[Any], None]:
        def expire(_: Any) -> None:
            self._verdicts.pop(key, None)
            self._some_are_passing = True

        return expire
