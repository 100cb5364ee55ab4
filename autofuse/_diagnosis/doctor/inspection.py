"""The facts that need no benchmark: versions, GPUs, processors, the compiler and the cache."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import torch

from autofuse._cache import folders, inventory, keys
from autofuse._cache.entry import WINNER
from autofuse._diagnosis.doctor.facts import CacheFolder, Compiler, Driver, Gpu, Processor, Software
from autofuse._errors import MissingTool, summarise
from autofuse._stencil import cxx
from autofuse._stencil.emit import cpu
from autofuse._tuning import resources

_VARIABLES = (
    *("AUTOFUSE_MODE", "AUTOFUSE_CACHE", "CXX", "OMP_NUM_THREADS", "MKL_NUM_THREADS"),
    *("ATEN_CPU_CAPABILITY", "PYTORCH_JIT", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING"),
    *("PYTORCH_NO_CUDA_MEMORY_CACHING", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
)
_TOOL_SECONDS = 20
_WATCH_SECONDS = 0.25


def variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def software() -> Software:
    cudnn = error = None
    try:
        cudnn = torch.backends.cudnn.version()
    except RuntimeError as raised:  # another cuDNN than torch's own was loaded
        error = summarise(raised)
    return Software(
        platform.python_version(),
        str(torch.__version__),
        torch.version.cuda,
        cudnn,
        error,
        () if torch.version.hip else tuple(torch.cuda.get_arch_list()),
        torch.version.hip,
    )


def processor() -> Processor:
    # While this process sleeps, all load is another program's. Torch's threads spin a while first.
    time.sleep(_WATCH_SECONDS / 5)
    loads, ours = psutil.cpu_percent(_WATCH_SECONDS, percpu=True), resources.cores()
    busy = sum(load for core, load in enumerate(loads) if core in ours or not ours) / 100
    per_core = math.ceil(len(loads) / (psutil.cpu_count(logical=False) or len(loads)))
    threads = torch.get_num_threads()
    return Processor(keys.cpu_model(), threads, resources.processors(), per_core, busy)


def gpus_and_driver() -> tuple[tuple[Gpu, ...], Driver]:
    gpus, error = [], None
    if torch.version.cuda or torch.version.hip:
        try:
            torch.cuda.init()
            for index in range(torch.cuda.device_count()):
                gpu = torch.cuda.get_device_properties(index)
                capability = gpu.major, gpu.minor
                gpus.append(Gpu(gpu.name, capability, gpu.multi_processor_count, gpu.total_memory))
        except Exception as raised:  # its type depends on torch's version
            error = summarise(raised)
    listed = _output_of(["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"])
    rows = [line.partition(",") for line in listed.splitlines() if "," in line]
    version = rows[0][0].strip() if rows else None
    names = tuple(name.strip() for _, _, name in rows)
    return tuple(gpus), Driver(version, _newest_cuda(), names, error)


def _newest_cuda() -> str | None:
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def _output_of(command: list[str]) -> str:
    """Empty if the program is missing, fails or hangs."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def compiler() -> Compiler:
    try:
        command = cxx.command()
    except (MissingTool, ValueError) as missing:  # ValueError: CXX has an unclosed quote
        return Compiler(missing=str(missing))
    version = next(iter(_output_of([*command, "--version"]).splitlines()), shlex.join(command))
    try:
        cxx.compile_library(cpu.prelude(["exp"]), [])
    except (RuntimeError, OSError) as error:
        return Compiler(version, error=summarise(error))
    return Compiler(version)


def caches() -> tuple[CacheFolder, ...]:
    roots = folders.roots()
    return tuple(_cache(root, is_written=root == roots[0]) for root in roots)


def _cache(root: Path, is_written: bool) -> CacheFolder:
    exists, refused, items = os.path.isdir(root), None, []
    try:
        if exists:
            folders.require_safe(root, root)
            items = list(inventory.items([root], [WINNER], read_parts=True))
    except OSError as error:
        refused = str(error)
    refused = refused or next((i.problem for i in items if i.state == "unsafe"), None)
    sound = [item.entry for item in items if item.entry and item.state == "sound"]
    return CacheFolder(
        str(root),
        exists,
        refused,
        _why_unwritable(root) if is_written else None,
        winners=len(sound),
        outdated=sum(bool(entry.key.other_software()) for entry in sound),
        damaged=sum(item.state in ("damaged", "unreadable") for item in items),
    )


def _why_unwritable(root: Path) -> str | None:
    """Tries a temporary file, since permissions do not show a full disk."""
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"probe")
            os.fsync(file.fileno())
    except OSError as error:
        return f"{nearest}: {error.strerror}"
    return None
