"""The one intermediate form: scalar expressions, and fields that have one for every index."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse import _torch
from autofuse._stencil.index import ZERO, Point, RangeTest, axes

#: Held in float32 variables. Only a cast makes one, and it rounds.
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.float32, torch.float64, torch.bool, *HALVES, *INTEGERS)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class NotLowered(Exception):
    """This node has to stay an ATen call. The message says why."""


@dataclass(eq=False, slots=True, repr=False)
class Expr:
    """An operator of `emit/scalars.py` applied to the arguments, or one of these:

    op        value                                   detail
    constant  a number                                the number
    scalar    a number that is passed by value        the number of its Graph value
    index     a position, as an int64                 the Index
    load      an element of a field                   the Field and a Point
    tile      an element of a tile                    the Tile and a Point of the loop
    branch    args[0] where a test holds, or args[1]  the Test
    within    whether all of args are in a range      its exponent, width and `has_either_sign`
    guarded   args[1] where args[0], or a formula     it, as nested operators and places in args
    gather    an element at the positions in args     the Field
    total     the result of a reduction               the Field of its terms

    These make up the whole body of a field, and say what storing that field does:

    reduce    combines args[0] over all points        "add", "max" or "min"
    check     fails if args[0] is true anywhere
    scatter   puts args[0] at the positions args[1:]  the Field, and whether it adds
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

    The body may be evaluated outside the shape, in the arm of a branch that is not taken. It then
    gives a meaningless value and does no harm: only loads from memory are kept in bounds.
    """

    #: The Graph value that it comes from.
    value: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The layout, should it be in memory.
    stride: tuple[int, ...]
    #: None for what is in memory from the start: an input, a table or an ATen call's result.
    body: Expr | None = None
    #: The elements of a table, if they are known now.
    elements: Sequence[float] | None = None
    #: Whether it is one number in a CPU tensor, which a GPU kernel takes by value.
    by_value: bool = False
    #: Whether it is stored before any of its readers runs, whatever that costs.
    is_stored: bool = False
    #: From 1, for the further fields that one Graph value needs, such as the terms of a sum.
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
        """What it reads at unknown points counts as read at its first."""
        body = [self.body] if self.body else []
        anywhere = [(field, (ZERO,) * len(field.shape)) for field in read_indirectly(body)]
        return loads(body) + anywhere

    def is_identity_read(self, point: Point, shape: Sequence[int]) -> bool:
        """Whether a field of this shape that reads it at this point gets its own element."""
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
    """What a reduction starts from."""
    if combine in ("add", "or"):
        return constant(0, dtype)
    if dtype.is_floating_point:
        return constant(math.inf if combine == "min" else -math.inf, dtype)
    return constant(torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min, dtype)


def apply(op: str, *operands: Expr | float) -> Expr:
    """An operator on operands of one dtype, which plain numbers take on."""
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
    return Expr("where", chosen.dtype, (condition, chosen, otherwise))


def branch(test: RangeTest, inside: Expr, outside: Expr) -> Expr:
    return Expr("branch", inside.dtype, (inside, outside), test)


def postorder(
    roots: Iterable[Expr], follow: Callable[[Expr], Sequence[Expr]] = lambda expr: expr.args
) -> list[Expr]:
    """Each expression once, after its arguments. It does not recurse: chains can be very long."""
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
    """The fields of which some reader takes another element than the one at its own index."""
    return {
        source
        for reader in readers
        for source, point in reader.reads()
        if not source.is_identity_read(point, reader.shape)
    }


def loads(roots: Iterable[Expr]) -> list[tuple[Field, Point]]:
    return [expr.detail for expr in postorder(roots) if expr.op == "load"]


def read_indirectly(roots: Iterable[Expr]) -> list[Field]:
    """The fields that are used at points which no index gives, and so must be in memory."""
    return [
        expr.detail[0] if expr.op == "scatter" else expr.detail
        for expr in postorder(roots)
        if expr.op in ("gather", "total", "scatter")
    ]
