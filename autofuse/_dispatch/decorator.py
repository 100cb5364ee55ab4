"""`@autofuse`, and the callable that it returns."""

from __future__ import annotations

import abc
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch

from autofuse import _torch
from autofuse._capture.codegen import MISS
from autofuse._capture.proxies import InlinedWrapper
from autofuse._dispatch.dispatcher import Dispatcher
from autofuse._options import DEFAULT_BUDGET, Options
from autofuse._report import Report
from autofuse._torch import is_dynamo_compiling

P = ParamSpec("P")
R = TypeVar("R")


class Fused(InlinedWrapper, Generic[P, R]):
    """A function that runs as the fastest fuser that gives eager's results."""

    __wrapped__: Callable[P, R]
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._autofuse_options = options
        self._dispatcher = Dispatcher(function, options)

    @_torch.hide_from_dynamo
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():  # torch.compile traces the plain function
            return self.__wrapped__(*args, **kwargs)
        return self._dispatcher.call(args, kwargs)

    def report(self, *, wait: bool = True) -> Report:
        """What serves calls like the latest, and how every candidate did.

        It first finishes their race, within the budget. With `wait=False` it does not.
        """
        return self._dispatcher.report(wait)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Fused[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Fused[..., R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"autofuse({self.__wrapped__!r})"

    def __reduce__(self) -> Any:
        # Like a function, it is pickled by name. But cloudpickle sends a script's functions by
        # value, because the receiver cannot import them, and it says so only by being the caller.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        by_value = self.__module__ == "__main__" and ("cloudpickle" in caller or "dill" in caller)
        if not by_value and self._is_importable():
            return self.__qualname__
        options = dataclasses.asdict(self._autofuse_options)
        return functools.partial(autofuse, **options), (self.__wrapped__,)

    def _is_importable(self) -> bool:
        try:
            return operator.attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self
        except (AttributeError, KeyError):
            return False


class _Forward(Fused[..., Any]):
    """A fused `forward`. It runs on the original module, so `type(self)` is the user's class."""

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        super().__init__(type(module).forward, options)
        self._module = module

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        module = self._module
        if vars(instance) is not vars(module):  # a shallow copy, as DataParallel makes
            module = object.__new__(type(module))
            object.__setattr__(module, "__dict__", vars(instance))
        return MethodType(self, module)


def _fused_module(module: torch.nn.Module, options: Options) -> torch.nn.Module:
    """A module that shares all its state with this one, and whose `forward` is fused."""
    forward = _Forward(module, options)
    rebuild = functools.partial(autofuse, **dataclasses.asdict(options))
    members = {
        "forward": forward,
        "report": staticmethod(forward.report),
        "__wrapped__": property(lambda _: module),
        "__reduce_ex__": lambda *_: (rebuild, (module,)),
        "__module__": type(module).__module__,
        "__doc__": module.__doc__,
    }
    if hasattr(module, "report"):  # the module's own; ours is still `module.forward.report`
        del members["report"]
    twin: Any = object.__new__(type(type(module).__name__, (type(module),), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _has_plain_forward(module: torch.nn.Module) -> bool:
    """False for scripted, compiled and other modules that are more than a class and its state."""
    forward = inspect.getattr_static(module, "forward")
    is_method = isinstance(forward, FunctionType) and "forward" not in vars(module)
    watches_subclasses = any(
        "__init_subclass__" in vars(base) for base in type(module).__mro__[:-1]
    )
    return is_method and not watches_subclasses and type(type(module)) in (type, abc.ABCMeta)


@overload
def autofuse(
    function: Callable[P, R],
    /,
    *,
    candidates: Iterable[str] | None = None,
    tolerance: float | None = None,
    lossy: bool = False,
    budget: float = DEFAULT_BUDGET,
) -> Fused[P, R]: ...
@overload
def autofuse(
    *,
    candidates: Iterable[str] | None = None,
    tolerance: float | None = None,
    lossy: bool = False,
    budget: float = DEFAULT_BUDGET,
) -> Callable[[Callable[P, R]], Fused[P, R]]: ...
def autofuse(
    function: Any = MISS,
    /,
    *,
    candidates: Iterable[str] | None = None,
    tolerance: float | None = None,
    lossy: bool = False,
    budget: float = DEFAULT_BUDGET,
    **unknown: Any,
) -> Any:
    """Run a PyTorch function through the fastest fuser that gives eager's results.

    The first call with each shape, dtype and device builds one kernel. The other fusers are raced
    as the function earns it, and the winner is cached on disk. `function.report()` finishes the
    race at once, and says what happened.

    Args:
        candidates: The fusers to race. By default, all that apply. Eager always runs.
        tolerance: The allowed deviation from eager, relative to each result's largest magnitude.
            By default, the function's own rounding error.
        lossy: Allow rewrites that change more than rounding. It needs a tolerance.
        budget: Seconds of tuning for one call signature.
    """
    options = Options.parse(candidates, tolerance, lossy, budget, unknown)

    def decorate(function: Any) -> Any:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise TypeError(
                f"autofuse: expected a function, not {function!r}. Options go by keyword, "
                "as in @autofuse(candidates=[...])"
            )
        if isinstance(function, torch.nn.Module):
            module: Any = function
            if isinstance(vars(type(module)).get("forward"), Fused):
                module = getattr(module, "__wrapped__", module)
            if _has_plain_forward(module):
                return _fused_module(module, options)
        return Fused(function.__wrapped__ if isinstance(function, Fused) else function, options)

    return decorate if function is MISS else decorate(function)
