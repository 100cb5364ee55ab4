"""Keep Dynamo to the Python that it runs exactly as CPython does. The rest splits the graph."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import re
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo
from torch._dynamo.guards import GuardBuilder, _get_closure_vars
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import StringFormatVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from autofuse import _torch
from autofuse._capture import allowed, bytecode, raising
from autofuse._capture.allowed import words
from autofuse._capture.logs import Logs
from autofuse._capture.refusal import Location, Refusal
from autofuse._paths import PACKAGE, TORCH

_SETTINGS = {
    # Or it simplifies arithmetic on changing floats, so that `(dt + 1e8) - 1e8` becomes `dt`.
    "do_not_emit_runtime_asserts": True,
    "trace_numpy": False,  # or torch computes in NumPy's place, with other rounding
    "rewrite_assert_with_torch_assert": False,  # or AssertionError becomes RuntimeError
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later is never run
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "record_runtime_overhead": False,  # marks for the profiler, which cost 10 µs a call
    "suppress_errors": False,  # we catch them, to tell the user
    "fail_on_recompile_limit_hit": False,
    "recompile_limit": 64,  # ours applies first
}
#: The parts of the standard library whose functions and classes it may trace.
_LIBRARY = words(
    """
    _abc _functools _operator abc builtins collections contextlib copy dataclasses enum functools
    inspect itertools math numbers operator types typing weakref
    """
)
#: It models other objects of the standard library loosely: `deque`, `Random`, iterators.
_OBJECTS = {
    *(object, bool, int, float, complex, str, bytes),
    *(tuple, list, dict, set, frozenset, slice, range),
    *(property, staticmethod, classmethod, super, collections.OrderedDict, functools.partial),
    *(kind for kind in vars(types).values() if isinstance(kind, type)),
} - {types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType}
_LOOSE_METHODS = {"storage_offset", "move_to_end"}
#: It needs their arguments constant, so with a changing time it would recompile for ever.
_CONSTANT_ONLY = (math.exp, math.expm1, math.log, math.log1p, math.log10, math.erf, math.pow)
#: These are shared only if their modules are, and a network has too many to guard on every call.
_MODULE_TABLE = re.compile(r"\._(modules|parameters|buffers|\w+_hooks)$")
_MEMOISED = type(functools.cache(id))
_IMMUTABLE = (StringFormatVariable, SymNodeVariable)
_INERT_MODULES = ("abc", "collections.abc", "dataclasses", "enum", "numbers", "typing")


def is_users(code: types.CodeType) -> bool:
    return not code.co_filename.startswith((PACKAGE, TORCH))


def start_of(code: types.CodeType) -> Location:
    return Location(code.co_filename, code.co_firstlineno)


class Vetting:
    """Looks at every value that Dynamo takes from outside a frame."""

    def __init__(self, numpy_floats: bool, logs: bool, is_recompiling: bool) -> None:
        """With `numpy_floats`, a `np.float64` is traced as a Python float."""
        self._numpy_floats, self._is_recompiling = numpy_floats, is_recompiling
        self._mutable: dict[int, tuple[type, str]] = {}
        self.saw_numpy_float = False
        self.logs = Logs(logs)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        wrap = VariableBuilder._wrap

        def vetted(builder: Any, value: Any) -> Any:
            if type(value) is np.float64 and self._numpy_floats:
                self.saw_numpy_float, value = True, float(value)
            elif name := _unfaithful(value) or self._needs_constants(value):
                _torch.split_graph(f"the use of {name}")
            if _is_mutable(value) and not _MODULE_TABLE.search(builder.source.name):
                self._mutable.setdefault(id(value), (type(value), builder.source.name))
            if _is_torch_function(value):
                # Torch 2.11 guards it only if it is called, and not if its name is looked up.
                builder.install_guards(GuardBuilder.ID_MATCH)
            return self.logs.wrap(builder, value) or wrap(builder, value)

        config = torch._dynamo.config
        known = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
        vetting = mock.patch.object(VariableBuilder, "_wrap", vetted)
        with config.patch(known), vetting, _formatting_in_order():
            yield

    def _needs_constants(self, value: Any) -> str | None:
        is_suspect = self._is_recompiling and any(value is each for each in _CONSTANT_ONLY)
        return f"`math.{value.__name__}`" if is_suspect else None

    def guard_aliasing(self, guarded: Any, frame: Any) -> None:
        """Dynamo checks that one object stays one, but not that two stay two."""
        scope = {**_get_closure_vars(), "G": frame.f_globals}
        kinds = collections.Counter(kind for kind, _ in self._mutable.values())
        ids = []
        for identity, (kind, source) in self._mutable.items():
            # Some of its sources, such as those within torch, are not expressions.
            with contextlib.suppress(Exception):
                if kinds[kind] > 1 and id(eval(source, scope, {"L": frame.f_locals})) == identity:
                    ids.append(f"id({source})")
        if len(ids) > 1:
            check = eval(f"lambda L: len({{{', '.join(ids)}}}) == {len(ids)}", scope)
            guarded.guard_manager.root.add_lambda_guard(check, ["objects are distinct"], None)


def _formatting_in_order() -> contextlib.AbstractContextManager[Any]:
    """Dynamo puts off formatting to the end of the graph, where an object may hold other values."""
    construct = StringFormatVariable.__init__

    def checked(text: Any, form: str, args: Any, kwargs: Any, **rest: Any) -> None:
        for part in (*args, *kwargs.values()):
            if not (part.is_python_constant() or isinstance(part.realize(), _IMMUTABLE)):
                _torch.split_graph("formatting a tensor or an object")
        construct(text, form, args, kwargs, **rest)

    return mock.patch.object(StringFormatVariable, "__init__", checked)


def _is_torch_function(value: Any) -> bool:
    is_method = type(value) is types.MethodDescriptorType
    return is_method or (allowed.callable_name(value) or "").startswith("torch.")


def _is_mutable(value: Any) -> bool:
    kind = type(value)
    is_plain_object = kind.__module__.partition(".")[0] not in ("builtins", "torch")
    return kind in (list, dict, set) or (is_plain_object and not issubclass(kind, (type, tuple)))


def _unfaithful(value: Any) -> str | None:
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType) and value.__self__ is not None:
        if type(value.__self__) is not types.ModuleType:
            return _unfaithful(value.__self__)
    elif issubclass(kind, (torch.Tensor, types.ModuleType)):
        return None
    if kind is _MEMOISED:  # it would compute the value anew, which is harmless only in torch's
        return None if value.__module__.startswith("torch.") else "an `lru_cache`"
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
    if module.graph.find_nodes(op="get_attr"):
        raise Refusal("Dynamo keeps a tensor of this code inside its graph")
    for code in filter(is_users, codes):
        for name in _LOOSE_METHODS.intersection(code.co_names):
            raise Refusal(f"Dynamo does not model `{name}` exactly", start_of(code))
        if bytecode.catches_exceptions(code) and raising.may_raise(module):
            raise Refusal("an error in a graph would escape its `except`", start_of(code))
