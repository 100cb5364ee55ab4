"""Identifies the CPU's model and instruction sets, since kernels are compiled for exactly those."""

from __future__ import annotations

import functools
import platform
import re
import subprocess
import sys
from pathlib import Path

_CPUINFO = Path("/proc/cpuinfo")
#: Flags that depend on microcode, firmware or the kernel. Compilers ignore them, and leaving them
#: out lets two nodes with the same CPU share entries.
_NO_INSTRUCTIONS = re.compile(
    r"(amd_)?(ibrs|ibpb|stibp|ssbd).*|intel_stibp|virt_ssbd|spec_ctrl|md_clear|flush_l1d|pti|ssbs"
    r"|arch_capabilities|hwp.*|epb|ida|ht|vmx|svm|ept.*|vpid|vnmi|tpr_shadow|flexpriority|x2apic"
    r"|tsc_known_freq|invpcid_single|cpuid_fault|split_lock_detect|user_shstk|hypervisor"
)


@functools.cache
def model_and_features() -> tuple[str, list[str]]:
    model, features = _from_sysctl() if sys.platform == "darwin" else _from_cpuinfo()
    instructions = (name for name in set(features) if not _NO_INSTRUCTIONS.fullmatch(name))
    return model or platform.processor(), sorted(instructions)


def _from_cpuinfo() -> tuple[str, list[str]]:
    def values(name: str) -> list[str]:
        return re.findall(rf"(?m)^(?:{name})\s*: *(.*?)\s*$", text)

    try:
        with open(_CPUINFO) as file:
            text = file.read(4096)  # x86 is slow to list hundreds of cores, which are all alike
            text += file.read() if "CPU part" in text else ""
    except OSError:
        return "", []
    # An Arm core is identified by a maker's number and a part number. A chip may mix several kinds.
    kinds = zip(values("CPU implementer"), values("CPU part"), strict=True)
    on_arm = ", ".join(sorted({f"Arm {maker}/{part}" for maker, part in kinds}))
    model = on_arm or next(iter(values("model name|cpu")), "")
    return model, next(iter(values("flags|Features")), "").split()


def _from_sysctl() -> tuple[str, list[str]]:
    command = ["/usr/sbin/sysctl", "machdep.cpu.brand_string", "hw.optional"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    fields = dict(re.findall(r"(?m)^(\S+): (.*)$", listing))
    return fields.pop(command[1], ""), [name for name, value in fields.items() if value == "1"]
