"""Turn the trace of one iteration into a Loop, by finding what each read gives in the next one.

For `u, old = step(u, old) + wavelet[n], u`, the next iteration reads:

    n             the iterator's next item     computed in advance
    wavelet[n]    follows from n               a sliced input
    u             the Graph's output           a carried input
    old           this iteration's u           a carried input
    step          nothing writes to it         unchanged, so its guard need not be repeated

A loop is compiled only if every guard is unchanged, or can be computed before any kernel runs.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import advice
from autofuse._capture.constants import is_constant, same_constant
from autofuse._capture.refusal import UNSETTLED, Refusal
from autofuse._capture.steps import ARGS, ROOTS, Step
from autofuse._capture.trace import Trace
from autofuse._graph.graph import Carry, Graph, Loop, Node, Ref, TensorSpec
from autofuse._graph.loops import upstream

_READS = ("item", "attribute", "field", "length", "contains", "base_value")
#: The position of each attribute of a Frame among the arguments of a "frame" effect.
_FRAME = {"function": 0, "variables": 2, "stack": 3}
#: The type of the object that each kind of effect makes.
_MAKES = {"output": torch.Tensor, "view": torch.Tensor, "tuple": tuple, "list": list, "dict": dict}
#: Results of a read in the next iteration: it cannot be predicted, or it is unchanged.
_UNKNOWN, _SAME = object(), object()


class Recurrence:
    """The analysis of one iteration's steps. It raises Refusal if the iterations are not alike."""

    def __init__(self, trace: Trace, values: Sequence[Any], graph: Graph) -> None:
        self._trace, self._values, self._graph = trace, values, graph
        self.steps = {Ref(index): step for index, step in enumerate(trace.steps, len(ROOTS))}
        #: For each read whose value changes, the operand that gives its value in the next
        #: iteration.
        self.following: dict[Ref, Any] = {ARGS: trace.result}
        #: The entries of `following` that are numbers or other constants.
        self.carried: dict[Ref, Any] = {}
        #: The steps and guards that depend on those numbers or on the iterator, in order.
        self.computed: dict[Ref, Step] = {}
        self._unknown: set[Ref] = set()
        self._known = {
            self._key(step): ref for ref, step in self.steps.items() if not step.is_effect
        }
        self._guarded = {step.args[0] for step in trace.steps if step.op == "constant"}

        #: For each object that effects change: the value stored under each constant key, and the
        #: method calls with their last arguments.
        self._stores: dict[Any, dict[Any, Any]] = collections.defaultdict(dict)
        self._methods: dict[Any, list[tuple[str, Any]]] = collections.defaultdict(list)
        reads = [(ref, step) for ref, step in self.steps.items() if not step.is_effect]
        effects = {ref: step for ref, step in self.steps.items() if step.is_effect}
        accumulating = [ref for ref, step in effects.items() if self._note_effect(step)]
        for ref, step in reads:
            self._follow(ref, step)
        #: The effects that must run for every iteration, such as `append`, and those that they
        #: need.
        self.repeated = self._needed_by(accumulating)
        #: The reads whose values change and that some effect uses.
        self.used = self._changing_operands(effects.values())
        self.loop = self._loop()

    def plain(self, arg: Any) -> Any:
        """The operand without any guards round it. A guard's value is the value that it checks."""
        while (
            type(arg) is Ref and (step := self.steps.get(arg)) and step.op in ("same", "constant")
        ):
            arg = step.args[0]
        return arg

    def _key(self, step: Step) -> tuple[Any, ...]:
        return step.op, *(a if type(a) is Ref else repr(a) for a in map(self.plain, step.args))

    def made(self, arg: Any) -> Step | None:
        """The effect that gives the operand, or None if it is a read or a constant."""
        step = self.steps.get(arg) if type(arg) is Ref else None
        return step if step and step.is_effect else None

    def _value(self, arg: Any) -> Any:
        return self._values[arg.index] if type(arg) is Ref else arg

    def _object(self, ref: Ref) -> Any:
        """A key that identifies the object which a step gives."""
        made = self.made(ref)
        if made and made.op == "attribute":
            return made.args
        return ref if made else id(self._value(ref))

    def _note_effect(self, step: Step) -> bool:
        """Note what an effect changes. True if it accumulates, and is not overwritten next time."""
        if step.op in ("set_item", "set_slot"):
            owner, key, value = step.args
            if type(key) is not Ref:
                self._stores[self._object(owner)][repr(key)] = value
                return False
            self._methods[self._object(owner)].append(("__setitem__", value))
            return True
        method = self.made(step.args[0]) if step.op == "call" else None
        if not method or method.op != "attribute":
            return False
        self._methods[self._object(method.args[0])].append((method.args[1], step.args[-1]))
        return method.args[1] in ("append", "appendleft", "__setitem__")

    def _changes(self, arg: Any) -> bool:
        return type(arg) is Ref and (
            arg in self.following or arg in self.computed or arg in self._unknown
        )

    def _follow(self, ref: Ref, step: Step) -> None:
        """Classify a read or a guard as unchanged, changed, computed in advance or unknown."""
        args = list(map(self.plain, step.args))
        refs = [arg for arg in args if type(arg) is Ref]
        is_guard = step.op in ("same", "type", "constant")
        varying = (arg for arg in refs if arg in self.computed or arg in self.carried)
        # A guarded type cannot change.
        is_computed = any(self.steps[arg].op != "type" for arg in varying)
        if step.op == "data" or not self._unknown.isdisjoint(refs):
            found: Any = _UNKNOWN
        elif step.op == "type" and args[0] in self.following:
            kinds = {self._type(self.following[args[0]]), self._value(ref)}
            # A traced result is a plain tensor, but the runner turns it back into a DTensor.
            is_same = len(kinds) == 1 or kinds == {torch.Tensor, _torch.dtensor_class()}
            found = _SAME if is_same else _UNKNOWN
        elif step.op == "upcoming" or is_computed:
            is_moved = any(arg in self.following and arg not in self.carried for arg in refs)
            objects = (self._object(arg) for arg in refs)
            is_written = any(each in self._stores or each in self._methods for each in objects)
            if is_moved or is_written or not (is_guard or _is_data(self._value(ref))):
                found = _UNKNOWN
            else:
                self.computed[ref] = step
                return
        else:
            found = self._found_by(ref, step, [self._in_next(arg) for arg in args])
        if found is _UNKNOWN:
            if is_guard:
                raise Refusal(self._why_not(args[0]))
            self._unknown.add(ref)
        elif found is not _SAME and (found := self.plain(found)) != ref:
            self._note_change(ref, found)

    def _in_next(self, arg: Any) -> Any:
        return self.following.get(arg, arg) if type(arg) is Ref else arg

    def _note_change(self, ref: Ref, found: Any) -> None:
        value = self._value(ref)
        is_fixed = type(found) is not Ref or (found in self._guarded and not self.made(found))
        if ref in self._guarded and is_fixed:
            if not same_constant(self._value(found), value):
                raise Refusal(UNSETTLED)
            return
        self.following[ref] = found
        if is_constant(value) and not self.made(found) and is_constant(self._value(found)):
            self.carried[ref] = found

    def _why_not(self, ref: Ref) -> str:
        op = self.steps.get(ref, Step("", ())).op
        if op == "data":
            return f"it needs a number from a tensor in Python. {advice.KEEP_IN_TENSOR}"
        if op == "is" or ref in self.following:
            return UNSETTLED
        return (
            "it reads Python objects that the loop also changes. "
            "Keep the loop's state in tensors and numbers, each in a variable or attribute"
        )

    def _type(self, arg: Any) -> Any:
        if not (made := self.made(arg)):
            return type(self._value(arg))
        if made.op in ("new", "new_tuple", "number", "call") and not self.made(made.args[0]):
            return self._value(made.args[0])
        if made.op == "attribute":
            return dict if made.args[1] == "__dict__" else None
        return _MAKES.get(made.op)

    def _found_by(self, ref: Ref, step: Step, args: list[Any]) -> Any:
        """What the step gives for the next iteration's operands, once the effects have run."""
        op, made = step.op, self.made(args[0]) if args else None
        is_moved = args != list(map(self.plain, step.args))
        if op == "number_tensor" and made:
            return made.args[1] if made.op == "number" else _UNKNOWN
        if op in ("is", "count_distinct") and is_moved:
            count = len({self._object(arg) if type(arg) is Ref else id(arg) for arg in args})
            now = len({id(self._value(arg)) for arg in step.args})
            return _SAME if count == now else _UNKNOWN
        if op == "call" and len(args) == 2 and self._value(args[0]) is tuple:
            op, args, made = "contents", args[1:], self.made(args[1])
        if op in (*_READS, "contents") and type(args[0]) is Ref:
            if any(type(arg) is Ref for arg in args[1:]):
                owner = self._object(args[0])
                if made or owner in self._stores or owner in self._methods:
                    return _UNKNOWN
            elif (found := self._after_effects(ref, op, made, *args)) is not _SAME:
                return found
        if not is_moved:
            return _SAME
        if op in ("same", "constant") and not made and type(args[0]) is Ref:
            is_fixed = not self._changes(args[0]) and self._value(args[0]) is self._value(ref)
            return _SAME if is_fixed else _UNKNOWN
        moved = Step(step.op, tuple(map(self._in_next, map(self.plain, step.args))))
        return self._known.get(self._key(moved), _UNKNOWN)

    def _after_effects(
        self, ref: Ref, op: str, made: Step | None, owner: Ref, key: Any = None
    ) -> Any:
        """What a read finds in an object that an effect has made or changed. Otherwise `_SAME`."""
        stores = self._stores.get(self._object(owner), {})
        methods = self._methods.get(self._object(owner), [])
        if whole := stores.get(repr(slice(None))):
            return (
                whole
                if op == "contents"
                else self._after_effects(ref, op, self.made(whole), whole, key)
            )
        if methods:
            is_last = op == "item" and key == -1 and methods[-1][0] == "append"
            return methods[-1][1] if is_last else _UNKNOWN
        if op in ("item", "attribute", "field") and repr(key) in stores:
            return stores[repr(key)]
        if made is None:
            is_affected = stores and (
                op in ("length", "contents") or type(self._value(owner)) is collections.deque
            )
            if op == "contains" and repr(key) in stores:
                return True
            return _UNKNOWN if is_affected else _SAME
        if made.op == "frame":
            return made.args[_FRAME[key]] if key in _FRAME else ref
        if made.op in ("tuple", "list") and op in ("item", "length"):
            if op == "length":
                return len(made.args)
            return (
                made.args[key]
                if type(key) is int and -len(made.args) <= key < len(made.args)
                else _UNKNOWN
            )
        if op == "attribute" and key == "__dict__":
            fills = (
                r for r, s in self.steps.items() if s.is_effect and s[:2] == (op, (owner, key))
            )
            return next(fills, _UNKNOWN)
        if op == "contains" and made.op in ("dict", "attribute"):
            return repr(key) in stores
        return _UNKNOWN

    def _needed_by(self, refs: Iterable[Ref]) -> dict[Ref, Step]:
        """These effects, those that make their operands, and those that fill the new objects."""
        needed = set(refs)
        while True:
            made = {a for ref in needed for a in self.steps[ref].args if self.made(a)}
            for ref, step in self.steps.items():
                if step.is_effect and step.op in ("set_item", "set_slot", "attribute"):
                    made.update([ref] if type(step.args[0]) is Ref and step.args[0] in made else [])
            if made <= needed:
                return {ref: step for ref, step in self.steps.items() if ref in needed}
            needed |= made

    def _changing_operands(self, effects: Iterable[Step]) -> list[Ref]:
        operands = (arg for step in effects for arg in map(self.plain, step.args))
        return list(dict.fromkeys(arg for arg in operands if self._changes(arg)))

    def used_by_repeated(self) -> list[Ref]:
        return self._changing_operands(self.repeated.values())

    def _loop(self) -> Loop:
        trace, graph = self._trace, self._graph
        inputs = {self.plain(ref): position for position, ref in enumerate(trace.inputs)}
        self.positions = inputs
        numbers = {*self.carried, *self.computed}
        guarded = [guard.ref for guard in trace.tensors if self._changes(guard.ref)]
        for ref in (*inputs, *guarded, *self.used, *self.carried.values()):
            if self._changes(ref) and (
                ref in self._unknown or not (ref in numbers or ref in inputs)
            ):
                raise Refusal(self._why_not(ref))
        for ref in (ref for ref in self.carried.values() if self._changes(ref)):
            if ref not in numbers:
                raise Refusal(UNSETTLED)
        moved = [ref for ref in inputs if ref in self.following and ref not in numbers]
        following = [self.following.get(ref, ref) for ref in inputs if graph.inputs[inputs[ref]]]
        if len(set(following)) < len(following):
            raise Refusal(UNSETTLED)  # two inputs would become the same tensor
        carried = tuple(self._carry(ref, self.following[ref]) for ref in moved)
        loop = Loop(
            carried,
            sliced=tuple(position for ref, position in inputs.items() if ref in numbers),
            stacked=(),
            kept_outputs=self._outputs_of(s for s in self.steps.values() if s.is_effect),
            kept_inputs=tuple(inputs[ref] for ref in self.used if ref in moved),
            condition=len(graph.outputs) - 1 if trace.has_condition else None,
        )
        appended = (inputs[ref] for ref in self.used_by_repeated() if ref in moved)
        origins = (upstream(loop, position)[1] for position in appended)
        stacked = {
            *self._outputs_of(self.repeated.values()),
            *(o for o in origins if o is not None),
        }
        loop = dataclasses.replace(loop, stacked=tuple(sorted(stacked)))
        _check_writes(graph, loop)
        return loop

    def _outputs_of(self, effects: Iterable[Step]) -> tuple[int, ...]:
        return tuple(sorted({step.args[0] for step in effects if step.op == "output"}))

    def _carry(self, ref: Ref, source: Any) -> Carry:
        """Where the next iteration's value of the input `ref` comes from, given as the operand
        `source`.
        """
        graph, position, views = self._graph, self.positions[ref], list[Node]()
        while (made := self.made(source)) and made.op == "view":
            source, views = self.plain(made.args[0]), [made.args[1], *views]
        if made and made.op == "output":
            carry = Carry(position, made.args[0], True, tuple(views))
            spec: Any = graph.spec(graph.outputs[carry.source])
        elif type(source) is Ref and source in self.positions:
            carry = Carry(position, self.positions[source], False, tuple(views))
            spec = graph.inputs[carry.source]
        else:
            raise Refusal(UNSETTLED)
        if (views[-1].spec if views else spec) != TensorSpec.of(self._value(ref)):
            raise Refusal(UNSETTLED)
        return carry


