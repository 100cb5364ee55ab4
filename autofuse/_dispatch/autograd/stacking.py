"""`torch.stack` of a list that a loop has filled from one block, without going through its rows.

Autograd takes microseconds for each row that is stacked, which is as long as a step on a GPU.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch


class Rows(tuple[torch.Tensor, ...]):
    """The rows of `block`. Nothing may change either in place."""

    block: torch.Tensor

    @staticmethod
    def of(block: torch.Tensor) -> Rows:
        rows = Rows(block.unbind())
        rows.block = block
        return rows


def stacked(known: Iterable[Any], tensors: Any, dim: Any = 0) -> torch.Tensor | None:
    """`torch.stack(tensors, dim)`. None if no `known` Rows are among them, or shapes differ."""
    by_first = {id(rows[0]): rows for rows in known if type(rows) is Rows}
    if type(tensors) is not list or type(dim) is not int or not by_first:
        return None
    parts, start = list[Any](), 0
    while start < len(tensors):
        rows: Sequence[Any] = by_first.get(id(tensors[start]), ())
        found = tensors[start : start + len(rows)]
        if type(rows) is Rows and len(found) == len(rows) and all(map(operator.is_, found, rows)):
            parts.append(rows.block)
        elif type(tensors[start]) is torch.Tensor:
            parts.append(tensors[start][None])
        else:
            return None
        start += len(parts[-1])
    kinds = {(part.shape[1:], part.dtype, part.device) for part in parts}
    if len(parts) == len(tensors) or len(kinds) > 1 or not -parts[0].ndim <= dim < parts[0].ndim:
        return None
    if not all(part.is_contiguous() for part in parts) and parts[0].ndim > 3:
        return None  # eager may choose a channels-last layout
    return torch.cat(parts).movedim(0, dim).contiguous() if dim else torch.cat(parts)
