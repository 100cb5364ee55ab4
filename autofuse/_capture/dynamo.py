"""Dynamo, set up to change nothing but speed. Every private API of Dynamo's is wrapped here."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import logging
import os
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

from autofuse._capture import bytecode
from autofuse._capture.refusal import Location, Refusal
from autofuse._errors import summarise
from autofuse._options import strict

#: Compilations of one frame, and those of them that one and the same guard may cause.
MAX_COMPILATIONS = 8
MAX_FAILURES_OF_A_GUARD = 3

_FAITHFUL = {
    # Or it simplifies arithmetic on changing floats, so that `(dt + 1e8) - 1e8` becomes `dt`.
    "do_not_emit_runtime_asserts": True,
    "trace_numpy": False,  # or torch computes in NumPy's place, with other rounding
    "rewrite_assert_with_torch_assert": False,  # or AssertionError becomes RuntimeError
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later is never run
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "suppress_errors": False,  # we catch them, to tell the user
    "fail_on_recompile_limit_hit": False,
    "recompile_limit": 64,  # ours, above, applies first
}
# Their outcome depends on data, so an `except` around them is likely to matter.
_MAY_RAISE = re.compile(r"linalg|cholesky|inverse|solve|multinomial|index|gather|scatter|_assert")
_NOT_THE_USERS = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_STATE_DEPTH, _STATE_WIDTH = 6, 1000
_NUMBER = re.compile(r"(?<![\w\[])-?\d[\d.]*(e-?\d+)?")
_compiling = threading.local()

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]


class Tracer:
    """Runs a function under Dynamo, and hands each graph that is safe to the backend."""

    def __init__(self, function: Callable[..., Any], backend: Backend) -> None:
        #: What kept parts of the function in Python, in the order in which it was met.
        self.obstacles: dict[str, None] = {}
        self._backend = backend
        self._compilations: Counter[CodeType] = Counter()
        self._failures: Counter[tuple[CodeType, str]] = Counter()
        options: dict[str, Any] = {"guard_fail_fn": self._guard_failed}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            options["isolate_recompiles"] = True
        context: Any = torch._dynamo.optimize(self._graph_found, **options)
        if hasattr(context, "callback"):  # unless the user has switched Dynamo off
            kind, tracer = type(context.callback), self

            def convert(callback: Any, frame: Any, *rest: Any) -> Any:
                return tracer._convert(functools.partial(kind.__call__, callback), frame, *rest)

            context.callback.__class__ = type(kind.__name__, (kind,), {"__call__": convert})
        self.run: Callable[..., Any] = context(_own_frame(function))

    def _note(self, reason: str, location: Location | None) -> None:
        self.obstacles[str(Refusal(reason, location))] = None

    def _guard_failed(self, failure: Any) -> None:
        guard = failure.reason.strip().splitlines()[0].partition(": ")[2].partition("  #")[0]
        self._failures[failure.orig_code, re.sub(_NUMBER, "...", guard.strip())] += 1

    def _convert(self, convert: Callable[..., Any], frame: Any, *rest: Any) -> Any:
        code = frame.f_code
        # Each compilation reports a failure for every version that there already is.
        too_often = MAX_FAILURES_OF_A_GUARD * (MAX_FAILURES_OF_A_GUARD - 1) // 2
        guards = [g for (c, g), count in self._failures.most_common() if c is code and count]
        if guards and (
            self._failures[code, guards[0]] >= too_often
            or self._compilations[code] >= MAX_COMPILATIONS
        ):
            reason = f"the code here keeps recompiling, since `{guards[0]}` keeps failing"
            self._note(f"{reason}: keep that value out of the step", _start_of(code))
            # What it calls may still be compiled.
            keep_running = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT)
            return ConvertFrameReturn(frame_exec_strategy=keep_running)
        self._compilations[code] += 1
        with _faithful_and_quiet():
            try:
                outcome = convert(frame, *rest)
            except Exception as error:
                if isinstance(error, torch._dynamo.exc.BackendCompilerFailed) and strict():
                    raise
                self._note(f"Dynamo failed with {summarise(error)}", _start_of(code))
                return ConvertFrameReturn()
        if re.search("compilation", getattr(outcome, "skip_reason", None) or "") and _is_users(
            code
        ):
            reason = f"`{code.co_name}` runs in Python, since Dynamo cannot resume it after a split"
            self._note(reason, _start_of(code))
        return outcome

    def _graph_found(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        cause: Any = module.compile_subgraph_reason
        if cause.graph_break:
            frames = [Location(frame.filename, frame.lineno) for frame in cause.user_stack]
            self._note(_explain_break(cause.reason), frames[-1] if frames else None)
        codes = torch._guards.TracingContext.get().traced_code
        try:
            _check_is_faithful(module, codes)
            values = [int(v.node.hint) if isinstance(v, torch.SymInt) else v for v in inputs]
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                return self._backend(module, values)
        except Refusal as refusal:
            self._note(refusal.reason, refusal.location or _start_of(codes[0]))
            raise torch._dynamo.exc.SkipFrame(refusal.reason) from None


def _own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its limits with a frame's code, and would wrap a callable that is not the
    user's plain function in code that every compiled function shares.
    """
    code = getattr(function, "__code__", None)
    if code is not None and _is_users(code):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return call


