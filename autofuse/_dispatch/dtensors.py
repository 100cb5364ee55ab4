"""What a call with DTensors needs wherever it runs eagerly.

`_sharding` is imported late, since importing DTensor takes a second.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autofuse import _torch


def mesh_among(args: Any, kwargs: Any) -> Any:
    """The mesh of the first DTensor among the arguments, if any."""
    return _torch.mesh_of((*args, *kwargs.values())) if _torch.dtensor_class() else None


def announce_eager(mesh: Any) -> None:
    """Tell the other ranks. If they have a Graph to run here, all raise Disagreement."""
    from autofuse._sharding.communication import Intent, vote

    vote(mesh, Intent.EAGER)


def checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with checks on the operators for which DTensor gives wrong results."""
    from autofuse._sharding.fallback import as_if_unsharded

    return as_if_unsharded(function)


def sharded_like_arguments(result: Any, args: Any, kwargs: Any) -> Any:
    if mesh_among(args, kwargs) is None:
        return result
    from autofuse._sharding.fallback import sharded_as_given

    return sharded_as_given(result, (args, kwargs))


def run_eagerly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return sharded_like_arguments(checked(function)(*args, **kwargs), args, kwargs)
