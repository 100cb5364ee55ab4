"""The tensors and NumPy arrays that a call's code can get at. No code of the user's is run."""

from __future__ import annotations

import collections
import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

#: Objects that one walk visits, the nearest first.
MAX_OBJECTS = 50_000
#: Of a longer list, such as a detector's log, only both ends are looked at.
_ENDS = 256

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NEVER_FOLLOWED = frozenset(("autofuse", "numpy", "torch", *sys.stdlib_module_names))
_ATOMS = frozenset((str, bytes, int, float, bool, complex, type(None), FrameType, CodeType))


@dataclass
class Reach:
    tensors: list[torch.Tensor] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)


def reach(roots: Iterable[Any]) -> Reach:
    """Code is followed in the user's own files, and in the packages that the roots come from."""
    queue = collections.deque(roots)
    packages = {_package(_home(getattr(root, "__func__", root))) for root in queue}
    found = Reach()
    seen: dict[int, Any] = {}
    while queue and len(seen) < MAX_OBJECTS:
        item = queue.popleft()
        kind = type(item)
        if kind in _ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if issubclass(kind, torch.Tensor):
            found.tensors.append(item)
        elif issubclass(kind, np.ndarray):
            found.arrays.append(item)
        elif kind is FunctionType:
            queue += (item.__closure__, item.__defaults__, item.__kwdefaults__)
            if _is_followed(_home(item), packages):
                queue += named_globals(item.__code__, item.__globals__)
        elif issubclass(kind, type):
            if _is_followed(_home(item), packages):
                queue += (*vars(item).values(), *item.__bases__)
        elif kind is list and len(item) > 2 * _ENDS:
            queue += (*item[:_ENDS], *item[-_ENDS:])
        elif not issubclass(kind, ModuleType):
            queue += gc.get_referents(item)
    return found


def named_globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """With the members of modules that it may mean, as in `config.speed`."""
    names = set(_names(code))
    for name in sorted(names & namespace.keys()):
        value = namespace[name]
        if type(value) is not ModuleType:
            yield value
        elif _package(value.__name__) not in _NEVER_FOLLOWED:
            yield from (vars(value)[member] for member in sorted(names & vars(value).keys()))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _home(item: Any) -> str:
    if type(item) is FunctionType:
        return str(item.__globals__.get("__name__"))
    return str((item if issubclass(type(item), type) else type(item)).__module__)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_followed(module: str, packages: set[str]) -> bool:
    if _package(module) in _NEVER_FOLLOWED:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return _package(module) in packages or not file.startswith(_INSTALLED)
