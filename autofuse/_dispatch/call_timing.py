"""Times a whole fused call against the user's function. Both run on copies of what they change.

It is used only for a call that is not split and has no compiled loop. `BoundTrace.request` passes
it on as `GraphRequest.time_call`, which first_kernel.py, tune.py and recording.py call.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.constants import is_constant
from autofuse._capture.steps import ROOTS
from autofuse._capture.trace import Trace
from autofuse._dispatch.graphs.request import CompiledGraph
from autofuse._dispatch.specialization import Specialization, timing_now
from autofuse._graph import effects
from autofuse._graph.analysis import advanced_indices
from autofuse._graph.graph import Ref
from autofuse._graph.memory import copy_inputs, shares_memory
from autofuse._threads import is_only_thread
from autofuse._tuning import timing

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, collections.deque)


class _CannotCopy(Exception):
    pass


def time_against_eager(
    trace: Trace, values: Sequence[Any], compiled: CompiledGraph, rough: bool
) -> timing.PairedTiming | None:
    """Times the user's function as the leader, and the call through `compiled` as the challenger.

    `values` are those of the trace's steps. `rough` takes fewer and shorter batches. The result is
    None if what the call changes cannot be copied, such as a random generator that threads share.
    """
    draws = trace.draws or effects.has_draws(compiled.graph)
    if draws and not is_only_thread():
        return None
    written = [trace.inputs[index] for index in compiled.graph.written_inputs]
    changed = [*trace.changed, *written]
    try:
        with _torch.tuning_state():
            roots = _PartialCopier(_leading_to(changed, trace, values)).copy_all(
                values[: len(ROOTS)]
            )
    except _CannotCopy:
        return None
    copies = trace.link(roots)
    if copies is None or any(copies[ref.index] is values[ref.index] for ref in changed):
        return None
    if any(shares_memory(copies[ref.index], values[ref.index]) for ref in written):
        return None  # a view of a tensor that was not copied
    specialization = Specialization(trace, compiled, is_part=False)
    owner: Any = types.SimpleNamespace(recover=_raise)
    specialization.generate(copies, owner)
    function, args, kwargs = roots
    # Each call's changes to objects are undone, so that the next takes the traced path again.
    undo = [_undoer(copies[ref.index]) for ref in trace.changed]
    grad_enabled = torch.is_grad_enabled()
    if _may_switch_grad_mode(trace):
        undo.append(functools.partial(torch.set_grad_enabled, grad_enabled))

    # Before each batch, the copies of written tensors get the user's values again.
    def reset(refs: Sequence[Ref] = written) -> None:
        with torch.no_grad():
            for ref in refs:
                copies[ref.index].copy_(values[ref.index])

    # An index that every call advances would soon go out of range.
    if counters := [trace.inputs[index] for index in advanced_indices(compiled.graph)]:
        undo.append(functools.partial(reset, counters))

    def stopwatch(call: Callable[[], Any]) -> timing.Stopwatch:
        def undone() -> None:
            call()
            for each in undo:
                each()

        timing.settle(timed := undone if undo else call, trace.device())
        return timing.Stopwatch(timed, trace.device(), reset, rough)

    with (
        effects.restoring(effects.generators_on(trace.device()) if draws else []),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(delattr, specialization, "serve")  # or a cycle would keep the copies alive
        timing_now.is_set = True
        stack.callback(setattr, timing_now, "is_set", False)
        eager = stopwatch(lambda: function(*args, **kwargs))
        return timing.time_pair(
            eager.batch, stopwatch(lambda: specialization.serve(args, kwargs)).batch, rough=rough
        )


def _may_switch_grad_mode(trace: Trace) -> bool:
    """Whether an effect looks like a `torch.set_grad_enabled` that reverses the present mode.

    Another call with that one argument only causes a harmless reset.
    """
    opposite = (not torch.is_grad_enabled(),)
    return any(s.is_effect and s.op == "call" and s.args[1:] == opposite for s in trace.steps)


def _raise(specialization: Specialization, error: Exception, *_: Any) -> None:
    raise error


def _leading_to(refs: Sequence[Ref], trace: Trace, values: Sequence[Any]) -> set[int]:
    """The `id` of these objects, and of all objects through which the trace reached them."""
    parents: dict[int, list[Any]] = collections.defaultdict(list)
    for step, value in zip(trace.steps, values[len(ROOTS) :], strict=True):
        # Most steps read from their first argument, as `x.name` and `x[key]` do. These two read
        # from their second, as in `vars(x)`, and the first is the function or class that does so.
        sources = step.args[: 2 if step.op in ("call", "base_value") else 1]
        operands = (values[arg.index] for arg in sources if type(arg) is Ref)
        # Constants need no copy. Nor does the class `tuple`, when it is the function of a "call".
        parents[id(value)] += [
            each for each in operands if not is_constant(each) and each is not tuple
        ]
    found, waiting = set(), [values[ref.index] for ref in refs]
    while waiting:
        if id(value := waiting.pop()) not in found:
            found.add(id(value))
            waiting += parents[id(value)]
    return found


def _slots(value: Any) -> dict[str, Any]:
    """The state that an object keeps outside its `__dict__`: its slots, or a cell's content."""
    names = ["cell_contents"] * (type(value) is types.CellType) + [
        name
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and "__slots__" in vars(base)
    ]
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # it is not set
            found[name] = object.__getattribute__(value, name)
    return found


