"""Where DTensor's own operators run in place of a Graph.

They take a view along a sharded axis from a gathered copy. So the result is replicated, and a write
such as `u[1:-1] += x` is lost without a word.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map

from autofuse import _torch
from autofuse._graph.memory import storage_id
from autofuse._graph.operators import is_view
from autofuse._sharding.runner import axes_of, placements_of
from autofuse._sharding.stages import sharded_like

_LOST = (
    "autofuse: this line runs eagerly, where DTensor would lose a write to a slice along a sharded"
    " axis. `report(wait=False)` says why it was not fused"
)


def losing_no_write(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which now raises at such a write."""
    copies: dict[int, Any] = {}

    def check(operator: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else None
        if not _torch.is_dtensor(first):
            return operator(*args, **kwargs)
        if _torch.schema(operator).is_mutable and _storage(first) in copies:
            raise RuntimeError(_LOST)
        result = operator(*args, **kwargs)
        if _torch.is_dtensor(result) and is_view(str(operator)):
            key = _storage(result)
            if key != _storage(first):
                copies[key] = weakref.finalize(_torch.memory_of(result), copies.pop, key, None)
        return result

    def checked(*args: Any, **kwargs: Any) -> Any:
        with _torch.dispatch_mode(check):
            return function(*args, **kwargs)

    return checked


def _storage(dtensor: Any) -> int:
    local = _torch.memory_of(dtensor)
    return storage_id(getattr(local, "elem", local))  # a collective's result is wrapped


def sharded_as_given(result: Any, arguments: Any) -> Any:
    """DTensor's own rules replicate what they gather. Cutting that up again sends nothing."""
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
