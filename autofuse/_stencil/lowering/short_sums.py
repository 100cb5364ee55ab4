"""Rules for small matrix products, convolutions, pools and scans, whose sums are unrolled.

y = a @ v, with 2 columns      →      y[i0] = 0 + a[i0, 0] * v[0] + a[i0, 1] * v[1]
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from autofuse._graph.graph import Ref
from autofuse._stencil.expression import Expr, NotLowered, branch, cast, constant
from autofuse._stencil.index import Index, Point, RangeTest, fixed, replaced
from autofuse._stencil.lowering.context import OpContext, arithmetic_dtype, lowers
from autofuse._stencil.lowering.movement import piecewise, read_padded

#: The most terms of an unrolled sum. Lattice Boltzmann's D3Q27 sums 27 components.
MOST_TERMS = 32
#: The most terms of a convolution or pooling window. Libraries do larger ones better.
_MOST_TAPS = 81


def offsets(extents: Sequence[int], most: int) -> Iterator[tuple[int, ...]]:
    """Every position in a box of these extents. Raises NotLowered if there are over `most`."""
    if not 0 < math.prod(extents) <= most:
        raise NotLowered(f"it combines no terms, or over {most}")
    return itertools.product(*map(range, extents))


def term_of(op: OpContext, tensor: str | Ref, point: Point | list[Index]) -> Expr:
    """An element of an argument, converted to the dtype in which the result is accumulated."""
    return cast(cast(op.read(tensor, point), op.dtype), arithmetic_dtype(op.dtype))


def sum_of(op: OpContext, terms: Iterable[Expr]) -> Expr:
    op.is_approximate = op.dtype.is_floating_point  # eager's order depends on the layout
    # Start from zero as eager does, so that a sum of negative zeros is +0.
    return functools.reduce(op.add, terms, constant(0, arithmetic_dtype(op.dtype)))


def sum_of_products(op: OpContext, pairs: Iterable[Sequence[Expr]]) -> Expr:
    """Fuses each product with the sum on a GPU only, as eager's libraries do at these sizes."""
    total = sum_of(op, ())
    for x, y in pairs:
        total = op.multiply_add(x, y, total) if op.device == "cuda" else op.add(total, x * y)
    return total


@lowers("cumsum.default")
def _cumsum(op: OpContext) -> Expr:
    dim = op.dim(op["dim"])
    running, parts = sum_of(op, ()), []
    for (position,) in offsets([op.shape[dim]], MOST_TERMS):
        running = op.add(running, term_of(op, "self", replaced(op.point, dim, fixed(position))))
        parts.append((position, running))
    return piecewise(op.point[dim], parts)


@lowers("mm.default", "bmm.default", "mv")
def _product(op: OpContext) -> Expr:
    other = next(name for name in op.arguments if name != "self")
    length, is_matrix = op.spec().shape[-1], len(op.spec(other).shape) > 1
    if is_matrix and min(op.shape[-2:]) > MOST_TERMS:
        raise NotLowered("it is a large matrix product")
    row = op.point[:-1] if is_matrix else op.point

    def factors(k: Index) -> tuple[Expr, Expr]:
        column = (*op.point[:-2], k, op.point[-1]) if is_matrix else (k,)
        return term_of(op, "self", (*row, k)), term_of(op, other, column)

    return sum_of_products(op, (factors(fixed(k)) for (k,) in offsets([length], MOST_TERMS)))


@lowers("linalg_cross")
def _cross(op: OpContext) -> Expr:
    dim, op.is_approximate = op["dim"] % len(op.shape), op.dtype.is_floating_point

    def part(tensor: str, component: int) -> Expr:
        value = op.broadcast(tensor, replaced(op.point, dim, fixed(component % 3)))
        return cast(value, arithmetic_dtype(op.dtype))

    def component(k: int) -> Expr:
        i, j = k + 1, k + 2
        return part("self", i) * part("other", j) - part("self", j) * part("other", i)

    return piecewise(op.point[dim], [(k, component(k)) for k in range(3)])


def _per_axis(values: int | Sequence[int], rank: int) -> Sequence[int]:
    values = (values,) if isinstance(values, int) else values
    return tuple(values) * rank if len(values) == 1 else values


def _window(
    op: OpContext, rank: int, stride: Sequence[int], dilation: int | Sequence[int]
) -> Callable[[Sequence[int]], Point]:
    """Maps an offset in the window to the position that it reads, on the last `rank` axes."""
    settings = [_per_axis(values, rank) for values in (stride, op["padding"], dilation)]
    return lambda tap: tuple(
        index.scaled(step).shifted(offset * gap - padding)
        for index, offset, step, padding, gap in zip(op.point[-rank:], tap, *settings, strict=True)
    )


@lowers("convolution.default")
def _convolution(op: OpContext) -> Expr:
    outputs, *window = op.spec("weight").shape
    per_group = outputs // op["groups"]
    if op["transposed"] or per_group > 4 or len(op.shape) != len(window) + 1:
        raise NotLowered("it is transposed, or has over 4 outputs a group")
    batch, channel = op.point[:2]
    first_input = op.domain.div(channel, per_group).scaled(window[0])
    position = _window(op, len(window) - 1, op["stride"], op["dilation"])
    zero, pairs = sum_of(op, ()), []
    for tap in offsets(window, _MOST_TAPS):
        point = (batch, first_input.shifted(tap[0]), *position(tap[1:]))
        weight = term_of(op, "weight", (channel, *map(fixed, tap)))
        pairs.append((read_padded(op, "input", point, zero), weight))
    total = sum_of_products(op, pairs)
    return total if op["bias"] is None else op.add(total, term_of(op, "bias", (channel,)))


@lowers("avg_pool2d", "avg_pool3d")
def _average_pool(op: OpContext) -> Expr:
    if op["ceil_mode"] or not op.dtype.is_floating_point:
        raise NotLowered("it pools integers, or with `ceil_mode`")
    rank = int(op.name[-2])
    window = _per_axis(op["kernel_size"], rank)
    position = _window(op, rank, op["stride"] or window, 1)
    zero = sum_of(op, ())
    taps = [op.point[:-rank] + position(tap) for tap in offsets(window, _MOST_TAPS)]
    summed = sum_of(op, (read_padded(op, "self", point, zero) for point in taps))
    if op["divisor_override"] or op["count_include_pad"]:
        return summed / (op["divisor_override"] or len(taps))
    count = one = constant(1, zero.dtype)
    for dim, width in enumerate(window, -rank):
        indices = (position([offset] * rank)[dim] for offset in range(width))
        inside = (RangeTest(index, 0, op.spec().shape[dim] - 1) for index in indices)
        count = count * sum_of(op, (branch(test, one, zero) for test in inside))
    return summed / count
