"""Rules for gathers and scatters, whose indices come from data and get eager's bounds checks.

y = u[k]                     →      check(k[i0] < -100 or k[i0] >= 100)
                                    y[i0] = gather(u, k[i0] + 100 if k[i0] < 0 else k[i0])
y = u.index_add(0, k, v)     →      check(k[i0] < 0 or k[i0] >= 100)
                                    y[i0] = copy(u[i0])
                                    scatter(y, v[i0], k[i0])
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from autofuse._graph.graph import Ref
from autofuse._graph.operators import UNCHECKED_PUT, base_name, named_arguments
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import (
    Expr,
    Field,
    NotLowered,
    apply,
    cast,
    constant,
    dense_strides,
    where,
)
from autofuse._stencil.index import ZERO, Index, Point, fixed
from autofuse._stencil.lowering.context import OpContext, lowers

#: Up to this many targets need no scatter: each point compares its own index with each target.
_MOST_TESTED = 8
_UNCHECKED = base_name(UNCHECKED_PUT)
#: The dtypes for which a GPU has an atomic add.
_ADDED = (torch.float32, torch.float64, torch.int32, torch.int64)


def position(op: OpContext, index: Ref, point: Point, extent: int, may_wrap: bool) -> Expr:
    """The checked element of `index` at `point`. With `may_wrap`, negatives count from the end."""
    spec = op.spec(index)
    if spec.dtype not in (torch.int32, torch.int64) or not spec.numel or not extent:
        raise NotLowered("its index is a mask, or is empty")
    with op.over(spec.shape):
        each = cast(op.read(index, op.point), torch.int64)
    value, (lowest, highest) = cast(op.broadcast(index, point), torch.int64), _range_of(each)
    if lowest >= 0 and highest < extent:
        return value
    if op.name != _UNCHECKED:
        is_bad = apply("or", apply("lt", each, -extent * may_wrap), apply("ge", each, extent))
        op.check((index, extent, may_wrap), spec, is_bad)
    return where(apply("lt", value, 0), value + extent, value) if may_wrap else value


def _range_of(integer: Expr) -> tuple[float, float]:
    """Bounds on an integer expression, as far as a `% n` or a `clamp` in it proves them."""
    if integer.op == "load" and integer.detail[0].body is not None:
        return _range_of(integer.detail[0].body)
    if integer.op == "constant":
        return integer.detail, integer.detail
    if integer.op == "remainder" and (divisor := integer.args[1].detail) > 0:
        return 0, divisor - 1
    if integer.op in ("min", "max") and integer.args[1].op == "constant":
        extreme, bound = min if integer.op == "min" else max, integer.args[1].detail
        lowest, highest = _range_of(integer.args[0])
        return extreme(lowest, bound), extreme(highest, bound)
    return -math.inf, math.inf


def _static(index: Index) -> Expr:
    return Expr("index", torch.int64, detail=index)


def _gathered(op: OpContext, positions: Sequence[Expr]) -> Expr:
    field = op.field()
    if field.by_value:
        raise NotLowered("it indexes a CPU tensor from a GPU")
    return Expr("gather", field.dtype, tuple(positions), field)


def indexed_dims(indices: Sequence[Ref | None]) -> tuple[list[int], int]:
    """The axes that have an index tensor, and where the indices' own axes start in the result."""
    dims = [dim for dim, tensor in enumerate(indices) if tensor is not None]
    return dims, dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0


def _advanced_positions(op: OpContext) -> list[Expr]:
    """The position in `self`, for each axis, of the element of `self[indices]` at `op.point`."""
    shape, (dims, first) = op.spec().shape, indexed_dims(op["indices"])
    last = first + len(op.point) - len(shape) + len(dims)
    positions = list(map(_static, (*op.point[:first], *op.point[last:])))
    for dim in dims:
        index = op["indices"][dim]
        positions.insert(dim, position(op, index, op.point[first:last], shape[dim], True))
    return positions


def _positions_along(op: OpContext, is_elementwise: bool, may_wrap: bool = False) -> list[Expr]:
    """The positions for an operator with the arguments `dim` and `index`.

    If `is_elementwise`, the index has every axis, as in `gather`. Otherwise it runs along `dim`.
    """
    dim, positions = op.dim(op["dim"]), list(map(_static, op.point))
    point = op.point if is_elementwise else (op.point[dim],)
    positions[dim] = position(op, op["index"], point, op.spec().shape[dim], may_wrap)
    return positions


def gather_advanced(op: OpContext) -> Expr:
    return _gathered(op, _advanced_positions(op))


@lowers("gather.default")
def gather_along(op: OpContext) -> Expr:
    return _gathered(op, _positions_along(op, is_elementwise=op.name == "gather"))


