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

from autofuse import _torch
from autofuse._deferral.reach import reach
from autofuse._paths import TORCH

#: They keep arrays of their own on a tensor's memory, and work on them in compiled code.
_LIBRARIES = ("cupy", "mpi4py.MPI", "numba.cuda", "petsc4py", "pycuda", "taichi", "warp")
#: Below this size, running a tensor's operators at once is cheaper than a search for arrays.
_WORTH_A_SEARCH = 1 << 16


def outside_user() -> str | None:
    """A library in this process that may use tensors' memory unseen."""
    imported = (name for name in _LIBRARIES if name in sys.modules)
    try:
        return next(imported, None) or next(filter(_takes_tensors, _shared_objects()), None)
    except OSError:  # there is no /proc, so none can be ruled out
        return "an extension"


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


class Verdicts:
    """What the searches for arrays have found, from one call to the next."""

    def __init__(self) -> None:
        #: By storage: a reference that removes the entry, its count of users, and the verdict.
        self.known: dict[int, tuple[weakref.ref[Any], int, bool]] = {}
        #: Whether a tensor that was searched for has gone again, as those made in each call do.
        self.some_are_passing = False

    def add(self, storage: Any, users: int, is_shared: bool) -> None:
        key = id(storage)

        def expire(_: Any) -> None:
            self.known.pop(key, None)
            self.some_are_passing = True

        self.known[key] = (weakref.ref(storage, expire), users, is_shared)


class Arrays:
    """For one call: whether a tensor that came from NumPy, or went to it, still has an array."""

    def __init__(self, verdicts: Verdicts, roots: Callable[[], Iterable[Any]]) -> None:
        self._verdicts, self._roots = verdicts, roots
        #: By storage: whether it has an array that this call did not take.
        self._has_older: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        #: The tensors that own the memory of the arrays that it did take, while those live.
        self._taken: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        #: The objects that its searches have looked at.
        self.visited = 0

    def take(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function that turns its tensor into an array."""
        storage = args[0].untyped_storage() if _torch.has_storage(args[0]) else None
        is_first = storage is not None and storage.resizable()
        owner = array = function(*args, **kwargs)
        if is_first:
            self._has_older[storage] = False
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, torch.Tensor):
            self._taken[id(owner)] = owner
        return array

    def share(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_cpu:
            return False
        storage = tensor.untyped_storage()
        if self._taken and any(each.untyped_storage() is storage for each in self._taken.values()):
            return True
        if storage not in self._has_older:
            self._has_older[storage] = self._judge(storage)
        return self._has_older[storage]

    def _judge(self, storage: Any) -> bool:
        users = _torch.storage_holders(_torch.id_of_storage(storage))
        known = self._verdicts.known.get(id(storage))
        if known and known[1] == users:
            return known[2]
        if not known and storage.nbytes() < _WORTH_A_SEARCH and self._verdicts.some_are_passing:
            return True
        memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
        view, found = np.ctypeslib.as_array(memory), reach(self._roots())
        self.visited += found.visited
        is_shared = not found.is_complete or any(np.may_share_memory(view, a) for a in found.arrays)
        self._verdicts.add(storage, users, is_shared)
        return is_shared
