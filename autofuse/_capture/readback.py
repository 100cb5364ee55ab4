"""Keep the numbers that a loop's body reads from tensors, and its branches on them, in the Graph.

    dt = 0.5 / speed.item()    →    arithmetic on 0-d float64 tensors
    if residual < 1e-6: break  →    a condition: the iteration is valid only if this stays false

Where Python would raise, as on a division by zero, a condition fails too. Python then runs that
iteration.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import advice
from autofuse._capture.primitives import COMPARISONS
from autofuse._capture.proxies import Symbol, TensorProxy, peek
from autofuse._capture.refusal import Split
from autofuse._capture.state import TracerState
from autofuse._capture.tensors import TensorTracer
from autofuse._graph.operators import LIBRARY_FUNCTIONS

_REALS = (float, np.float64)
#: Below this, every integer has a float64 of its own.
_EXACT_INTEGERS = 2**53
#: Python's functions, each with the torch function that gives the same result for every operand.
_EXACT = {"add": "add", "sub": "sub", "mul": "mul", "neg": "neg", "abs": "abs", "fabs": "abs"}
_EXACT |= {name: name for name in (*COMPARISONS, "isnan", "isinf", "isfinite")}
#: These agree only where the result is finite, and those of `math` only to within rounding.
_IF_FINITE = {"truediv": "div"} | {name: name for name in LIBRARY_FUNCTIONS}


def read(state: TracerState, tensors: TensorTracer, tensor: TensorProxy, kind: Any = None) -> Any:
    """`tensor.item()`, or `kind(tensor)` for float, int or bool. Outside a loop's body it splits
    the call.
    """
    may_read = state.hints.is_iteration and not _torch.are_transforms_active()
    example = tensors.example(tensor) if may_read else None
    if example is None or state.fake_mode or example.numel() != 1 or example.is_complex():
        raise Split(*advice.READS_A_VALUE)
    if str(example.dtype) == "torch.uint64" or (kind is int and example.is_floating_point()):
        raise Split(*advice.READS_A_VALUE)
    value = kind(example.item()) if kind else example.item()
    wanted = {bool: torch.bool, int: torch.int64, float: torch.float64}[type(value)]
    tensor = tensors.call(torch.detach, (tensor,), {}) if example.requires_grad else tensor
    number = tensors.call(
        torch.Tensor.to, (tensors.call(torch.reshape, (tensor, ()), {}), wanted), {}
    )
    return _result(state, tensors, number, value)


def _result(state: TracerState, tensors: TensorTracer, tensor: TensorProxy, value: Any) -> Any:
    """A symbol for a number. A bool is returned as it is, and becomes part of the condition."""
    if type(value) in (bool, np.bool_):
        tensors.require(tensor, bool(value))
        state.has_branched = True
        return value
    # A copy, since the number must not change with the tensor that it was read from.
    return state.number_from_data(value, tensors.call(torch.clone, (tensor,), {}))


def compute(
    state: TracerState, tensors: TensorTracer, function: Any, args: Sequence[Any], result: Any
) -> Any:
    """Trace a pure function of numbers, of which some were read from tensors."""
    name = getattr(function, "__name__", "").rstrip("_")
    name = name[1:] if name[1:] in ("add", "sub", "mul", "truediv", "pow") else name
    if function in (min, max) and len(args) == 1:
        args = args[0]
    is_real = all(type(peek(each)) in (*_REALS, int, np.int64) for each in args)
    if not is_real or type(result) not in (*_REALS, bool, np.bool_):
        cause = f"it uses a number from a tensor in `{name}`, or as an integer"
        raise Split(cause, advice.KEEP_IN_TENSOR)
    device = next(tensors.example(e.tensor).device for e in args if _is_from_data(e))

    def call(function: Any, *operands: Any) -> Any:
        return tensors.call(function, operands, {})

    operands = [_as_tensor(tensors, each, device) for each in args]
    first = operands[0]
    if function in (min, max):
        # The result's type depends on which operand is chosen, so that is a condition.
        if len({type(peek(each)) for each in args}) > 1:
            winner = next(n for n, each in enumerate(args) if peek(each) is result)
            first = operands.pop(winner)
            for other in operands:
                tensors.require(call(torch.lt if function is min else torch.gt, first, other), True)
            operands = []
        for other in operands[1:]:
            wins = call(torch.lt if function is min else torch.gt, other, first)
            first = call(torch.where, wins, other, first)
        return _result(state, tensors, first, result)
    if function is operator.truth:
        return _result(state, tensors, call(torch.ne, first, 0), result)
    if function in (float, np.float64):
        return _result(state, tensors, first, result)
    if name == "pow" and not isinstance(args[1], Symbol) and args[1] in (2, 0.5):
        operands[1] = args[1]
    is_unusual = (name, len(args)) == ("log", 2) or len(args) > 2
    if is_unusual or (name not in _EXACT and name not in _IF_FINITE):
        raise Split(f"it passes a number from a tensor to `{name}`", advice.KEEP_IN_TENSOR)
    tensor = call(getattr(torch, _EXACT.get(name) or _IF_FINITE[name]), *operands)
    if name in _IF_FINITE:
        if not math.isfinite(result):
            raise Split("it computes inf or NaN from a tensor's value", advice.KEEP_IN_TENSOR)
        tensors.require(call(torch.isfinite, tensor), True)
    return _result(state, tensors, tensor, result)


def _is_from_data(number: Any) -> bool:
    return type(number) is Symbol and number.tensor is not None


def _as_tensor(tensors: TensorTracer, number: Any, device: torch.device) -> TensorProxy:
    """The number in float64. Python compares integers exactly, so it handles the huge ones."""
    options = {"dtype": torch.float64, "device": device}
    is_integer = type(peek(number)) not in _REALS
    # For a symbol that Python computes, this comparison becomes a guard.
    known = peek(number) if _is_from_data(number) else number
    if is_integer and not -_EXACT_INTEGERS < known < _EXACT_INTEGERS:
        raise Split("it computes with an integer of over 53 bits", advice.KEEP_IN_TENSOR)
    if _is_from_data(number):
        wide = tensors.call(torch.Tensor.to, (number.tensor,), options)
        if is_integer:
            size = tensors.call(torch.abs, (wide,), {})
            tensors.require(tensors.call(torch.lt, (size, _EXACT_INTEGERS), {}), True)
        return wide
    if isinstance(number, Symbol):
        return tensors.call(torch.scalar_tensor, (number,), options)
    return tensors.call(torch.full, ((), float(number)), options)
