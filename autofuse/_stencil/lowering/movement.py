"""Rules for operators that only move elements. Each becomes index arithmetic or a branch.

y = u.roll(1)             →      y[i0] = u[mod(i0 - 1, 100)]
y = F.pad(u, (1, 1))      →      y[i0] = u[i0 - 1] if 0 <= i0 - 1 <= 99 else 0.0
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import (
    Expr,
    NotLowered,
    branch,
    cast,
    constant,
    dense_strides,
    loads,
)
from autofuse._stencil.index import (
    UNBOUNDED,
    ZERO,
    Index,
    Point,
    RangeTest,
    fixed,
    index_sum,
    replaced,
)
from autofuse._stencil.lowering.context import OpContext, lowers

#: With more parts in a `cat` or `stack`, a kernel would spend most of its time finding the part.
_MOST_PARTS = 128
#: A shorter axis may hold components, or be a column that a Python loop walks, and not the grid.
_SHORTEST_GRID = 128


def piecewise(index: Index, parts: Sequence[tuple[int, Expr]]) -> Expr:
    """Selects a part by binary search on `index`. Each part comes with its first position."""
    if len(parts) == 1:
        return parts[0][1]
    half = len(parts) // 2
    before = RangeTest(index, -UNBOUNDED, parts[half][0] - 1)
    return branch(before, piecewise(index, parts[:half]), piecewise(index, parts[half:]))


def read_padded(op: OpContext, tensor: str, point: Point, fill: Expr) -> Expr:
    """An element of an argument, or `fill` outside it."""
    if not op.spec(tensor).numel:
        return fill
    value = cast(op.read(tensor, point), fill.dtype)
    for index, extent in reversed(list(zip(point, op.spec(tensor).shape, strict=True))):
        if not op.domain.within(index, 0, extent - 1):
            value = branch(RangeTest(index, 0, extent - 1), value, fill)
    return value


def _sliced(op: OpContext, extent: int) -> range:
    return range(extent)[op["start"] : op["end"] : op["step"]]


@lowers("slice.Tensor")
def _slice(op: OpContext) -> Expr:
    dim = op.dim(op["dim"])
    kept = _sliced(op, op.spec().shape[dim])
    source = op.point[dim].scaled(kept.step).shifted(kept.start)
    return op.read("self", replaced(op.point, dim, source))


@lowers("select.int")
def _select(op: OpContext) -> Expr:
    dim = op.dim(op["dim"])
    position = fixed(op["index"] % op.spec().shape[dim])
    return op.read("self", (*op.point[:dim], position, *op.point[dim:]))


def _scatter_operands(op: OpContext) -> tuple[Expr, str]:
    """The element that is kept outside the written region, and the name of the written argument."""
    if op.name.endswith("backward"):
        return constant(0, op.dtype), "grad_output"
    return op.read("self", op.point), "src"


@lowers("slice_scatter", "slice_backward")
def _slice_scatter(op: OpContext) -> Expr:
    base, source = _scatter_operands(op)
    dim = op["dim"] % len(op.shape)
    if not (written := _sliced(op, op.shape[dim])):
        return base
    distance = op.point[dim].shifted(-written.start)
    point = replaced(op.point, dim, op.domain.div(distance, written.step))
    value = cast(op.read(source, point), op.dtype)
    region = RangeTest(op.point[dim], written[0], written[-1])
    if written.step > 1:
        value = branch(RangeTest(op.domain.mod(distance, written.step), 0, 0), value, base)
    if len(written) == op.shape[dim]:
        return value
    return branch(region, value, _without_hidden_writes(op, region, base))


def _without_hidden_writes(op: OpContext, region: RangeTest, base: Expr) -> Expr:
    """`base` without the earlier writes that this region covers, so their values can be freed."""
    while base.op == "load":
        field, point = base.detail
        if field.body is None or field.body.op != "branch":
            break
        test = op.domain.substitute_test(field.body.detail, point)
        is_hidden = test.subject == region.subject and (
            region.lowest <= test.lowest and test.highest <= region.highest
        )
        outcome = False if is_hidden else op.domain.decide(test)
        if outcome is None or (arm := field.body.args[0 if outcome else 1]).args:
            break
        base = Evaluator(op.domain).value(arm, point)
    return base


@lowers("select_scatter", "select_backward")
def _select_scatter(op: OpContext) -> Expr:
    base, source = _scatter_operands(op)
    dim = op["dim"] % len(op.shape)
    position = op["index"] % op.shape[dim]
    value = cast(op.read(source, op.point[:dim] + op.point[dim + 1 :]), op.dtype)
    if value.op == "load" and op.shape[dim] > _SHORTEST_GRID:
        value = _as_neighbour(op, value, dim, position)
    region = RangeTest(op.point[dim], position, position)
    return branch(region, value, _without_hidden_writes(op, region, base))


def _as_neighbour(op: OpContext, load: Expr, dim: int, position: int) -> Expr:
    """Rewrites the load in `u[0] = u[1]` from `u[1]` to `u[i0 + 1]`, which a tile can serve."""
    field, point = load.detail
    if field.shape != op.shape or point[dim].terms or abs(point[dim].offset - position) > 4:
        return load
    return field.load(replaced(point, dim, op.point[dim].shifted(point[dim].offset - position)))


@lowers("permute")
def _permute(op: OpContext) -> Expr:
    order = [op.dim(dim) for dim in op["dims"]]
    return op.read("self", [op.point[order.index(dim)] for dim in range(len(order))])


@lowers("transpose.int", "t")
def _transpose(op: OpContext) -> Expr:
    first, second = op.dim(op.arguments.get("dim0", 0)), op.dim(op.arguments.get("dim1", -1))
    point = list(op.point)
    point[first], point[second] = point[second], point[first]
    return op.read("self", point)


@lowers("expand")
def _expand(op: OpContext) -> Expr:
    return op.broadcast("self")


@lowers("reshape", "squeeze", "unsqueeze")
def _reshape(op: OpContext) -> Expr:
    source = op.spec().shape
    point = [ZERO] * len(source)
    for new, old in _matching_axes(op.shape, source):
        strides = dense_strides([op.shape[dim] for dim in new])
        flat = op.domain.flatten(tuple(op.point[dim] for dim in new), strides)
        for dim, stride in zip(old, dense_strides([source[dim] for dim in old]), strict=True):
            digit = op.domain.div(flat, stride)
            point[dim] = digit if dim == old[0] else op.domain.mod(digit, source[dim])
    value = op.read("self", point)
    return _cancelling_reshapes(op, value) if value.op == "load" else value


def _matching_axes(new: Sequence[int], old: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Groups the axes of two shapes into the smallest sets that hold the same elements."""
    ends = [set(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (new, old)]
    cuts = sorted(ends[0] & ends[1] | {1})

    def between(shape: Sequence[int], low: int, high: int) -> list[int]:
        dims = (dim for dim, extent in enumerate(shape) if extent > 1)
        return [dim for dim in dims if low < math.prod(shape[: dim + 1]) <= high]

    return [(between(new, *run), between(old, *run)) for run in itertools.pairwise(cuts)]


def _cancelling_reshapes(op: OpContext, load: Expr) -> Expr:
    """Inlines the reshaped field if that removes the divisions from its indices.

    `einsum` flattens the grid, multiplies, and restores the shape. Inlined, the reshapes cancel.
    """
    field, point = load.detail
    if field.body is None or not any(len(index.terms) > 1 for index in point):
        return load
    if field.body.op == "copy":  # a scatter changes this field after its body is stored
        return load
    moved = Evaluator(op.domain).value(field.body, point)

    def divisions(body: Expr) -> bool:
        indices = (index for _, source in loads([body]) for index in source)
        return any(atom.kind == "div" for index in indices for atom in index.atoms())

    return moved if divisions(field.body) and not divisions(moved) else load


@lowers("flip")
def _flip(op: OpContext) -> Expr:
    point = list(op.point)
    for dim in map(op.dim, op["dims"]):
        point[dim] = point[dim].scaled(-1).shifted(op.shape[dim] - 1)
    return op.read("self", point)


@lowers("roll")
def _roll(op: OpContext) -> Expr:
    domain, point = op.domain, list(op.point)
    if not op["dims"]:
        strides = dense_strides(op.shape)
        flat = domain.flatten(op.point, strides).shifted(-op["shifts"][0])
        digits = zip(strides, op.shape, strict=True)
        return op.read("self", [domain.mod(domain.div(flat, step), n) for step, n in digits])
    for shift, dim in zip(op["shifts"], map(op.dim, op["dims"]), strict=True):
        point[dim] = domain.mod(point[dim].shifted(-shift), op.shape[dim])
    return op.read("self", point)


@lowers("repeat")
def _repeat(op: OpContext) -> Expr:
    shape = op.spec().shape
    return op.read("self", list(map(op.domain.mod, op.point[len(op.point) - len(shape) :], shape)))


@lowers("unfold")
def _unfold(op: OpContext) -> Expr:
    dim = op.dim(op["dimension"])
    source = index_sum((op.point[dim].scaled(op["step"]), op.point[-1]))
    return op.read("self", replaced(op.point[:-1], dim, source))


@lowers("diagonal.default")
def _diagonal(op: OpContext) -> Expr:
    *others, along = op.point
    starts = {op.dim(op["dim1"]): max(-op["offset"], 0), op.dim(op["dim2"]): max(op["offset"], 0)}
    for dim in sorted(starts):
        others.insert(dim, along.shifted(starts[dim]))
    return op.read("self", others)


@lowers("cat.default", "stack")
def _join(op: OpContext) -> Expr:
    if len(op["tensors"]) > _MOST_PARTS:
        raise NotLowered(f"it joins over {_MOST_PARTS} tensors")
    dim, start, parts = op["dim"] % len(op.shape), 0, []
    for tensor in op["tensors"]:
        if op.name == "stack":
            extent, point = 1, op.point[:dim] + op.point[dim + 1 :]
        elif op.spec(tensor).numel:
            extent = op.spec(tensor).shape[dim]
            point = replaced(op.point, dim, op.point[dim].shifted(-start))
        else:
            continue
        parts.append((start, cast(op.read(tensor, point), op.dtype)))
        start += extent
    return piecewise(op.point[dim], parts)


def _unpadded(op: OpContext, widths: Sequence[int]) -> list[Index]:
    """The point in the unpadded tensor. Widths come in pairs, from the last axis backwards."""
    point = list(op.point)
    for dim, before in enumerate(widths[::2], 1):
        point[-dim] = point[-dim].shifted(-before)
    return point


@lowers("constant_pad_nd")
def _constant_pad(op: OpContext) -> Expr:
    return read_padded(op, "self", tuple(_unpadded(op, op["pad"])), constant(op["value"], op.dtype))


@lowers(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def _edge_pad(op: OpContext) -> Expr:
    domain, point = op.domain, _unpadded(op, op["padding"])
    for dim, extent in enumerate(op.spec().shape):
        last = extent - 1
        if op.name.startswith("replication"):
            point[dim] = domain.clamp(point[dim], 0, last)
        else:
            point[dim] = domain.abs(domain.abs(point[dim]).shifted(-last)).scaled(-1).shifted(last)
    return op.read("self", point)
