"""The Python side of a trace, as a list of steps: reads, guards on them, and effects.

For `self.u = heat(self.u); self.steps += 1`, with `self` in v0:

    v1 = v0.__dict__; v2 = v1["u"]; v3 = v1["steps"]; check type(v3) is int; v4 = v3 + 1
    (the Graph runs)
    v5 = output 0; v1["u"] = v5; v1["steps"] = v4

Steps are plain data, so they can be cached. A guard on a class, a function or a module therefore
holds a description of it. `link` runs the steps once, and compares the descriptions. The code that
is then generated for the hot path compares the objects that `link` found, by identity.
"""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import bytecode, iterators, library
from autofuse._capture.constants import MAX_LENGTH, describe_constant, is_constant
from autofuse._capture.interpreter import Frame
from autofuse._capture.primitives import INFIX
from autofuse._graph import settings
from autofuse._graph.graph import Node, Ref
from autofuse._graph.memory import shares_memory
from autofuse._graph.operators import evaluate
from autofuse._threads import is_only_thread

#: The values before the first step. A resumed call has only its list of frames, in `ARGS`.
FUNCTION, ARGS, KWARGS = ROOTS = Ref(0), Ref(1), Ref(2)


class Step(NamedTuple):
    op: str
    #: Refs to earlier steps, and constants.
    args: tuple[Any, ...]
    #: Whether it runs after the Graph. Other steps change nothing, and may raise to fail a guard.
    is_effect: bool = False


def describe_object(value: Any) -> str:
    """Text to compare objects by across processes.

    Two Python classes or modules may share a description, since all that is read from them is
    guarded.
    """
    if type(value) is types.CodeType:
        return bytecode.fingerprint(value)
    if issubclass(type(value), np.dtype):
        return repr(value)
    name = value.__qualname__ if issubclass(type(value), type) else "object"
    name += " of torch's" * library.is_torchs_own(value)
    return library.name_of(value) or f"{type(value).__name__} {name}"


def _array_contents(array: np.ndarray) -> tuple[Any, ...] | None:
    is_plain = array.size <= MAX_LENGTH and array.dtype.kind in "biufc"
    return (array.dtype.str, array.shape, array.strides, array.tobytes()) if is_plain else None


def _goes_through(iterator: Any, *changed: Any) -> bool:
    """Whether the iterator's items come from one of these lists, or from these tensors' memory."""
    return any(
        shares_memory(each, other)
        if type(each) is np.ndarray and torch.is_tensor(other)
        else each is other
        for each in iterators.sequences(iterator)
        for other in changed
    )


def _view(tensor: torch.Tensor, node: Node) -> torch.Tensor:
    _torch.note_view(view := evaluate(node, [tensor], tensor.device), tensor, node)
    return view


#: For each kind of step: its function, and an inline expression if a call would be too slow.
OPERATIONS: dict[str, tuple[Callable[..., Any], str | None]] = {
    **{name: (getattr(operator, f"__{name}__"), f"{{}} {s} {{}}") for name, s in INFIX.items()},
    "attribute": (getattr, None),
    # An attribute that never changes.
    "field": (getattr, None),
    "members": (vars, None),
    "set_slot": (object.__setattr__, None),
    "item": (operator.getitem, "{}[{}]"),
    "set_item": (operator.setitem, "{}[{}] = {}"),
    "contains": (operator.contains, "{1} in {0}"),
    "length": (len, None),
    "is": (operator.is_, "{} is {}"),
    "count_distinct": (lambda *objects: len(set(map(id, objects))), None),
    "derives": (lambda kind, base: any(base is each for each in kind.__mro__), None),
    "call": (lambda function, *args: function(*args), None),
    "call_with": (lambda function, args, kwargs: function(*args, **kwargs), "{}(*{}, **{})"),
    "tuple": (lambda *items: items, None),
    "list": (lambda *items: list(items), None),
    "dict": (dict, "{{}}"),
    "library": (library.named, None),
    "modules": (lambda: sys.modules, None),
    "new": (object.__new__, None),
    "new_tuple": (tuple.__new__, None),
    "base_value": (lambda base, value: base.__getnewargs__(value)[0], None),
    "decode": (bytecode.decode, None),
    "frame": (Frame, None),
    "view": (_view, None),
    "copied_view": (_torch.copied_view, None),
    "attention_kernels": (lambda: tuple(settings.attention_kernels()), None),
    "is_only_thread": (is_only_thread, None),
    "tensors_inherit": (vars(torch.Tensor).keys().isdisjoint, None),
    "unsupported": (library.unsupported, None),
    "array_contents": (_array_contents, None),
    "shares_memory": (shares_memory, None),
    "goes_through": (_goes_through, None),
    "upcoming": (iterators.upcoming, None),
    # A placeholder for a number that the Graph computes. No other step may use it.
    "data": (lambda _, traced: traced, None),
    "number_tensor": (lambda x, on: torch.full((), x, dtype=torch.float64, device=on), None),
    "number": (lambda kind, tensor: kind(tensor.item()), None),
}
#: For each kind of guard: what it takes from its operand, and how that is described.
GUARDS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], str]]] = {
    "same": (lambda value: value, describe_object),
    "type": (type, describe_object),
    "constant": (lambda value: value, lambda v: describe_constant(v) if is_constant(v) else "?"),
}


class StepProgram:
    """Records steps, and keeps the value that each has in the traced call."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.steps: list[Step] = []
        self.values = list(roots)
        self._known: dict[Any, Ref] = {}

    def __getitem__(self, ref: Ref) -> Any:
        return self.values[ref.index]

    def add(self, op: str, *args: Any) -> Ref:
        """Run a step and record it, unless an equal step is there already."""
        key = (op, *(arg if type(arg) is Ref else describe_constant(arg) for arg in args))
        if key not in self._known:
            value = _evaluate(Step(op, args), self.values)
            if op in GUARDS:
                args = (*args, GUARDS[op][1](value))
            self._known[key] = self._append(Step(op, args), value)
        return self._known[key]

    def check(self, op: str, *args: Any) -> Any:
        """Add a step and a guard that its value stays the same, and return that value."""
        return self[self.add("constant", self.add(op, *args))]

    def add_effect(self, op: str, *args: Any) -> Ref:
        return self._append(Step(op, args, is_effect=True), None)

    def _append(self, step: Step, value: Any) -> Ref:
        self.steps.append(step)
        self.values.append(value)
        return Ref(len(self.values) - 1)


def _evaluate(step: Step, values: Sequence[Any]) -> Any:
    args = [values[arg.index] if type(arg) is Ref else arg for arg in step.args]
    return GUARDS[step.op][0](args[0]) if step.op in GUARDS else OPERATIONS[step.op][0](*args)


def link(steps: Sequence[Step], roots: Sequence[Any]) -> list[Any] | None:
    """The value of each step in this call, or None if a guard fails. Effects are left out."""
    values = list(roots)
    for step in steps:
        try:
            values.append(None if step.is_effect else _evaluate(step, values))
        except Exception:  # such as a key that is gone
            return None
        if step.op in GUARDS and GUARDS[step.op][1](values[-1]) != step.args[1]:
            return None
    return values
