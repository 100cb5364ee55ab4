"""Decides whether generated inputs are safe to run.

An index that is out of range can crash the process, or make every later CUDA call fail.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autofuse._graph.analysis import (
    DIVISIONS,
    checked_operands,
    inputs_behind,
    is_inexact,
    stepwise,
)
from autofuse._graph.cuts import ancestors
from autofuse._graph.graph import Graph, Node, Ref, map_refs
from autofuse._graph.operators import base_name, named_arguments, operands_named

#: Eager uses these parameters of ATen operators as offsets, and does not always check their range.
_UNCHECKED_PARAMETERS = (
    *("pivots", "LU_pivots", "sorter", "lengths"),
    *("offsets", "offset2bag", "bag_size", "maximum_indices"),
)
_OVERWRITES = ("index_put", "index_copy", "scatter")


def unchecked_index_inputs(graph: Graph) -> set[int]:
    """The integer inputs that feed such a parameter. They must keep their real values.

    Float inputs may vary, since indices that the Graph derives from them, as by sorting, are valid.
    """
    nodes = (node for node in graph.nodes if node.op.startswith("aten."))
    behind = inputs_behind(
        graph, (r for n in nodes for r in operands_named(n, _UNCHECKED_PARAMETERS))
    )
    return {
        index for index in behind if (spec := graph.inputs[index]) and not is_inexact(spec.dtype)
    }


def constrained_inputs(graph: Graph) -> set[int]:
    """The inputs that feed an operand with a limited range, such as an index or integer divisor."""
    operands = (ref for node in graph.nodes for ref in _constrained_operands(graph, node))
    return inputs_behind(graph, operands)


def are_surely_valid(graph: Graph, inputs: Sequence[Any]) -> bool:
    """Computes each such operand, and checks it before it is used."""
    operands = (ref for node in graph.nodes for ref in _constrained_operands(graph, node))
    steps = stepwise(graph, inputs, only=set(ancestors(graph, operands, ())))
    try:
        return all(
            _is_valid(node, known)
            for node, known in steps
            if any(_constrained_operands(graph, node))
        )
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError:  # such as an eigenvalue that does not converge on NaN
        return False


def _constrained_operands(graph: Graph, node: Node) -> Iterator[Ref]:
    yield from checked_operands(graph, node)
    if _is_grid_sample_backward(node):
        yield from operands_named(node, ("grid",))


def _is_grid_sample_backward(node: Node) -> bool:
    """The gradient of `grid_sample` writes out of bounds for a coordinate that is NaN or inf."""
    return "grid_sampler" in node.op and "backward" in node.op


def _races_on_a_gpu(arguments: dict[str, Any]) -> bool:
    """If an index repeats, a GPU may keep either value, so the result cannot be compared."""
    return arguments["self"].is_cuda and not arguments.get("accumulate")


def _is_valid(node: Node, values: Sequence[Any]) -> bool:
    name = base_name(node.op)
    arguments = map_refs(named_arguments(node), lambda ref: values[ref.index])

    def within(index: torch.Tensor, low: int, high: int) -> bool:
        return not index.is_floating_point() and bool(((index >= low) & (index < high)).all())

    if name in DIVISIONS:
        return bool(arguments["other"].all())
    if _is_grid_sample_backward(node):
        return bool(arguments["grid"].square().isfinite().all())  # torch scales the grid up first
    if name in _OVERWRITES and _races_on_a_gpu(arguments):
        return False
    if "dim" in arguments and "index" in arguments:
        return within(
            arguments["index"], 0, torch.atleast_1d(arguments["self"]).shape[arguments["dim"]]
        )
    if name not in ("index", "index_put"):
        return False
    indices = zip(arguments["indices"], arguments["self"].shape, strict=False)
    given = [(index, size) for index, size in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index, _ in given):
        return False  # the number of elements that a mask selects may not fit the other operands
    return all(within(index, -size, size) for index, size in given)
