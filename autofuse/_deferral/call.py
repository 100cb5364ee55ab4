"""One call whose operators wait: the function mode that decides, for each, whether it can."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autofuse import _torch
from autofuse._capture import allowed
from autofuse._capture.aten import tensors_in
from autofuse._deferral import sharing, watch
from autofuse._deferral.arguments import (
    TENSORS,
    CannotWait,
    freeze,
    is_basic_index,
    is_plain,
    with_lists,
)
from autofuse._deferral.frames import Frames
from autofuse._deferral.functions import FUNCTIONS, Function, Need
from autofuse._deferral.learning import RUN_AHEAD, START_ANEW, Learner, Memory
from autofuse._deferral.program import Run
from autofuse._deferral.segment import Segment
from autofuse._deferral.signals import Signals
from autofuse._deferral.steps import MAX_STEPS, Step

_SAME_WITH_A_FLOAT = ("add", "sub", "rsub", "mul", "div", "rdiv", "fill", "setitem")


class Call(TorchFunctionMode):
    def __init__(self, memory: Memory, run: Callable[[Run], None]) -> None:
        super().__init__()
        self._memory, self._run = memory, run
        self._hook: Any = watch.hook(self)
        self._segment: Segment | None = None
        self._has_given_up = False
        self._has_run = self._is_flushing = False
        self._signals = Signals()
        self._pending_signals = self._signals.pending
        self._pause, self._resume = watch.pause_and_resume()
        self.is_busy = False
        #: The torch functions that it has been asked about.
        self.functions = 0
        self.python_calls = 0

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._frames = Frames()
        self.learner = Learner(self._memory, self._frames)
        self.arrays = sharing.Arrays(self._memory.verdicts, self._frames.variables)
        with self._signals.held_for(self), watch.scripts_visible():
            try:
                self.__enter__()
                if not watch.install(self._hook):
                    self.give_up("Python is tracing, as at a debugger's prompt")
                return function(*args, **kwargs)
            finally:
                hook, self._hook = self._hook, None
                if sys.getprofile() is hook:
                    sys.setprofile(None)
                self.give_up("")

    def is_midway(self) -> bool:
        return self._is_flushing or not self._hook or (self.is_busy and self._segment is not None)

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
            if self._pending_signals:
                self._signals.deliver()

    def _other(self, function: Function | None, func: Any, args: Any, kwargs: Any) -> Any:
        if function is None:
            name = getattr(getattr(func, "__self__", func), "__name__", "a function")
            return self._now(f"`{name}` may need the values", func, args, kwargs)
        need, cause = function.need, f"`{function.name}` needs the values"
        if need is Need.ADDRESS:
            self.give_up(f"`{function.name}` gives away an address")
        elif need is Need.ARRAY:
            if self._segment and self._segment.touches(args[0]):
                self.flush(cause)
            return self.arrays.take(func, args, kwargs)
        elif need is Need.VALUE and self._segment and self._segment.is_unset(args[0]):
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
            if function.name in ("__getitem__", "__setitem__") and (index := with_lists(args[1])):
                return self._operator(function, func, (args[0], index, *args[2:]), kwargs)
            cause = f"`{function.name}` takes NumPy's memory, or an unusual argument"
            return self._unless_unrelated(cause, func, args, kwargs)
        key = (func, segment.has_parameters and torch.is_grad_enabled(), *kwargs, *arguments)
        following = segment.step.following
        step = following.get(key)
        if step is None:
            site = self._frames.site()
            if self._memory.tree.keeps_changing(site, function.name, tuple(arguments)):
                return self._with_changing_number(function, func, args, kwargs)
            step = self.learner.learn(segment, site, function, func, args, kwargs, tuple(arguments))
            following[key] = step
        if type(step) is Step:
            if step.outcome.checks_values and self._frames.may_catch():  # type: ignore[union-attr]
                return self._now(f"`{function.name}` may raise within `try`", func, args, kwargs)
            result = segment.take(step, func, args, kwargs)
            if floats:
                segment.floats += floats
            return result
        if step is RUN_AHEAD:
            return func(*args, **kwargs)
        if step is START_ANEW:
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
        self._segment = Segment(tree, root, self.arrays.share)
        return self._segment

    def _with_changing_number(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        """Keep the number out of the path. A view that it selects enters as any tensor does."""
        name, cause = function.name.strip("_"), f"`{function.name}` takes a number that changes"
        if name in ("getitem", "setitem") and args[1] is not ... and is_basic_index(args[1]):
            view = args[0][args[1]]
            if name == "setitem" and _is_same_view(view, args[2]):
                return None  # how `u[n] += source` ends
            if self._segment and self._segment.is_unset(args[0]):
                self.flush(cause)
            if name == "getitem":
                return view
            return self._operator(function, func, (view, ..., args[2]), kwargs)
        if name in _SAME_WITH_A_FLOAT and type(args[-1]) is int and not kwargs:
            tensor, number = args[0], args[-1]
            if type(tensor) in TENSORS and tensor.is_floating_point() and abs(number) < 2**24:
                return self._operator(function, func, (*args[:-1], float(number)), kwargs)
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
        was_busy, self.is_busy, self._is_flushing = self.is_busy, True, True
        try:
            with _torch.beneath_function_mode(self), torch.no_grad():
                if run := segment.as_run(is_whole=not (self._has_run or self._hook)):
                    self._has_run = True
                    try:
                        self._run(run)
                    except BaseException as error:
                        run.salvage(error)
                        raise
                    self._note(cause)
        except BaseException:
            self._has_given_up = True  # Python removes a profile hook that raises
            raise
        finally:
            self.is_busy, self._is_flushing = was_busy, False
        self._signals.deliver()

    def step_aside(self, frame: FrameType) -> None:
        """Leave torch as it would be without us, until this frame returns."""
        cause = "a function under `torch.compile` is called"
        if _torch.function_modes()[-1:] != [self]:  # it could not return to its place
            return self.give_up(cause)
        self.flush(f"{cause}: without that, its operators could join the graph")
        _torch.remove_function_mode(self)
        sys.setprofile(watch.until_return(frame, self._step_back))

    def _step_back(self) -> None:
        self.__enter__()
        sys.setprofile(self._hook)

    def give_up(self, cause: str) -> None:
        """Let the rest of the call run eagerly."""
        self._has_given_up = True
        if sys.getprofile() is self._hook:  # it costs time, and torch.compile would compile it
            sys.setprofile(None)
        self._note(cause and f"{cause}, so the rest runs eagerly")
        try:
            self.flush("")
        finally:
            _torch.remove_function_mode(self)

    def _note(self, cause: str) -> None:
        if cause:
            self._memory.note(cause, self._frames.line())


def _is_same_view(view: torch.Tensor, other: Any) -> bool:
    is_comparable = type(other) in TENSORS and not (view.requires_grad or allowed.oddity(other))
    return is_comparable and view.dtype == other.dtype and view.is_set_to(other)
