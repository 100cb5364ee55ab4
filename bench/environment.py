"""The machine and the versions that a result belongs to."""

import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]


def usable_cores() -> int:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        return len(process.cpu_affinity())
    return psutil.cpu_count() or 1


@contextmanager
def empty_cache() -> Iterator[None]:
    """Inside, autofuse starts cold and prints no progress."""
    with (
        tempfile.TemporaryDirectory(prefix="autofuse-bench-") as cache,
        mock.patch.dict(os.environ, AUTOFUSE_CACHE=cache, AUTOFUSE_QUIET="1"),
    ):
        yield


def describe(device: str) -> dict[str, Any]:
    return {
        "device": device,
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "cpu": _cpu_model(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": _version("triton"),
        "jax": _version("jax"),
    }


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return models[0] if models else platform.machine()


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
