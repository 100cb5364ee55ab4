"""What the tests and the benchmark need to know about somebody else's solver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

Function = Callable[..., Any]


class Simulation(ABC):
    """Building one sets torch's defaults as its solver does: see `restored_defaults`."""

    package: ClassVar[str]
    """The name to import."""
    sizes: ClassVar[Mapping[str, Mapping[str, int]]]
    """Points along each axis, as in `sizes["cuda"]["large"]`."""
    hot: Function
    """The solver's own method, which is all that a user would wrap."""

    @abstractmethod
    def __init__(self, n: int, device: str) -> None: ...

    @abstractmethod
    def call(self, function: Function) -> None:
        """Calls `hot`, or a wrapper of it, once. This is what is timed."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Every result and every attribute that a call changes."""

    def step(self, function: Function) -> None:
        """A call, and whatever else a time loop does before the next."""
        self.call(function)


@contextmanager
def restored_defaults() -> Iterator[None]:
    """Solvers change the default dtype, the default device and grad mode, some on import."""
    dtype, grad = torch.get_default_dtype(), torch.is_grad_enabled()
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        if hasattr(torch, "set_default_device"):
            torch.set_default_device(None)
        torch.set_grad_enabled(grad)
