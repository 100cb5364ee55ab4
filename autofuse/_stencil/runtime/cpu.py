"""Loads a shared library of CPU kernels, and launches them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._graph.source import Source

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_wtime")


@functools.cache
def vector_math() -> ctypes.CDLL | None:
    """Loads glibc's vector math library globally, if the system has it.

    Kernels do not link it, because their compiler's own sysroot may lack it.
    """
    try:
        return ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return None


@functools.cache
def _open(payload: bytes) -> ctypes.CDLL:
    vector_math()
    library = _load(payload)
    if runtime := _torch.openmp():
        table = (ctypes.c_void_p * len(_OPENMP)).in_dll(library, "autofuse_openmp")
        table[:] = [ctypes.cast(runtime[name], ctypes.c_void_p).value for name in _OPENMP]
    return library


def _load(library: bytes) -> ctypes.CDLL:
    # The dynamic loader identifies a library by its path, so each one needs a new path.
    with tempfile.TemporaryDirectory(prefix="autofuse-") as folder:
        path = Path(folder, "kernels.so")
        path.write_bytes(library)
        with contextlib.suppress(*[OSError] * hasattr(os, "memfd_create")):
            return ctypes.CDLL(str(path))
    # The folder is mounted noexec, so load from memory. The descriptor stays open to keep its path.
    descriptor = os.memfd_create("autofuse")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(library)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def thread_count() -> int:
    return 1 if _torch.forks or not _torch.openmp() else torch.get_num_threads()


class CpuLoopLauncher:
    """Runs a NativeLoop's table of arguments, through `run_table` in the library."""

    def __init__(
        self, payload: bytes, kernels: Sequence[tuple[str, Any]], starts: Sequence[int]
    ) -> None:
        library = _open(payload)
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name, _ in kernels]
        self._launches = np.array([[*functions, 0], starts], dtype=np.uint64).T.copy()
        self._run = library["run_table"]
        self._run.argtypes = (ctypes.c_void_p, ctypes.c_longlong) * 2
        self._run.restype = ctypes.c_longlong

    def __call__(self, table: np.ndarray) -> int:
        """Returns how many rows ran. It stops at the first row that fails a bounds check."""
        launches = self._launches
        return self._run(table.ctypes.data, len(table), launches.ctypes.data, len(launches) - 1)


class CpuLauncher:
    """Appends the Python that calls a kernel to a generated function."""

    def __init__(self, payload: bytes, source: Source) -> None:
        self._library, self._source = _open(payload), source
        forks, threads = source.name(_torch.forks), source.name(torch.get_num_threads)
        count = f"1 if {forks} else {threads}()" if _torch.openmp() else "1"
        source.lines.append(f"threads = {count}")

    def launch(
        self, name: str, settings: dict[str, Any], pointers: Sequence[str], numbers: Sequence[str]
    ) -> None:
        function = self._library[name]
        # One packed argument is several times cheaper through ctypes than one for each value.
        pack = struct.Struct(f"q{len(pointers)}Q{len(numbers)}d").pack
        source, values = self._source, ", ".join(["threads", *pointers, *numbers])
        call = f"{source.name(function)}({source.name(pack)}({values}))"
        failure = f"if {call}: raise IndexError('an index is out of range')"
        source.lines.append(failure if settings.get("may_fail") else call)
