"""Run a function under Dynamo: its limits, its silence, and what it says of the user's code."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import logging
import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dynamo import convert_frame
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from autofuse._capture import faithful
from autofuse._capture.faithful import is_users, start_of, yields_floats
from autofuse._capture.logs import Logs
from autofuse._capture.refusal import Location, NotWhole, Refusal
from autofuse._errors import summarise
from autofuse._options import strict
from autofuse._paths import OURS, PACKAGE, TORCH

#: Compilations of one frame, and those of them that one and the same guard may cause.
MAX_COMPILATIONS = 8
MAX_FAILURES_OF_A_GUARD = 3

# Dynamo's model of an optimiser takes real steps while it traces.
_NEVER_COMPILED = (*OURS, TORCH + "optim")
_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters
_STATE_DEPTH, _STATE_WIDTH = 6, 1000
_NUMBER = re.compile(r"(?<![\w\[])-?\d[\d.]*(e-?\d+)?")
_compiling = threading.local()

#: Takes a graph, inputs for it, and whether it is all that the function does.
Backend = Callable[[torch.fx.GraphModule, list[Any], bool], Callable[..., Any]]


class Tracer:
    """Runs a function under Dynamo, and hands each graph that is safe to the backend."""

    def __init__(self, function: Callable[..., Any], backend: Backend, most_frames: float) -> None:
        """Past `most_frames` it compiles no more. With 1, a split call raises NotWhole instead."""
        #: What kept parts of the function in Python, in the order in which it was met.
        self.obstacles: dict[str, None] = {}
        self._backend, self._most_frames = backend, most_frames
        self._keeps_recompiling = False
        self._logs = Logs(False)
        self._given_up: dict[CodeType, Any] = {}
        self._compilations: Counter[CodeType] = Counter()
        self._failures: Counter[tuple[CodeType, str]] = Counter()
        options: dict[str, Any] = {"guard_fail_fn": self._guard_failed}
        if _CAN_ISOLATE:
            options["isolate_recompiles"] = True
        context: Any = torch._dynamo.optimize(self._graph_found, **options)
        if hasattr(context, "callback"):  # unless the user has switched Dynamo off
            kind, tracer = type(context.callback), self

            def convert(callback: Any, frame: Any, *rest: Any) -> Any:
                return tracer._frame_found(functools.partial(kind.__call__, callback), frame, *rest)

            context.callback.__class__ = type(kind.__name__, (kind,), {"__call__": convert})
        entry = _own_frame(function)
        self._entry = self._frame_code = entry.__code__
        self._frame_graphs: list[torch.fx.GraphModule] = []
        self.run: Callable[..., Any] = context(entry)

    def _note(self, reason: str, location: Location | None) -> None:
        self.obstacles[str(Refusal(reason, location))] = None

    def _guard_failed(self, failure: Any) -> None:
        guard = failure.reason.strip().splitlines()[0].partition(": ")[2].partition("  #")[0]
        self._failures[failure.orig_code, re.sub(_NUMBER, "...", guard.strip())] += 1

    def _frame_found(self, convert: Callable[..., Any], frame: Any, *rest: Any) -> Any:
        code = frame.f_code
        if self._most_frames == 1 and code is self._entry:
            outcome = self._convert(convert, frame, *rest)
            if outcome.guarded_code is None or not self._frame_graphs:
                raise NotWhole
            return outcome
        outcome = self._given_up.get(code) or self._convert(convert, frame, *rest)
        if outcome.guarded_code is None and outcome.apply_to_code and not _CAN_ISOLATE:
            # Dynamo would mark the code itself, and so skip it in the user's torch.compile too.
            outcome.apply_to_code = False
            self._given_up[code] = outcome
        return outcome

    def _convert(self, convert: Callable[..., Any], frame: Any, *rest: Any) -> Any:
        code = frame.f_code
        is_ours = code is not self._entry and code.co_filename.startswith(_NEVER_COMPILED)
        if is_ours or self._has_too_many_frames():
            skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
            return ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)
        # Each compilation reports a failure for every version that there already is.
        too_often = MAX_FAILURES_OF_A_GUARD * (MAX_FAILURES_OF_A_GUARD - 1) // 2
        guards = [g for (c, g), count in self._failures.most_common() if c is code and count]
        if guards and (
            self._failures[code, guards[0]] >= too_often
            or self._compilations[code] >= MAX_COMPILATIONS
        ):
            reason = f"the code here keeps recompiling, since `{guards[0]}` keeps failing"
            self._note(f"{reason}: keep that value out of the step", start_of(code))
            self._keeps_recompiling = True
            # What it calls may still be compiled.
            keep_running = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT)
            return ConvertFrameReturn(frame_exec_strategy=keep_running)
        self._compilations[code] += 1
        try:
            with convert_frame.compile_lock, _quiet(), _looking_into_objects(), _breaks() as breaks:
                outcome = self._compile(convert, frame, *rest)
        except Exception as error:
            if isinstance(error, torch._dynamo.exc.BackendCompilerFailed) and strict():
                raise
            self._note(f"Dynamo failed with {summarise(error)}", start_of(code))
            return ConvertFrameReturn()
        if breaks and not self._frame_graphs and is_users(code):  # so no graph has told of it
            self._note(*breaks[-1])
            if outcome.guarded_code is None:
                reason = f"`{code.co_name}` runs in Python, since Dynamo cannot resume it there"
                self._note(reason, start_of(code))
        return outcome

    def _compile(self, convert: Callable[..., Any], frame: Any, *rest: Any) -> Any:
        """It tries two liberties, and tries again without whichever the frame cannot bear."""
        numpy_floats = logs = True
        while True:
            self._frame_code, self._frame_graphs = frame.f_code, []
            vetting = faithful.Vetting(numpy_floats, logs, self._compilations[frame.f_code] > 1)
            self._logs = vetting.logs
            with vetting.applied():
                outcome = convert(frame, *rest)
            guarded = outcome.guarded_code
            if vetting.logs.was_read:
                logs = False
            elif guarded is None:
                return outcome
            elif vetting.saw_numpy_float and yields_floats(guarded.code, self._frame_graphs):
                numpy_floats = False
            else:
                vetting.guard_aliasing(guarded, frame)
                return outcome

    def _has_too_many_frames(self) -> bool:
        return sum(map(is_users, self._compilations)) > self._most_frames

    @property
    def is_shattered(self) -> bool:
        """Whether it needs many frames, or has had to leave one to Python for changing."""
        return self._keeps_recompiling or self._has_too_many_frames()

    def _graph_found(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._logs.was_read:
            raise torch._dynamo.exc.SkipFrame("it is compiled again")
        cause: Any = module.compile_subgraph_reason
        if cause.graph_break:
            frames = [Location(frame.filename, frame.lineno) for frame in cause.user_stack]
            self._note(_explain_break(cause.reason), frames[-1] if frames else None)
        codes = torch._guards.TracingContext.get().traced_code
        try:
            is_whole = self._frame_code is self._entry and not cause.graph_break
            if self._most_frames == 1 and not is_whole:
                raise Refusal("it is not one graph")
            self._frame_graphs.append(module)
            faithful.check_graph(module, codes)
            values = [int(v.node.hint) if isinstance(v, torch.SymInt) else v for v in inputs]
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                return self._backend(module, values, is_whole)
        except Refusal as refusal:
            self._note(refusal.reason, refusal.location or start_of(codes[0]))
            raise torch._dynamo.exc.SkipFrame(refusal.reason) from None


def _own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its limits with a frame's code, and would wrap a callable that is not the
    user's plain function in code that every compiled function shares.
    """
    code = getattr(function, "__code__", None)
    if code is not None and is_users(code):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return call


