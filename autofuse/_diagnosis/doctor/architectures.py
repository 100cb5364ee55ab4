"""Whether a build of torch has code that a GPU can run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

Support = Literal["machine code", "PTX only", "too new", "too old"]

_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
#: For each major compute capability, the first CUDA that compiles for it.
FIRST_CUDA = {7: "9.0", 8: "11.0", 9: "11.8", 10: "12.8", 11: "13.0", 12: "12.8"}


def support(capability: tuple[int, int], architectures: Iterable[str]) -> Support | None:
    """The "too new" and "too old" refer to the GPU. None if the build names no CUDA targets."""
    targets = [
        (match[1], (int(match[2]), int(match[3])), match[4])
        for match in map(_ARCHITECTURE.fullmatch, architectures)
        if match
    ]
    if not targets:
        return None
    runs = {kind for kind, target, suffix in targets if _runs(kind, target, suffix, capability)}
    if runs:
        return "machine code" if "sm" in runs else "PTX only"
    return "too old" if all(capability < target for _, target, _ in targets) else "too new"


def _runs(kind: str, target: tuple[int, int], suffix: str, capability: tuple[int, int]) -> bool:
    if suffix == "a":  # such as sm_90a, which runs on that architecture alone
        return target == capability
    is_portable = kind == "compute" and not suffix
    return target <= capability and (is_portable or target[0] == capability[0])
