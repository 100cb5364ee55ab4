"""Whether made-up inputs are safe to run. A bad index can end the process, or its use of a GPU."""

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
from autofuse._graph.graph import Graph, Node, Ref, map_refs
from autofuse._graph.operators import base_name, named_arguments, operands_named

#: Eager addresses memory by these, and does not always check them first.
_TRUSTED_PARAMETERS = (
    *("pivots", "LU_pivots", "sorter", "lengths"),
    *("offsets", "offset2bag", "bag_size", "maximum_indices"),
)
_OVERWRITES = ("index_put", "index_copy", "scatter")


def trusted_inputs(graph: Graph) -> set[int]:
    """The integers behind those. What the Graph makes of floats, as by sorting, is valid."""
    nodes = (node for node in graph.nodes if node.op.startswith("aten."))
    behind = inputs_behind(
        graph, (r for n in nodes for r in operands_named(n, _TRUSTED_PARAMETERS))
    )
    return {
        index for index in behind if (spec := graph.inputs[index]) and not is_inexact(spec.dtype)
    }


def delicate_inputs(graph: Graph) -> set[int]:
    return inputs_behind(graph, (ref for node in graph.nodes for ref in _delicate_operands(node)))


def are_surely_valid(graph: Graph, inputs: Sequence[Any]) -> bool:
    steps = stepwise(graph, inputs)
    try:
        return all(_is_valid(node, known) for node, known in steps if any(_delicate_operands(node)))
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError:  # such as an eigenvalue that does not converge on NaN
        return False


def _delicate_operands(node: Node) -> Iterator[Ref]:
    yield from checked_operands(node)
    if _spreads_by_a_grid(node):
        yield from operands_named(node, ("grid",))


def _spreads_by_a_grid(node: Node) -> bool:
    """The gradient of `grid_sample` writes out of bounds for a coordinate that is NaN or inf."""
    return "grid_sampler" in node.op and "backward" in node.op


def _races_on_a_gpu(node: Node, values: Sequence[Any]) -> bool:
    """Of two writes to one element either may land there, so made-up indices must not repeat."""
    arguments = map_refs(named_arguments(node), lambda ref: values[ref.index])
    indices = arguments.get("indices", [arguments.get("index")])
    is_mask = any(index is not None and index.dtype == torch.bool for index in indices)
    return arguments["self"].is_cuda and not arguments.get("accumulate") and not is_mask


def _is_valid(node: Node, values: Sequence[Any]) -> bool:
    name = base_name(node.op)
    arguments = map_refs(named_arguments(node), lambda ref: values[ref.index])

    def within(index: torch.Tensor, low: int, high: int) -> bool:
        return not index.is_floating_point() and bool(((index >= low) & (index < high)).all())

    if name in DIVISIONS:
        return bool(arguments["other"].all())
    if _spreads_by_a_grid(node):
        return bool(arguments["grid"].square().isfinite().all())  # it is scaled up first
    if name in _OVERWRITES and _races_on_a_gpu(node, values):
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
        return len(given) == 1 and name == "index_put" and arguments["values"].numel() == 1
    return all(within(index, -size, size) for index, size in given)
