"""Trace a torch function whose argument is an object with a `__torch_function__` method."""

from __future__ import annotations

from types import FunctionType
from typing import Any, NamedTuple

from autofuse._capture import advice, library, objects
from autofuse._capture.proxies import ObjectProxy, Symbol, mapped
from autofuse._capture.refusal import Split
from autofuse._capture.state import TracerState


class _Redirect(NamedTuple):
    """The arguments with which torch would call an object's `__torch_function__`."""

    function: Any
    args: Any
    kwargs: Any


class Overriding:
    """Passed to torch in place of an object with a `__torch_function__`, to obtain a _Redirect."""

    def __init__(self, proxy: Any) -> None:
        self.proxy = proxy

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _Redirect(function, tuple(args), kwargs or {})


def call_override(
    state: TracerState,
    function: Any,
    args: Any,
    kwargs: Any,
    overriding: list[ObjectProxy],
    to_proxy: Any,
) -> Any:
    """Trace the `__torch_function__` of an argument, called as torch would call it."""
    first = overriding[0]
    hidden = mapped(lambda v: Overriding(v) if type(v) is Symbol else v, (args, kwargs))
    try:
        redirect = function(*hidden[0], **hidden[1])
    except Exception:
        redirect = None
    if type(redirect) is not _Redirect or not library.kind_of(redirect.function):
        cause = f"it passes a {first.kind.__name__} to `{function.__name__}`"
        raise Split(cause, advice.PLAIN_ARGUMENTS)
    if any(each.cls is not first.cls for each in overriding):
        raise Split("it mixes classes that have a `__torch_function__`", advice.PLAIN_ARGUMENTS)
    args, kwargs = mapped(to_proxy, (redirect.args, redirect.kwargs))
    method = objects.special_method(state, first, "__torch_function__")
    result = state.call(method, redirect.function, (first.cls,), args, *[kwargs] * bool(kwargs))
    is_operator = function.__name__[:2] == "__" and not isinstance(function, FunctionType)
    if result is NotImplemented and not is_operator:
        cause = f"`{first.kind.__name__}.__torch_function__` returns NotImplemented"
        raise Split(cause, advice.PLAIN_ARGUMENTS)
    return result
