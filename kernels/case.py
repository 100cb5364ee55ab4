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
    function: Callable[..., Any]
    make_inputs: Callable[..., Arguments]
    """(n, dtype, device) -> the function's positional arguments."""
    dtype: torch.dtype
    sizes: Mapping[str, Mapping[str, int]]
    """Points along each axis, as in `sizes["cuda"]["large"]`. "small" is bound by launches."""
    advance: Callable[[Arguments, Any], Arguments] = feed_back
    """(one call's arguments, its result) -> the next call's arguments in a time loop."""


def sizes(*, small: int, cpu: int, cuda: int) -> dict[str, dict[str, int]]:
    """One small size for both devices, and a large one for each."""
    return {"cpu": {"small": small, "large": cpu}, "cuda": {"small": small, "large": cuda}}
