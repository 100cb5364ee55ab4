"""What a trace does in Python, as a list of steps: the reads, their guards, and the writes.

For `self.u = heat(self.u); self.steps += 1`, with `self` in v0:

    v1 = v0.__dict__; v2 = v1["u"]; v3 = v1["steps"]; check type(v3) is int; v4 = v3 + 1
    (the graph runs)
    v5 = output 0; v1["u"] = v5; v1["steps"] = v4

The steps are plain data, so they can be stored. A guard on a class, a function or a module holds
its description. Linking runs the steps once, compares the descriptions and finds the objects, and
the code that is then generated compares identities.
"""

from __future__ import annotations

import hashlib
import keyword
import operator
import sys
import types
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import bytecode, iterators, library
from autofuse._capture.interpreter import Frame
from autofuse._capture.primitives import INFIX
from autofuse._graph import settings
from autofuse._graph.graph import Node, Ref
from autofuse._graph.operators import evaluate
from autofuse._graph.source import Source, tuple_of
from autofuse._threads import is_only_thread

#: The first values of every program. A resumed call has only its list of frames, in `ARGS`.
FUNCTION, ARGS, KWARGS = ROOTS = Ref(0), Ref(1), Ref(2)
#: What generated code returns when a guard fails.
MISS = object()
#: Values of any kind that a tuple, list or dict may hold, and the elements of a NumPy array.
MAX_LENGTH = 4096


class Step(NamedTuple):
    op: str
    #: Refs to earlier steps, and constants.
    args: tuple[Any, ...]
    #: Whether it comes after the graph. The others change nothing, and may fail.
    is_effect: bool = False


def is_constant(value: Any) -> bool:
    """Whether it is an immutable value, all the way down."""
    kind = type(value)
    if kind is str or kind is int:
        return True
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if kind is tuple:
        return len(value) <= MAX_LENGTH and all(map(is_constant, value))
    return kind in library.SINGLETONS or kind in library.VALUES or kind is torch.device


def describe_constant(value: Any) -> str:
    """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    kind = type(value)
    if kind in (tuple, slice):
        parts = value if kind is tuple else (value.start, value.stop, value.step)
        return f"{'slice' * (kind is slice)}({', '.join(map(describe_constant, parts))})"
    if kind is bytes:
        return hashlib.sha256(value).hexdigest()
    return f"{kind.__name__}({value.item()!r})" if isinstance(value, np.generic) else repr(value)


def same_constant(value: Any, constant: Any) -> bool:
    kind = type(constant)
    if type(value) is not kind:
        return False
    if kind is tuple:
        same = all(map(operator.is_, value, constant)) or all(map(same_constant, value, constant))
        return same and len(value) == len(constant)
    if kind is slice:
        return same_constant(*((each.start, each.stop, each.step) for each in (value, constant)))
    if _is_told_by_equality(constant):
        return bool(value == constant)
    return describe_constant(value) == describe_constant(constant)


def _is_told_by_equality(constant: Any) -> bool:
    if type(constant) in (float, np.float64, np.float32):
        return bool(constant == constant and constant != 0)
    return type(constant) in (int, np.int64, np.int32, str, bytes, torch.Size, torch.device)


def describe_object(value: Any) -> str:
    """It need not tell Python classes or modules apart: all that is read from them is guarded."""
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


def shares_memory(first: Any, second: Any) -> bool:
    """For tensors and arrays: whether the ranges of addresses that they span meet."""
    (low, high), (other_low, other_high) = _addresses(first), _addresses(second)
    return low < other_high and other_low < high


def _addresses(value: Any) -> tuple[int, int]:
    strides: Sequence[int]
    if type(value) is np.ndarray:
        start, size, strides = value.__array_interface__["data"][0], value.itemsize, value.strides
    else:
        value = _torch.memory_of(value)
        start, size = value.data_ptr(), value.element_size()
        strides = [step * size for step in value.stride()]
    reach = [(count - 1) * step for count, step in zip(value.shape, strides, strict=True)]
    return start + sum(r for r in reach if r < 0), start + sum(r for r in reach if r > 0) + size


def _goes_through(iterator: Any, *changed: Any) -> bool:
    """Whether its items come from one of these lists, or from one of these tensors' memory."""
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


