"""The operators that are waiting, and the tensors that they will read and fill."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import allowed
from autofuse._deferral.arguments import CannotWait, Value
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
        self._fresh: list[tuple[weakref.ref[Any], Value, tuple[Any, ...]]] = []

    def value_of(self, tensor: torch.Tensor) -> Value:
        key = id(tensor)
        if key in self._tensors:
            reference, value = self._tensors[key]
            if reference() is tensor:
                return value
        value = self._enter(tensor)
        self._tensors[key] = (weakref.ref(tensor), value)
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
        self.inputs += (tensor,)
        self.has_parameters |= needs_grad
        (value,) = self.step.values
        if root is None:
            self._storages[id(storage)] = (weakref.ref(storage), value)
        return value

    def _root_of(self, storage: Any) -> Value | None:
        key = id(storage)
        if key in self._storages:
            reference, root = self._storages[key]
            if reference() is storage:
                return root
        return None

    def touches(self, tensor: torch.Tensor) -> bool:
        return not _torch.has_storage(tensor) or bool(self._root_of(tensor.untyped_storage()))

    def is_unset(self, tensor: torch.Tensor) -> bool:
        """Whether its memory does not yet hold what eager would have put there."""
        root = self._root_of(tensor.untyped_storage()) if _torch.has_storage(tensor) else None
        return root is not None and (root.is_fresh or root in self.written)

    def take(self, step: Step, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Let the step wait, and return what the function would have."""
        outcome: Any = step.outcome
        effect = outcome.effect
        if effect is Effect.WRITES:
            self.written |= {step.target}  # type: ignore[arg-type]
            self.step = step
            return returned_operand(args, kwargs) if outcome.results else None
        if effect is Effect.VIEWS:
            result = function(*args, **kwargs)
        elif outcome.container:
            made = map(self._placeholder, step.values, outcome.results)
            result = outcome.container(list(made))
        else:
            result = self._placeholder(step.values[0], outcome.results[0])
        if outcome.container:
            for tensor, value in zip(result, step.values, strict=True):
                self._tensors[id(tensor)] = (weakref.ref(tensor), value)
        else:
            self._tensors[id(result)] = (weakref.ref(result), step.values[0])
        self.step = step
        return result

    def _placeholder(self, value: Value, spec: tuple[Any, ...]) -> torch.Tensor:
        shape, stride, dtype, device = spec
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
        storage = tensor.untyped_storage()
        reference = weakref.ref(storage)
        self._storages[id(storage)] = (reference, value)
        self._fresh += ((reference, value, spec),)
        return tensor

    def results_in_use(self) -> dict[Value, torch.Tensor]:
        """By their storage, since a view or another alias may be all that is left of one."""
        in_use = {}
        for reference, value, (shape, stride, dtype, device) in self._fresh:
            if (storage := reference()) is not None:
                empty = torch.empty(0, dtype=dtype, device=device)
                in_use[value] = empty.set_(storage, 0, shape, stride)
        return in_use


_plain_kinds: set[int] = set()
