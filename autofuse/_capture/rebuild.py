"""The stand-ins that a call is rebuilt from, so that tracing touches nothing of the user's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

from autofuse._capture.scalars import traceable_math

#: A module as one function sees it: only the members that the survey checked.
ModuleView = SimpleNamespace


class StandIns:
    def __init__(
        self,
        tensors: Sequence[Any],
        numbers: Sequence[Any],
        torch_callable: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self.tensors = tensors
        self.numbers = numbers
        self._torch_callable = torch_callable
        self.functions: dict[int, FunctionType] = {}
        #: Copies of lists and dicts, by their place among the survey's objects.
        self.containers: dict[int, Any] = {}
        self._shared: dict[int, Any] = {}
        self._contents: dict[int, list[Any]] = {}

    def library_callable(self, name: str, value: Any) -> Any:
        if name.startswith(("math.", "numpy.")):
            return traceable_math(name, value)
        return self._torch_callable(value) if name.startswith("torch.") else value

    def once(self, original: Any, build: Builder) -> Any:
        """The same stand-in for every mention of one object."""
        if id(original) not in self._shared:
            self._shared[id(original)] = build(self)
        return self._shared[id(original)]

    def container(self, index: int, kind: type, contents: Builder) -> Any:
        if index not in self.containers:
            # It is registered before it is filled, since it may contain itself.
            container = self.containers[index] = kind()
            (container.update if kind is dict else container.extend)(contents(self))
            self._contents[index] = _flat(container)
        return self.containers[index]

    def changed_containers(self) -> list[int]:
        def unchanged(now: list[Any], before: list[Any]) -> bool:
            return len(now) == len(before) and all(map(operator.is_, now, before))

        return [
            index
            for index, container in self.containers.items()
            if not unchanged(_flat(container), self._contents[index])
        ]


Builder = Callable[[StandIns], Any]


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
