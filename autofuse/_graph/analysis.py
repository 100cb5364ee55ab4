"""Questions about a Graph that the backends and the race share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from autofuse._graph.graph import Graph, Node, Ref, TensorSpec, refs_in
from autofuse._graph.operators import base_name, named_arguments

_DIVISIONS = ("floor_divide", "remainder", "fmod", "div")
_INDEX_PARAMETERS = ("index", "indices", "target")


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def inputs_behind(graph: Graph, refs: Iterable[Ref]) -> set[int]:
    """The inputs that these values are computed from."""
    needed = {ref.index for ref in refs}
    for ref, node in reversed(list(graph.numbered_nodes())):
        if ref.index in needed:
            needed.update(operand.index for operand in node.refs())
    return {index for index in needed if index < len(graph.inputs)}


def checked_operands(node: Node) -> Iterator[Ref]:
    """The operands for some of whose values eager raises: indices, and divisors of integers."""
    if not node.op.startswith("aten."):
        return
    arguments = named_arguments(node)
    for name in _INDEX_PARAMETERS:
        yield from refs_in(arguments.get(name))
    if base_name(node.op) in _DIVISIONS and not has_inexact_result(node):
        yield from refs_in(arguments.get("other"))


def checked_inputs(graph: Graph) -> set[int]:
    """The inputs whose values decide whether eager raises."""
    return inputs_behind(graph, (ref for node in graph.nodes for ref in checked_operands(node)))


def rounds_a_float_quotient(node: Node) -> bool:
    """`//` and `%` of floats. Eager goes through `fmod`, so `0.5 // 0.1` is 4; fusers do not."""
    name = base_name(node.op)
    floored = name in ("floor_divide", "remainder") or node.kwargs.get("rounding_mode") == "floor"
    return floored and has_inexact_result(node)


def has_inexact_result(node: Node) -> bool:
    return isinstance(node.spec, TensorSpec) and is_inexact(node.spec.dtype)
