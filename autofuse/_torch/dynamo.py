"""Whether we may use Dynamo, and how to keep the user's own `torch.compile` out of our code."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

#: A version and not a feature: we patch Dynamo's internals to keep it exact, and a patch that
#: applies to an older Dynamo may still miss what that one gets wrong.
_OLDEST_DYNAMO = (2, 11)
_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)

#: True in code that Dynamo is tracing. It knows the function by identity, so we cannot wrap it.
is_dynamo_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", None
) or getattr(torch._utils, "is_compiling", lambda: False)


def why_not_dynamo() -> str | None:
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release >= _OLDEST_DYNAMO:
        return None
    oldest = ".".join(map(str, _OLDEST_DYNAMO))
    return f"fusing parts of it needs torch {oldest} or later, and this is {torch.__version__}"


def split_graph(reason: str) -> NoReturn:
    """While Dynamo traces: leave the current instruction to Python."""
    torch._dynamo.exc.unimplemented(gb_type=reason, context="", explanation="", hints=[])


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
