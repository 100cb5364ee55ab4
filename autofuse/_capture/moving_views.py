"""Trace a loop's sources and probes, whose positions change, as gathers and scatters.

    u[i] += q    →    u.index_put_([k], u[k] + q)    where k holds i, as a run-time scalar

A changing index usually gives a view that Python takes, and that is an input of the Graph. That
cannot work on a field that the loop computes. A gather is no view, so it is made anew at each use,
and a use whose result could differ leaves the iteration to Python. Since autograd saves the gather,
a later write to the field does not make the backward pass raise, as it can in eager.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from autofuse._capture import library
from autofuse._capture.primitives import COMPARISONS
from autofuse._capture.proxies import MethodProxy, Proxy, Symbol, TensorProxy, leaves, peek
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import LOOP_ITEM, Split
from autofuse._capture.state import TracerState
from autofuse._capture.tensors import TensorTracer

_INTEGERS = (int, np.int64, np.int32)
#: These return no view, and their bits do not depend on the strides of their operands.
_READERS = {getattr(operator, name) for name in ("add", "sub", "mul", "truediv", *COMPARISONS)}
_READERS |= {abs, float, operator.neg}
_READING_METHODS = library.words("abs clone item square")
_UPDATES = {operator.iadd, operator.isub, operator.imul, operator.itruediv}


class _Position(NamedTuple):
    """An integer index, or with a `length` the start of a slice."""

    start: Any
    length: int | None = None

    def as_tensor(self, tensors: TensorTracer, device: torch.device, axes: int) -> TensorProxy:
        """A slice runs along the first axis of the result, which has `axes` axes."""
        options = {"dtype": torch.float64, "device": device}
        number = tensors.call(torch.scalar_tensor, (self.start,), options)
        index = tensors.call(torch.Tensor.long, (number,), {})
        if self.length is None:
            return index
        offsets = tensors.call(torch.arange, (self.length,), {"device": device})
        offsets = tensors.call(torch.reshape, (offsets, (-1, *[1] * (axes - 1))), {})
        return tensors.call(torch.add, (offsets, index), {})


class MovingView(Proxy):
    """The proxy for `tensor[key]`."""

    def __init__(
        self, state: TracerState, tensors: TensorTracer, tensor: TensorProxy, key: list[Any]
    ) -> None:
        """The key has a _Position or a constant slice for each axis."""
        super().__init__(state)
        self._tensors, self.created_at = tensors, state.instruction_count
        cut = tuple(part if type(part) is slice else slice(None) for part in key)
        self.base = tensors.call(torch.Tensor.__getitem__, (tensor, cut), {})
        pairs = zip(key, tensors.example(self.base).shape, strict=True)
        whole = [_Position(0, extent) if type(part) is slice else part for part, extent in pairs]
        self.shape = [part.length for part in whole if part.length is not None]
        # Next to a slice that moves, the other slices need indices too, to keep the order of axes.
        slides = any(type(part) is _Position and part.length for part in key)
        self._positions = whole if slides else [None if type(p) is slice else p for p in key]
        seen = Recorder.view(tensors.example(self.base))
        #: It is equal for views of the same elements.
        self.identity = seen.buffer, seen.chain, [_identity(part) for part in self._positions]
        state.has_moving_views = True

    def refuse(self) -> Split:
        cause = "it keeps or passes on a view of a field, at an index that changes"
        return Split(cause, "Take a `.clone()` of the view", at=self.created_at)

    def _indexed(self) -> tuple[TensorProxy, list[TensorProxy | None]]:
        device, axes, indices = self._tensors.example(self.base).device, len(self.shape), []
        for part in self._positions:
            indices.append(part.as_tensor(self._tensors, device, axes) if part else None)
            axes -= part is None or part.length is not None
        return self.base, indices

    def gather(self) -> TensorProxy:
        # What is computed from such a gather could have other strides than in eager.
        if len(self.shape) > 1 or self.shape == [1]:
            cause = "it reads a patch of a field, at an index that changes"
            raise Split(cause, "Give the indices as tensors", at=self.created_at)
        return self._tensors.call(torch.ops.aten.index.Tensor, self._indexed(), {})

    def store(self, value: Any) -> None:
        """`view[...] = value`."""
        call = self._tensors.call
        staged = call(torch.Tensor.new_empty, (self.base, self.shape), {})
        call(torch.Tensor.__setitem__, (staged, ..., _source(self, value)), {})
        call(torch.ops.aten.index_put_.default, (*self._indexed(), staged), {})

    def update(self, function: Any, value: Any) -> None:
        """`view += value`, or another such operator."""
        call, value, indexed = self._tensors.call, _source(self, value), self._indexed()
        staged = self.context.call(function, call(torch.ops.aten.index.Tensor, indexed, {}), value)
        call(torch.ops.aten.index_put_.default, (*indexed, staged), {})


def _identity(position: _Position | None) -> Any:
    if position is None:
        return None
    start, length = position
    return repr(start.ref if type(start) is Symbol else start), length


def take(
    state: TracerState, tensors: TensorTracer, tensor: TensorProxy, key: Any
) -> MovingView | None:
    """The MovingView `tensor[key]`, or None if that needs none or cannot be one."""
    symbols = [each for each in leaves(key) if type(each) is Symbol]
    if not symbols or not state.hints.is_iteration or state.fake_mode:
        return None
    if any(each.tensor is not None or type(each.value) not in _INTEGERS for each in symbols):
        return None
    if (origin := tensors.external_base(tensor)) is not None:
        is_needed = origin.label in state.hints.gathered
    else:  # a position that seldom changes is quicker as a constant
        is_needed = any(each.labels & {LOOP_ITEM, *state.hints.unpinnable} for each in symbols)
    if not is_needed:
        return None
    example = tensors.example(tensor)
    parts = _each_axis(key, example.ndim)
    # The rounding of a complex product depends on the strides, which a gather changes.
    if len(parts) != example.ndim or (example.is_complex() and slice in map(type, parts)):
        return None
    checked = [_checked(state, *pair) for pair in zip(parts, example.shape, strict=True)]
    return None if any(p is None for p in checked) else MovingView(state, tensors, tensor, checked)


def _each_axis(key: Any, rank: int) -> list[Any]:
    """The parts of a key, with `:` for each axis that it leaves out."""
    parts = list(key) if type(key) is tuple else [key]
    at = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    return [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]


def _checked(state: TracerState, part: Any, extent: int) -> _Position | slice | None:
    """One part of a key, or None if it is out of range or of another kind.

    The comparisons become guards, so Python runs an iteration in which one would fail.
    """
    if type(peek(part)) in _INTEGERS:
        return _Position(part) if -extent <= part < extent else None
    if type(part) is not slice:
        return None
    if all(each is None or type(each) is int for each in leaves(part)):
        return part
    is_moving = type(part.start) is type(part.stop) is Symbol and part.step is None
    if not (is_moving and 0 <= part.start < part.stop <= extent):
        return None
    length = Symbol(state, (part.stop - part.start).ref, frozenset(["stop - start"]))
    return _Position(part.start, int(state.pin(length)))


def among(function: Any, args: Any, kwargs: dict[str, Any]) -> list[MovingView]:
    """The MovingViews that a call involves."""
    owner = function.owner if isinstance(function, MethodProxy) else function
    return [each for each in leaves((owner, args, kwargs)) if type(each) is MovingView]


def call(
    state: TracerState, tensors: TensorTracer, function: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Trace a call that involves a MovingView."""
    views = among(function, args, kwargs)
    if isinstance(function, MethodProxy) and function.owner is views[0] and not (args or kwargs):
        return state.call(state.call(getattr, views[0].gather(), function.name))
    if kwargs or library.kind_of(function) is None:
        raise views[0].refuse()
    if function is getattr and len(args) == 2 and type(args[1]) is str:
        if args[1] in _READING_METHODS:
            return MethodProxy(state, *args)
    elif function is operator.setitem and type(args[0]) is TensorProxy:
        if views[0] is args[2]:
            return _assign(state, tensors, *args)
    elif all(
        type(x) in (MovingView, TensorProxy) or type(peek(x)) in library.NUMBERS for x in args
    ):
        is_square = function is operator.pow and type(args[1]) is int and args[1] == 2
        if function in _READERS or is_square:
            return state.call(function, *(x.gather() if type(x) is MovingView else x for x in args))
        if function in _UPDATES and args[0] is views[0]:
            views[0].update(function, args[1])
            return views[0]
        if function in _UPDATES:
            return state.call(function, args[0], _source(*args))
    raise views[0].refuse()


def _assign(
    state: TracerState, tensors: TensorTracer, tensor: TensorProxy, key: Any, value: MovingView
) -> None:
    target = take(state, tensors, tensor, key)
    if target is None:
        state.call(operator.setitem, tensor, key, _source(tensor, value))
    elif target.identity != value.identity:  # `u[i] += q` ends by copying a view onto itself
        target.store(value)


def _source(target: Any, value: Any) -> Any:
    """The value of a write. It must not overlap the target, where eager's result is undefined."""

    def buffer(each: Any) -> Any:
        tensor = each.base if type(each) is MovingView else each
        is_made = type(tensor) is TensorProxy and tensor.example is not None
        return Recorder.view(tensor.example).buffer if is_made else object()

    is_one_point = type(target) is MovingView and not target.shape
    if not is_one_point and buffer(target) is buffer(value):
        cause = "it writes one part of a field to another, at an index that changes"
        raise Split(cause, "Take a `.clone()` of the part that is read")
    return value.gather() if type(value) is MovingView else value
