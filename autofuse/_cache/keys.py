"""The key of a cache entry. It names no host, file or GPU index, so equal nodes share entries."""

from __future__ import annotations

import hashlib
import json
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from autofuse import _torch
from autofuse._cache import processor
from autofuse._cache.sources import source_digest


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Key:
    """What an entry is valid for. Entries with one key differ in Python numbers or thread count."""

    #: A digest of the function, its helpers, and the structure of all that they read.
    code: str
    #: The tensors' shapes, strides, dtypes and devices, and the torch settings of the call.
    signature: dict[str, Any]
    options: dict[str, Any]
    #: The software and hardware, as `environment` gives them.
    environment: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path(self.code[:32], digest([self.signature, self.options, self.environment])[:32])

    def for_any_machine(self) -> Key:
        """A recording's key. A trace depends on the software, but not on the hardware."""
        return replace(self, environment={name: self.environment[name] for name in software()})

    def other_software(self) -> list[str]:
        """Which of autofuse, Python and torch differ between this key and this process."""
        return [name for name, ours in software().items() if self.environment.get(name) != ours]


def software() -> dict[str, Any]:
    return {
        "autofuse": source_digest(),
        "python": sys.implementation.cache_tag,
        "torch": f"{torch.__version__} {torch.version.git_version}",
    }


def environment(device: torch.device) -> dict[str, Any]:
    c_library = " ".join(platform.libc_ver()).strip() or platform.mac_ver()[0]
    found = {
        **software(),
        "system": f"{sys.platform} {platform.machine()} {c_library}",
        # On a GPU too, since host code may have been compiled for this processor.
        **_processor(),
    }
    if device.type == "cpu":
        return found
    gpu = torch.cuda.get_device_properties(device)
    model = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"
    return {**found, "gpu": model, "cuda": torch.version.cuda or torch.version.hip}


def cpu_model() -> str:
    return _processor()["cpu"]


def thread_count(device: torch.device) -> int | None:
    """None on a GPU, where the thread count does not affect the race."""
    return torch.get_num_threads() if device.type == "cpu" else None


def _processor() -> dict[str, str]:
    model, features = processor.model_and_features()
    capability = _torch.cpu_capability()
    return {"cpu": model, "cpu_features": digest(features)[:16], "cpu_capability": capability}
