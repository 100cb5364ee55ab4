"""Functions for the bytecode instructions that have no equivalent in `operator` or `builtins`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

#: Names in `operator`, and their symbols.
ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
INFIX = ARITHMETIC | COMPARISONS


class NULL:
    """No value: an unset variable, a missing key, or the empty slot beside a callable."""


def ignore(*args: Any) -> None:
    pass


def load_global(function: Any, name: str) -> Any:
    for namespace in (function.__globals__, function.__builtins__):
        if name in namespace:
            return namespace[name]
    raise NameError(f"name {name!r} is not defined", name=name)


def cell_contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return NULL


def load_cell(cell: CellType, name: str) -> Any:
    if (value := cell_contents(cell)) is not NULL:
        return value
    raise UnboundLocalError(f"cannot access variable {name!r}, which has no value")


def import_module(name: str, namespace: dict[str, Any], members: Any, level: int) -> Any:
    return __import__(name, namespace, None, members, level)


def import_from(module: Any, name: str) -> Any:
    try:
        return getattr(module, name)
    except AttributeError:
        if (member := sys.modules.get(f"{module.__name__}.{name}")) is not None:
            return member
    raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")


def context_method(manager: Any, name: str) -> Any:
    kind = type(manager)
    if not (hasattr(kind, "__enter__") and hasattr(kind, "__exit__")):
        with manager:  # raises Python's own TypeError
            pass
    method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return method.__get__(manager, kind) if hasattr(type(method), "__get__") else method


def exception_matches(error: BaseException, classes: Any) -> bool:
    return issubclass(type(error), classes)


def raise_exception(error: Any = NULL, cause: Any = NULL) -> None:
    if error is NULL:
        raise
    if cause is NULL:
        raise error
    raise error from cause


def make_function(code: CodeType, namespace: dict[str, Any]) -> FunctionType:
    return FunctionType(code, namespace, closure=tuple(CellType() for _ in code.co_freevars))


def with_part(function: FunctionType, name: str, value: Any) -> FunctionType:
    """Set the defaults, closure or annotations of a function that `make_function` has just made."""
    # `__closure__` is read-only, so make a new function. Only the name is set so far.
    if name == "__closure__":
        qualified = function.__qualname__
        function = FunctionType(function.__code__, function.__globals__, closure=value)
        name, value = "__qualname__", qualified
    setattr(function, name, dict_of(value) if name == "__annotations__" else value)
    return function


def dict_of(keys_and_values: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    for name, value in {**more}.items():
        if name in keywords:
            raise TypeError(f"got multiple values for keyword argument {name!r}")
        keywords[name] = value


def unpack(values: Any, counts: tuple[int, int | None]) -> tuple[Any, ...]:
    """`counts` has the number of targets before a starred one, and after it if there is one."""
    return _unpacker(*counts)(values)


@functools.cache
def _unpacker(before: int, after: int | None) -> Callable[[Any], tuple[Any, ...]]:
    stars = [""] * before + ([] if after is None else ["*"] + [""] * after)
    targets = "".join(f"{star}x{index}, " for index, star in enumerate(stars))
    namespace: dict[str, Any] = {}
    exec(f"def unpack(x):\n [{targets}] = x\n return ({targets.replace('*', '')})", namespace)
    return namespace["unpack"]