def _undoer(value: Any) -> Callable[[], Any]:
    """A function that puts a container's or an object's present contents back."""
    if isinstance(value, _CONTAINERS):
        kind: Any = next(each for each in type(value).__mro__ if each in _CONTAINERS)
        contents, refill = kind.copy(value), getattr(kind, "update", None) or kind.extend
        return lambda: (kind.clear(value), refill(value, contents))
    slots = _slots(value)

    def undo() -> None:
        for name, item in slots.items():
            object.__setattr__(value, name, item)

    return undo


class _PartialCopier:
    """Like `deepcopy`, but only of some objects, and it runs none of the user's code."""

    def __init__(self, wanted: set[int]) -> None:
        self._wanted = wanted
        self._copies: dict[int, Any] = {}

    def copy_all(self, values: Any) -> list[Any]:
        return [self._copies[id(v)] if id(v) in self._copies else self._copy(v) for v in values]

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if id(value) not in self._wanted:
            return value
        if kind in _CONTAINERS:
            copy = self._copies[id(value)] = value.copy()
            return self._refill(copy, value)
        if isinstance(value, torch.Tensor):
            (copy,) = copy_inputs([value])
            copy = torch.nn.Parameter(copy, False) if kind is torch.nn.Parameter else copy
            copy.requires_grad = value.requires_grad
        elif kind is types.MethodType:
            copy = kind(*self.copy_all([value.__func__, value.__self__]))
        elif kind is functools.partial:
            function, args, keywords = self.copy_all([value.func, value.args, value.keywords])
            copy = kind(function, *args, **keywords)
        elif kind is types.FunctionType:
            parts = (value.__globals__, None, value.__defaults__, value.__closure__)
            copy = kind(value.__code__, *self.copy_all(parts))
            (copy.__kwdefaults__,) = self.copy_all([value.__kwdefaults__])
        # Tuples that are defined in C, such as `torch.return_types.max`, have `n_fields`.
        elif isinstance(value, tuple) and not hasattr(value, "n_fields"):
            copy = tuple.__new__(kind, self.copy_all(tuple.__iter__(value)))
        else:
            return self._copy_instance(value)
        return self._copies.setdefault(id(value), copy)

    def _refill(self, copy: Any, value: Any) -> Any:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        for key, item in zip(keys, self.copy_all([value[key] for key in keys]), strict=True):
            copy[key] = item
        return copy

    def _copy_instance(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, (type, types.ModuleType)) or hasattr(kind, "__del__"):
            raise _CannotCopy
        try:
            copy = (
                kind() if kind in (types.CellType, types.SimpleNamespace) else object.__new__(kind)
            )
        except TypeError:
            raise _CannotCopy from None
        self._copies[id(value)] = copy
        if kind.__dictoffset__:
            self._refill(self._copies.setdefault(id(vars(value)), vars(copy)), vars(value))
        for name, item in _slots(value).items():
            object.__setattr__(copy, name, *self.copy_all([item]))
        return copy
