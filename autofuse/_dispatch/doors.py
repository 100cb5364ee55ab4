"""Which door a call takes when its function is not closed.

The choice rests on sizes and never on a timing, so that every run of a program makes the same one.
"""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autofuse import _torch
from autofuse._capture.refusal import NotWhole
from autofuse._deferral.reach import reach
from autofuse._dispatch.door import MAX_PROBLEMS, Door
from autofuse._options import Options
from autofuse._report import Report

if TYPE_CHECKING:
    from autofuse._dispatch.dispatcher import Dispatcher

#: The largest tensor, in bytes, from which an operator takes several times what deferring it does.
DEFERRING_PAYS = {"cpu": 1 << 19, "cuda": 1 << 25}
#: From here on deferring costs next to nothing, and Dynamo is not worth its start.
DEFERRING_IS_FREE = {"cpu": 1 << 25}
#: Beyond this many, problems are taken to be like the last, as a new state object on each call is.
_PROBLEMS_MEASURED_AT_ONCE = 32


class Way(enum.Enum):
    DYNAMO = enum.auto()
    #: Dynamo if the call is one graph to it, and else DEFERRING.
    DYNAMO_IF_WHOLE = enum.auto()
    #: The same, if it is a few graphs. On a GPU, deferring takes longer than the fused kernels.
    DYNAMO_IF_FEW = enum.auto()
    DEFERRING = enum.auto()


_MOST_FRAMES = {Way.DYNAMO: math.inf, Way.DYNAMO_IF_WHOLE: 1, Way.DYNAMO_IF_FEW: 8}


class Doors:
    def __init__(self, function: Callable[..., Any], options: Options, owner: Dispatcher) -> None:
        self._function, self._options, self._owner = function, options, owner
        self._ways: dict[Hashable, Way] = {}
        self._latest = Way.DYNAMO
        self._problems = 0
        self._is_split = False
        self._modules_checked = 0
        self._outside_user: str | None = None
        self.opened: dict[Way, Door | Report] = {}

    def call(self, refusal: Report, args: Any, kwargs: Any) -> Any:
        problem = _problem(args)
        way = self._ways.get(problem) or self._choose(problem, args, kwargs)
        if way in (Way.DYNAMO_IF_WHOLE, Way.DYNAMO_IF_FEW) and self._fits(way):
            try:
                return self._through(way, problem, refusal, args, kwargs)
            except NotWhole:
                self._is_split = True
        if way is not Way.DYNAMO:
            way = Way.DEFERRING if self._fits(Way.DEFERRING) else Way.DYNAMO
            if library := self._library_in_the_way():
                note = f"operators cannot be deferred, since `{library}` may use tensors unseen"
                way, refusal = Way.DYNAMO, replace(refusal, notes=(note,))
        return self._through(way, problem, refusal, args, kwargs)

    def _fits(self, way: Way) -> bool:
        door = self.opened.get(way)
        if way is Way.DYNAMO_IF_WHOLE and self._is_split:
            return False
        return not (isinstance(door, Door) and door.is_unfit)

    def _through(self, way: Way, problem: Hashable, refusal: Report, args: Any, kwargs: Any) -> Any:
        door = self.opened.get(way) or self.opened.setdefault(way, self._open(way))
        if isinstance(door, Report):
            return self._owner.run_eagerly(door, args, kwargs)
        return door.call(problem, refusal, args, kwargs)

    def _open(self, way: Way) -> Door | Report:
        common = self._function, self._options, self._owner
        try:
            if way is Way.DEFERRING:
                from autofuse._dispatch.deferring_door import DeferringDoor

                return DeferringDoor(*common)
            from autofuse._dispatch.dynamo_door import DynamoDoor

            return DynamoDoor(*common, _MOST_FRAMES[way])
        except Exception as error:  # Dynamo lags behind new Pythons, and torch's internals change
            return self._owner.refused(error)

    def _choose(self, problem: Hashable, args: Any, kwargs: Any) -> Way:
        self._problems += 1
        if self._problems <= _PROBLEMS_MEASURED_AT_ONCE or self._problems % MAX_PROBLEMS == 0:
            with _torch.without_function_modes():
                self._latest = _way_for(reach([self._function, *args, kwargs]).tensors)
        if len(self._ways) >= MAX_PROBLEMS:
            self._ways.clear()
        self._ways[problem] = self._latest
        return self._latest

    def _library_in_the_way(self) -> str | None:
        if self._modules_checked != len(sys.modules):
            from autofuse._deferral.sharing import outside_user

            self._outside_user, self._modules_checked = outside_user(), len(sys.modules)
        return self._outside_user


def _way_for(tensors: list[torch.Tensor]) -> Way:
    kind = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    here = [t for t in tensors if t.device.type == kind and t.layout == torch.strided]
    large = [tensor for tensor in here if _torch.nbytes(tensor) >= DEFERRING_PAYS[kind]]
    # Operators that need gradients cannot wait. A small parameter may well go unused, though.
    if not large or _need_gradients(large):
        return Way.DYNAMO
    is_free = max(map(_torch.nbytes, large)) >= DEFERRING_IS_FREE.get(kind, math.inf)
    if is_free and not _need_gradients(here):
        return Way.DEFERRING
    return Way.DYNAMO_IF_FEW if kind == "cuda" else Way.DYNAMO_IF_WHOLE


def _need_gradients(tensors: list[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _problem(args: tuple[Any, ...]) -> Hashable:
    """Tells a small problem from a large one: by its tensors' shapes, or else by its solver."""
    shapes = tuple(argument.shape for argument in args if type(argument) is torch.Tensor)
    solver = id(args[0]) if not shapes and args and hasattr(args[0], "__dict__") else None
    return shapes, solver, torch.is_grad_enabled()
