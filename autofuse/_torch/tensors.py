"""Tensors' storage and sizes."""

from __future__ import annotations

import functools
import inspect
from pathlib import Path
from typing import Any

import torch

has_storage = torch._C._has_storage
_STORAGE = "untyped_storage" if hasattr(torch.Tensor, "untyped_storage") else "_storage"
_REAL = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return getattr(tensor, _STORAGE)()


def id_of_storage(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def storage_holders(storage_id: int) -> int:
    """The storage's reference count, which includes each tensor and NumPy array that uses it."""
    return torch._C._storage_Use_Count(storage_id)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, and neither a subclass nor a batch of gradients."""
    return type(tensor) is torch.Tensor and has_storage(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


@functools.cache
def itemsize(dtype: torch.dtype) -> int:
    return dtype.itemsize if hasattr(dtype, "itemsize") else torch._utils._element_size(dtype)


def nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return _REAL.get(dtype, dtype)


def load_tensors(path: Path) -> Any:
    """Load what `torch.save` wrote, with the file memory-mapped if torch can do that."""
    mapped: Any = {"mmap": True} if "mmap" in inspect.signature(torch.load).parameters else {}
    return torch.load(str(path), weights_only=True, **mapped)
