"""Keep Dynamo to the Python that it runs exactly as CPython does. The rest splits the graph."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo
from torch._dynamo.variables.builder import VariableBuilder

from autofuse._capture import bytecode
from autofuse._capture.refusal import Location, Refusal

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = torch.__path__[0] + os.sep

_SETTINGS = {
    # Or it simplifies arithmetic on changing floats, so that `(dt + 1e8) - 1e8` becomes `dt`.
    "do_not_emit_runtime_asserts": True,
    "trace_numpy": False,  # or torch computes in NumPy's place, with other rounding
    "rewrite_assert_with_torch_assert": False,  # or AssertionError becomes RuntimeError
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later is never run
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "suppress_errors": False,  # we catch them, to tell the user
    "fail_on_recompile_limit_hit": False,
    "recompile_limit": 64,  # ours applies first
}
#: The parts of the standard library whose functions and classes it may trace.
_LIBRARY = frozenset(
    """
    _abc _functools _operator abc builtins collections contextlib copy dataclasses enum functools
    inspect itertools math numbers operator types typing weakref
    """.split()  # noqa: SIM905
)
#: It models other objects of the standard library loosely: `deque`, `Random`, iterators.
_OBJECTS = {
    *(
        object,
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        tuple,
        list,
        dict,
        set,
        frozenset,
        slice,
        range,
    ),
    *(property, staticmethod, classmethod, super, collections.OrderedDict, functools.partial),
    *(kind for kind in vars(types).values() if isinstance(kind, type)),
} - {types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType}
_INERT_MODULES = ("abc", "collections.abc", "dataclasses", "enum", "numbers", "typing")


def is_users(code: types.CodeType) -> bool:
    return not code.co_filename.startswith((PACKAGE, TORCH))


def start_of(code: types.CodeType) -> Location:
    return Location(code.co_filename, code.co_firstlineno)


class Vetting:
    """Looks at every value that Dynamo takes from outside a frame."""

    def __init__(self, numpy_floats: bool) -> None:
        """With `numpy_floats`, a `np.float64` is traced as a Python float."""
        self._numpy_floats = numpy_floats
        self.saw_numpy_float = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        wrap = VariableBuilder._wrap

        def vetted(builder: Any, value: Any) -> Any:
            if type(value) is np.float64 and self._numpy_floats:
                self.saw_numpy_float, value = True, float(value)
            elif name := _unfaithful(value):
                reason = f"the use of {name}"
                torch._dynamo.exc.unimplemented(
                    gb_type=reason, context="", explanation="", hints=[]
                )
            return wrap(builder, value)

        config = torch._dynamo.config
        known = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
        with config.patch(known), mock.patch.object(VariableBuilder, "_wrap", vetted):
            yield


def _unfaithful(value: Any) -> str | None:
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType) and value.__self__ is not None:
        if type(value.__self__) is not types.ModuleType:
            return _unfaithful(value.__self__)
    elif issubclass(kind, (torch.Tensor, types.ModuleType)):
        return None
    if issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType)):
        home = str(value.__module__ or "builtins")
        is_loose = value is collections.deque or value is collections.defaultdict
        is_allowed = not _is_foreign(home) or home.partition(".")[0] in _LIBRARY
        return None if is_allowed and not is_loose else f"`{home}.{value.__name__}`"
    for base in kind.__mro__:
        if _is_foreign(base.__module__) and not (
            base in _OBJECTS or base.__module__ in _INERT_MODULES or issubclass(base, BaseException)
        ):
            return f"a `{base.__module__}.{base.__name__}`"
    return None


def _is_foreign(module: str) -> bool:
    top = module.partition(".")[0]
    is_standard = top in sys.stdlib_module_names and top != "__main__"
    return is_standard or top == "numpy" or module.startswith("torch.optim")


def yields_floats(code: types.CodeType, graphs: list[torch.fx.GraphModule]) -> bool:
    """Whether a compiled frame hands floats back to Python, which might have been NumPy's."""

    def holds_float(constant: Any) -> bool:
        return (
            any(map(holds_float, constant)) if type(constant) is tuple else type(constant) is float
        )

    loaded = bytecode.loaded_constants(code)
    targets = (node.target for module in graphs for node in module.graph.nodes)
    return any(map(holds_float, loaded)) or any(target is torch.scalar_tensor for target in targets)


def check_graph(module: torch.fx.GraphModule, codes: list[types.CodeType]) -> None:
    """Refuse a frame, given its graph and all the code that was traced for it."""
    targets = [node.target for node in module.graph.nodes if node.op.startswith("call_")]
    names = [f"{getattr(target, '__module__', '')} {target}" for target in targets]
    if any(isinstance(target, torch._ops.HigherOrderOperator) for target in targets) or any(
        word in name for name in names for word in ("functorch", "forward_ad", "saved_tensors")
    ):
        raise Refusal("custom autograd functions, checkpoints and torch.func run eagerly")
    users = list(filter(is_users, codes))
    for code in users:
        if "storage_offset" in code.co_names:
            raise Refusal("Dynamo does not guard `storage_offset()`", start_of(code))
        if bytecode.catches_exceptions(code):
            raise Refusal("an error in a graph would escape its `except`", start_of(code))
    if len(users) > 1:
        memoised = type(functools.cache(id))
        wrappers = [item for item in gc.get_objects() if type(item) is memoised]
        cached = {getattr(inspect.unwrap(item), "__code__", None) for item in wrappers}
        for code in filter(cached.__contains__, users):
            raise Refusal("Dynamo would bypass `lru_cache`: pass the value in", start_of(code))
