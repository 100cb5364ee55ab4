"""Notice the code that could see a tensor's memory, or change torch's state, behind our back.

A function mode sees torch's operators only. A profile hook sees every other call.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import enum
import functools
import gc
import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, Protocol

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture.allowed import words
from autofuse._deferral.functions import FUNCTIONS
from autofuse._paths import OURS, TORCH

_MAX_ENTRIES = 1 << 14

#: Their built-in functions reach a tensor only through its Python methods.
_MODULES = words(
    """
    _abc _bisect _collections _functools _heapq _operator builtins cmath itertools math numpy
    """
)
_TYPES = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice, type),
    *(collections.deque, type(type.__dict__), random.Random, re.Pattern, re.Match),
    *(np.ndarray, np.generic, np.ufunc),
)
_TORCH_NAMES = words(
    """
    _get_deterministic_algorithms _get_tracing_state _has_torch_function _has_torch_function_unary
    _has_torch_function_variadic _is_torch_function_enabled _is_torch_function_mode_enabled
    _log_api_usage_once _pop_torch_function_stack _push_on_torch_function_stack
    """
)
_FUNCTIONS = {*FUNCTIONS, *(getattr(torch._C, name, None) for name in _TORCH_NAMES)}
_FUNCTIONS.add(torch.from_numpy)
_TENSOR_METHODS = frozenset(function.name for function in FUNCTIONS.values())


class _Entry(enum.Enum):
    """What follows from entering a Python function."""

    PING = enum.auto()
    #: It changes which device a tensor is made on.
    SPLITS = enum.auto()
    #: It runs what the user has compiled, and would compile our code too.
    COMPILED = enum.auto()
    #: It hides operators from function modes, or belongs to a compiler.
    ENDS = enum.auto()


class Listener(Protocol):
    #: True while the code that runs is the listener's own, or has nothing waiting around it.
    is_busy: bool
    #: The calls of Python functions that the hook has slowed down.
    python_calls: int

    def flush(self, cause: str) -> None: ...

    def give_up(self, cause: str) -> None: ...

    def step_aside(self, frame: FrameType) -> None: ...


def pause_and_resume() -> tuple[Callable[[], Any], Callable[[], Any]]:
    """For this thread. Our own code runs twice as fast while Python sends no events."""
    api = ctypes.pythonapi
    if not hasattr(api, "PyThreadState_EnterTracing"):  # before Python 3.11
        return bool, bool
    state = ctypes.c_void_p(_thread_state())
    pause, resume = api.PyThreadState_EnterTracing, api.PyThreadState_LeaveTracing
    return functools.partial(pause, state), functools.partial(resume, state)


_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))


def install(hook: Callable[..., None]) -> bool:
    """False where the hook would get no events, as at a debugger's prompt."""
    sys.setprofile(hook)
    heard: list[None] = []
    _ping(heard)
    return bool(heard)


def _ping(heard: list[None]) -> None:
    """The hook answers by adding to the list."""


def hook(listener: Listener) -> Callable[..., None]:
    #: The frame that has called unknown C code. Until that returns, nothing waits.
    caller: FrameType | None = None

    def on_event(frame: FrameType, event: str, callee: Any) -> None:
        nonlocal caller
        if listener.is_busy:
            if frame is caller and event in ("c_return", "c_exception"):
                caller, listener.is_busy = None, False
        elif event == "c_call":
            if not (callee in _FUNCTIONS or _is_harmless(callee, frame)):
                listener.flush(f"`{callee.__name__}` may need the values")
                caller, listener.is_busy = frame, True
        elif event == "call":
            listener.python_calls += 1
            code = frame.f_code
            entry, _ = _entries.get(id(code)) or _remember(code)
            if entry is None:
                pass
            elif entry is _Entry.PING:
                frame.f_locals["heard"].append(None)
            elif entry is _Entry.SPLITS:
                listener.flush("the default device changes")
            elif entry is _Entry.COMPILED:
                listener.step_aside(frame)
            else:
                listener.give_up(f"`{code.co_name}` is compiled, or hides its operators")

    return on_event


def until_return(frame: FrameType, resume: Callable[[], None]) -> Callable[..., None]:
    """A hook that only waits for the frame to end."""

    def on_event(current: FrameType, event: str, _: Any) -> None:
        if current is frame and event == "return":
            resume()

    return _torch.hide_from_dynamo(on_event)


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
        is_harmless = is_harmless or str(kind.__module__).partition(".")[0] == "numpy"
    file = frame.f_code.co_filename
    # `cached_property` takes a lock, which hands no tensor to another thread.
    is_property = file == functools.__file__ and frame.f_code.co_name == "__get__"
    if is_harmless or file.startswith(OURS) or (is_property and callee.__name__ == "__exit__"):
        return True
    # The garbage collector's watchers run at any moment, so no two calls would be cut alike.
    return any(getattr(watcher, "__code__", None) is frame.f_code for watcher in gc.callbacks)


#: By identity, since hashing code is slow. Each holds its code, so that no identity is reused.
_entries: dict[int, tuple[_Entry | None, CodeType]] = {}


def _remember(code: CodeType) -> tuple[_Entry | None, CodeType]:
    if len(_entries) >= _MAX_ENTRIES:
        _entries.clear()
    return _entries.setdefault(id(code), (_judge(code), code))


def _judge(code: CodeType) -> _Entry | None:
    file = code.co_filename
    if file.startswith(OURS):
        return _Entry.PING if code is _ping.__code__ else None
    if file.startswith(TORCH + "_dynamo") and code.co_name == "compile_wrapper":
        return _Entry.COMPILED
    hides = any(
        name in ("DisableTorchFunction", "disable_torch_function") for name in code.co_names
    )
    if hides or file.startswith((TORCH + "_dynamo", TORCH + "_inductor")):
        return _Entry.ENDS
    if file == f"{TORCH}utils{os.sep}_device.py" and code.co_name in ("__enter__", "__exit__"):
        return _Entry.SPLITS
    return None


_scripts_lock = threading.Lock()
_scripts_watchers = 0
_SCRIPT_CALLS = {
    kind: vars(kind)["__call__"]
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
            for kind, original in () if _scripts_watchers else _SCRIPT_CALLS.items():
                kind.__call__ = original


def _visible(call: Callable[..., Any]) -> Callable[..., Any]:
    def torchscript(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    # Under another name, since the hook passes over the calls that this package makes.
    torchscript.__code__ = torchscript.__code__.replace(co_filename=TORCH + "jit")
    return torchscript


_VISIBLE_CALLS = {kind: _visible(call.__get__(None, kind)) for kind, call in _SCRIPT_CALLS.items()}
