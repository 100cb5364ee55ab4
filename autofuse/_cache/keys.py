"""What an entry is valid for. No part of it names a host, a file or a GPU's index."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import platform
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from autofuse import _torch
from autofuse._cache.sources import source_digest

#: Flags that come and go with microcode, firmware and the kernel. No compiler looks at them, and
#: with them two nodes of one kind would not share entries.
_NO_INSTRUCTIONS = re.compile(
    r"(amd_)?(ibrs|ibpb|stibp|ssbd).*|intel_stibp|virt_ssbd|spec_ctrl|md_clear|flush_l1d|pti|ssbs"
    r"|arch_capabilities|hwp.*|epb|ida|ht|vmx|svm|ept.*|vpid|vnmi|tpr_shadow|flexpriority|x2apic"
    r"|tsc_known_freq|invpcid_single|cpuid_fault|split_lock_detect|user_shstk|hypervisor"
)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Key:
    """All but a call's numbers and thread count. Entries under one key differ in those."""

    #: A digest of the function, its helpers, and the structure of all that they read.
    code: str
    signature: dict[str, Any]
    options: dict[str, Any]
    environment: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path(self.code[:32], digest([self.signature, self.options, self.environment])[:32])

    def for_any_machine(self) -> Key:
        """A recording's key. A trace depends on the software, but not on the hardware."""
        return replace(self, environment={name: self.environment[name] for name in software()})

    def other_software(self) -> list[str]:
        """Which of autofuse, Python and torch are not the ones that run now."""
        return [name for name, ours in software().items() if self.environment.get(name) != ours]


def software() -> dict[str, Any]:
    return {
        "autofuse": source_digest(),
        "python": sys.implementation.cache_tag,
        "torch": f"{torch.__version__} {torch.version.git_version}",
    }


def environment(device: torch.device) -> dict[str, Any]:
    found = {
        **software(),
        "system": f"{sys.platform} {platform.machine()} {' '.join(platform.libc_ver())}",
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
    """None on a GPU, where it decides nothing."""
    return torch.get_num_threads() if device.type == "cpu" else None


@functools.cache
def _processor() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo") as lines:
            first_core = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
    except OSError:
        first_core = []
    fields = {name.strip(): value.strip() for name, _, value in first_core}
    flags = (fields.get("flags") or fields.get("Features") or "").split()
    features = sorted(flag for flag in flags if not _NO_INSTRUCTIONS.fullmatch(flag))
    return {
        "cpu": fields.get("model name") or fields.get("CPU part") or platform.processor(),
        "cpu_features": digest(features)[:16],
        "cpu_capability": _torch.cpu_capability(),
    }