def _is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_NOT_THE_USERS)


def _start_of(code: CodeType) -> Location:
    return Location(code.co_filename, code.co_firstlineno)


def _explain_break(reason: str) -> str:
    if reason.startswith("generic_jump") or "Data-dependent" in reason:
        return "a branch on a tensor's value splits the graph: use torch.where, or test less often"
    if "item()" in reason:
        return "`.item()` splits the graph: keep the value as a 0-d tensor"
    return f"the graph is split at: {reason.strip().splitlines()[0]}: move that out of the step"


def _check_is_faithful(module: torch.fx.GraphModule, codes: list[CodeType]) -> None:
    """Refuse what Dynamo is known to run differently from Python."""
    targets = [node.target for node in module.graph.nodes if node.op.startswith("call_")]
    names = [f"{getattr(target, '__module__', '')} {target}" for target in targets]
    if any(isinstance(target, torch._ops.HigherOrderOperator) for target in targets) or any(
        word in name for name in names for word in ("functorch", "forward_ad", "saved_tensors")
    ):
        raise Refusal("custom autograd functions, checkpoints and torch.func run eagerly")
    users = list(filter(_is_users, codes))
    may_raise = any(map(_MAY_RAISE.search, names))
    for code in users:
        if "storage_offset" in code.co_names:
            raise Refusal("Dynamo does not guard `storage_offset()`", _start_of(code))
        if may_raise and bytecode.catches_exceptions(code):
            raise Refusal("an error in a graph would escape its `except`", _start_of(code))
    if len(users) > 1:
        memoised = type(functools.cache(id))
        wrappers = [item for item in gc.get_objects() if type(item) is memoised]
        cached = {getattr(inspect.unwrap(item), "__code__", None) for item in wrappers}
        for code in filter(cached.__contains__, users):
            raise Refusal("Dynamo would bypass `lru_cache`: pass the value in", _start_of(code))


def is_cut_short(module: Any) -> bool:
    return module.compile_subgraph_reason.graph_break


def scalar_inputs(module: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """The placeholders that hold a Python float, which Dynamo wraps in a 0-d tensor."""
    placeholders = module.graph.find_nodes(op="placeholder")
    return {n for n in placeholders if getattr(n.meta.get("grapharg"), "pass_arg_as_tensor", False)}


def is_number(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), (torch.SymInt, torch.SymFloat, torch.SymBool))


def user_line(node: torch.fx.Node) -> Location | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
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


@contextlib.contextmanager
def _faithful_and_quiet() -> Iterator[None]:
    """Only while it compiles for us: a torch.compile of the user's keeps their settings."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "torch":
            for handler in getattr(logger, "handlers", ()):
                handler.addFilter(_is_not_ours)
    known = {
        name: value for name, value in _FAITHFUL.items() if hasattr(torch._dynamo.config, name)
    }
    has_tensor = convert_frame.has_tensor_in_frame

    def is_worth_compiling(frame: Any) -> bool:
        # Dynamo passes over a method that reaches all its tensors through `self`.
        return has_tensor(frame) or _holds_a_tensor(list(frame.f_locals.values()), _STATE_DEPTH)

    with (
        torch._dynamo.config.patch(known),
        mock.patch.object(convert_frame, "has_tensor_in_frame", is_worth_compiling),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        _compiling.active = True
        try:
            yield
        finally:
            _compiling.active = False
