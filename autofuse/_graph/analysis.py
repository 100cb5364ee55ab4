"""Analyses of a Graph that the backends and the race share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from autofuse._graph import effects
from autofuse._graph.cuts import ancestors
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.memory import device_of
from autofuse._graph.operators import base_name, evaluate, named_arguments, operands_named, place
from autofuse._graph.replay import last_uses

DIVISIONS = ("floor_divide", "remainder", "fmod", "div")
_COMPARISONS = ("lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max")
_INDEX_PARAMETERS = ("index", "indices", "target")


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether the dtype is floating-point or complex."""
    return dtype.is_floating_point or dtype.is_complex


def largest(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    return tensor.abs().nan_to_num_(0.0, 0.0, 0.0).max().item() if tensor.numel() else 0.0


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two tensors of one dtype. Unlike `torch.equal`, it tells zeros apart and matches NaN."""
    if first.is_complex():
        first, second = (torch.view_as_real(each.resolve_conj()) for each in (first, second))
    integers = getattr(torch, f"int{8 * first.element_size()}")
    return torch.equal(first.resolve_neg().view(integers), second.resolve_neg().view(integers))


def checked_operands(graph: Graph, node: Node) -> Iterator[Ref]:
    """The operands whose values can make eager raise: indices, and divisors of integers."""
    if not node.op.startswith("aten.") or _fills_through_a_mask(graph, node):
        return
    yield from operands_named(node, _INDEX_PARAMETERS)
    if base_name(node.op) in DIVISIONS and not has_inexact_result(node):
        yield from operands_named(node, ("other",))


def _fills_through_a_mask(graph: Graph, node: Node) -> bool:
    """Whether it is `u[mask] = 0` or the like, which is valid whatever the mask holds."""
    if base_name(node.op) != "index_put":
        return False
    indices, (values,) = (list(operands_named(node, (name,))) for name in ("indices", "values"))
    is_mask = len(indices) == 1 and graph.spec(indices[0]).dtype == torch.bool
    return is_mask and graph.spec(values).numel == 1


def checks_values(node: Node) -> bool:
    """Whether the node may have such an operand. Its arguments may be tensors instead of Refs."""
    if not node.op.startswith("aten."):
        return False
    arguments = named_arguments(node)
    divides = base_name(node.op).rstrip("_") in DIVISIONS and not has_inexact_result(node)
    operands = map(arguments.get, ("other",) if divides else _INDEX_PARAMETERS)
    return any(isinstance(each, (Ref, torch.Tensor, tuple, list)) for each in operands)


def checked_inputs(graph: Graph) -> set[int]:
    """The inputs whose values decide whether eager raises."""
    operands = (ref for node in graph.nodes for ref in checked_operands(graph, node))
    return inputs_behind(graph, operands)


def advanced_indices(graph: Graph) -> set[int]:
    """The checked inputs that the Graph also writes to, as it would to a step counter.

    Repeated calls for timing would take those out of range.
    """
    return checked_inputs(graph).intersection(graph.written_inputs) if graph.writes else set()


def inputs_behind(graph: Graph, values: Iterable[Ref]) -> set[int]:
    """The positions of the inputs that these values are computed from."""
    return {ref.index for ref in ancestors(graph, values, ()) if ref.index < len(graph.inputs)}


def stepwise(
    graph: Graph, inputs: Sequence[Any], only: Collection[Ref] | None = None
) -> Iterator[tuple[Node, list[Any]]]:
    """Evaluate the Graph, and yield each node with the values so far just before it runs.

    If `only` is given, the other nodes do not run, and their tensors have a shape but no values.
    """
    values, device = list(inputs), device_of(inputs)
    dying = last_uses(graph.nodes, len(inputs), ())
    for (result, node), dead in zip(graph.numbered_nodes(), dying, strict=True):
        yield node, values
        if only is None or result in only:
            with effects.restoring(effects.generators_on(device) if effects.draws(node) else []):
                values.append(evaluate(node, values, device))
        elif isinstance(spec := node.spec, TensorSpec):
            element = torch.empty((), dtype=spec.dtype, device=place(spec.device, device))
            values.append(element.expand(spec.shape))
        else:
            values.append(None)
        for ref in dead:
            values[ref.index] = None


def thresholds(graph: Graph) -> list[float]:
    """The constants that the Graph compares values with."""
    constants = (
        argument
        for node in graph.nodes
        if base_name(node.op) in _COMPARISONS
        for argument in node.args
    )
    return sorted({float(c) for c in constants if type(c) in (int, float) and abs(c) < 1e30})


def rounds_a_float_quotient(node: Node) -> bool:
    """Whether it is `//` or `%` of floats. Eager's `0.5 // 0.1` is 4, by `fmod`, and a fuser's is
    5.
    """
    name = base_name(node.op)
    floored = name in ("floor_divide", "remainder") or node.kwargs.get("rounding_mode") == "floor"
    return floored and has_inexact_result(node)


def has_inexact_result(node: Node) -> bool:
    return isinstance(node.spec, TensorSpec) and is_inexact(node.spec.dtype)
