"""Keep the user's own `torch.compile` from compiling our code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)

#: True in code that Dynamo is tracing. It knows the function by identity, so we cannot wrap it.
is_dynamo_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", None
) or getattr(torch._utils, "is_compiling", lambda: False)


def hide_from_dynamo(function: F) -> F:
    """Dynamo may inline the function, but compiles neither a frame of it nor any frame below."""
    if _frames is None:
        return function
    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
        return function
    set_eval_frame = _frames.set_eval_frame

    def hidden(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        compiler = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(compiler)

    for code in (hidden.__code__, is_dynamo_compiling.__code__):
        _frames.skip_code(code)
    return functools.wraps(function)(hidden)  # type: ignore[return-value]
