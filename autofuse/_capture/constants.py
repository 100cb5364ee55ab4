"""Immutable values that a trace can take as constants, and how guards compare them."""

from __future__ import annotations

import hashlib
import operator
from typing import Any

import numpy as np
import torch

from autofuse._capture import library

#: The most items that the tracer reads from one tuple, list, dict or NumPy array.
MAX_LENGTH = 4096


def is_constant(value: Any) -> bool:
    """Whether the value, with everything in it, is immutable."""
    kind = type(value)
    if kind is str or kind is int:
        return True
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if kind is tuple:
        return len(value) <= MAX_LENGTH and all(map(is_constant, value))
    return kind in library.SINGLETONS or kind in library.VALUES or kind is torch.device


def describe_constant(value: Any) -> str:
    """Text to compare constants by. Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0."""
    kind = type(value)
    if kind in (tuple, slice):
        parts = value if kind is tuple else (value.start, value.stop, value.step)
        return f"{'slice' * (kind is slice)}({', '.join(map(describe_constant, parts))})"
    if kind is bytes:
        return hashlib.sha256(value).hexdigest()
    return f"{kind.__name__}({value.item()!r})" if isinstance(value, np.generic) else repr(value)


def same_constant(value: Any, constant: Any) -> bool:
    """Whether the two have the same description, usually without making either."""
    kind = type(constant)
    if type(value) is not kind:
        return False
    if kind is tuple:
        same = all(map(operator.is_, value, constant)) or all(map(same_constant, value, constant))
        return same and len(value) == len(constant)
    if kind is slice:
        return same_constant(*((each.start, each.stop, each.step) for each in (value, constant)))
    if equality_suffices(constant):
        return bool(value == constant)
    return describe_constant(value) == describe_constant(constant)


def equality_suffices(constant: Any) -> bool:
    """Whether a value of the same type that equals the constant is the same constant."""
    if type(constant) in (float, np.float64, np.float32):
        return bool(constant == constant and constant != 0)
    return type(constant) in (int, np.int64, np.int32, str, bytes, torch.Size, torch.device)
