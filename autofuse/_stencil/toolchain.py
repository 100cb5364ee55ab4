"""From source text to machine code: the C++ compiler, and NVRTC."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

# None of these changes a result. `scalars.fused_product` says why contraction is off.
_CXX_FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fopenmp", "-fPIC", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-builtin"),
)
# GCC would turn selects back into jumps, and then fail to vectorise the loop.
_GCC_FLAGS = ("-fno-thread-jumps", "-fno-tree-sink")
# These passes look for work done twice, of which our kernels have little. On a long kernel they
# take up to 60% of GCC's time, and gain 2% at most.
_GCC_HASTE = (
    *("-fno-tree-pre", "-fno-gcse", "-fno-code-hoisting"),
    "--param=sccvn-max-alias-queries-per-access=100",
)
_CHARACTERS_OF_A_LONG_KERNEL = 50_000
_CHARACTERS_A_PROCESS = 20_000


class MissingTool(Exception):
    """The message says what to install."""


def cxx() -> list[str]:
    """The command that runs the C++ compiler."""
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


def vectorised(functions: Collection[str]) -> set[str]:
    """The C library functions among these that glibc's libmvec has in SIMD form."""
    try:
        library = ctypes.CDLL("libmvec.so.1")
    except OSError:
        return set()
    shapes = [f"_ZGVdN{lanes}{arguments}_" for lanes in (4, 8) for arguments in ("v", "vv")]
    return {name for name in functions if any(hasattr(library, shape + name) for shape in shapes)}


@functools.cache
def _is_gcc(command: tuple[str, ...]) -> bool:
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
    return "Free Software Foundation" in version.stdout


def compile_cxx(
    prelude: str, kernels: Sequence[str], with_libmvec: bool, vector_bytes: int
) -> bytes:
    """A shared library. Long sources are shared out among the cores."""
    command = [*cxx(), *_CXX_FLAGS]
    if _is_gcc(tuple(cxx())):
        is_long = any(len(kernel) > _CHARACTERS_OF_A_LONG_KERNEL for kernel in kernels)
        command += _GCC_FLAGS + _GCC_HASTE * is_long
    command += ["-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"]
    command += ["-mprefer-vector-width=512"] * (vector_bytes == 64)
    worthwhile = 1 + sum(map(len, kernels)) // _CHARACTERS_A_PROCESS
    parts = [prelude] * max(min(worthwhile, len(kernels), torch.get_num_threads()), 1)
    for kernel in sorted(kernels, key=len, reverse=True):
        parts[parts.index(min(parts, key=len))] += f"\n{kernel}\n"

    with tempfile.TemporaryDirectory(prefix="autofuse-") as folder:

        def run(*arguments: str, text: str = "") -> None:
            line = [*command, *arguments]
            done = subprocess.run(line, cwd=folder, input=text, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{shlex.join(line)} failed:\n{done.stderr[:2000]}")

        objects = [f"part{number}.o" for number in range(len(parts))]
        with ThreadPoolExecutor(len(parts)) as pool:
            list(
                pool.map(
                    lambda name, part: run("-c", "-xc++", "-", "-o", name, text=part),
                    objects,
                    parts,
                )
            )
        run("-shared", *objects, "-o", "kernels.so", *["-lmvec"] * with_libmvec, "-lm")
        return Path(folder, "kernels.so").read_bytes()


@functools.cache
def nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc as module

        module.nvrtcVersion()  # The library itself is only looked for now.
    except Exception as error:  # Which kind depends on the version of cuda-bindings.
        raise MissingTool(
            f"NVRTC could not be loaded ({error}): `pip install cuda-bindings nvidia-cuda-nvrtc`,"
            " in the CUDA version of your torch"
        ) from error
    return module


def compile_cuda(code: str, capability: tuple[int, int], lossy: bool) -> bytes:
    api = nvrtc()

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0] != api.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed: {result[0]!r}")
        return result[-1]

    options = [f"--gpu-architecture=sm_{capability[0]}{capability[1]}", "--fmad=false", "-w"]
    options += ["--prec-div=false", "--prec-sqrt=false"] * lossy
    program = checked(api.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], []))
    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != api.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(checked(api.nvrtcGetProgramLogSize(program)))
            checked(api.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC failed:\n{log.decode(errors='replace')[:2000]}")
        cubin = bytearray(checked(api.nvrtcGetCUBINSize(program)))
        checked(api.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        api.nvrtcDestroyProgram(program)
