"""Guards against wrong results where a call with DTensors runs eagerly.

DTensor takes a view along a sharded axis from a gathered copy. So the result is replicated, and a
write such as `u[1:-1] += x` is silently lost. And `.item()` of a sum gives only this rank's part.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import Replicate
from torch.utils._pytree import tree_leaves, tree_map

from autofuse import _torch
from autofuse._graph.operators import is_view
from autofuse._sharding.runner import axes_of, placements_of
from autofuse._sharding.stages import sharded_like

_LOST = (
    "autofuse: this line runs eagerly, where DTensor would lose a write to a slice along a sharded"
    " axis. `report(wait=False)` says why it was not fused"
)


def as_if_unsharded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function, so that `.item()` gives totals and a write that would be lost raises."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        with _torch.dispatch_mode(_checked_operator):
            return function(*args, **kwargs)

    return checked


def _checked_operator(operator: Any, args: Any, kwargs: Any) -> Any:
    views = filter(None, map(_torch.copied_view, tree_leaves((args, kwargs))))
    written = [*args[:1], kwargs.get("out")] if _torch.schema(operator).is_mutable else []
    if any(view.is_stale() for view in views) or any(map(_torch.copied_view, written)):
        raise RuntimeError(_LOST)
    if operator is torch.ops.aten._local_scalar_dense.default:
        return operator(_total(args[0]))
    result = operator(*args, **kwargs)
    if not (args and _torch.is_dtensor(args[0])) or written:
        return result
    if operator.namespace == "aten" and is_view(str(operator)):
        for view in tree_leaves(result):
            _torch.note_view(view, args[0])
        return result
    return _total(result)  # now, so that one rank alone can read it later


def _total(value: Any) -> Any:
    if not _torch.is_dtensor(value) or value.numel() != 1:
        return value
    wanted = tuple(Replicate() if each.is_partial() else each for each in value.placements)
    return value if wanted == value.placements else value.redistribute(placements=wanted)


def sharded_as_given(result: Any, arguments: Any) -> Any:
    """Shard replicated results like the arguments. That needs no communication."""
    given = [each for each in tree_leaves(arguments) if _torch.is_dtensor(each)]

    def placed(value: Any) -> Any:
        if not _torch.is_dtensor(value) or any(value is each for each in given):
            return value
        fields = [(x.shape, axes_of(x)) for x in given if x.device_mesh == value.device_mesh]
        axes = sharded_like(value.shape, fields) or ()
        pairs = zip(value.placements, placements_of(axes), strict=False)
        wanted = tuple(ours if theirs.is_replicate() else theirs for theirs, ours in pairs)
        return (
            value.redistribute(placements=wanted) if axes and wanted != value.placements else value
        )

    is_placed = all(placed(each) is each for each in tree_leaves(result)) if given else True
    return result if is_placed else tree_map(placed, result)
