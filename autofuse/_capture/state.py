"""The state of one run of the tracer: the external values that it has read, and their guards."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autofuse._capture import advice, library
from autofuse._capture.constants import MAX_LENGTH, describe_constant, is_constant, same_constant
from autofuse._capture.containers import SHORT, ContainerProxy, DictProxy, ListProxy
from autofuse._capture.proxies import (
    ArrayProxy,
    MethodProxy,
    ObjectProxy,
    Proxy,
    Symbol,
    TensorProxy,
    peek,
    real,
)
from autofuse._capture.refusal import Split
from autofuse._capture.steps import StepProgram
from autofuse._errors import summarise
from autofuse._graph import codec
from autofuse._graph.graph import Ref

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_OWNERS_OF_METHODS = (torch.Tensor, torch.nn.Parameter, list, dict, collections.deque)
_RECORDED_BY_VALUE = (*library.VALUES, tuple)


@dataclass(frozen=True)
class Hints:
    """What earlier runs of the tracer have found out. Values are named by their labels."""

    #: Values that have been seen to change, and so are symbols instead of constants.
    changing: frozenset[str] = frozenset()
    #: Symbols with too many values to pin. An operation that needs one constant splits the call.
    unpinnable: frozenset[str] = frozenset()
    #: The ids of tensors whose shape depends on data, and of lists that a loop has filled.
    #: Operations on them run eagerly.
    varying: Collection[int] = ()
    #: Whether to unroll every loop, and make every tensor argument an input, even an unused one.
    is_one_graph: bool = False
    #: Whether to trace one iteration of the loop at which the call is suspended.
    is_iteration: bool = False
    #: The numbers that this loop reads from its tensors, each with the tensor's device.
    from_data: frozenset[tuple[str, str]] = frozenset()
    #: The tensors that need no gradients in this iteration, and will in later ones.
    differentiable: frozenset[str] = frozenset()
    #: The numbers that set a loop's trip count. A tensor whose size they give is made in Python.
    trip_counts: frozenset[str] = frozenset()
    #: The loop's fields that it reads or writes at a changing index. See moving_views.py.
    gathered: frozenset[str] = frozenset()
    #: Whether every number is a symbol, to find out which ones the Graph needs.
    all_change: bool = False


def is_tuple(value: Any) -> bool:
    """Whether it is a plain tuple, or a named tuple that a torch function returns."""
    kind = type(value)
    return kind is tuple or kind.__module__ == "torch.return_types"


class TracerState:
    """Makes the proxy for each external value, and records the steps that read and guard it."""

    #: Calls a function as the traced code would.
    call: Callable[..., Any]

    def __init__(self, roots: Sequence[Any], hints: Hints) -> None:
        self.program, self.hints = StepProgram(roots), hints
        #: How many instructions have run, not counting those in nested interpreters.
        self.instruction_count = 0
        #: These become the Trace's `constants`, `symbols` and `pinned`.
        self.constants: dict[str, str] = {}
        self.changing: dict[str, Ref] = {}
        self.pinned: dict[str, str] = {}
        #: The labels of the numbers that the call itself updates, such as a simulation's time.
        self.updated: set[str] = set()
        #: The labels that were assigned a number read from a tensor, each with the device.
        self.from_data: set[tuple[str, str]] = set()
        #: A FakeTensorMode, once the trace has met a DTensor. Later tensors have no data.
        self.fake_mode: Any = None
        #: Whether the code has indexed with a mask, and whether it has branched on data.
        self.has_selections = self.has_branched = False
        self.has_moving_views = False
        self._numbers: dict[str, Any] = {}
        self._shapes: dict[str, torch.Size] = {}
        #: Whether the current instruction has changed the tracer's state. To split before that
        #: instruction then takes a restart.
        self.has_changed_state = False
        #: The proxy of each mutable external object, by the object's id.
        self.external: dict[int, Any] = {}
        self.containers: list[DictProxy | ListProxy] = []
        #: By id: the step that read a value which needs no proxy, such as a tuple or a library
        #: function. The value is kept too, so that its id is not reused.
        self.sources: dict[int, tuple[Ref, Any]] = {}
        #: By id: the instruction count at which the code made a value that effects cannot rebuild.
        self.created_at: dict[int, tuple[int, Any]] = {}
        #: Caches for objects.py: the members found in classes, and the classes that can be traced.
        self.lookups: dict[tuple[int, str, int], Any] = {}
        self.readable: set[int] = set()
        self._wrapped: dict[Ref, Any] = {}

    def read(self, label: str, op: str, *args: Any, changes: bool = False) -> Any:
        """Record a step that reads an external value, and return the value's proxy."""
        try:
            ref = self.program.add(op, *args)
        except Exception as error:
            cause = f"reading `{label}` raised {summarise(error)}"
            raise Split(cause, advice.AVOID_ERROR, is_error=True) from None
        return self.wrap(ref, label, changes)

    def wrap(self, ref: Ref, label: str, changes: bool = False) -> Any:
        """The proxy for a step's value, with its guards. With `changes`, a number is a symbol."""
        if ref not in self._wrapped:
            self._wrapped[ref] = self._wrap(ref, label, changes or label in self.hints.changing)
        return self._wrapped[ref]

    def _wrap(self, ref: Ref, label: str, changes: bool) -> Any:
        program = self.program
        value = program[ref]
        kind = type(value)
        if (known := self.external.get(id(value))) is not None:
            program.check("is", ref, known.ref)
            return known
        if kind is tuple and len(value) > SHORT:  # it may be a history that grows on each call
            if f"len({label})" in self.hints.changing:
                return ObjectProxy(self, self._class(program.add("type", ref)), ref, label)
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
        proxy = self._new_proxy(ref, label, value)
        self.external[id(value)] = proxy
        return proxy

    def number_from_data(self, value: Any, tensor: TensorProxy) -> Symbol:
        """The symbol for a number that the Graph computes, in this 0-d tensor."""
        symbol = Symbol(self, self.program.add("data", len(self.program.steps), value), frozenset())
        symbol.tensor = tensor
        return symbol

    def _new_proxy(self, ref: Ref, label: str, value: Any) -> Any:
        program, kind = self.program, type(value)
        if issubclass(kind, type):
            ref = program.add("same", ref)
        cls = self._class(program.add("type", ref))
        varies = id(value) in self.hints.varying or f"{label}.shape" in self.hints.changing
        if library.is_plain_tensor_class(kind) and not varies:
            if library.unsupported(value) is None:
                return TensorProxy(self, ref, label)
            program.check("unsupported", ref)
        elif kind is types.BuiltinMethodType and type(value.__self__) in _OWNERS_OF_METHODS:
            owner = self.read(label, "field", ref, "__self__")
            return MethodProxy(self, owner, program.check("field", ref, "__name__"), ref)
        elif kind is np.ndarray:
            return ArrayProxy(self, ref, label)
        elif kind in (*_DICTS, list, collections.deque):
            self.containers.append((DictProxy if kind in _DICTS else ListProxy)(self, ref, label))
            return self.containers[-1]
        return ObjectProxy(self, cls, ref, label)

    def _class(self, ref: Ref) -> Any:
        kind = self.program[ref]
        return self._from(ref, kind) if library.kind_of(kind) else self.wrap(ref, kind.__name__)

    def _from(self, ref: Ref, value: Any) -> Any:
        self.sources.setdefault(id(value), (ref, value))
        return value

    def _note_constant(self, label: str, value: Any) -> None:
        if type(value) is tuple:
            for index, item in enumerate(value):
                self._note_constant(f"{label}[{index}]", item)
        elif type(value) in library.VALUES:
            self.constants[label] = describe_constant(value)

    def note_store(self, label: str, value: Any) -> None:
        """Notice a store that gives a label another number or a longer tensor."""
        if type(value) is TensorProxy and value.example is not None and label in self._shapes:
            old, new = self._shapes[label], value.example.shape
            growth = [
                after - before for before, after in zip(old, new, strict=False) if after != before
            ]
            if len(old) == len(new) and len(growth) == 1 and growth[0] > 0:  # as by `torch.cat`
                self.constants[f"{label}.shape"] = str(old)
                self.updated.add(f"{label}.shape")
        is_number = type(peek(value)) in library.NUMBERS
        if type(value) is Symbol and value.tensor is not None and label in self._numbers:
            held = value.tensor.example if value.tensor.ref is None else real(value.tensor)
            self.from_data.add((label, str(held.device)))  # type: ignore[union-attr]
            self.updated.add(label)
        if is_number and not same_constant(self._numbers.get(label, peek(value)), peek(value)):
            self.updated.add(label)

    def pin(self, symbol: Symbol) -> Any:
        """The symbol's value, with a guard that later calls have the same one."""
        if culprits := symbol.labels & self.hints.unpinnable:
            raise Split(
                f"`{min(culprits)}` keeps changing, and this operation needs it to be constant",
                "Use it only in arithmetic or as an index, or pass a tensor if that is allowed",
                shape_varies=True,
            )
        for label in symbol.labels:
            self.pinned.setdefault(label, describe_constant(symbol.value))
        self.program.add("constant", symbol.ref)
        return symbol.value

    def operand(self, value: Any) -> Any:
        """A step or a constant that gives this value before the Graph runs."""
        if isinstance(value, (Proxy, ContainerProxy)):
            if value.ref is None:
                raise Split("it uses a new object as a key", "Use a number or a string")
            return value.ref
        if is_constant(value) and is_encodable(value):
            return value
        if id(value) in self.sources:
            return self.sources[id(value)][0]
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
            at = self.created_at.get(id(value), (None,))[0]
            if library.kind_of(value) and callable(value):
                raise Split(*advice.untraceable_call(value), at=at) from None
            raise Split(*advice.still_needed(type(value)), at=at) from None

    def close(self) -> None:
        """Break the reference cycles among proxies, which would keep tensors alive."""
        for proxy in [*self.external.values(), *self.containers, self]:
            vars(proxy).clear()


def is_encodable(value: Any) -> bool:
    try:
        codec.encode(value)
    except codec.NotPlain:
        return False
    return True
