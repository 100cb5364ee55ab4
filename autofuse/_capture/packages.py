"""Whose code a file holds: the user's, a solver's, or that of a library without tensors."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import PurePath

import torch

from autofuse._paths import TORCH


@functools.cache
def package_of(file: str) -> str | None:
    """None for the user's own code."""
    parts = PurePath(file).parts
    for folder in ("site-packages", "dist-packages"):
        if folder in parts[:-1]:
            return parts[parts.index(folder) + 1].removesuffix(".py")
    return "python" if file.startswith(("<frozen", os.path.dirname(os.__file__) + os.sep)) else None


@functools.cache
def is_tensor_code(file: str) -> bool:
    if file.startswith(TORCH):
        return file.startswith(os.path.join(TORCH, "nn", "modules"))
    if (package := package_of(file)) is None:
        return True
    modules = (m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package)
    return any(getattr(module, "__dict__", {}).get("torch") is torch for module in modules)
