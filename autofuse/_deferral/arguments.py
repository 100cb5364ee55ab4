"""An operator's arguments in a hashable form, which is both its key and its text in a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from autofuse._graph.codec import TORCH_ENUMERATIONS

#: Items of a list of indices.
MAX_ITEMS = 4096

TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
FLOATS = frozenset((float, np.float64, np.float32))
_AS_THEY_ARE = frozenset((int, type(None), type(...), str, torch.device, *TORCH_ENUMERATIONS))
_SEQUENCES: dict[type, type] = {tuple: tuple, list: list, torch.Size: tuple}
_INTEGERS = frozenset((np.int64, np.int32))
_BOUNDS = frozenset((int, type(None), *_INTEGERS))


class CannotWait(Exception):
    """This operator has to run now."""


class Value:
    """A tensor in a sequence of steps."""

    __slots__ = ("is_fresh", "root")

    def __init__(self, root: Value | None = None, is_fresh: bool = False) -> None:
        #: The first Value that lies in the same storage.
        self.root = root or self
        #: Whether a step that waits is to compute it.
        self.is_fresh = is_fresh


def freeze(items: Any, value_of: Callable[[Any], Value], floats: list[Any] | None) -> list[Any]:
    """Floats go to `floats`, and leave their type behind. With None for it, they stay."""
    frozen: list[Any] = []
    for item in items:
        kind = type(item)
        if kind in TENSORS:
            item = value_of(item)
        elif kind is slice:
            start, stop, step = item.start, item.stop, item.step
            if not (type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS):
                raise CannotWait
            item = (slice, start, stop, step)
        elif kind in _AS_THEY_ARE:
            pass
        elif kind in _SEQUENCES and len(item) <= MAX_ITEMS:
            item = (_SEQUENCES[kind], *freeze(item, value_of, floats))
        elif kind in FLOATS and floats is not None:
            floats.append(item)
            item = kind
        elif kind in _INTEGERS:
            item = int(item)
        elif kind in FLOATS or kind is bool or kind is complex:
            item = (kind, repr(item), item)  # 1.0 equals True, and 0.0 equals -0.0
        else:
            raise CannotWait
        frozen.append(item)
    return frozen


def leaves(frozen: Any) -> Iterator[Any]:
    for item in frozen:
        yield from leaves(item[1:]) if type(item) is tuple else (item,)


def without_numbers(frozen: Any) -> Any:
    """What stays the same when only an index or a constant differs."""
    if type(frozen) is tuple:
        return frozen[0] if frozen[0] in FLOATS else tuple(map(without_numbers, frozen))
    return int if type(frozen) is int else frozen


def is_basic_index(index: Any) -> bool:
    """Whether indexing by it gives a view."""
    parts = index if type(index) is tuple else (index,)
    return all(type(part) in _BOUNDS or type(part) is slice or part is ... for part in parts)


def is_plain(item: Any) -> bool:
    """False if the item could lead an operator to tensors other than those that can be seen."""
    if type(item) in _SEQUENCES:
        return all(map(is_plain, item))
    if type(item) is np.ndarray:
        return item.dtype != object
    known = (*TENSORS, *FLOATS, *_AS_THEY_ARE, *_INTEGERS, bool, complex, slice, torch.Generator)
    return type(item) in known
