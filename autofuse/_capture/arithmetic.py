"""Trace pure functions of numbers, strings and small NumPy arrays.

On constants the function is simply called. On symbols it also becomes a step, which later calls
repeat in Python, so `0.5 * dt` rounds exactly as in eager.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from autofuse._capture import advice, library, readback
from autofuse._capture.constants import is_constant
from autofuse._capture.containers import ListProxy
from autofuse._capture.primitives import INFIX
from autofuse._capture.proxies import (
    ArrayProxy,
    Symbol,
    TensorProxy,
    leaves,
    mapped,
    peek,
    pin,
    real,
)
from autofuse._capture.refusal import Raised, Split
from autofuse._capture.state import TracerState
from autofuse._capture.tensors import TensorTracer
from autofuse._errors import summarise

_INFIX_NAMES = {id(getattr(operator, f"__{name}__")): name for name in INFIX}
_READ_ONLY_CLASSES = (np.generic, np.dtype, np.finfo, np.iinfo, torch.finfo, torch.iinfo)


def is_plain(value: Any) -> bool:
    """Whether using the value can neither run the user's code nor read external state."""
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    is_class = library.kind_of(value) and isinstance(value, type)
    return bool(is_constant(value) or issubclass(type(value), _READ_ONLY_CLASSES) or is_class)


def can_compute(args: Any) -> bool:
    return all(type(each) in (Symbol, ArrayProxy) or is_plain(each) for each in leaves(args))


def compute(
    state: TracerState,
    tensors: TensorTracer,
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    method: str = "",
) -> Any:
    """`function(*args, **kwargs)`, or with a `method`, that method of the first argument."""

    def opened(value: Any) -> Any:
        if isinstance(value, ListProxy) and value.kind is list:
            return mapped(opened, value.items)
        if isinstance(value, ArrayProxy):
            return tensors.contents(value)
        if isinstance(value, TensorProxy):
            if getattr(function, "__module__", None) != "math":
                name = method or function.__name__
                raise Split(f"`{name}` reads a tensor's value into Python", advice.USE_TORCH)
            return readback.read(state, tensors, value, float)
        if type(value) is not Symbol and not is_plain(value):
            name = method or function.__name__
            raise Split(f"it passes a {getattr(value, 'kind', type(value)).__name__} to `{name}`")
        return value

    args, kwargs = mapped(opened, (tuple(args), kwargs))
    symbols = [each for each in leaves((args, kwargs)) if type(each) is Symbol]
    has_arrays = any(type(each) is np.ndarray for each in leaves((args, kwargs)))
    state.has_changed_state |= has_arrays
    values, keywords = mapped(peek, (args, kwargs))
    try:
        result = (getattr(values[0], method) if method else function)(
            *values[bool(method) :], **keywords
        )
    except Exception as error:
        if symbols or has_arrays:
            cause = f"it raised {summarise(error)}"
            raise Split(cause, advice.AVOID_ERROR, is_error=bool(symbols)) from None
        raise Raised(error) from None
    tensors.check_numpy_backed()
    if not all(map(is_plain, leaves(result))):
        cause = f"`{method or function.__name__}` returns a {type(result).__name__}"
        raise Split(cause, advice.PASS_IN)
    if not symbols:
        return result
    if any(symbol.tensor is not None for symbol in symbols):
        return readback.compute(state, tensors, None if kwargs else function, args, result)
    if has_arrays or not is_constant(result) or type(result) is torch.device:
        pin(symbols)
        return result
    labels = frozenset().union(*(symbol.labels for symbol in symbols))
    program, operands = state.program, list(map(state.operand, args))
    if infix := _INFIX_NAMES.get(id(function)):
        ref = program.add(infix, *operands)
        # A remainder has few values, so it gets its own label and can still be pinned.
        if infix == "mod" and type(real(args[0])) is not str:
            labels = frozenset(f"{label.removesuffix(' % ...')} % ..." for label in labels)
    else:
        callee = (
            program.add("attribute", operands.pop(0), method) if method else state.operand(function)
        )
        if kwargs:
            named = program.add("call", state.operand(dict), state.operand(tuple(kwargs.items())))
            ref = program.add("call_with", callee, program.add("tuple", *operands), named)
        else:
            ref = program.add("call", callee, *operands)
    # The operands' types determine the result's type, except for powers such as 2 ** -1.
    return _symbol(state, ref, labels, has_fixed_type=infix not in (None, "pow"))


def _symbol(
    state: TracerState, ref: Any, labels: frozenset[str], has_fixed_type: bool = False
) -> Any:
    """The proxy for a step's result. A bool or None is guarded, as code may branch on it."""
    program, value = state.program, state.program[ref]
    if type(value) in library.SINGLETONS:
        return program[program.add("constant", ref)]
    if not has_fixed_type:
        program.add("type", ref)
    if type(value) is not tuple:
        return Symbol(state, ref, labels)
    positions = range(program.check("length", ref))
    return tuple(_symbol(state, program.add("item", ref, i), labels) for i in positions)
