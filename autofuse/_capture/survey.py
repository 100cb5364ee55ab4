"""Walk everything that a call can read: its arguments, and what its code takes from outside.

One walk gives three things that must agree: the guard that recognises the same situation again,
its description for the cache key, and a way to rebuild the call around stand-ins for tracing.
"""

from __future__ import annotations

import builtins
import functools
import json
from collections import Counter
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from autofuse._capture import allowed, bytecode
from autofuse._capture.ready import Ready
from autofuse._capture.rebuild import Builder, ModuleView, StandIns
from autofuse._capture.refusal import Location, Refusal
from autofuse._capture.scalars import REAL_TYPES
from autofuse._graph import codec
from autofuse._graph.source import Source, tuple_of

#: Values of any kind that one call may read. Each is checked again on every call.
MAX_VALUES = 4096
MAX_DEPTH = 64
#: What a guard returns when it does not hold.
MISS = object()

_CONSTANT_TYPES = (type(None), type(Ellipsis), bool, str, *codec.TORCH_ENUMERATIONS)


class Transparent:
    """A wrapper that computes exactly what its `__wrapped__` does, so capture looks through it."""

    __wrapped__: Callable[..., Any]


class Found:
    """Values of one kind, each with its variable in the guard and its name for the user."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.variables: list[str] = []
        self.labels: list[str] = []

    def add(self, value: Any, variable: str, label: str) -> int:
        self.values.append(value)
        self.variables.append(variable)
        self.labels.append(label)
        return len(self.values) - 1


class Survey:
    """After a Refusal, `guard` holds the checks up to its cause, so it still recognises it."""

    def __init__(self) -> None:
        #: Statements over `args` and `kwargs`. They check all but tensors' metadata and numbers.
        self.guard = Source()
        self.miss = self.guard.name(MISS)
        self.description: list[Any] = []
        self.tensors = Found()
        self.numbers = Found()
        #: Lists, dicts and classes, which a call may hand back as themselves.
        self.objects = Found()
        #: Devices that the code names, and whether it may look at a GPU's index.
        self.devices: list[torch.device | str] = []
        self.reads_index = False
        #: Numbers that are known to change, and a Graph that needs no tracing.
        self.changing: set[int] = set()
        self.ready: Ready | None = None
        self._attributes: dict[str, Location] = {}
        self._fields: set[str] = set()
        self._seen: dict[int, tuple[str, Builder, int]] = {}
        self._members: dict[tuple[int, str], Builder] = {}
        self._callables: list[tuple[Any, str]] = []
        self._tuples: list[tuple[Any, str]] = []
        self._tests_identity = False
        self._guard_lengths: dict[int, int] = {}
        self._depth = 0

    def walk(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        build_function = self._visit(function, self.guard.name(function), "the function")
        code = getattr(function, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        labels = [names[i] if i < len(names) else f"args[{i}]" for i in range(len(args))]
        outside = len(self.numbers.values)
        build_args = self._items(args, "args", labels)
        build_kwargs = self._entries(kwargs, "kwargs", str)
        self.numbers_among_arguments = set(range(outside, len(self.numbers.values)))
        for name, location in self._attributes.items():
            if not allowed.is_attribute(name) and name not in self._fields:
                raise Refusal(f"it uses the attribute `.{name}`", location)
        self.reads_index = "index" in self._attributes
        if "cuda" in self._attributes:
            self.devices.append("cuda")
        self._guard_identities()
        #: Gives the function, its arguments and its keywords, made of the stand-ins.
        self.rebuild: Builder = lambda s: (build_function(s), build_args(s), build_kwargs(s))

    def _guard_identities(self) -> None:
        """Which objects are the same one, where the code could tell."""
        codes = Counter(getattr(value, "__code__", None) for value, _ in self._callables)
        named = [
            *zip(self.objects.values, self.objects.variables, strict=True),
            *(pair for pair in self._callables if codes[getattr(pair[0], "__code__", None)] > 1),
            *(self._tuples if self._tests_identity else ()),
        ]
        first: dict[int, str] = {}
        for value, variable in named:
            if first.setdefault(id(value), variable) != variable:
                self.require(f"{variable} is {first[id(value)]}")
        self.description.append([list(first).index(id(value)) for value, _ in named])
        if len(first) > 1:
            identities = ", ".join(f"id({variable})" for variable in first.values())
            self.require(f"len({{{identities}}}) == {len(first)}")

    def forget_contents(self, index: int) -> None:
        """Cut the guard short at a list or dict, so that it holds whatever that contains."""
        del self.guard.lines[self._guard_lengths[index] :]

    @property
    def differentiable(self) -> list[int]:
        """The tensors that need gradients."""
        needs = [i for i, tensor in enumerate(self.tensors.values) if tensor.requires_grad]
        return needs if torch.is_grad_enabled() else []

    def require(self, condition: str) -> None:
        self.guard.lines.append(f"if not ({condition}): return {self.miss}")

    def _require_same(self, expression: str, value: Any) -> None:
        self.require(f"{expression} is {self.guard.name(value)}")

    def _visit(self, value: Any, expression: str, label: str) -> Builder:
        variable = self.guard.assign(expression)
        if id(value) in self._seen:
            first, builder, position = self._seen[id(value)]
            self.require(f"{variable} is {first}")
            self.description.append(["same as", position])
            return builder
        if len(self.description) > MAX_VALUES or self._depth > MAX_DEPTH:
            raise Refusal(f"it reads over {MAX_VALUES} values, or nests over {MAX_DEPTH} deep")
        self._depth += 1
        builder = self._visit_new(value, variable, label)
        self._depth -= 1
        return builder

    def _visit_new(self, value: Any, variable: str, label: str) -> Builder:
        kind = type(value)
        if value is None or kind is bool or kind in codec.TORCH_ENUMERATIONS:
            self._require_same(variable, value)
            return self._constant(value)
        if name := allowed.callable_name(value):
            self._require_same(variable, value)
            return self._library_callable(name, value)
        if kind is not torch.Tensor:  # the guard on tensors' metadata covers their type
            self._require_same(f"type({variable})", kind)
        self.description.append(kind.__name__)
        if kind in (torch.Tensor, torch.nn.Parameter):
            index = self.tensors.add(value, variable, label)
            return self._remember(value, variable, lambda s: s.tensors[index])
        if kind in REAL_TYPES or kind is complex:
            index = self.numbers.add(value, variable, label)
            return lambda s: s.numbers[index]
        if kind in _CONSTANT_TYPES or kind is torch.device:
            self.require(f"{variable} == {self.guard.name(value)}")
            return self._constant(value)
        if kind in (slice, range):  # equal ones can differ, as range(0) and range(1, 1) do
            return self._printable(value, variable, label)
        if kind in (tuple, list, torch.Size, dict) or allowed.is_plain_namedtuple(kind):
            return self._container(value, variable, label)
        if allowed.is_plain_namedtuple(value):
            self._require_same(variable, value)
            self._namedtuple_class(value)
            return lambda s: value
        if kind is FunctionType:
            return self._function(value, variable)
        if kind is functools.partial:
            parts = [
                self._visit(getattr(value, part), f"{variable}.{part}", f"{label}.{part}")
                for part in ("func", "args", "keywords")
            ]
            self._callables.append((value, variable))

            def build(s: StandIns) -> Any:
                return functools.partial(parts[0](s), *parts[1](s), **parts[2](s))

            return self._remember(value, variable, lambda s: s.once(value, build))
        if kind is Ready:
            self._require_same(variable, value)
            self.description.append(value.digest)
            self.ready = value
            return lambda s: value
        if issubclass(kind, Transparent):
            return self._visit(value.__wrapped__, f"{variable}.__wrapped__", label)
        raise Refusal(f"{_quoted(label)} is {_describe_unknown(value)}")

    def _remember(self, value: Any, variable: str, builder: Builder) -> Builder:
        self._seen[id(value)] = (variable, builder, len(self.description))
        return builder

    def _constant(self, value: Any) -> Builder:
        if isinstance(value, torch.device) or (isinstance(value, str) and _names_a_gpu(value)):
            # Described with the signature, where it is known which GPU the call runs on.
            self.description.append("device")
            self.devices.append(value)
        else:
            self.description.append(["constant", codec.encode(value)])
        return lambda s: value

    def _printable(self, value: Any, variable: str, label: str) -> Builder:
        if isinstance(value, slice) and not all(
            bound is None or type(bound) is int for bound in (value.start, value.stop, value.step)
        ):
            raise Refusal(f"{_quoted(label)} is a slice whose bounds are not plain integers")
        same = f"{variable} is {self.guard.name(value)}"
        self.require(f"{same} or repr({variable}) == {self.guard.name(repr(value))}")
        self.description.append(repr(value))
        return lambda s: value

    def _library_callable(self, name: str, value: Any) -> Builder:
        self.description.append(name)
        return lambda s: s.library_callable(name, value)

    def _namedtuple_class(self, kind: Any) -> None:
        self._fields.update(kind._fields)
        self.description.append([kind._fields, repr(kind._field_defaults)])
        if not all(
            type(d) in (*_CONSTANT_TYPES, float, int) for d in kind._field_defaults.values()
        ):
            raise Refusal(f"a default of `{kind.__name__}` is not a plain constant")
        if not any(kind is known for known in self.objects.values):
            self.objects.add(kind, self.guard.name(kind), kind.__name__)
        self.description.append([kind is known for known in self.objects.values].index(True))

    def _container(self, value: Any, variable: str, label: str) -> Builder:
        kind = type(value)
        if kind in (list, dict):
            index = self.objects.add(value, variable, label)
            self._guard_lengths[index] = len(self.guard.lines)
            builder = self._remember(value, variable, lambda s: s.container(index, kind, contents))
            if kind is dict:
                contents = self._entries(value, variable, lambda key: f"{label}[{key!r}]")
            else:
                contents = self._items(value, variable, _indexed(label, value))
            return builder
        if hasattr(kind, "_fields"):
            self._namedtuple_class(kind)
        items = self._items(value, variable, _indexed(label, value))
        self._tuples.append((value, variable))

        def build(stand_ins: StandIns) -> Any:
            return getattr(kind, "_make", kind)(items(stand_ins))

        return lambda s: s.once(value, build) if self._tests_identity else build(s)

    def _items(self, values: Any, expression: str, labels: list[str]) -> Builder:
        self.require(f"len({expression}) == {len(values)}" if values else f"not {expression}")
        self.description.append(len(values))
        if len(values) > MAX_VALUES:
            raise Refusal(f"it reads a sequence of over {MAX_VALUES} values")
        variables = [self.guard.variable() for _ in values]
        if variables:
            self.guard.lines.append(f"{tuple_of(variables)} = {expression}")
        builders = list(map(self._visit, values, variables, labels))
        return lambda s: [build(s) for build in builders]

    def _entries(self, value: dict[Any, Any], variable: str, label: Callable[..., str]) -> Builder:
        keys = tuple(value)
        if not keys:
            self._items((), variable, [])
            return lambda s: {}
        if all(type(key) is str for key in keys):
            self.require(f"tuple({variable}) == {self.guard.name(keys)}")
        else:  # 1, 1.0 and True are equal keys
            self.require(f"repr(tuple({variable})) == {self.guard.name(repr(keys))}")
        try:
            self.description.append(json.dumps(codec.encode(keys)))
        except codec.NotPlain as error:
            raise Refusal(f"it reads a dict with a key of type {error}") from None
        values = self.guard.assign(f"{variable}.values()")
        items = self._items(tuple(value.values()), values, [label(key) for key in keys])
        return lambda s: dict(zip(keys, items(s), strict=True))

    def _function(self, function: FunctionType, variable: str) -> Builder:
        code = function.__code__
        self._require_same(f"{variable}.__code__", code)
        self._require_same(f"{variable}.__globals__", function.__globals__)
        self.description.append(bytecode.fingerprint(code))
        #: Each puts one outside value into the rebuilt function.
        fillers: list[Callable[[StandIns, FunctionType], None]] = []

        def build(stand_ins: StandIns) -> FunctionType:
            if id(function) not in stand_ins.functions:
                cells = tuple(CellType() for _ in code.co_freevars)
                # Warnings want the name, and C code that imports a module wants the builtins.
                namespace = {"__name__": function.__module__, "__builtins__": builtins}
                rebuilt = FunctionType(code, namespace, closure=cells)
                stand_ins.functions[id(function)] = rebuilt
                for fill in fillers:
                    fill(stand_ins, rebuilt)
            return stand_ins.functions[id(function)]

        self._remember(function, variable, build)
        self._callables.append((function, variable))
        found = bytecode.scan(code)
        self._tests_identity |= found.tests_identity
        self._attributes = found.attributes | self._attributes
        self.devices.extend(sorted(filter(_names_a_gpu, found.strings)))
        for part in ("__defaults__", "__kwdefaults__"):
            label = f"{function.__name__}.{part}"
            defaults = self._visit(getattr(function, part), f"{variable}.{part}", label)
            fillers.append(functools.partial(_set_attribute, part, defaults))
        for name in dict.fromkeys(read[:2] for read in found.reads):
            uses = {read.attributes: at for read, at in found.reads.items() if read[:2] == name}
            try:
                builder = self._outside(function, variable, *name, uses)
            except Refusal as refusal:
                raise refusal.at(next(iter(uses.values()))) from None
            fillers.append(functools.partial(_set_outside, *name, builder))
        return build

    def _outside(
        self, function: FunctionType, variable: str, is_global: bool, name: str, uses: _Uses
    ) -> Builder:
        if not is_global:
            index = function.__code__.co_freevars.index(name)
            cell = (function.__closure__ or ())[index]
            try:
                value = cell.cell_contents
            except ValueError:
                raise Refusal(f"`{name}` has no value yet") from None
            return self._used(value, f"{variable}.__closure__[{index}].cell_contents", name, uses)
        namespace = function.__globals__
        if name not in namespace:
            self.require(f"{self.guard.name(name)} not in {self.guard.name(namespace)}")
            namespace = function.__builtins__  # type: ignore[attr-defined]
            if name not in namespace:
                raise Refusal(f"`{name}` is not defined")
        return self._member(namespace, name, name, uses)

    def _member(self, namespace: dict[str, Any], name: str, label: str, uses: _Uses) -> Builder:
        """A global of any module. Several functions may read it, and one guard serves them all."""
        value, key = namespace[name], (id(namespace), name)
        if key not in self._members:
            expression = f"{self.guard.name(namespace)}[{self.guard.name(name)}]"
            self._members[key] = self._used(value, expression, label, uses)
            return self._members[key]
        if type(value) is ModuleType:
            return self._module(value, label, uses)
        self.description.append(["same global", list(self._members).index(key)])
        self._note_attributes(uses)
        return self._members[key]

    def _used(self, value: Any, expression: str, label: str, uses: _Uses) -> Builder:
        if type(value) is ModuleType:
            self._require_same(expression, value)
            return self._module(value, label, uses)
        self._note_attributes(uses)
        return self._visit(value, expression, label)

    def _note_attributes(self, uses: _Uses) -> None:
        for attributes, location in uses.items():
            for name in attributes:
                self._attributes.setdefault(name, location)

    def _module(self, module: ModuleType, label: str, uses: _Uses) -> Builder:
        if () in uses:
            raise Refusal(f"it passes the module `{label}` around as a value", uses[()])
        members: dict[str, Builder] = {}
        for name in dict.fromkeys(attributes[0] for attributes in uses):
            rest = {attributes[1:]: at for attributes, at in uses.items() if attributes[0] == name}
            try:
                members[name] = self._module_member(module, name, f"{label}.{name}", rest)
            except Refusal as refusal:
                raise refusal.at(next(iter(rest.values()))) from None
        return lambda s: ModuleView(**{name: build(s) for name, build in members.items()})

    def _module_member(self, module: ModuleType, name: str, label: str, uses: _Uses) -> Builder:
        if name not in vars(module):
            raise Refusal(f"it uses `{label}`, which is not a plain member of its module")
        if not allowed.is_library(module):
            return self._member(vars(module), name, label, uses)
        value = vars(module)[name]
        if type(value) is ModuleType and allowed.is_library(value):
            return self._module(value, label, uses)
        self._note_attributes(uses)
        if allowed.is_library_constant(name, value):
            return self._constant(value)
        if known := allowed.callable_name(value):
            return self._library_callable(known, value)
        raise Refusal(f"it uses `{label}`, which is not a tensor operator")


#: The chains of attributes that a function takes from one value, and where.
_Uses = dict[tuple[str, ...], Location]


def _set_attribute(name: str, build: Builder, stand_ins: StandIns, function: FunctionType) -> None:
    setattr(function, name, build(stand_ins))


def _set_outside(
    is_global: bool, name: str, build: Builder, stand_ins: StandIns, function: FunctionType
) -> None:
    if is_global:
        function.__globals__[name] = build(stand_ins)
    else:
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
        cell.cell_contents = build(stand_ins)


def _names_a_gpu(text: str) -> bool:
    return text.partition(":")[0] == "cuda"


def _indexed(label: str, values: Any) -> list[str]:
    return [f"{label}[{index}]" for index in range(min(len(values), MAX_VALUES))]


def _quoted(label: str) -> str:
    return label if label == "the function" else f"`{label}`"


def _describe_unknown(value: Any) -> str:
    kind = type(value)
    if kind is MethodType:
        return "a method, which reads its object"
    if issubclass(kind, torch.Tensor):
        return f"a tensor subclass, {kind.__name__}"
    if callable(value) and not isinstance(value, torch.nn.Module):
        return f"a callable that cannot be inspected ({kind.__name__})"
    return f"of type {kind.__name__}, which cannot be checked for changes"
