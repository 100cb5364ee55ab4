"""Compiles C++ source to a shared library, with the system's compiler."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from autofuse._errors import MissingTool
from autofuse._stencil.loops.cpu_vectors import vector_bytes

# None of these flags changes a result. `scalars.fused_product` says why contraction is off. The
# library links no OpenMP runtime, because `runtime/cpu.py` gives it torch's when it is loaded.
_FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fopenmp-simd", "-fPIC", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-builtin"),
)
# Without these, GCC turns selects back into jumps, and then fails to vectorise the loop.
_GCC_FLAGS = ("-fno-thread-jumps", "-fno-tree-sink")
# Turns off passes that look for redundant work, of which generated kernels have little. On a long
# kernel those passes take up to 60% of GCC's time, and gain 2% at most.
_GCC_FAST_COMPILE = (
    *("-fno-tree-pre", "-fno-gcse", "-fno-code-hoisting"),
    "--param=sccvn-max-alias-queries-per-access=100",
)
_CHARACTERS_OF_A_LONG_KERNEL = 50_000
_CHARACTERS_A_PROCESS = 20_000
_QUICK_SECONDS = 60


def command() -> list[str]:
    """The command that runs the C++ compiler. Raises MissingTool if there is none."""
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise MissingTool(
                f"CXX names {chosen[0]!r}, which was not found: install it or unset CXX"
            )
        return chosen
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise MissingTool(
        "no C++ compiler was found: install g++ (`apt install g++` or"
        " `conda install cxx-compiler`), or set CXX"
    )


@functools.cache
def _macros(compiler: tuple[str, ...]) -> frozenset[str]:
    """The compiler's predefined macros, which identify the compiler and its target."""
    listing = _run([*compiler, "-dM", "-E", "-xc++", "-"])
    return frozenset(line.split()[1] for line in listing.splitlines() if line.startswith("#define"))


def _run(line: Sequence[str], text: str = "", seconds: float | None = _QUICK_SECONDS) -> str:
    try:
        done = subprocess.run(
            line, input=text, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"{Path(line[0]).name} did not finish in {seconds:g} s") from None
    if done.returncode:
        message = done.stderr[:2000] or "It printed nothing. Check $CXX."
        name = Path(line[0]).name
        raise RuntimeError(
            f"the C++ compiler `{name}` failed with status {done.returncode}:\n{message}"
        )
    return done.stdout


def _flags(compiler: Sequence[str], kernels: Sequence[str]) -> list[str]:
    macros, flags = _macros(tuple(compiler)), list(_FLAGS)
    if "__clang__" not in macros and "__NVCOMPILER" not in macros:
        is_long = any(len(kernel) > _CHARACTERS_OF_A_LONG_KERNEL for kernel in kernels)
        flags += _GCC_FLAGS + _GCC_FAST_COMPILE * is_long
    is_x86 = "__x86_64__" in macros
    if not any(word.startswith(("-march=", "-mcpu=")) for word in compiler):
        flags.append("-march=native" if is_x86 else "-mcpu=native")
    return flags + ["-mprefer-vector-width=512"] * (is_x86 and vector_bytes() == 64)


def compile_library(prelude: str, kernels: Sequence[str], seconds: float | None = None) -> bytes:
    """Returns the bytes of the library. Long sources are split and compiled in parallel."""
    compiler = [*command(), *_flags(command(), kernels)]
    worthwhile = 1 + sum(map(len, kernels)) // _CHARACTERS_A_PROCESS
    parts = [prelude] * max(min(worthwhile, len(kernels), torch.get_num_threads()), 1)
    for kernel in sorted(kernels, key=len, reverse=True):
        parts[parts.index(min(parts, key=len))] += f"\n{kernel}\n"

    with tempfile.TemporaryDirectory(prefix="autofuse-") as folder:
        objects = [os.path.join(folder, f"part{number}.o") for number in range(len(parts))]
        lines = ([*compiler, "-c", "-xc++", "-", "-o", name] for name in objects)
        with ThreadPoolExecutor(len(parts), "autofuse-compile") as pool:
            list(pool.map(functools.partial(_run, seconds=seconds), lines, parts))
        library = Path(folder, "kernels.so")
        _run([*compiler, "-shared", *objects, "-o", str(library), "-lm"])
        return library.read_bytes()
