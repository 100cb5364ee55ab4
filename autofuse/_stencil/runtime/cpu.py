"""Loads a shared library of kernels, and writes the Python that calls them."""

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

import torch

from autofuse import _torch
from autofuse._graph.source import Source

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_wtime")


@functools.cache
def vector_math() -> ctypes.CDLL | None:
    """Glibc's. Kernels find it here, since their compiler's own system files may lack it."""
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
    # The loader knows a library by its path, so no path may ever be used for two.
    with tempfile.TemporaryDirectory(prefix="autofuse-") as folder:
        path = Path(folder, "kernels.so")
        path.write_bytes(library)
        with contextlib.suppress(*[OSError] * hasattr(os, "memfd_create")):
            return ctypes.CDLL(str(path))
    # The folder is mounted noexec. This descriptor stays open, to keep its path taken.
    descriptor = os.memfd_create("autofuse")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(library)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


class Launcher:
    def __init__(self, payload: bytes, source: Source) -> None:
        self._library, self._source = _open(payload), source
        forks, threads = source.name(_torch.forks), source.name(torch.get_num_threads)
        count = f"1 if {forks} else {threads}()" if _torch.openmp() else "1"
        source.lines.append(f"threads = {count}")

    def launch(
        self, name: str, settings: dict[str, Any], pointers: Sequence[str], numbers: Sequence[str]
    ) -> None:
        function = self._library[name]
        function.restype = None
        # One packed argument is several times cheaper through ctypes than one for each value.
        pack = struct.Struct(f"q{len(pointers)}Q{len(numbers)}d").pack
        source, values = self._source, ", ".join(["threads", *pointers, *numbers])
        source.lines.append(f"{source.name(function)}({source.name(pack)}({values}))")
