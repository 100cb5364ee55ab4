"""Look up a node's ATen operator and its schema, and evaluate the node."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._graph.graph import CONSTANT, GETITEM, Node, Ref, TensorSpec, map_refs, refs_in

UNCHECKED_PUT = "aten._unsafe_index_put.default"
CONVOLUTIONS = ("convolution", "convolution_backward")
#: Operators for which a library may sum products in any order, and round the factors to TF32.
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", *CONVOLUTIONS)
#: Functions that Python's `math` has too, though it may round them differently.
LIBRARY_FUNCTIONS = (
    "pow", "hypot", "atan2", "sqrt", "exp", "log", "log10", "sin", "cos", "tan", "tanh",
)  # fmt: skip


@functools.cache
def overload(op: str) -> Any:
    """The `torch.ops` overload with a name such as "aten.add.Tensor"."""
    namespace, name, variant = op.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), variant)


def schema_of(op: str) -> Any:
    return _torch.schema(overload(op))


def base_name(op: str) -> str:
    """The operator without its overload: "add" for "aten.add.Tensor"."""
    return op.split(".")[1] if "." in op else op


def place(device_type: str, device: torch.device) -> torch.device:
    """The real device for a spec's device type, in a call that runs on `device`."""
    return device if device_type == device.type else torch.device(device_type)


def constant_tensor(node: Node, device: torch.device) -> torch.Tensor:
    spec = node.spec
    assert node.op == CONSTANT and isinstance(spec, TensorSpec)
    flat = torch.tensor(node.args[0], dtype=spec.dtype, device=place(spec.device, device))
    return flat.reshape(spec.shape)


def bind(
    node: Node, device: torch.device
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The callable, arguments and keywords of a node other than a constant. Refs stay Refs."""

    def placed(argument: Any) -> Any:
        return place(argument.type, device) if isinstance(argument, torch.device) else argument

    function = operator.getitem if node.op == GETITEM else overload(node.op)
    kwargs = {name: placed(argument) for name, argument in node.kwargs.items()}
    return function, tuple(map(placed, node.args)), kwargs


def evaluate(node: Node, values: Sequence[Any], device: torch.device) -> Any:
    """A node's value, given all the values before it."""
    if node.op == CONSTANT:
        return constant_tensor(node, device)
    function, *arguments = bind(node, device)
    args, kwargs = map_refs(tuple(arguments), lambda ref: values[ref.index])
    return function(*args, **kwargs)


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument of an ATen node by its name in the schema, with the defaults filled in."""
    named = {}
    for position, parameter in enumerate(schema_of(node.op).arguments):
        if position < len(node.args):
            named[parameter.name] = node.args[position]
        else:
            default = parameter.default_value
            default = tuple(default) if isinstance(default, list) else default
            named[parameter.name] = node.kwargs.get(parameter.name, default)
    return named


def operands_named(node: Node, names: tuple[str, ...]) -> Iterator[Ref]:
    """The operands of an ATen node that have one of these names in its schema."""
    if not _parameter_names(node.op).isdisjoint(names):
        yield from refs_in(tuple(map(named_arguments(node).get, names)))


@functools.cache
def _parameter_names(op: str) -> frozenset[str]:
    return frozenset(parameter.name for parameter in schema_of(op).arguments)


def is_view(op: str) -> bool:
    """Whether the result may share memory with the first argument."""
    if op in (CONSTANT, GETITEM):
        return False
    aliases = [result.alias_info for result in schema_of(op).returns]
    return any(alias is not None and not alias.is_write for alias in aliases)


def is_mutating(op: str) -> bool:
    return op not in (CONSTANT, GETITEM) and (schema_of(op).is_mutable or "batch_norm" in op)


def is_uninitialised(op: str) -> bool:
    return base_name(op).removeprefix("new_") in ("empty", "empty_like", "empty_strided")