#: Each operation's function, and its expression if a call of that would be too slow.
_OPS: dict[str, tuple[Callable[..., Any], str | None]] = {
    **{name: (getattr(operator, f"__{name}__"), f"{{}} {s} {{}}") for name, s in INFIX.items()},
    "attribute": (getattr, None),
    #: An attribute that never changes.
    "field": (getattr, None),
    "members": (vars, None),
    "slot": (object.__getattribute__, None),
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
    #: Stands for a number that the Graph computes. No other step may use it.
    "data": (lambda _, traced: traced, None),
    "number_tensor": (lambda x, on: torch.full((), x, dtype=torch.float64, device=on), None),
    "number": (lambda kind, tensor: kind(tensor.item()), None),
}
#: A guard's value, which is the same object on every call, and its description.
_GUARDS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], str]]] = {
    "same": (lambda value: value, describe_object),
    "type": (type, describe_object),
    "constant": (lambda value: value, lambda v: describe_constant(v) if is_constant(v) else "?"),
}
#: Given the same objects, these give the same value.
_FIXED = ("field", "members", "is", "derives", "library", "modules", "decode", "tuple")


class Program:
    """Steps as they are recorded, with the values that they have in the call at hand."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.steps: list[Step] = []
        self.values = list(roots)
        self._known: dict[Any, Ref] = {}

    def __getitem__(self, ref: Ref) -> Any:
        return self.values[ref.index]

    def add(self, op: str, *args: Any) -> Ref:
        key = (op, *(arg if type(arg) is Ref else describe_constant(arg) for arg in args))
        if key not in self._known:
            value = _evaluate(Step(op, args), self.values)
            if op in _GUARDS:
                args = (*args, _GUARDS[op][1](value))
            self._known[key] = self._append(Step(op, args), value)
        return self._known[key]

    def check(self, op: str, *args: Any) -> Any:
        """The value of a step, which later calls must share."""
        return self[self.add("constant", self.add(op, *args))]

    def add_effect(self, op: str, *args: Any) -> Ref:
        return self._append(Step(op, args, is_effect=True), None)

    def _append(self, step: Step, value: Any) -> Ref:
        self.steps.append(step)
        self.values.append(value)
        return Ref(len(self.values) - 1)


def _evaluate(step: Step, values: Sequence[Any]) -> Any:
    args = [values[arg.index] if type(arg) is Ref else arg for arg in step.args]
    return _GUARDS[step.op][0](args[0]) if step.op in _GUARDS else _OPS[step.op][0](*args)


def link(steps: Sequence[Step], roots: Sequence[Any]) -> list[Any] | None:
    """The value of each step in this call, or None if a guard fails. Effects are left out."""
    values = list(roots)
    for step in steps:
        try:
            values.append(None if step.is_effect else _evaluate(step, values))
        except Exception:  # such as a key that is gone
            return None
        if step.op in _GUARDS and _GUARDS[step.op][1](values[-1]) != step.args[1]:
            return None
    return values


class Emitter:
    """Writes linked steps as Python. It keeps none of the call's own values alive."""

    def __init__(
        self,
        source: Source,
        steps: Sequence[Step],
        values: Sequence[Any],
        used_elsewhere: Sequence[Any],
        pins_functions: bool,
    ) -> None:
        """With `pins_functions`, a global function is guarded by identity, which is quicker."""
        self._source, self._values, self._pins_functions = source, values, pins_functions
        self._steps = {Ref(index): step for index, step in enumerate(steps, len(ROOTS))}
        self._miss = source.name(MISS)
        self._texts = {ARGS: "args", KWARGS: "kwargs"}
        self._fixed: set[Ref] = set()
        self._fix(FUNCTION)
        self._uses = Counter(a for step in steps for a in step.args if type(a) is Ref)
        self._uses.update(2 * [each for each in used_elsewhere if type(each) is Ref])
        self._latest: tuple[Ref, str] | None = None

    def text(self, arg: Any) -> str:
        return self._texts[arg] if type(arg) is Ref else self._source.name(arg)

    def emit_guards(self) -> None:
        for ref, step in self._steps.items():
            if step.op in _GUARDS:
                self._guard(ref, step.op, step.args[0])
            elif not step.is_effect:
                self._read(ref, step)

    def emit_again(self, ref: Ref, otherwise: str) -> None:
        """A step or a guard whose operands have been given new values."""
        step = self._steps[ref]
        if step.op in _GUARDS:
            differs = self._differs(ref, step.op, self._texts[step.args[0]])
            self._source.lines.append(f"if {differs}: {otherwise}")
        else:
            self._source.lines.append(f"{self._texts[ref]} = {self._expression(step)}")

    def emit_effects(
        self,
        outputs: Sequence[str],
        only: dict[Ref, Step] | None = None,
        given: dict[Ref, str] | None = None,
    ) -> None:
        """`given` has an expression for each step that is not to be computed."""
        for ref, step in (only or self._steps).items():
            if given and ref in given:
                self._texts[ref] = given[ref]
            elif step.op == "output":
                self._texts[ref] = outputs[step.args[0]]
            elif step.op == "set_item":
                self._source.lines.append(self._expression(step))
            elif step.is_effect:
                self._texts[ref] = self._source.assign(self._expression(step))

    def _fix(self, ref: Ref) -> None:
        self._fixed.add(ref)
        self._texts[ref] = self._source.name(self._values[ref.index])

    def _has_fixed_operands(self, step: Step) -> bool:
        return all(arg in self._fixed for arg in step.args if type(arg) is Ref)

    def _read(self, ref: Ref, step: Step) -> None:
        of_tuple = step.op in ("item", "length") and type(self._first(step)) is tuple
        if (step.op in _FIXED or of_tuple) and self._has_fixed_operands(step):
            self._fix(ref)
        else:
            self._latest = ref, self._expression(step)
            self._texts[ref] = self._source.assign(self._latest[1])

    def _first(self, step: Step) -> Any:
        return self._values[step.args[0].index] if type(step.args[0]) is Ref else step.args[0]

    def _guard(self, ref: Ref, op: str, subject: Ref) -> None:
        source, value, text = self._source, self._values[subject.index], self._texts[subject]
        is_identity = op == "same" or (op == "constant" and type(value) in library.SINGLETONS)
        if op == "type" and self._is_pinned(subject, value):
            source.lines.append(f"if {text} is not {source.name(value)}: return {self._miss}")
            self._fix(subject)
        self._fix(ref)
        if subject in self._fixed and (op != "type" or type(value) in _KEEP_THEIR_CLASS):
            return
        is_exact = type(value) is int and -5 <= value <= 256
        if self._latest and self._latest[0] == subject and self._uses[subject] == 1:
            is_length = self._steps[subject].op == "length"
            if is_identity or op == "type" or (is_exact and is_length):  # it is named only once
                source.lines.pop()
                text, op = f"({self._latest[1]})", "type" if op == "type" else "same"
        self._latest = None
        source.lines.append(f"if {self._differs(ref, op, text)}: return {self._miss}")

    def _differs(self, guard: Ref, op: str, text: str) -> str:
        expected, value, name = self._texts[guard], self._values[guard.index], self._source.name
        if op == "type":
            return f"type({text}) is not {expected}"
        is_other = f"{text} is not {expected}"
        if op == "same" or type(value) in library.SINGLETONS:
            return is_other
        if _is_told_by_equality(value):
            return (
                f"{is_other} and (type({text}) is not {name(type(value))} or {text} != {expected})"
            )
        return f"{is_other} and not {name(same_constant)}({text}, {expected})"

    def _is_pinned(self, subject: Ref, value: Any) -> bool:
        step = self._steps.get(subject)
        if not step or subject in self._fixed or not self._has_fixed_operands(step):
            return False
        is_function = type(value) is types.FunctionType and value.__closure__ is None
        return self._pins_functions and (is_function or type(value) in (types.ModuleType, property))

    def _expression(self, step: Step) -> str:
        function, template = _OPS[step.op]
        texts = [self.text(arg) for arg in step.args]
        if step.op in ("attribute", "field") and _is_safe_name(name := step.args[1]):
            return f"{texts[0]}.{name}"
        match step.op:
            case "tuple":
                return tuple_of(texts)
            case "list":
                return f"[{', '.join(texts)}]"
            case "call":
                return f"{texts[0]}({', '.join(texts[1:])})"
        if template:
            return template.format(*texts)
        return f"{self._source.name(function)}({', '.join(texts)})"


_KEEP_THEIR_CLASS = (
    *(types.FunctionType, types.MethodType, types.CellType, types.ModuleType),
    *(tuple, dict, property, staticmethod, classmethod, type),
)


def _is_safe_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
