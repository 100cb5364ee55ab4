"""Compiles CUDA source to a module that the driver can load, with the NVRTC that torch ships."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from autofuse._errors import MissingTool


def _files(major: str) -> list[Path]:
    """The copies of NVRTC in the folders where pip and conda install it."""
    folders = [Path(torch.__file__).parent / "lib"]
    for packages in map(Path, sys.path):
        folders += [packages / "nvidia" / name / "lib" for name in (f"cu{major}", "cuda_nvrtc")]
    folders.append(Path(sys.prefix, "lib"))
    found = (path for folder in folders for path in sorted(folder.glob(f"libnvrtc*.so.{major}*")))
    return [path for path in found if "builtins" not in path.name and ".alt." not in path.name]


@functools.cache
def library() -> ctypes.CDLL:
    if torch.version.hip:
        raise MissingTool("it generates CUDA, and this torch is for ROCm")
    if not torch.version.cuda:
        raise MissingTool("this torch was built without CUDA")
    major = torch.version.cuda.partition(".")[0]
    for path in _files(major):
        with contextlib.suppress(OSError):
            # NVRTC opens its builtins by name, and does not always look in its own folder.
            for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    try:
        return ctypes.CDLL(f"libnvrtc.so.{'11.2' if major == '11' else major}")
    except OSError as error:
        suffix = f"-cu{major}" if int(major) < 13 else ""
        package = f"nvidia-cuda-nvrtc{suffix}=={torch.version.cuda}.*"
        raise MissingTool(f"NVRTC could not be loaded ({error}): pip install '{package}'") from None


def _call(function: str, *arguments: object) -> None:
    if status := library()[function](*arguments):
        describe = library().nvrtcGetErrorString
        describe.restype = ctypes.c_char_p
        raise RuntimeError(f"{function} failed: {describe(status).decode()}")


def _architectures() -> list[int]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    _call("nvrtcGetSupportedArchs", known := (ctypes.c_int * count.value)())
    return list(known)


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    _call(f"nvrtcGet{kind}", program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


def compile_module(code: str, capability: tuple[int, int], approximates: bool) -> bytes:
    """Returns a cubin, or PTX for the driver to compile if the GPU is newer than NVRTC."""
    wanted = 10 * capability[0] + capability[1]
    nearest = max((each for each in _architectures() if each <= wanted), default=None)
    if nearest is None:
        raise MissingTool(
            f"the NVRTC of CUDA {torch.version.cuda} no longer compiles for sm_{wanted}:"
            " install a torch that was built with an older CUDA"
        )
    target, kind = ("sm", "CUBIN") if nearest == wanted else ("compute", "PTX")
    options = [f"--gpu-architecture={target}_{nearest}", "--std=c++17", "--fmad=false", "-w"]
    options += ["--prec-div=false", "--prec-sqrt=false"] * approximates
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), code.encode(), b"kernels.cu", 0, None, None)
    try:
        encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        # Use a throwaway thread: CUDA 11's NVRTC leaves the calling thread in the C locale, where
        # Python would open files as ASCII.
        with ThreadPoolExecutor(1, "autofuse-compile") as pool:
            status = pool.submit(library().nvrtcCompileProgram, program, len(options), encoded)
        if status.result():
            log = _output(program, "ProgramLog").decode(errors="replace")
            raise RuntimeError(f"NVRTC failed:\n{log[:2000]}")
        return _output(program, kind)
    finally:
        library().nvrtcDestroyProgram(ctypes.byref(program))
