"""The operators that are waiting, and the tensors that they will read and fill."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import allowed
from autofuse._deferral.arguments import CannotWait, Value
from autofuse._deferral.functions import Function
from autofuse._deferral.probe import Effect, returned_operand
from autofuse._deferral.steps import Step, Tree


class Segment:
    """A result that waits is a real tensor, whose memory is filled only if it is still in use.

    So it holds results weakly, and the peak of memory is eager's.
    """

    def __init__(self, tree: Tree, root: Step, is_shared: Callable[[torch.Tensor], bool]) -> None:
        self._tree, self._is_shared = tree, is_shared
        self.step = root
        self.inputs: list[torch.Tensor] = []
        self.floats: list[Any] = []
        self.written: set[Value] = set()
        self.has_parameters = False
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._storages: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self._fresh: list[tuple[tuple[weakref.ref[Any], Value], Callable[[], torch.Tensor]]] = []

    def value_of(self, tensor: torch.Tensor) -> Value:
        known = self._tensors.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        value = self._enter(tensor)
        self._tensors[id(tensor)] = (weakref.ref(tensor), value)
        return value

    def _enter(self, tensor: torch.Tensor) -> Value:
        kind = _torch.dispatch_keys(tensor)
        if kind not in _plain_kinds:
            if allowed.oddity(tensor):
                raise CannotWait
            _plain_kinds.add(kind)
        storage = tensor.untyped_storage()
        root = self._root_of(storage)
        if (root and root.is_fresh) or (not storage.resizable() and self._is_shared(tensor)):
            raise CannotWait
        needs_grad = tensor.requires_grad
        key = (kind, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, needs_grad, root)
        following = self.step.following
        if key not in following:
            before = self.step
            following[key] = Step(before, (Value(root),), operators=before.operators)
            following[key].first_site, following[key].location = before.first_site, before.location
            self._tree.size += 1
        self.step = following[key]
        self.inputs.append(tensor)
        self.has_parameters |= needs_grad
        (value,) = self.step.values
        if root is None:
            self._storages[id(storage)] = (weakref.ref(storage), value)
        return value

    def _root_of(self, storage: Any) -> Value | None:
        known = self._storages.get(id(storage))
        return known[1] if known and known[0]() is storage else None

    def touches(self, tensor: torch.Tensor) -> bool:
        return not _has_memory(tensor) or bool(self._root_of(tensor.untyped_storage()))

    def is_unset(self, tensor: torch.Tensor) -> bool:
        """Whether its memory does not yet hold what eager would have put there."""
        root = self._root_of(tensor.untyped_storage()) if _has_memory(tensor) else None
        return root is not None and (root.is_fresh or root in self.written)

    def take(self, step: Step, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Let the step wait, and return what the function would have."""
        outcome: Any = step.outcome
        if step.target:
            self.written.add(step.target)
            result = returned_operand(args, kwargs) if outcome.results else None
        elif outcome.container:
            if outcome.effect is Effect.VIEWS:
                result = function(*args, **kwargs)
            else:
                result = outcome.container(list(map(self._placeholder, step.values, step.make)))
            for tensor, value in zip(result, step.values, strict=True):
                self._tensors[id(tensor)] = (weakref.ref(tensor), value)
        else:
            (value,) = step.values
            if value.is_fresh:
                result = self._placeholder(value, step.make[0])
            else:
                result = step.make(args[0]) if step.make else function(*args, **kwargs)
            self._tensors[id(result)] = (weakref.ref(result), value)
        self.step = step
        return result

    def _placeholder(self, value: Value, allocate: Callable[[], torch.Tensor]) -> torch.Tensor:
        tensor = allocate()
        storage = tensor.untyped_storage()
        known = self._storages[id(storage)] = (weakref.ref(storage), value)
        self._fresh.append((known, allocate))
        return tensor

    def results_in_use(self) -> dict[Value, torch.Tensor]:
        """By their storage, since a view or another alias may be all that is left of one."""
        in_use = {}
        for (reference, value), allocate in self._fresh:
            if (storage := reference()) is not None:
                like = allocate()
                in_use[value] = like.set_(storage, 0, like.shape, like.stride())
        return in_use


def _has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and _torch.has_storage(tensor)


def quick_view(function: Function, args: Any, view: Any) -> Callable[[Any], torch.Tensor] | None:
    """Indexing takes a step for each axis, where one is enough once the result is known."""
    if function.name != "__getitem__" or view is args[0] or view.requires_grad:
        return None
    shape, stride = tuple(view.shape), view.stride()
    offset = view.storage_offset() - args[0].storage_offset()
    return lambda tensor: tensor.as_strided(shape, stride, tensor.storage_offset() + offset)


_plain_kinds: set[int] = set()
