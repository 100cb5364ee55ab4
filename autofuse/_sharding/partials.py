"""Reductions and gathers along sharded axes: each rank's partial result, then an all-reduce.

    u.amax()       →      zeros(ranks) with own.amax() in its place; all-reduce; amax of that
    u[rows]        →      own[rows] where those are own, and else zero; all-reduce

Only sums cross the network, since not every backend's maximum lets NaN win.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.memory import contiguous
from autofuse._graph.operators import base_name, named_arguments
from autofuse._sharding import rules
from autofuse._sharding.boxes import Axes, Box, Rank, shape_of, whole
from autofuse._sharding.rules import NodeBox

#: The operator of a partial result. Its node has the arguments of the reduction or gather, and says
#: how the operand is sharded.
PARTIAL = "partial"
_EXTREMES = {"aten.max.default": "amax", "aten.min.default": "amin"}


def in_usual_form(node: Node) -> Node:
    name = _EXTREMES.get(node.op)
    return dataclasses.replace(node, op=f"aten.{name}.default") if name else node


def has_partial_form(node: Node, needs_gradient: bool) -> bool:
    """Not a maximum with a gradient: that is divided among ties, which one rank cannot count."""
    name, spec = base_name(node.op), node.spec
    assert isinstance(spec, TensorSpec)
    if spec.dtype in (torch.float16, torch.bfloat16) and name not in ("index", "amax", "amin"):
        return False  # eager rounds the total once, and a partial sum could overflow
    if name == "linalg_vector_norm":
        order = named_arguments(node)["ord"]
        return order > 0 and not (needs_gradient and math.isinf(order))
    return name in (*rules.REDUCTIONS, "index") and not (
        needs_gradient and name in ("amax", "amin")
    )


def partial_of(graph: Graph, node: Node, axes: Axes, mesh_shape: Sequence[int]) -> Node:
    spec = node.spec
    assert isinstance(spec, TensorSpec)
    if base_name(node.op) != "index":
        shape, along = graph.spec(node.args[0]).shape, rules.acts_along(graph, node)
        rank = Rank(tuple(mesh_shape), (0,) * len(mesh_shape))
        counts = (len(list(rank.owners(shape, axes, axis))) for axis in range(len(shape)))
        extents = (count if axis in along else shape[axis] for axis, count in enumerate(counts))
        spec = dataclasses.replace(spec, shape=tuple(extents))
    return Node(PARTIAL, node.args, {"axes": axes, "of": (node.op, node.kwargs)}, contiguous(spec))


def finishing(node: Node, total: Ref) -> Node:
    """The node that gives the original one's result from the all-reduced partial results."""
    name = base_name(node.op)
    if name == "index":
        return Node("aten.clone.default", (total,), {}, node.spec)
    op = node.op.replace("mean.dim", "sum.dim_IntList").replace("mean", "sum")
    return Node(op, (total, *node.args[1:]), node.kwargs, node.spec)


def computed(part: NodeBox, rank: Rank, axes: Axes) -> Ref:
    """This rank's partial result. `part` has the original node, with the partial result's spec."""
    own = rank.shard(part.shape(), axes)
    is_gather = base_name(part.node.op) == "index"
    if 0 in shape_of(own):
        if is_gather:  # it still has to raise where the others do
            return _padded(part, _gathered(part, whole([1] * len(own)))[0], None)
        return part.builder.zeros(part.spec)
    return _padded(part, *(_gathered(part, own) if is_gather else _reduced(part, own, rank, axes)))


def _padded(part: NodeBox, value: Ref, box: Box | None) -> Ref:
    """In its place among zeros. Without a box, only the zeros."""
    if box is None:
        nothing = part.add("sum.default", (value,), (), like=torch.float64, dtype=torch.float64)
        never = part.add("gt.Tensor", (nothing, nothing), (), like=torch.bool)
        return part.add(
            "masked_fill.Scalar", (part.builder.zeros(part.spec), never, 0), part.spec.shape
        )
    sides = [
        (start, extent - stop) for (start, stop), extent in zip(box, part.spec.shape, strict=True)
    ]
    pads = tuple(side for pair in reversed(sides) for side in pair)
    return (
        part.add("constant_pad_nd.default", (value, pads, 0), part.spec.shape)
        if any(pads)
        else value
    )


def _reduced(part: NodeBox, own: Box, rank: Rank, axes: Axes) -> tuple[Ref, Box]:
    shape, along = part.shape(), rules.acts_along(part.graph, part.node)
    places = {a: [span for span, _ in rank.owners(shape, axes, a)].index(own[a]) for a in along}
    box = tuple((places[a], places[a] + 1) if a in along else span for a, span in enumerate(own))
    dropped = [extent for axis, extent in enumerate(shape_of(box)) if axis not in along]
    result = shape_of(box) if part.arguments.get("keepdim") else dropped
    value = part.again(result, self=part.read(part.node.args[0], own))
    if base_name(part.node.op) == "mean":
        weight = math.prod(shape_of(own)[axis] / shape[axis] for axis in along)
        value = part.add("mul.Tensor", (value, weight), result)
    return part.builder.reshaped(value, shape_of(box)), box


def _gathered(part: NodeBox, own: Box) -> tuple[Ref, Box]:
    (axes, first), shape = rules.indexed_axes(part.node), part.spec.shape
    others = [span for axis, span in enumerate(own) if axis not in axes]
    indexed = whole(shape[first : first + len(shape) - len(others)])
    box = (*others[:first], *indexed, *others[first:])
    source, indices = rules.with_spare_element(part, own), tuple(rules.local_indices(part, own))
    return part.again(shape_of(box), self=source, indices=indices), box
