"""Record the effects that build a trace's results, stores and suspended frames as real objects."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autofuse._capture import advice, primitives
from autofuse._capture.calls import CallEvaluator
from autofuse._capture.constants import is_constant
from autofuse._capture.containers import ContainerProxy, DictProxy, ListProxy
from autofuse._capture.functionalize import Buffer
from autofuse._capture.interpreter import Frame
from autofuse._capture.masking import Selection
from autofuse._capture.moving_views import MovingView
from autofuse._capture.primitives import NULL
from autofuse._capture.proxies import MethodProxy, ObjectProxy, Proxy, Symbol, TensorProxy, leaves
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import LOOP, Split
from autofuse._capture.state import is_tuple
from autofuse._graph.graph import Ref


@dataclass(eq=False)
class Unread:
    """A variable of a resumed frame that the trace has not read. It needs no guard."""

    holder: Ref
    index: int
    label: str


class OutputBuilder:
    """Turns proxies into the effects that give their values after the Graph has run."""

    def __init__(self, state: CallEvaluator) -> None:
        self._state, self._effect = state, state.program.add_effect
        #: The new buffers that effects refer to. They are the Graph's outputs.
        self.buffers: list[Buffer] = []
        #: The new tensors, as traced, and the steps that give them.
        self.tensors: list[tuple[Any, Ref]] = []
        self._built: dict[int, tuple[Any, Any]] = {}

    def write_back(self) -> list[Ref]:
        """Record the changes to external objects as effects, and return those objects' steps."""
        state, changed = self._state, self._state.changed()
        for owner in changed:
            if isinstance(owner, ObjectProxy):
                for name in sorted(owner.changed_fields):
                    self._effect("set_slot", owner.ref, name, self.build(owner.fields[name]))
            else:
                owner.write_back(self.build)
        # The trace assumed that these objects are distinct, so guard that they are.
        everything: list[Any] = [
            *state.containers,
            *(e for e in state.external.values() if type(e) is ObjectProxy),
        ]
        refs = dict.fromkeys(
            each.ref
            for owner in changed
            for other in everything
            if other is not owner and _could_be(other, owner)
            for each in (owner, other)
        )
        if refs:
            state.program.check("count_distinct", *refs)
        return [owner.ref for owner in changed]

    def views_computed_from(self) -> list[Ref]:
        """The output views through which the gradient of another result flows.

        Effects take a view after the Graph has run, so autograd could give no gradient with respect
        to it.
        """
        inputs = (each.proxy.example for each in self._state.tensors.inputs.values())
        results = [*(example for example, _ in self.tensors), *inputs]
        views = [(x, ref) for x, ref in self.tensors if x.grad_fn and Recorder.view(x).chain]
        computed = (x.grad_fn for x in results if views and x is not None and x.grad_fn)
        waiting, seen = [node for each in computed for node, _ in each.next_functions], set()
        while waiting:
            if (node := waiting.pop()) and node not in seen:
                seen.add(node)
                waiting += [following for following, _ in node.next_functions]
        return [ref for example, ref in views if example.grad_fn in seen]

    def frames(self, frames: Sequence[Frame]) -> list[Ref]:
        """Effects that rebuild the frames. Dead variables are dropped, so the Graph need not store
        them.
        """
        state, dead = self._state, []
        for frame in frames:
            for value in frame.stack:
                state.note_constant_of(frame.code, value)
            # A string may name variables, as in `numexpr.evaluate("a + b")`, which reads its
            # caller's frame.
            named = {
                w for text in frame.stack if type(text) is str for w in re.findall(r"\w+", text)
            }
            for index, (name, value) in enumerate(
                zip(frame.code.names, frame.variables, strict=True)
            ):
                is_free = isinstance(value, Unread) or (
                    not state.hints.is_iteration
                    and (is_constant(value) or getattr(value, "ref", None))
                )
                if is_free or name in named or frame.code.is_live(index, frame.position):
                    self.build(value)
                else:
                    dead.append(value)
            for value in (frame.function, frame.handling, *frame.stack):
                self.build(value)
        # The next instruction may take an address or a weak reference, and rely on a dead variable
        # to keep the object alive.
        for value in () if state.hints.is_iteration else dead:
            if self._holds_something_built(value, set()):
                self.build(value)
        return [self._frame(frame) for frame in frames]

    def _frame(self, frame: Frame) -> Ref:
        variables = (each if id(each) in self._built else NULL for each in frame.variables)
        lists = [self._effect("list", *map(self.build, each)) for each in (variables, frame.stack)]
        decoded = self._state.program.add("decode", self._state.code_refs[frame.code])
        return self._effect(
            "frame", self.build(frame.function), decoded, *lists, frame.position, frame.blocks
        )

    def _holds_something_built(self, value: Any, seen: set[int]) -> bool:
        for each in leaves(value):
            if type(each) not in (TensorProxy, ObjectProxy) or each.ref or id(each) in seen:
                continue
            seen.add(id(each))
            if type(each) is TensorProxy:
                is_held = Recorder.view(self._state.tensors.example(each)).buffer in self.buffers
            else:
                is_held = self._holds_something_built([each.fields, each.base_value], seen)
            if is_held or id(each) in self._built:
                return True
        return False

    def build(self, value: Any) -> Any:
        """The step or constant that gives this value once the Graph has run."""
        if id(value) not in self._built:
            self._remember(value, self._new(value))
        return self._built[id(value)][0]

    def _remember(self, value: Any, operand: Any) -> Any:
        self._built[id(value)] = (operand, value)  # keep the value, so that its id is not reused
        return operand

    def _call(self, function: Any, *args: Any) -> Ref:
        return self._effect("call", self._state.operand(function), *map(self.build, args))

    def _new(self, value: Any) -> Any:
        state, kind = self._state, type(value)
        if kind is Unread:
            return state.program.add("item", value.holder, value.index)
        if kind in (Selection, MovingView):
            raise value.refuse()
        if kind is Symbol and value.tensor is not None:
            return self._effect(
                "number", state.operand(type(value.value)), self.build(value.tensor)
            )
        if kind is TensorProxy and value.ref is not None and state.hints.is_iteration:
            state.tensors.use_as_input(value)  # it may be passed on to the next iteration
        if isinstance(value, (Proxy, ContainerProxy)) and value.ref is not None:
            return value.ref
        if id(value) in state.sources:
            return state.sources[id(value)][0]
        if id(value) in state.created_at:
            at = state.created_at[id(value)][0]
            if hasattr(kind, "__next__") and kind is not ObjectProxy:
                raise Split(LOOP, at=at)
            raise Split(*advice.still_needed(getattr(value, "kind", kind)), at=at)
        if kind is TensorProxy:
            return self._tensor(value.example)
        if kind is MethodProxy:
            return self._effect("attribute", self.build(value.owner), value.name)
        if kind is ObjectProxy:
            return self._object(value)
        if is_constant(value):
            return state.operand(value)
        if kind is tuple:
            return self._effect("tuple", *map(self.build, value))
        if is_tuple(value) or (kind in (set, frozenset) and all(map(is_constant, value))):
            return self._call(kind, tuple(value))
        if kind is slice:
            return self._call(slice, value.start, value.stop, value.step)
        # A list or a dict is made before its contents, which may refer back to it.
        if kind is list:
            made = self._remember(value, self._effect("list"))
            if value:
                self._effect("set_item", made, slice(None), self.build(tuple(value)))
            return made
        if kind is dict:
            return self._fill(value, self._effect("dict"))
        return state.operand(value)

    def _fill(self, entries: dict[Any, Any], made: Ref) -> Ref:
        self._remember(entries, made)
        for key, item in entries.items():
            self._effect("set_item", made, self._state.operand(key), self.build(item))
        return made

    def _tensor(self, example: Any) -> Ref:
        view, tensors = Recorder.view(example), self._state.tensors
        if view.buffer in tensors.numpy_backed:
            at = tensors.numpy_backed[view.buffer][0]
            cause = "it keeps a tensor that shares memory with a NumPy array"
            raise Split(cause, advice.CONVERT_ARRAY, at=at)
        if view.buffer in tensors.inputs:
            ref = tensors.inputs[view.buffer].ref
        else:
            self.buffers += [view.buffer] * (view.buffer not in self.buffers)
            ref = self._effect("output", self.buffers.index(view.buffer))
        for step in view.chain:
            ref = self._effect("view", ref, step)
        self.tensors.append((example, ref))
        return ref

    def _object(self, value: ObjectProxy) -> Ref:
        kind, fields = value.kind, value.fields
        if kind is types.MethodType:
            return self._call(kind, fields["__func__"], fields["__self__"])
        if kind is super:
            return self._call(kind, *fields["arguments"])
        if kind is functools.partial:
            parts = (kind, (fields["func"], *fields["args"]), fields["keywords"])
            return self._effect("call_with", *map(self.build, parts))
        if kind is types.FunctionType:
            made = self._call(primitives.make_function, fields["__code__"], fields["__globals__"])
            for name, part in fields.get("parts", {}).items():
                with_part = self._state.operand(primitives.with_part)
                made = self._effect("call", with_part, made, name, self.build(part))
                # A recursive function was built along with its own closure.
                if id(value) in self._built:
                    return self._built[id(value)][0]
            made = self._remember(value, made)
        elif kind in (types.CellType, types.SimpleNamespace):
            made = self._remember(value, self._call(kind))
        elif value.base_value is NULL:
            made = self._remember(value, self._effect("new", value.cls.ref))
        else:
            made = self._effect("new_tuple", value.cls.ref, self.build(value.base_value))
            self._remember(value, made)
        for name, item in fields.items():
            if name == "__dict__" and id(item) in self._built:
                raise Split("it keeps the `__dict__` of a new object", "Keep a copy of it", at=0)
            if name == "__dict__":
                self._fill(item, self._effect("attribute", made, name))
            elif kind is not types.FunctionType and item is not NULL:
                self._effect("set_slot", made, name, self.build(item))
        return made


def _could_be(other: Any, owner: Any) -> bool:
    """Whether the trace would be wrong if `other` were the same object as the changed `owner`."""
    if other.kind is not owner.kind:
        return False
    if isinstance(owner, DictProxy):
        return isinstance(other, DictProxy) and other.could_see(owner)
    return isinstance(owner, ListProxy) or bool(other.fields)
