"""Rules for indexing with tensors that are known at compile time, which become index arithmetic.

    y = u[(arange(100) + 1) % 100]      →      y[i0] = u[mod(i0 + 1, 100)]

Where these rules raise NotLowered, the general rules of `gather_scatter.py` take over.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from autofuse._graph.graph import Ref
from autofuse._stencil.expression import Expr, NotLowered, branch, cast, dense_strides, where
from autofuse._stencil.index import ZERO, Index, Point, RangeTest, replaced
from autofuse._stencil.lowering import gather_scatter
from autofuse._stencil.lowering.context import OpContext, Rule, arithmetic_dtype, lowers

#: The most irregular positions that are written into the source as a table.
_LONGEST_TABLE = 512
#: The most target positions of an `index_put`. Each becomes a branch.
_MOST_SCATTERED = 32


def _positions(op: OpContext, tensor: Ref, extent: int) -> torch.Tensor:
    """The values of an index tensor, made non-negative. They must be constant and in range."""
    if op.spec(tensor).dtype not in (torch.int32, torch.int64):
        raise NotLowered
    positions = op.constants.tensor(tensor).long()
    if not positions.numel() or positions.min() < -extent or positions.max() >= extent:
        raise NotLowered
    return positions % extent


def _lookup(op: OpContext, positions: torch.Tensor, point: Point, extent: int) -> Index:
    """`positions[point]` as an Index: a shift, wrap or clamp if one fits, or else a table."""
    point = point[len(point) - positions.dim() :]
    for dim in range(positions.dim()):
        if (positions == positions.narrow(dim, 0, 1)).all():
            positions, point = positions.narrow(dim, 0, 1), replaced(point, dim, ZERO)
    flat = op.domain.flatten(point, dense_strides(positions.shape))
    entries = positions.flatten()
    centre = (len(entries) - 1) // 2
    step = int(entries[centre + 1] - entries[centre]) if len(entries) > 1 else 0
    start = int(entries[centre]) - step * centre
    line, index = start + step * torch.arange(len(entries), device="cpu"), flat.scaled(step)
    if torch.equal(entries, line.clamp(0, extent - 1)):
        return op.domain.clamp(index.shifted(start), 0, extent - 1)
    if torch.equal(entries, line % extent):
        return op.domain.mod(index.shifted(start), extent)
    if len(entries) > _LONGEST_TABLE:
        raise NotLowered
    return op.domain.table(flat, *entries.tolist())


def _with_fallback(general: Rule) -> Callable[[Rule], Rule]:
    """Decorates a rule, so that `general` is tried if the rule raises NotLowered."""

    def decorate(known: Rule) -> Rule:
        def rule(op: OpContext) -> Expr:
            try:
                return known(op)
            except NotLowered:
                return general(op)

        return rule

    return decorate


@lowers("index.Tensor")
@_with_fallback(gather_scatter.gather_advanced)
def _index(op: OpContext) -> Expr:
    shape = op.spec().shape
    dims, first = gather_scatter.indexed_dims(op["indices"])
    last = first + len(op.shape) - len(shape) + len(dims)
    point = [*op.point[:first], *op.point[last:]]
    for dim in dims:
        positions = _positions(op, op["indices"][dim], shape[dim])
        point.insert(dim, _lookup(op, positions, op.point[first:last], shape[dim]))
    return op.read("self", point)


@lowers("index_select.default")
@_with_fallback(gather_scatter.gather_along)
def _index_select(op: OpContext) -> Expr:
    dim = op.dim(op["dim"])
    extent = op.spec().shape[dim]
    positions = _positions(op, op["index"], extent).flatten()
    source = _lookup(op, positions, (op.point[dim],), extent)
    return op.read("self", replaced(op.point, dim, source))


@lowers("index_put.default", "_unsafe_index_put.default")
def _index_put(op: OpContext) -> Expr:
    dims, first = gather_scatter.indexed_dims(op["indices"])
    if op["accumulate"] and arithmetic_dtype(op.dtype) != op.dtype:
        raise NotLowered(f"it accumulates in {op.dtype}")
    mask = op["indices"][dims[0]]
    if len(dims) > 1 or op.spec(mask).dtype != torch.bool:
        return _put_at_positions(op)
    if op.spec("values").numel != 1 or op["accumulate"]:
        raise NotLowered("it raises unless its mask selects as many elements as it is given")
    is_selected = op.read(mask, op.point[first : first + len(op.spec(mask).shape)])
    value = op.read("values", [ZERO] * len(op.spec("values").shape))
    return where(is_selected, cast(value, op.dtype), op.read("self", op.point))


@_with_fallback(gather_scatter.put_advanced)
def _put_at_positions(op: OpContext) -> Expr:
    dims, first = gather_scatter.indexed_dims(op["indices"])
    tensors, base = [op["indices"][dim] for dim in dims], op.read("self", op.point)
    columns = [_positions(op, ref, op.shape[dim]) for ref, dim in zip(tensors, dims, strict=True)]
    if any(column.dim() > 1 or column.numel() > _MOST_SCATTERED for column in columns):
        raise NotLowered
    columns = torch.broadcast_tensors(*columns)
    targets = list(zip(*(column.flatten().tolist() for column in columns), strict=True))
    if len(set(targets)) < len(targets) and not op["accumulate"]:
        raise NotLowered
    others = [index for dim, index in enumerate(op.point) if dim not in dims]
    for number, target in enumerate(targets):
        which = [ZERO.shifted(number)] * columns[0].dim()
        point = (*others[:first], *which, *others[first:])
        value = cast(gather_scatter.value_to_put(op, point), op.dtype)
        value = base + value if op["accumulate"] else value
        for dim, position in reversed(list(zip(dims, target, strict=True))):
            value = branch(RangeTest(op.point[dim], position, position), value, base)
        base = value
    return base
