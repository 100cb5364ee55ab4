"""Merges several writes to one input into a single write, which one loop can store.

u[1:-1] = a                 u[0:100] = (c if i0 == 99 else
u[0] = b           →                    b if i0 == 0 else
u[-1] = c                               a[i0 - 1] if 1 <= i0 <= 98 else u[i0])
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from autofuse._graph.cuts import producer
from autofuse._graph.graph import Graph, Ref, Write
from autofuse._graph.operators import named_arguments
from autofuse._stencil.expression import Expr, Field, branch
from autofuse._stencil.index import Point, RangeTest, axes, replaced
from autofuse._stencil.lowering.piecewise import agree

#: A start, a stop and a step for each axis.
Region = tuple[tuple[int, int, int], ...]
_MOST_WRITES = 32
SLICE_SCATTER = "aten.slice_scatter.default"


def whole_region(shape: Sequence[int]) -> Region:
    return tuple((0, extent, 1) for extent in shape)


def bounding_region(writes: Sequence[Write]) -> Region | None:
    """The bounding box of the writes, or None unless there are several and they fill most of it."""
    spans = list(zip(*(write.region for write in writes), strict=True))
    region = tuple((min(axis)[0], max(stop for _, stop, _ in axis), 1) for axis in spans)
    return region if len(writes) > 1 and fills(writes, region) else None


def fills(writes: Sequence[Write], region: Region) -> bool:
    """Whether the writes can be merged, and cover most of the region."""
    is_strided = any(step > 1 for write in writes for *_, step in write.region)
    is_simple = len(writes) <= _MOST_WRITES and not is_strided
    return is_simple and 2 * sum(_size(write.region) for write in writes) > _size(region)


def _size(region: Region) -> int:
    return math.prod(stop - start for start, stop, _ in region)


def final_state(writes: Sequence[Write], region: Region, fields: Mapping[int, Field]) -> Expr:
    """The expression for an element of the region after all of the writes."""
    own = axes(len(region))
    point = tuple(index.shifted(start) for index, (start, _, _) in zip(own, region, strict=True))
    state = fields[writes[0].input].load(point)
    for write in writes:
        spans = list(zip(point, write.region, region, strict=True))
        value = fields[write.value.index].load(tuple(i.shifted(-span[0]) for i, span, _ in spans))
        for index, (start, stop, _), bounds in reversed(spans):
            if (start, stop) != bounds[:2]:
                value = branch(RangeTest(index, start, stop - 1), value, state)
        state = value
    return state


def same_field(
    graph: Graph,
    writes: Sequence[Write],
    state: Expr,
    shape: tuple[int, ...],
    fields: Mapping[int, Field],
) -> Field | None:
    """The field of a Graph value that equals the merged `state`, if there is one.

    Writing that field saves a duplicate, and lets later readers load it from the input.
    """
    lineage = {writes[0].input, *(write.value.index for write in writes)}
    last = None
    for ref, node in graph.numbered_nodes():
        if node.op.endswith("_scatter.default") and node.args[0].index in lineage:
            lineage.add(ref.index)
            last = fields.get(ref.index) if graph.spec(ref).shape == shape else last
    return last if last and agree(last.load(axes(len(shape))), state, shape) else None


def written_parts(graph: Graph, ref: Ref, fields: Mapping[int, Field]) -> dict[Ref, Point]:
    """If `ref` is an input after its only write, and that is large: the values that it was made of.

    `u[1:-1, 2:] = a` gives `a` and the rows `u[1:-1]`, each with the point of `ref` that it equals.
    """
    node = producer(graph, ref)
    assert node is not None and node.op == SLICE_SCATTER
    writes = [write for write in graph.writes if write.input == node.args[0].index]
    shape = graph.spec(ref).shape
    region, point, parts = whole_region(shape), axes(len(shape)), dict[Ref, Point]()
    if len(writes) != 1 or not fills(writes, region):
        return {}
    while writes[0].value not in parts:
        if node is None or node.op != SLICE_SCATTER:
            return {}
        arguments = named_arguments(node)
        part, axis = arguments["src"], arguments["dim"] % len(shape)
        positions = range(graph.spec(arguments["self"]).shape[axis])[arguments["start"] :]
        is_plain = arguments["step"] == 1 and graph.spec(part).dtype == graph.spec(ref).dtype
        if not is_plain or not all(each.index in fields for each in node.refs()):
            return {}
        parts[part] = point = replaced(point, axis, point[axis].shifted(positions.start))
        node = producer(graph, part)
    whole = fields[ref.index].load(axes(len(shape)))
    return parts if agree(whole, final_state(writes, region, fields), shape) else {}
