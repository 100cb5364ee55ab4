"""Where eager stays exactly at rest, so must a candidate. Well-balanced schemes rely on that.

An element of a result is at rest if it is zero, or has the value that an input has in its place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

#: At the edge of a disturbance, single elements rest or move by chance. So where only a part of a
#: result rests, a candidate may move this share of it, and this many elements more.
_BY_CHANCE, _FEW = 1 / 20, 4
MOVES = "moves where eager's is at rest"


def resting(result: torch.Tensor, inputs: Sequence[Any]) -> torch.Tensor:
    mask = result == 0
    for each in inputs:
        if torch.is_tensor(each) and (each.dtype, each.ndim) == (result.dtype, result.ndim):
            # A result may leave out the boundary.
            margins = [have - want for have, want in zip(each.shape, result.shape, strict=True)]
            if all(margin >= 0 and margin % 2 == 0 for margin in margins):
                inside = (
                    slice(m // 2, m // 2 + n) for m, n in zip(margins, result.shape, strict=True)
                )
                mask |= result == each[tuple(inside)].to(result.device)
    return mask


def is_disturbed(moved: torch.Tensor, at_rest: torch.Tensor) -> bool:
    """`moved` is where the candidate differs from eager."""
    count, size = int((moved & at_rest).sum()), int(at_rest.sum())
    return count > (0 if size == at_rest.numel() else _BY_CHANCE * size + _FEW)
