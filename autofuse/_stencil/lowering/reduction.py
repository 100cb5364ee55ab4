"""Rules for reductions. The number of terms selects one of three forms.

up to 32 terms     u.sum(0)      →      y[i0] = 0 + u[0, i0] + u[1, i0] + u[2, i0]
a long axis        u.sum(0)      →      a tree of such sums, with each level stored
the whole grid     u.sum()       →      terms[i0, i1] = reduce(add, u[i0, i1])
                                        y = total(terms)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from autofuse._graph.graph import Ref
from autofuse._stencil.expression import Expr, NotLowered, apply, branch, cast, identity
from autofuse._stencil.index import UNBOUNDED, Point, RangeTest, fixed, replaced
from autofuse._stencil.lowering.context import OpContext, lowers
from autofuse._stencil.lowering.short_sums import (
    MOST_TERMS,
    offsets,
    sum_of,
    sum_of_products,
    term_of,
)

#: The most terms that one level of the tree combines.
_RADIX = 16

#: Returns the term of a reduction at a point of its operand.
_Term = Callable[[Point], Expr]


def _dims(op: OpContext) -> list[int]:
    dims = op.arguments.get("dim")
    if dims == () and op.name in ("any", "all"):
        raise NotLowered("it reduces over no axis")  # For sum and the like it means all axes.
    dims = (dims,) if isinstance(dims, int) else dims
    return sorted(map(op.dim, dims)) if dims else list(range(len(op.spec().shape)))


def _count(op: OpContext) -> int:
    return math.prod(op.spec().shape[dim] for dim in _dims(op))


def _terms(op: OpContext, combine: str, each: Callable[[Expr], Expr] = lambda x: x) -> list[Expr]:
    """The few values that the rule must still combine for the element at `op.point`.

    `each` is applied to every element of the operand first.
    """
    shape, dims = op.spec().shape, _dims(op)
    if _count(op) > MOST_TERMS and math.prod(op.shape) == 1:
        (ref,) = op.unflattened(["self"])
        return [_total(op, combine, ref, lambda point: each(term_of(op, ref, point)))]

    def operand(point: Point) -> Expr:
        return each(term_of(op, "self", point))

    term: _Term = operand
    if _count(op) > MOST_TERMS and op.field().body is None and not op.is_in_loop:
        raise NotLowered("nothing is computed before it, so there is nothing to fuse it with")
    while (count := math.prod(shape[dim] for dim in dims)) > MOST_TERMS:
        longest = max(dims, key=shape.__getitem__)
        length = -(-shape[longest] // min(-(-count // MOST_TERMS), _RADIX))
        shape, term = _tree_level(op, combine, shape, longest, length, term)
    is_kept = len(op.shape) == len(shape)
    others = [index for dim, index in enumerate(op.point) if not (is_kept and dim in dims)]
    terms = []
    for positions in offsets([shape[dim] for dim in dims], MOST_TERMS):
        point = list(others)
        for dim, position in zip(dims, positions, strict=True):
            point.insert(dim, fixed(position))
        terms.append(term(tuple(point)))
    return terms


def _total(op: OpContext, combine: str, like: Ref, term: _Term) -> Expr:
    """Reduces the whole grid. Each block stores a partial result, which a later kernel combines."""
    spec = op.spec(like)
    with op.over(spec.shape):
        value = term(op.point)
    dtype = value.dtype
    if combine == "add" and dtype == torch.float32 and op.device == "cuda":
        value = cast(value, torch.float64)  # A thread's long serial sum needs the precision.
    terms = op.helper(spec.shape, Expr("reduce", value.dtype, (value,), combine), spec.stride)
    return cast(Expr("total", value.dtype, detail=terms), dtype)


def _tree_level(
    op: OpContext, combine: str, shape: Sequence[int], dim: int, length: int, term: _Term
) -> tuple[tuple[int, ...], _Term]:
    """Stores one level of the tree, which shortens axis `dim` to `length`.

    Element i combines the terms i, i + length, i + 2·length and so on, so that adjacent points read
    adjacent memory. Returns the level's shape and its terms.
    """
    shorter = (*shape[:dim], length, *shape[dim + 1 :])
    parts = []
    with op.over(shorter):
        for start in range(0, shape[dim], length):
            part = term(replaced(op.point, dim, op.point[dim].shifted(start)))
            if start + length > shape[dim]:
                exists = RangeTest(op.point[dim], -UNBOUNDED, shape[dim] - 1 - start)
                part = branch(exists, part, identity(combine, part.dtype))
            parts.append(part)
    while len(parts) > 1:
        pairs = (parts[n : n + 2] for n in range(0, len(parts), 2))
        parts = [functools.reduce(functools.partial(apply, combine), pair) for pair in pairs]
    level = op.helper(shorter, parts[0], op.spec().stride)
    level.is_stored = True
    return shorter, level.load


@lowers("sum.default", "sum.dim_IntList", "mean.default", "mean.dim")
def _sum_or_mean(op: OpContext) -> Expr:
    terms = _terms(op, "add")
    if op.device == "cuda":  # Eager keeps four running sums, on any axis but the innermost.
        parts = (terms[first::4] for first in range(min(len(terms), 4)))
        total = sum_of(op, (functools.reduce(op.add, part) for part in parts))
    else:
        total = sum_of(op, terms)
    if op.name == "sum":
        return total
    return total * (1 / _count(op)) if op.device == "cuda" else total / _count(op)


@lowers("amax", "amin", "max.default", "min.default")
def _extreme(op: OpContext) -> Expr:
    return functools.reduce(functools.partial(apply, op.name[-3:]), _terms(op, op.name[-3:]))


@lowers("prod.default", "prod.dim_int")
def _product(op: OpContext) -> Expr:
    if _count(op) > MOST_TERMS:
        raise NotLowered(f"it multiplies over {MOST_TERMS} terms")
    op.is_approximate = op.dtype.is_floating_point
    return functools.reduce(functools.partial(apply, "mul"), _terms(op, "mul"))


@lowers("any.default", "any.dim", "any.dims", "all.default", "all.dim", "all.dims")
def _quantifier(op: OpContext) -> Expr:
    is_any = op.name == "any"
    terms = _terms(op, "max" if is_any else "min", lambda x: cast(cast(x, torch.bool), torch.int32))
    combine = functools.partial(apply, "or" if is_any else "and")
    return functools.reduce(combine, [cast(term, torch.bool) for term in terms])


@lowers("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def _norm(op: OpContext) -> Expr:
    order, magnitude = op["p" if op.name == "norm" else "ord"], functools.partial(apply, "abs")
    if order == math.inf:
        return functools.reduce(functools.partial(apply, "max"), _terms(op, "max", magnitude))
    if order == 1 or (_count(op) == 1 and order == 2):
        return sum_of(op, _terms(op, "add", magnitude))
    if order != 2:
        raise NotLowered("its order is not 1, 2 or inf")
    return apply("sqrt", sum_of(op, _terms(op, "add", lambda x: x * x)))


@lowers("dot", "vdot")
def _dot(op: OpContext) -> Expr:
    names = list(op.arguments)
    if op.spec().numel <= MOST_TERMS:
        points = ((fixed(k),) for (k,) in offsets(op.spec().shape, MOST_TERMS))
        return sum_of_products(op, ([term_of(op, name, at) for name in names] for at in points))
    x, y = op.unflattened(names)
    total = _total(op, "add", x, lambda point: term_of(op, x, point) * term_of(op, y, point))
    return sum_of(op, [total])
