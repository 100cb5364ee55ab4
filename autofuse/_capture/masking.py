"""Trace writes through a mask as `where`, though `v[mask]` has a shape that depends on data.

    u[mask] = 2 * v[mask]    →    u.copy_(where(mask, 2 * v, u))

Arithmetic runs on every element, and the mask is applied at the store. Any other use of `v[mask]`
splits the call where the indexing happened.
"""

from __future__ import annotations

from typing import Any

import torch

from autofuse._capture import advice, library
from autofuse._capture.functionalize import View
from autofuse._capture.proxies import Proxy, TensorProxy, leaves, peek
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import Split
from autofuse._capture.state import TracerState
from autofuse._capture.tensors import TensorTracer
from autofuse._graph.graph import Ref

_ARITHMETIC = library.words("add mul sub truediv iadd imul isub itruediv")
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Selection(Proxy):
    """The proxy for `whole[mask]`."""

    def __init__(self, state: TracerState, whole: TensorProxy, mask: Any, created_at: int) -> None:
        super().__init__(state)
        self.whole, self.mask, self.created_at = whole, mask, created_at
        state.has_selections = True

    def refuse(self) -> Split:
        cause = "it indexes with a mask, so the shape of the result depends on the data"
        return Split(cause, advice.KEEP_SHAPE, at=self.created_at, shape_varies=True)


def refuse_selections(values: Any) -> None:
    if selections := [each for each in leaves(values) if isinstance(each, Selection)]:
        raise min(selections, key=lambda each: each.created_at).refuse()


def _identity(tensors: TensorTracer, mask: TensorProxy) -> tuple[Any, ...]:
    """A key that is equal for equal masks, even if the code spells `u > 0` out twice."""
    view: View = Recorder.view(tensors.example(mask))
    node = tensors.recorder.producer(view.buffer.value)

    def formula(argument: Any) -> Any:
        return argument.index if isinstance(argument, Ref) else repr(argument)

    if node is None or view.chain:
        return view.buffer.value, view.chain
    return node.op, *map(formula, node.args), repr(node.kwargs), node.spec


def select(
    state: TracerState, tensors: TensorTracer, tensor: TensorProxy, key: Any
) -> Selection | None:
    """The Selection `tensor[key]`, or None unless the key is a mask of the tensor's own shape."""
    if not isinstance(key, TensorProxy):
        return None
    values, mask = tensors.example(tensor), tensors.example(key)
    is_real = values.is_floating_point() or values.dtype in _INTEGERS
    is_plain = is_real and not values.requires_grad and values.ndim
    if not is_plain or (mask.dtype, mask.shape, mask.device) != (
        torch.bool,
        values.shape,
        values.device,
    ):
        return None
    copy = tensors.call(torch.clone, (tensor,), {})
    return Selection(state, copy, _identity(tensors, key), state.instruction_count)


def combine(
    state: TracerState, tensors: TensorTracer, function: Any, left: Any, right: Any
) -> Selection:
    """A binary operator on Selections with the same mask, or on a Selection and a scalar."""
    selections = [each for each in (left, right) if isinstance(each, Selection)]
    first = min(selections, key=lambda each: each.created_at)

    def whole(operand: Any) -> Any:
        if isinstance(operand, Selection) and operand.mask == first.mask:
            return operand.whole
        is_single = isinstance(operand, TensorProxy) and not tensors.example(operand).ndim
        if is_single or type(peek(operand)) in (int, float):
            return operand
        raise first.refuse()

    name = function.__name__.strip("_")
    if name not in _ARITHMETIC or (name[0] == "i" and not isinstance(left, Selection)):
        raise first.refuse()
    result = state.call(function, whole(left), whole(right))
    if tensors.example(result).requires_grad:
        raise first.refuse()
    if name[0] == "i":
        left.created_at = first.created_at
        return left
    return Selection(state, result, first.mask, first.created_at)


def store(tensors: TensorTracer, tensor: TensorProxy, key: Any, value: Selection) -> None:
    """`tensor[key] = value`."""
    target, source = tensors.example(tensor), tensors.example(value.whole)
    is_alike = (target.shape, target.dtype, target.device) == (
        source.shape,
        source.dtype,
        source.device,
    )
    if not (isinstance(key, TensorProxy) and is_alike and _identity(tensors, key) == value.mask):
        raise value.refuse()
    if target.requires_grad:
        raise value.refuse()
    merged = tensors.call(torch.where, (key, value.whole, tensor), {})
    tensors.call(torch.Tensor.copy_, (tensor, merged), {}, "copy_")
