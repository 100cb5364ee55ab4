"""Decompose autograd's operators for small convolutions, pools, pads and activations.

    convolution_backward(g, x, w)             →    convolution(pad(g), flip(w))
    replication_pad1d_backward(g, x, (1, 1))  →    g[1:-1], plus g[0] and g[-1] at its two ends

A kernel can fuse the results, and they do not read the forward's input merely for its shape. A rule
returns None for a case in which torch's own operator is better.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: The largest convolution that the stencil compiler fuses: its output channels, and its terms.
_MOST_CHANNELS, _MOST_TAPS = 4, 81
#: The gradient of each weight is a separate sum over the grid, so their number is limited.
_MOST_WEIGHTS = 36


def _each_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


def _widths(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """The widths on each axis, in the order that `F.pad` takes them."""
    return [width for pair in reversed(list(zip(before, after, strict=True))) for width in pair]


def _convolution(
    gradient: Tensor, given: Tensor, weight: Tensor, _: Any, *settings: Any
) -> tuple[Any, ...] | None:
    stride, padding, dilation, is_transposed, _, groups, wanted = settings
    (outputs, inputs, *window), rank = weight.shape, weight.ndim - 2
    widest = max(inputs, outputs // groups)
    is_small = widest <= _MOST_CHANNELS and widest * math.prod(window) <= _MOST_TAPS
    if is_transposed or set(stride) != {1} or not is_small or not gradient.is_floating_point():
        return None
    if wanted[1] and weight.numel() > _MOST_WEIGHTS:
        return None
    padding, dilation = _each_axis(padding, rank), _each_axis(dilation, rank)
    found: list[Any] = [None] * 3
    if wanted[0]:
        mirrored = weight.flip(list(range(2, weight.ndim))).reshape(groups, -1, inputs, *window)
        mirrored = mirrored.transpose(1, 2).reshape(groups * inputs, -1, *window)
        reach = [d * (size - 1) - p for size, p, d in zip(window, padding, dilation, strict=True)]
        wide, ones, zeros = F.pad(gradient, _widths(reach, reach)), [1] * rank, [0] * rank
        found[0] = torch.convolution(
            wide, mirrored, None, ones, zeros, dilation, False, zeros, groups
        )
    if wanted[1]:
        padded, sums = F.pad(given, _widths(padding, padding)), []
        for output, channel, *tap in itertools.product(*map(range, weight.shape)):
            starts = (offset * gap for offset, gap in zip(tap, dilation, strict=True))
            box = (slice(at, at + n) for at, n in zip(starts, gradient.shape[2:], strict=True))
            seen = padded[(slice(None), output // (outputs // groups) * inputs + channel, *box)]
            sums.append((gradient[:, output] * seen).sum())
        found[1] = torch.stack(sums).reshape(weight.shape)
    if wanted[2]:
        found[2] = torch.stack([each.sum() for each in gradient.unbind(1)])
    return tuple(found)


def _edge_pad(is_mirrored: bool, gradient: Tensor, _: Tensor, widths: Sequence[int]) -> Any:
    """For reflection and replication: add each ghost cell's gradient to the cell that it copied."""
    if min(widths) < 0:
        return None
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        size = gradient.shape[-axis] - before - after
        first, total, last = gradient.split([before, size, after], -axis)
        for ghosts, is_first in ((first, True), (last, False)):
            if ghosts.numel():
                folded = ghosts.flip(-axis) if is_mirrored else ghosts.sum(-axis, keepdim=True)
                near = 1 if is_mirrored else 0  # a reflection does not repeat the edge cell
                far = size - near - folded.shape[-axis]
                gaps = [near, far] if is_first else [far, near]
                total = total + F.pad(folded, [0, 0] * (axis - 1) + gaps)
        gradient = total
    return gradient.clone()


def _average_pool(rank: int, gradient: Tensor, given: Tensor, *settings: Any) -> Any:
    window, stride, padding, rounds_up, counts_padding, divisor = settings
    window, stride, padding = (_each_axis(x, rank) for x in (window, stride or window, padding))
    if rounds_up or (any(padding) and not counts_padding):
        return None
    scaled = gradient / (divisor or math.prod(window))
    if set(stride) == {1}:
        reach = [size - 1 - width for size, width in zip(window, padding, strict=True)]
        pool = F.avg_pool2d if rank == 2 else F.avg_pool3d
        return pool(F.pad(scaled, _widths(reach, reach)), window, 1, divisor_override=1)
    if stride != window or any(padding):
        return None
    for axis, size in enumerate(window, -rank):
        apart = scaled.unsqueeze(axis)
        scaled = apart.expand(*apart.shape[:axis], size, *apart.shape[apart.ndim + axis + 1 :])
        scaled = scaled.flatten(axis - 1, axis)
    left = [n - m for n, m in zip(given.shape[-rank:], scaled.shape[-rank:], strict=True)]
    return F.pad(scaled, _widths([0] * rank, left))


def _silu(gradient: Tensor, x: Tensor) -> Any:
    if x.element_size() <= 2:  # in half precision torch rounds once, and these operators each would
        return None
    logistic = x.sigmoid()
    return gradient * logistic * (1 + x * (1 - logistic))


def _hardtanh(gradient: Tensor, x: Tensor, lowest: float, highest: float) -> Any:
    return gradient.masked_fill((x <= lowest) | (x >= highest), 0)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "convolution_backward": _convolution,
    "silu_backward": _silu,
    "hardtanh_backward": _hardtanh,
    **{f"avg_pool{n}d_backward": functools.partial(_average_pool, n) for n in (2, 3)},
    **{f"reflection_pad{n}d_backward": functools.partial(_edge_pad, True) for n in (1, 2, 3)},
    **{f"replication_pad{n}d_backward": functools.partial(_edge_pad, False) for n in (1, 2, 3)},
}
