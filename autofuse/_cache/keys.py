"""What an entry is valid for. No part of it names a host, a file or a GPU's index."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Key:
    """All but the values of a call's numbers. Entries under one key differ in those."""

    #: A digest of the function, its helpers, and the structure of all that they read.
    code: str
    signature: dict[str, Any]
    options: dict[str, Any]
    environment: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path(self.code[:32], digest([self.signature, self.options, self.environment])[:32])


def environment(device: torch.device) -> dict[str, Any]:
    found = {
        "autofuse": _source_digest(),
        "python": sys.implementation.cache_tag,
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "system": f"{sys.platform} {platform.machine()} {' '.join(platform.libc_ver())}",
        # On a GPU too, since host code may have been compiled for this processor.
        **_processor(),
    }
    if device.type == "cpu":
        return {**found, "threads": torch.get_num_threads()}
    gpu = torch.cuda.get_device_properties(device)
    model = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"
    return {**found, "gpu": model, "cuda": torch.version.cuda or torch.version.hip}


@functools.cache
def _source_digest() -> str:
    """A correction to the tracer or the code generator must not leave old results in use."""
    package = Path(__file__).parents[1]
    summary = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".h"):
            summary.update(path.read_bytes())
    return summary.hexdigest()[:16]


@functools.cache
def _processor() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo") as lines:
            first_core = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
    except OSError:
        first_core = []
    fields = {name.strip(): value.strip() for name, _, value in first_core}
    features = fields.get("flags") or fields.get("Features") or ""
    return {
        "cpu": fields.get("model name") or fields.get("CPU part") or platform.processor(),
        "cpu_features": digest(sorted(features.split()))[:16],
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
    }
