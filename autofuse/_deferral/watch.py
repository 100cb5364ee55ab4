"""Notice the code that could see a tensor's memory, or change torch's state, behind our back.

A function mode sees torch's operators only. A profile hook sees every other call.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import os
import random
import re
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, Protocol

import numpy as np
import torch

from autofuse._deferral.functions import FUNCTIONS

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = torch.__path__[0] + os.sep
OURS = (_PACKAGE, "<autofuse>")

#: Their built-in functions reach a tensor only through its Python methods.
_MODULES = frozenset(
    """
    _abc _bisect _collections _functools _heapq _operator builtins cmath itertools math numpy
    """.split()  # noqa: SIM905
)
_TYPES = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice, type),
    *(collections.deque, type(type.__dict__), random.Random, re.Pattern, re.Match),
    *(np.ndarray, np.generic, np.ufunc),
)
_TORCH_NAMES = frozenset(
    """
    _get_deterministic_algorithms _get_tracing_state _has_torch_function _has_torch_function_unary
    _has_torch_function_variadic _is_torch_function_enabled _is_torch_function_mode_enabled
    _log_api_usage_once _pop_torch_function_stack _push_on_torch_function_stack
    """.split()  # noqa: SIM905
)
_FUNCTIONS = {*FUNCTIONS, *(getattr(torch._C, name, None) for name in _TORCH_NAMES)}
_TENSOR_METHODS = frozenset(function.name for function in FUNCTIONS.values())


class _Entry(enum.Enum):
    HARMLESS = enum.auto()
    #: It changes which device a tensor is made on.
    SPLITS = enum.auto()
    #: It hides operators from function modes, or would compile ours.
    ENDS = enum.auto()


class Listener(Protocol):
    #: True while the code that runs is the listener's own, or has nothing waiting around it.
    is_busy: bool

    def flush(self, cause: str, frame: FrameType | None) -> None: ...

    def give_up(self, cause: str, frame: FrameType | None) -> None: ...


def hook(listener: Listener, entries: dict[CodeType, Any]) -> Callable[..., None]:
    """For `sys.setprofile`. `entries` remembers the verdicts on Python code between calls."""
    #: The frame that has called unknown C code. Until that returns, nothing waits.
    caller: FrameType | None = None

    def on_event(frame: FrameType, event: str, callee: Any) -> None:
        nonlocal caller
        if listener.is_busy:
            if frame is caller and event in ("c_return", "c_exception"):
                caller, listener.is_busy = None, False
        elif event == "c_call":
            if not (callee in _FUNCTIONS or _is_harmless(callee, frame)):
                listener.flush(f"`{callee.__name__}` may need the values", frame)
                caller, listener.is_busy = frame, True
        elif event == "call":
            code = frame.f_code
            if code not in entries:
                entries[code] = _judge(code)
            if entries[code] is _Entry.SPLITS:
                listener.flush("the default device changes", frame)
            elif entries[code] is _Entry.ENDS:
                listener.give_up(f"`{code.co_name}` is compiled, or hides its operators", frame)

    return on_event


def _is_harmless(callee: Any, frame: FrameType) -> bool:
    owner = callee.__self__
    kind = type(owner)
    if kind is ModuleType:
        is_harmless = owner.__name__.partition(".")[0] in _MODULES
    elif issubclass(kind, torch.Tensor):
        is_harmless = callee.__name__ in _TENSOR_METHODS
    elif issubclass(kind, type):  # such as `tuple.__new__`, or `apply` of an autograd Function
        is_harmless = owner in (object, *_TYPES)
    else:
        is_harmless = issubclass(kind, _TYPES) or callee.__qualname__.startswith("object.")
    return is_harmless or frame.f_code.co_filename.startswith(OURS)


def _judge(code: CodeType) -> _Entry:
    file = code.co_filename
    if file.startswith(OURS):
        return _Entry.HARMLESS
    hides = any(
        name in ("DisableTorchFunction", "disable_torch_function") for name in code.co_names
    )
    if hides or file.startswith((TORCH + "_dynamo", TORCH + "_inductor")):
        return _Entry.ENDS
    if file == f"{TORCH}utils{os.sep}_device.py" and code.co_name in ("__enter__", "__exit__"):
        return _Entry.SPLITS
    return _Entry.HARMLESS


_scripts_lock = threading.Lock()
_scripts_watchers = 0
_SCRIPT_CALLS = {
    kind: (vars(kind)["__call__"], kind.__call__)
    for kind in (getattr(torch._C, name, None) for name in ("ScriptFunction", "ScriptMethod"))
    if kind is not None
}


@contextlib.contextmanager
def scripts_visible() -> Iterator[None]:
    """TorchScript ignores function modes, and calling an object in C gives the hook no event."""
    global _scripts_watchers
    with _scripts_lock:
        _scripts_watchers += 1
        for kind, visible in _VISIBLE_CALLS.items():
            kind.__call__ = visible
    try:
        yield
    finally:
        with _scripts_lock:
            _scripts_watchers -= 1
            for kind, (original, _) in () if _scripts_watchers else _SCRIPT_CALLS.items():
                kind.__call__ = original


def _visible(call: Callable[..., Any]) -> Callable[..., Any]:
    def torchscript(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    # Under another name, since the hook passes over the calls that this package makes.
    torchscript.__code__ = torchscript.__code__.replace(co_filename=TORCH + "jit")
    return torchscript


_VISIBLE_CALLS = {kind: _visible(call) for kind, (_, call) in _SCRIPT_CALLS.items()}