def _explain_break(reason: str) -> str:
    if reason.startswith("generic_jump") or "Data-dependent" in reason:
        return "a branch on a tensor's value splits the graph: use torch.where, or test less often"
    if "item()" in reason:
        return "`.item()` splits the graph: keep the value as a 0-d tensor"
    return f"the graph is split at: {reason.strip().splitlines()[0]}: move that out of the step"


def scalar_inputs(module: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """The placeholders that hold a Python float, which Dynamo wraps in a 0-d tensor."""
    placeholders = module.graph.find_nodes(op="placeholder")
    return {n for n in placeholders if getattr(n.meta.get("grapharg"), "pass_arg_as_tensor", False)}


def is_number(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), (torch.SymInt, torch.SymFloat, torch.SymBool))


def user_line(node: torch.fx.Node) -> Location | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith((PACKAGE, TORCH))]
    return Location(own[-1][0], int(own[-1][1])) if own else None


def _holds_a_tensor(values: list[Any], depth: int) -> bool:
    """Through the garbage collector's view of the objects, which runs no code of the user's."""
    for _ in range(depth):
        opaque = (type, ModuleType, FunctionType)
        holders = [value for value in values[:_STATE_WIDTH] if not issubclass(type(value), opaque)]
        values = gc.get_referents(*holders)
        if any(issubclass(type(value), torch.Tensor) for value in values):
            return True
    return False


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not getattr(_compiling, "active", False)


def _looking_into_objects() -> contextlib.AbstractContextManager[Any]:
    """Dynamo would pass over a method that reaches all its tensors through `self`."""
    has_tensor = convert_frame.has_tensor_in_frame

    def is_worth_compiling(frame: Any) -> bool:
        return has_tensor(frame) or _holds_a_tensor(list(frame.f_locals.values()), _STATE_DEPTH)

    return mock.patch.object(convert_frame, "has_tensor_in_frame", is_worth_compiling)


@contextlib.contextmanager
def _breaks() -> Iterator[list[tuple[str, Location | None]]]:
    """Collects what Dynamo could not trace, with the line."""
    found: list[tuple[str, Location | None]] = []
    kind = torch._dynamo.exc.Unsupported
    construct = kind.__init__

    def noted(error: Any, message: Any = "", *args: Any, **kwargs: Any) -> None:
        construct(error, message, *args, **kwargs)
        frames = [Location(f.filename, f.lineno or 0) for f in error.real_stack or ()]
        if frames and str(message).strip() and "graph break" not in str(message).splitlines()[0]:
            found.append((_explain_break(str(message)), frames[-1]))

    with mock.patch.object(kind, "__init__", noted):
        yield found


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Only while it compiles for us: a torch.compile of the user's keeps its voice."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "torch":
            for handler in getattr(logger, "handlers", ()):
                handler.addFilter(_is_not_ours)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _compiling.active = True
        try:
            yield
        finally:
            _compiling.active = False