def _scattered(
    op: OpContext, shape: Sequence[int], value: Expr, positions: Sequence[Expr], adds: bool
) -> Expr:
    """Makes a copy of `self`, and a scatter over `shape` that updates the copy."""
    if adds and op.dtype not in _ADDED:
        raise NotLowered(f"it accumulates in {op.dtype}")
    if op.device == "cuda" and torch.are_deterministic_algorithms_enabled():
        raise NotLowered("deterministic algorithms are switched on")
    op.is_approximate |= (
        adds and op.dtype.is_floating_point and (len(shape) > 1 or op.name == _UNCHECKED)
    )
    target = op.reusable_scatter_target()
    if target is None:
        copy = Expr("copy", op.dtype, (op.read("self", op.point),))
        target = op.helper(op.shape, copy, op.spec().stride)
    update = Expr("scatter", op.dtype, (cast(value, op.dtype), *positions), (target, adds))
    op.helper(shape, update, dense_strides(shape))
    return target.load(op.point)


@lowers("scatter.src", "scatter.value", "scatter_add.default")
def _scatter(op: OpContext) -> Expr:
    shape = op.spec("index").shape
    if len(shape) != len(op.shape):
        raise NotLowered("its index has another rank")
    with op.over(shape):
        positions = _positions_along(op, is_elementwise=True)
        is_number = "value" in op.arguments
        value = constant(op["value"], op.dtype) if is_number else op.read("src", op.point)
    return _scattered(op, shape, value, positions, adds=op.name == "scatter_add")


@lowers("index_add.default", "index_copy.default", "index_fill.int_Scalar")
def _index_update(op: OpContext) -> Expr:
    dim, is_fill = op.dim(op["dim"]), op.name == "index_fill"
    shape = (*op.shape[:dim], op.spec("index").numel, *op.shape[dim + 1 :])
    if not is_fill and op.spec("source").shape != shape:
        raise NotLowered("its source has another rank")
    with op.over(shape):
        positions = _positions_along(op, is_elementwise=False, may_wrap=is_fill)
        value = constant(op["value"], op.dtype) if is_fill else op.read("source", op.point)
    if (alpha := op.arguments.get("alpha", 1)) != 1:
        value, op.is_approximate = value * alpha, op.dtype.is_floating_point
    return _scattered(op, shape, value, positions, adds=op.name == "index_add")


def put_advanced(op: OpContext) -> Expr:
    dims, first = indexed_dims(op["indices"])
    indexed = torch.broadcast_shapes(*(op.spec(op["indices"][dim]).shape for dim in dims))
    if len(indexed) <= 1 and 0 < indexed.numel() <= _MOST_TESTED:
        return _put_by_tests(op, indexed)
    is_ordered = op["accumulate"] and op.dtype.is_floating_point and op.name != _UNCHECKED
    if is_ordered and op.device == "cuda":
        raise NotLowered("eager adds these in a fixed order, unlike those of `index_add_`")
    others = [extent for dim, extent in enumerate(op.shape) if dim not in dims]
    shape = (*others[:first], *indexed, *others[first:])
    if 0 in shape:
        raise NotLowered("its index is empty")
    with op.over(shape):
        positions, value = _advanced_positions(op), value_to_put(op, op.point)
    return _scattered(op, shape, value, positions, op["accumulate"])


def value_to_put(op: OpContext, point: Point) -> Expr:
    padding = (ZERO,) * len(op.spec("values").shape)  # Values may have leading axes of one.
    return op.broadcast("values", padding + point)


def _put_by_tests(op: OpContext, indexed: Sequence[int]) -> Expr:
    """Lowers `index_put` at a few targets to a `where` for each, which needs no extra kernel."""
    dims, first = indexed_dims(op["indices"])
    others = [index for dim, index in enumerate(op.point) if dim not in dims]
    result, narrow = op.read("self", op.point), max(op.shape) < 2**31
    for number in range(indexed[0] if indexed else 1):
        which = (fixed(number),) * len(indexed)
        matches = []
        for dim in dims:
            pair = (
                _static(op.point[dim]),
                position(op, op["indices"][dim], which, op.shape[dim], True),
            )
            matches.append(apply("eq", *(cast(x, torch.int32) if narrow else x for x in pair)))
        value = value_to_put(op, (*others[:first], *which, *others[first:]))
        value = cast(_without_reading_back(op, value), op.dtype)
        value = result + value if op["accumulate"] else value
        result = where(functools.reduce(functools.partial(apply, "and"), matches), value, result)
    return result


def _without_reading_back(op: OpContext, value: Expr) -> Expr:
    """Removes the gather from `u[i] += q`. At a target, `u[i]` is just the point's own element."""
    update = op.producer(op["values"])
    operand = next(update.refs(), None) if update else None
    if operand is None or value.op != "load" or (read := op.producer(operand)) is None:
        return value
    if read.op != "aten.index.Tensor" or named_arguments(read) != {
        name: op[name] for name in ("self", "indices")
    }:
        return value
    (field, point), gathered = value.detail, op.field(operand)
    reads = [at for source, at in field.reads() if source is gathered]
    if field.body is None or not all(gathered.is_identity_read(at, field.shape) for at in reads):
        return value
    own = op.field().load(op.point)

    def load(source: Field, at: Point) -> Expr:
        return own if source is gathered else source.load(at)

    return Evaluator(op.domain, load).value(field.body, point)
