"""Checks that a candidate keeps a steady state exactly, wherever eager does.

A well-balanced scheme relies on terms that cancel exactly, as for a lake at rest. An error of one
ulp passes any tolerance, but sets such a state in motion. An element of a result is "at rest" if
it is zero, or equals the element of an input at the same position.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

#: At the edge of a disturbance, rounding decides whether an element moves. So if only a part of a
#: result is at rest, a candidate may move this share of that part, plus this many elements.
_BY_CHANCE, _FEW = 1 / 20, 4


def resting(result: torch.Tensor, inputs: Sequence[Any]) -> torch.Tensor:
    """A mask of the elements of `result` that are at rest."""
    mask = result == 0
    for each in inputs:
        if torch.is_tensor(each) and (each.dtype, each.ndim) == (result.dtype, result.ndim):
            # A result may be the interior of an input, without its boundary cells.
            margins = [have - want for have, want in zip(each.shape, result.shape, strict=True)]
            if all(margin >= 0 and margin % 2 == 0 for margin in margins):
                inside = (
                    slice(m // 2, m // 2 + n) for m, n in zip(margins, result.shape, strict=True)
                )
                mask |= result == each[tuple(inside)].to(result.device)
    return mask


def is_disturbed(moved: torch.Tensor, at_rest: torch.Tensor) -> bool:
    """Whether too many elements `at_rest` in eager's result have `moved` in the candidate's."""
    count, size = int((moved & at_rest).sum()), int(at_rest.sum())
    return count > (0 if size == at_rest.numel() else _BY_CHANCE * size + _FEW)
