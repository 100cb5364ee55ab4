"""What the runner, the tests and the benchmark need to know about a kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Arguments = tuple[Any, ...]
Device = torch.device | str


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors of an argument tuple or a result, in order."""
    values = value if isinstance(value, tuple | list) else (value,)
    return [item for item in values if isinstance(item, torch.Tensor)]


def feed_back(arguments: Arguments, result: Any) -> Arguments:
    """The usual time step: the results replace the leading arguments."""
    fields = tensors_in(result)
    return (*fields, *arguments[len(fields) :])


@dataclass(frozen=True)
class Case:
    """A function that takes one time step, and how to call it."""

    function: Callable[..., Any]
    #: Takes (n, dtype, device), and returns the function's positional arguments.
    make_inputs: Callable[..., Arguments]
    dtype: torch.dtype
    #: The points along each axis, as in `sizes["cuda"]["large"]`. On the small grid, a call's
    #: time goes to launching operators and not to computing.
    sizes: Mapping[str, Mapping[str, int]]
    #: Takes one call's arguments and its result, and returns the next call's arguments.
    advance: Callable[[Arguments, Any], Arguments] = feed_back


def sizes(*, small: int, cpu: int, cuda: int) -> dict[str, dict[str, int]]:
    """One small size for both devices, and a large one for each."""
    return {"cpu": {"small": small, "large": cpu}, "cuda": {"small": small, "large": cuda}}
