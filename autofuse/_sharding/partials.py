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
from autofuse._sharding.boxes import Axes, Box, Rank, pads_around, shape_of, whole
from autofuse._sharding.rules import NodeBox

#: The operator of a partial result. Its node has the arguments of the reduction or gather, and says
#: how the operand is sharded.
PARTIAL = "partial"
_EXTREMES = {"aten.max.default": "amax", "aten.min.default": "amin"}


def in_usual_form(node: Node) -> Node:
    """`max()` and `min()` of a whole tensor, as `amax` and `amin`."""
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
    """The node of the partial results. A reduced axis keeps one element for each shard."""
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


def computed(target: NodeBox, rank: Rank, axes: Axes) -> Ref:
    """This rank's partial result. `target` has the original node, but this result's spec."""
    own = rank.shard(target.shape(), axes)
    is_gather = base_name(target.node.op) == "index"
    if 0 in shape_of(own):
        if is_gather:  # a rank without elements must still raise for a bad index
            return _padded(target, _gathered(target, whole([1] * len(own)))[0], None)
        return target.builder.zeros(target.spec)
    return _padded(
        target, *(_gathered(target, own) if is_gather else _reduced(target, own, rank, axes))
    )


def _padded(target: NodeBox, value: Ref, box: Box | None) -> Ref:
    """`value` at `box`, among zeros. Without a box: zeros that still depend on `value`."""
    if box is None:
        nothing = target.add("sum.default", (value,), (), like=torch.float64, dtype=torch.float64)
        never = target.add("gt.Tensor", (nothing, nothing), (), like=torch.bool)
        return target.add(
            "masked_fill.Scalar", (target.builder.zeros(target.spec), never, 0), target.spec.shape
        )
    pads = pads_around(box, whole(target.spec.shape))
    return (
        target.add("constant_pad_nd.default", (value, pads, 0), target.spec.shape)
        if any(pads)
        else value
    )


def _reduced(target: NodeBox, own: Box, rank: Rank, axes: Axes) -> tuple[Ref, Box]:
    shape, along = target.shape(), rules.acts_along(target.graph, target.node)
    places = {a: [span for span, _ in rank.owners(shape, axes, a)].index(own[a]) for a in along}
    box = tuple((places[a], places[a] + 1) if a in along else span for a, span in enumerate(own))
    dropped = [extent for axis, extent in enumerate(shape_of(box)) if axis not in along]
    result = shape_of(box) if target.arguments.get("keepdim") else dropped
    value = target.same_operator(result, self=target.read(target.node.args[0], own))
    if base_name(target.node.op) == "mean":
        weight = math.prod(shape_of(own)[axis] / shape[axis] for axis in along)
        value = target.add("mul.Tensor", (value, weight), result)
    return target.builder.reshaped(value, shape_of(box)), box


def _gathered(target: NodeBox, own: Box) -> tuple[Ref, Box]:
    (axes, first), shape = rules.indexed_axes(target.node), target.spec.shape
    others = [span for axis, span in enumerate(own) if axis not in axes]
    indexed = whole(shape[first : first + len(shape) - len(others)])
    box = (*others[:first], *indexed, *others[first:])
    source, indices = rules.with_spare_element(target, own), tuple(rules.local_indices(target, own))
    return target.same_operator(shape_of(box), self=source, indices=indices), box
