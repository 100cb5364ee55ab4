"""One attempt at a trace: what it has read from outside, and the guards on that."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autofuse._capture import advice, library
from autofuse._capture.containers import SHORT, Container, Dict, List
from autofuse._capture.program import (
    MAX_LENGTH,
    Program,
    describe_constant,
    is_constant,
    same_constant,
)
from autofuse._capture.refusal import Split
from autofuse._capture.values import Array, Method, Object, StandIn, Symbol, Tensor, peek, real
from autofuse._errors import summarise
from autofuse._graph import codec
from autofuse._graph.graph import Ref

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_OWNERS_OF_METHODS = (torch.Tensor, torch.nn.Parameter, list, dict, collections.deque)
_RECORDED_BY_VALUE = (*library.VALUES, tuple)


@dataclass(frozen=True)
class Hints:
    """What earlier traces have shown. Values are named by their labels."""

    #: These have had another value, so they are symbols and not constants.
    changing: frozenset[str] = frozenset()
    #: These have had so many that an instruction which needs one constant splits the graph.
    unpinnable: frozenset[str] = frozenset()
    #: The identities of tensors whose shape depends on data, and of lists that a loop has filled.
    #: Operators on them run eagerly.
    varying: Collection[int] = ()
    #: Whether the Graph takes the tensor arguments in their order, used or not.
    takes_all_arguments: bool = False
    #: Whether to trace one iteration of the loop at which the call is paused, as a loop's body.
    is_iteration: bool = False
    #: The numbers that such a loop computes from its tensors, each with the device.
    from_data: frozenset[tuple[str, str]] = frozenset()
    #: The tensors that need no gradients in this iteration, and will in later ones.
    differentiable: frozenset[str] = frozenset()
    #: These set how long a loop runs. Python makes the tensors whose size they give.
    counts: frozenset[str] = frozenset()
    #: Whether every number is a symbol, so as to learn which ones the Graph needs.
    all_change: bool = False


def is_tuple(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or kind.__module__ == "torch.return_types"


class State:
    #: Calls a function as the traced code would.
    call: Callable[..., Any]

    def __init__(self, roots: Sequence[Any], hints: Hints) -> None:
        self.program, self.hints = Program(roots), hints
        #: How many instructions have run, not counting those within callbacks.
        self.clock = 0
        #: By label: the values that are taken as constants, those that are not, and pinned symbols.
        self.constants: dict[str, str] = {}
        self.changing: dict[str, Ref] = {}
        self.pinned: dict[str, str] = {}
        #: The labels of numbers that the call itself advances, such as a clock.
        self.advanced: set[str] = set()
        #: The labels that were given a number from data, each with its device.
        self.from_data: set[tuple[str, str]] = set()
        #: Set once it has met a DTensor. From then on its tensors have no data.
        self.fake_mode: Any = None
        #: Whether it has indexed by a mask, and whether it has taken a branch on data.
        self.has_selections = self.has_branched = False
        self._numbers: dict[str, Any] = {}
        self._shapes: dict[str, torch.Size] = {}
        #: Whether the current instruction has done something that cannot be taken back.
        self.is_midway = False
        #: The stand-in of each mutable object from outside, by the object's identity.
        self.outside: dict[int, Any] = {}
        self.containers: list[Dict | List] = []
        #: By identity: the step that gave a tuple or a library function, which stands for itself.
        self.origins: dict[int, tuple[Ref, Any]] = {}
        #: By identity: when a value that cannot outlive the trace, such as an iterator, was made.
        self.births: dict[int, tuple[int, Any]] = {}
        #: What has been found in classes, and the classes whose instances can be read.
        self.lookups: dict[tuple[int, str, int], Any] = {}
        self.readable: set[int] = set()
        self._wrapped: dict[Ref, Any] = {}

    def read(self, label: str, op: str, *args: Any, changes: bool = False) -> Any:
        """The stand-in for the value of a new step."""
        try:
            ref = self.program.add(op, *args)
        except Exception as error:
            cause = f"reading `{label}` raised {summarise(error)}"
            raise Split(cause, advice.AVOID_ERROR, is_error=True) from None
        return self.wrap(ref, label, changes)

    def wrap(self, ref: Ref, label: str, changes: bool = False) -> Any:
        if ref not in self._wrapped:
            self._wrapped[ref] = self._wrap(ref, label, changes or label in self.hints.changing)
        return self._wrapped[ref]

    def _wrap(self, ref: Ref, label: str, changes: bool) -> Any:
        program = self.program
        value = program[ref]
        kind = type(value)
        if (known := self.outside.get(id(value))) is not None:
            program.check("is", ref, known.ref)
            return known
        if kind is tuple and len(value) > SHORT:  # it may be a history that grows
            if f"len({label})" in self.hints.changing:
                return Object(self, self._class(program.add("type", ref)), ref, label)
            self.constants[f"len({label})"] = str(len(value))
        if kind is torch.Tensor and not value.is_nested:
            self._shapes[label] = value.shape
        if kind in library.NUMBERS:
            self._numbers[label] = value
            changes |= self.hints.all_change
        if changes and kind in library.VALUES and is_constant(value):
            program.add("type", ref)
            self.changing[label] = ref
            if (device := dict(self.hints.from_data).get(label)) and kind in (float, np.float64):
                return self.number_from_data(value, self.read(label, "number_tensor", ref, device))
            return Symbol(self, ref, frozenset([label]))
        has_changing_item = kind is tuple and (
            changes or any(name.startswith(f"{label}[") for name in self.hints.changing)
        )
        if is_constant(value) and not has_changing_item:
            program.add("constant", ref)
            self._note_constant(label, value)
            return self._from(ref, value) if kind in _RECORDED_BY_VALUE else value
        if is_tuple(value) and len(value) <= MAX_LENGTH:
            program.add("type", ref)
            program.check("length", ref)
            positions = range(len(value))
            items = [self.read(f"{label}[{i}]", "item", ref, i, changes=changes) for i in positions]
            return self._from(ref, kind(items))
        if library.kind_of(value) or kind is types.CodeType or issubclass(kind, np.dtype):
            return self._from(program.add("same", ref), value)
        stand_in = self._stand_in(ref, label, value)
        self.outside[id(value)] = stand_in
        return stand_in

    def number_from_data(self, value: Any, tensor: Tensor) -> Symbol:
        symbol = Symbol(self, self.program.add("data", len(self.program.steps), value), frozenset())
        symbol.tensor = tensor
        return symbol

    def _stand_in(self, ref: Ref, label: str, value: Any) -> Any:
        program, kind = self.program, type(value)
        if issubclass(kind, type):
            ref = program.add("same", ref)
        cls = self._class(program.add("type", ref))
        varies = id(value) in self.hints.varying or f"{label}.shape" in self.hints.changing
        if library.is_plain_tensor_class(kind) and not varies:
            if library.unsupported(value) is None:
                return Tensor(self, ref, label)
            program.check("unsupported", ref)
        elif kind is types.BuiltinMethodType and type(value.__self__) in _OWNERS_OF_METHODS:
            owner = self.read(label, "field", ref, "__self__")
            return Method(self, owner, program.check("field", ref, "__name__"), ref)
        elif kind is np.ndarray:
            return Array(self, ref, label)
        elif kind in (*_DICTS, list, collections.deque):
            self.containers.append((Dict if kind in _DICTS else List)(self, ref, label))
            return self.containers[-1]
        return Object(self, cls, ref, label)

    def _class(self, ref: Ref) -> Any:
        kind = self.program[ref]
        return self._from(ref, kind) if library.kind_of(kind) else self.wrap(ref, kind.__name__)

    def _from(self, ref: Ref, value: Any) -> Any:
        self.origins.setdefault(id(value), (ref, value))
        return value

    def _note_constant(self, label: str, value: Any) -> None:
        if type(value) is tuple:
            for index, item in enumerate(value):
                self._note_constant(f"{label}[{index}]", item)
        elif type(value) in library.VALUES:
            self.constants[label] = describe_constant(value)

    def note_store(self, label: str, value: Any) -> None:
        if type(value) is Tensor and value.example is not None and label in self._shapes:
            old, new = self._shapes[label], value.example.shape
            growth = [
                after - before for before, after in zip(old, new, strict=False) if after != before
            ]
            if len(old) == len(new) and len(growth) == 1 and growth[0] > 0:  # as by `torch.cat`
                self.constants[f"{label}.shape"] = str(old)
                self.advanced.add(f"{label}.shape")
        is_number = type(peek(value)) in library.NUMBERS
        if type(value) is Symbol and value.tensor is not None and label in self._numbers:
            held = value.tensor.example if value.tensor.ref is None else real(value.tensor)
            self.from_data.add((label, str(held.device)))  # type: ignore[union-attr]
            self.advanced.add(label)
        if is_number and not same_constant(self._numbers.get(label, peek(value)), peek(value)):
            self.advanced.add(label)

    def pin(self, symbol: Symbol) -> Any:
        if culprits := symbol.labels & self.hints.unpinnable:
            raise Split(
                f"`{min(culprits)}` keeps changing, and this operation needs it to be constant",
                "Use it only in arithmetic or as an index, or pass it as a tensor",
                shape_varies=True,
            )
        for label in symbol.labels:
            self.pinned.setdefault(label, describe_constant(symbol.value))
        self.program.add("constant", symbol.ref)
        return symbol.value

    def operand(self, value: Any) -> Any:
        """A step's argument that has this value before the graph runs."""
        if isinstance(value, (StandIn, Container)):
            if value.ref is None:
                raise Split("it uses a new object as a key", "Use a number or a string")
            return value.ref
        if is_constant(value) and is_encodable(value):
            return value
        if id(value) in self.origins:
            return self.origins[id(value)][0]
        if type(value) in (tuple, list):
            return self.program.add(type(value).__name__, *map(self.operand, value))
        if type(value) is slice:
            bounds = map(self.operand, (value.start, value.stop, value.step))
            return self.program.add("call", self.operand(slice), *bounds)
        if library.kind_of(value) == "method" and hasattr(value, "__name__"):
            owner = getattr(value, "__objclass__", torch.Tensor)
            owner = (
                torch.Tensor if issubclass(torch.Tensor, owner) and owner is not object else owner
            )
            return self.program.add("field", self.operand(owner), value.__name__)
        try:
            return self.program.add("library", library.name_of(value))
        except KeyError:
            at = self.births.get(id(value), (None,))[0]
            if library.kind_of(value) and callable(value):
                raise Split(*advice.untraceable_call(value), at=at) from None
            raise Split(*advice.still_needed(type(value)), at=at) from None

    def close(self) -> None:
        """Stand-ins refer to each other in circles, and must not keep tensors alive."""
        for stand_in in [*self.outside.values(), *self.containers, self]:
            vars(stand_in).clear()


def is_encodable(value: Any) -> bool:
    try:
        codec.encode(value)
    except codec.NotPlain:
        return False
    return True
