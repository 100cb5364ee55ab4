"""The expression IR. A *field* is a tensor given by a formula for its element at (i0, i1, ...).

    y = (u[1:] - u[:-1]) * 2      →      d[i0] = sub(u[i0 + 1], u[i0])
                                         y[i0] = mul(d[i0], 2.0)

A Field is what Halide calls a Func, and its `body` is an Expr. Planning decides later whether a
field ever exists in memory.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse import _torch
from autofuse._stencil.index import ZERO, Point, RangeTest, axes

#: Kernels compute these in float32 variables. Only a cast yields such a value, and it rounds.
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.float32, torch.float64, torch.bool, *HALVES, *INTEGERS)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class NotLowered(Exception):
    """Raised by a lowering rule to leave its node to ATen. The report shows the message."""


@dataclass(eq=False, slots=True, repr=False)
class Expr:
    """A scalar expression: an operator of `emit/scalars.py` applied to `args`, or one of these.

    op        value                                      detail
    constant  a number                                   the number
    scalar    a number that the kernel takes by value    the number of its Graph value
    index     the value of an Index, as an int64         the Index
    load      an element of a field                      the Field and a Point
    tile      an element of a tile                       the Tile and a Point of the loop
    branch    args[0] if a test holds, else args[1]      the RangeTest
    within    whether all args are of moderate size      a range, see `algebra/divisions.py`
    guarded   args[1] if args[0], else a fallback        the fallback: (op, operand, ...), where
                                                         an int operand is a position in args
    gather    the element at the positions in args       the Field
    total     the result of a reduction                  the Field whose body is the `reduce`

    Each of the following is the whole body of a field, and says what storing that field does.

    reduce    combines args[0] over all points           "add", "max" or "min"
    check     fails the call if args[0] is true anywhere
    copy      stores args[0], for a scatter to change
    scatter   puts args[0] at the positions args[1:]     the target Field, and whether it adds
    """

    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...] = ()
    detail: Any = None

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)


@dataclass(eq=False, repr=False)
class Field:
    """A tensor as a function of its index.

    A kernel may evaluate the body outside the shape, in the arm of a branch that is not taken. The
    value is then meaningless but harmless, because loads from memory are clamped into bounds.
    """

    #: The number of the Graph value that the field comes from.
    value: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The strides that the field has if it is stored.
    stride: tuple[int, ...]
    #: None for a field that no kernel computes: an input, a constant table or an ATen call's
    #: result.
    body: Expr | None = None
    #: The elements of a constant table, if they are known at compile time.
    elements: Sequence[float] | None = None
    #: Whether it is a one-element CPU tensor, which a GPU kernel takes by value.
    by_value: bool = False
    #: Whether planning must store it in an earlier kernel than its readers, whatever the cost.
    is_stored: bool = False
    #: 0 for the Graph value itself. Helper fields that compute it, such as the terms of a sum,
    #: count from 1.
    helper: int = 0

    @property
    def is_reduction(self) -> bool:
        return self.body is not None and self.body.op in ("reduce", "check")

    @property
    def is_check(self) -> bool:
        return self.body is not None and self.body.op == "check"

    @property
    def scatters_into(self) -> Field | None:
        return self.body.detail[0] if self.body and self.body.op == "scatter" else None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def tile_itemsize(self) -> int:
        """The bytes that planning allows for one element in a tile, where halves are floats."""
        return max(_torch.itemsize(self.dtype), 4)

    def load(self, point: Point) -> Expr:
        return Expr("load", self.dtype, detail=(self, point))

    def reads(self) -> list[tuple[Field, Point]]:
        """The fields and points that the body reads. An indirect read is listed at point zero."""
        body = [self.body] if self.body else []
        anywhere = [(field, (ZERO,) * len(field.shape)) for field in read_indirectly(body)]
        return loads(body) + anywhere

    def is_identity_read(self, point: Point, shape: Sequence[int]) -> bool:
        """Whether a reader of this shape that loads `point` gets the element at its own index."""
        if self.shape != tuple(shape):
            return False
        pairs = zip(point, axes(len(point)), shape, strict=True)
        return all(index == own or extent == 1 for index, own, extent in pairs)


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps or overlap: row-major, or with the axes in the order of `like`."""
    order = list(reversed(range(len(shape))))
    if like is not None and all(step or n == 1 for step, n in zip(like, shape, strict=True)):
        order.sort(key=like.__getitem__)
    strides, step = [0] * len(shape), 1
    for number in order:
        strides[number] = step
        step *= max(shape[number], 1)
    return tuple(strides)


def constant(number: Any, dtype: torch.dtype) -> Expr:
    """The number rounded to `dtype`. Raises NotLowered if the dtype cannot hold it."""
    if not isinstance(number, int | float):
        raise NotLowered("one of its numbers is not real")
    if dtype == torch.bool:
        number = bool(number)
    elif dtype in INTEGERS:
        if not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max:
            # Some operators wrap it, and others raise.
            raise NotLowered("one of its numbers does not fit the dtype")
        number = int(number)
    elif dtype in HALVES:
        number = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    else:
        number = float(number) if dtype == torch.float64 else ctypes.c_float(number).value
    return Expr("constant", dtype, detail=number)


def identity(combine: str, dtype: torch.dtype) -> Expr:
    """The identity element of a reduction, such as 0 for "add"."""
    if combine in ("add", "or"):
        return constant(0, dtype)
    if dtype.is_floating_point:
        return constant(math.inf if combine == "min" else -math.inf, dtype)
    return constant(torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min, dtype)


def apply(op: str, *operands: Expr | float) -> Expr:
    """Applies an operator to operands of one dtype. Python numbers are converted to that dtype."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    args = tuple(x if isinstance(x, Expr) else constant(x, dtype) for x in operands)
    assert all(arg.dtype == dtype for arg in args), f"{op} of mixed dtypes"
    return Expr(op, torch.bool if op in COMPARISONS else dtype, args)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    if value.op == "constant" and value.dtype.is_floating_point and dtype.is_floating_point:
        return constant(value.detail, dtype)
    return Expr("cast", dtype, (value,))


def where(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """A choice that depends on data."""
    return Expr("where", chosen.dtype, (condition, chosen, otherwise))


def branch(test: RangeTest, inside: Expr, outside: Expr) -> Expr:
    """A choice that depends only on the index, and so can often be decided at compile time."""
    return Expr("branch", inside.dtype, (inside, outside), test)


def postorder(
    roots: Iterable[Expr], follow: Callable[[Expr], Sequence[Expr]] = lambda expr: expr.args
) -> list[Expr]:
    """Lists each expression once, after its arguments. Chains can be too long for recursion."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        expr, finished = stack.pop()
        if finished:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(follow(expr)))
    return order


def read_at_other_points(readers: Iterable[Field]) -> set[Field]:
    """The fields that some reader loads at a point other than its own index."""
    return {
        source
        for reader in readers
        for source, point in reader.reads()
        if not source.is_identity_read(point, reader.shape)
    }


def loads(roots: Iterable[Expr]) -> list[tuple[Field, Point]]:
    return [expr.detail for expr in postorder(roots) if expr.op == "load"]


def read_indirectly(roots: Iterable[Expr]) -> list[Field]:
    """The fields that are gathered from, scattered into or totalled. These must be in memory."""
    return [
        expr.detail[0] if expr.op == "scatter" else expr.detail
        for expr in postorder(roots)
        if expr.op in ("gather", "total", "scatter")
    ]
