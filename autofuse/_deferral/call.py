"""One call whose operators wait: the function mode that decides, for each, whether it can."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autofuse import _torch
from autofuse._capture.aten import tensors_in
from autofuse._capture.refusal import Location, Refusal
from autofuse._deferral import program, sharing, watch
from autofuse._deferral.arguments import (
    TENSORS,
    CannotWait,
    Value,
    freeze,
    is_basic_index,
    is_plain,
    leaves,
)
from autofuse._deferral.frames import Frames
from autofuse._deferral.functions import FUNCTIONS, Function, Need
from autofuse._deferral.probe import Effect, Outcome, probe
from autofuse._deferral.program import Run
from autofuse._deferral.segment import Segment, quick_view
from autofuse._deferral.steps import MAX_STEPS, Site, Step, Tree
from autofuse._errors import summarise
from autofuse._graph.memory import storage_id
from autofuse._options import strict

#: Operators, views included, after which a segment ends where its loop comes round, or anywhere.
LOOP_OPERATORS = 256
MAX_OPERATORS = 2048

# What may follow a Step, besides another Step and the reason why an operator cannot wait.
_RUN_AHEAD, _START_ANEW = object(), object()
_FROM_DATA = ("tensor", "as_tensor", "new_tensor")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv")


class Memory:
    """What the calls of one function have learnt."""

    def __init__(self) -> None:
        self.tree = Tree()
        self.arrays = sharing.Arrays()
        self.has_met_gradients = False
        #: What split a call, in the order in which it was met.
        self.obstacles: dict[tuple[str, Location | None], None] = {}


class Call(TorchFunctionMode):
    def __init__(self, memory: Memory, run: Callable[[Run], None]) -> None:
        super().__init__()
        self._memory, self._run = memory, run
        self._hook: Any = watch.hook(self)
        self._segment: Segment | None = None
        self._exported: list[torch.Tensor] = []
        self._has_given_up = False
        self._segments = 0
        self._pause, self._resume = watch.pause_and_resume()
        self.is_busy = False
        #: The torch functions that it has been asked about.
        self.functions = 0

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._frames = Frames()
        with watch.scripts_visible():
            try:
                self.__enter__()
                if not watch.install(self._hook):
                    self.give_up("Python is tracing, as at a debugger's prompt")
                return function(*args, **kwargs)
            finally:
                if sys.getprofile() is self._hook:
                    sys.setprofile(None)
                self._hook = None
                self.give_up("")
                for tensor in self._exported:
                    self._memory.arrays.forget(tensor)
                self._exported.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_busy or self._has_given_up:
            return func(*args, **kwargs)
        self.is_busy = True
        try:
            self._pause()
            self.functions += 1
            for kind in types:
                if kind not in TENSORS:
                    if not issubclass(kind, torch.Tensor):
                        return NotImplemented  # it unwraps its tensors, and comes back with them
                    return self._now("a tensor subclass is used", func, args, kwargs)
            function = FUNCTIONS.get(func)
            if function is None or function.need is not Need.OPERANDS:
                return self._other(function, func, args, kwargs)
            return self._operator(function, func, args, kwargs)
        finally:
            self._resume()
            self.is_busy = False

    def _other(self, function: Function | None, func: Any, args: Any, kwargs: Any) -> Any:
        if function is None:
            name = getattr(getattr(func, "__self__", func), "__name__", "a function")
            return self._now(f"`{name}` may need the values", func, args, kwargs)
        need, cause = function.need, f"`{function.name}` needs the values"
        if need is Need.ADDRESS:
            self.give_up(f"`{function.name}` gives away an address")
        elif need is not Need.NOTHING:
            segment = self._segment
            if need is Need.ARRAY:
                self._exported.append(args[0])
            if segment and (segment.touches if need is Need.ARRAY else segment.is_unset)(args[0]):
                self.flush(cause)
        return func(*args, **kwargs)

    def _operator(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        segment = self._segment or self._begin()
        if segment is None:
            return func(*args, **kwargs)
        floats: list[Any] | None = [] if function.takes_any_float else None
        try:
            arguments = freeze(
                (*args, *kwargs.values()) if kwargs else args, segment.value_of, floats
            )
        except CannotWait:
            cause = f"`{function.name}` takes NumPy's memory, or an unusual argument"
            return self._unless_unrelated(cause, func, args, kwargs)
        key = (func, segment.has_parameters and torch.is_grad_enabled(), *kwargs, *arguments)
        following = segment.step.following
        step = following.get(key)
        if step is None:
            site = self._frames.site()
            if self._memory.tree.keeps_changing(site, function.name, tuple(arguments)):
                return self._with_changing_number(function, func, args, kwargs)
            step = self._learn(segment, site, function, func, args, kwargs, tuple(arguments))
            following[key] = step
        if type(step) is Step:
            if step.outcome.checks_values and self._frames.may_catch():  # type: ignore[union-attr]
                return self._now("an index is checked within `try`", func, args, kwargs)
            result = segment.take(step, func, args, kwargs)
            if floats:
                segment.floats += floats
            return result
        if step is _RUN_AHEAD:
            return func(*args, **kwargs)
        if step is _START_ANEW:
            self.flush("")
            return self._operator(function, func, args, kwargs)
        return self._unless_unrelated(step, func, args, kwargs)

    def _begin(self) -> Segment | None:
        """Whatever changes torch's state ends a segment, so one look at it is enough."""
        tree = self._memory.tree
        if tree.size > MAX_STEPS:
            tree.forget()
            self.give_up("its operators do not repeat")
        is_watched = sys.getprofile() is self._hook and not self._has_given_up
        if not is_watched or _torch.active_transform() or _torch.is_capturing():
            return None
        tree.segments += 1
        root = tree.roots.setdefault(_torch.operator_state(), Step())
        self._segment = Segment(tree, root, self._is_shared)
        return self._segment

    def _learn(
        self,
        segment: Segment,
        site: Site,
        function: Function,
        func: Any,
        args: Any,
        kwargs: Any,
        arguments: tuple[Any, ...],
    ) -> Any:
        before = segment.step
        self._memory.tree.size += 1
        # A loop over parts of the state, unlike one over time, brings in new tensors.
        comes_round = site == before.first_site and before.function is not None
        limit = LOOP_OPERATORS if comes_round else MAX_OPERATORS
        if before.operators >= limit:
            return _START_ANEW
        tensors = list(tensors_in((args, kwargs)))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self._memory.has_met_gradients = True
            return f"`{function.name}` needs gradients"
        unset = {storage_id(tensor) for tensor in tensors if segment.is_unset(tensor)}
        try:
            outcome = probe(func, function.name, args, kwargs, unset)
        except Refusal as refusal:
            return refusal.reason
        except Exception as error:
            if strict():
                raise
            return f"autofuse met an internal error, {summarise(error)}"
        if not unset and _is_better_run_ahead(function, outcome, tensors):
            return _RUN_AHEAD
        operands = [leaf for leaf in leaves(arguments) if type(leaf) is Value]
        step = Step(before, (), function, arguments, tuple(kwargs), outcome)
        if outcome.effect is Effect.WRITES:
            step.target = operands[outcome.operand].root
        elif outcome.effect is Effect.VIEWS:
            step.values = tuple(Value(operands[outcome.operand].root) for _ in outcome.results)
            step.make = quick_view(function, args, func(*args, **kwargs))
        else:
            step.values = tuple(Value(is_fresh=True) for _ in outcome.results)
            step.make = [_torch.allocator(*result) for result in outcome.results]
        step.operators = before.operators + 1
        step.first_site = before.first_site or site
        step.location = before.location or self._frames.line()
        return step

    def _with_changing_number(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        """Keep the number out of the path. A view that it selects enters as any tensor does."""
        name, cause = function.name.strip("_"), f"`{function.name}` takes a number that changes"
        if name in ("getitem", "setitem") and is_basic_index(args[1]):
            if self._segment and self._segment.is_unset(args[0]):
                self.flush(cause)
            view = args[0][args[1]]
            if name == "getitem":
                return view
            return self._operator(function, func, (view, ..., args[2]), kwargs)
        if name in _ARITHMETIC and type(args[-1]) is int and not kwargs:
            tensor, number = args
            if type(tensor) in TENSORS and tensor.is_floating_point() and abs(number) < 2**24:
                return self._operator(function, func, (tensor, float(number)), kwargs)
        return self._unless_unrelated(cause, func, args, kwargs)

    def _unless_unrelated(self, cause: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator now. Those that wait go first, unless it has nothing to do with them."""
        segment, items = self._segment, (*args, *kwargs.values())
        if segment and is_plain(items) and not any(map(segment.touches, tensors_in(items))):
            return func(*args, **kwargs)
        return self._now(cause, func, args, kwargs)

    def _now(self, cause: str, func: Any, args: Any, kwargs: Any) -> Any:
        self.flush(cause)
        return func(*args, **kwargs)

    def flush(self, cause: str) -> None:
        segment, self._segment = self._segment, None
        if segment is None or not segment.step.operators:
            return
        was_busy, self.is_busy = self.is_busy, True
        try:
            with _torch.beneath_function_mode(self), torch.no_grad():
                results = segment.results_in_use()
                if results or segment.written:
                    live, programs = tuple(results), segment.step.programs
                    if live not in programs:
                        programs[live] = program.write(segment.step, live)
                    inputs = [segment.inputs[index] for index in programs[live].inputs]
                    arguments = [*inputs, *results.values(), *segment.floats]
                    self._segments += 1
                    is_whole = self._segments == 1 and not self._hook
                    self._run(Run(programs[live], arguments, [*results.values()], is_whole))
                    self._note(cause)
        except BaseException:
            self._has_given_up = True  # Python removes a profile hook that raises
            raise
        finally:
            self.is_busy = was_busy

    def give_up(self, cause: str) -> None:
        """Let the rest of the call run eagerly."""
        self._has_given_up = True
        self._note(cause and f"{cause}, so the rest runs eagerly")
        try:
            self.flush("")
        finally:
            _torch.remove_function_mode(self)

    def _note(self, cause: str) -> None:
        if cause and len(self._memory.obstacles) < MAX_OPERATORS:
            self._memory.obstacles[cause, self._frames.line()] = None

    def _is_shared(self, tensor: torch.Tensor) -> bool:
        is_exported = storage_id(tensor) in map(storage_id, self._exported)
        return is_exported or self._memory.arrays.share(tensor, self._frames.variables)


def _is_better_run_ahead(function: Function, outcome: Outcome, tensors: list[torch.Tensor]) -> bool:
    """Python is likely to ask for a single number, and a list of numbers is no work to fuse."""
    sizes = [*(result[0] for result in outcome.results), *(tensor.shape for tensor in tensors)]
    is_one_number = all(size.numel() <= 1 for size in sizes)
    is_table = function.name in _FROM_DATA and outcome.results[0][2] != torch.int64
    return outcome.effect is Effect.COMPUTES and (is_one_number or is_table)