def _is_data(value: Any) -> bool:
    is_tuple = type(value) is tuple and all(map(_is_data, value))
    return is_tuple or is_constant(value) or type(value) in (torch.Tensor, _torch.dtensor_class())


def _check_writes(graph: Graph, loop: Loop) -> None:
    """Raise Refusal if the loop writes in place to memory that it can also reach in another way."""
    for position in (each.input for each in loop.carried):
        inputs, output = upstream(loop, position)
        on_the_way = [each for each in loop.carried if each.input in inputs]
        if output is None and inputs[-1] not in loop.sliced and any(c.views for c in on_the_way):
            raise Refusal(
                "each iteration takes a view of the last one's view", "Index the base tensor"
            )
        is_written = not set(inputs).isdisjoint(graph.written_inputs)
        if inputs[-1] in loop.sliced and graph.writes:
            raise Refusal(
                "it keeps a slice for the next iteration, and also writes in place",
                "Keep a `.clone()` of the slice",
            )
        shared = sum(each.is_output and each.source == output for each in loop.carried) > 1
        if is_written and (shared or output in loop.stacked or any(c.views for c in on_the_way)):
            raise Refusal(
                "it changes a tensor in place that an earlier iteration has kept or viewed",
                advice.OUT_OF_PLACE,
            )
