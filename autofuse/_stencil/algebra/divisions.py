"""Removes float64 divisions where `lossy=True` allows it. Float32 divisions are too cheap to gain.

    written                        becomes                          where
    (a/x + b/y) / (c/x + d/y)      (a·y + b·x)·k / (c·y + d·x)·k    there are 2 to 6 divisors
    a / x                          a · (1/x)                        x is reused, or on CUDA
    1 / x                          r + r·(e + e²), e = 1 - x·r      on CUDA, from a rough inverse r

Here k is a power of two that prevents underflow. Each rewrite is accurate only for operands of
moderate size, so it is guarded by a run-time test. A point that fails the test, as with a zero
divisor, inf or NaN, divides as written.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from autofuse._stencil.expression import Expr, Field, apply, constant, loads, read_at_other_points
from autofuse._stencil.lowering.program import LoweredProgram

_SUMS = ("fusible_add", "fusible_sub")
_MOST_DIVISORS = 6
#: Larger sums are not analysed, which keeps the pass linear in the size of the program.
_LARGEST_SUM = 64
_DEEPEST_BODY = 6
#: The product of the merged divisors lies between 2^-this and 2^this.
_MAX_EXPONENT = 384


class _ExponentRange(NamedTuple):
    """The numbers from 2^lowest to below 2^(lowest + width). The width is a power of two."""

    lowest: int
    width: int
    has_either_sign: bool

    def holds(self, *values: Expr) -> Expr:
        return Expr("within", torch.bool, values, self)


#: The numbers whose inverse is a normal number.
_INVERTIBLE = _ExponentRange(-512, 1024, has_either_sign=True)
#: A merged denominator is at most 2^(2·_MAX_EXPONENT) times eager's. If it is in this range,
#: eager's denominator has not underflowed.
_MERGED = _ExponentRange(2 * _MAX_EXPONENT - 1000, 1024, has_either_sign=True)


class _QuotientSum(NamedTuple):
    """Describes a sum of quotients: its distinct divisors, and its number of operations."""

    divisors: dict[Hashable, Expr]
    size: int


_NONE = _QuotientSum({}, 1)


def merge_divisions(program: LoweredProgram, target: str) -> bool:
    """Rewrites the program in place, and returns whether anything changed."""
    live = program.live_fields()
    fields = [
        field for field in live if field in program.contractible and field.dtype == torch.float64
    ]
    operands = read_at_other_points(live)
    finder = _QuotientFinder(field for field in fields if field not in operands)
    divisions = {f: f.body for f in fields if f.body and _is_division(f.body)}
    uses = Counter(_key(body.args[1]) for body in divisions.values())

    bodies = {}
    for field, body in divisions.items():
        divisors = finder.quotients(body.args[1]).divisors
        is_inverted = target == "cuda" or uses[_key(body.args[1])] > 1
        if 2 <= len(divisors) <= _MOST_DIVISORS:
            common = _CommonDenominator(finder, divisors)
            top, bottom = (common.scaled(side) for side in body.args)
            fast = _times_inverse(top, bottom, target) if is_inverted else top / bottom
            tests = common.test, _MERGED.holds(bottom), apply("lt", apply("abs", fast), math.inf)
            written = ("div", *map(common.as_written, body.args))
            is_safe = functools.reduce(functools.partial(apply, "and"), tests)
            bodies[field] = _guarded(is_safe, fast, written)
        elif is_inverted:
            fast = _times_inverse(body.args[0], body.args[1], target)
            bodies[field] = _guarded(_INVERTIBLE.holds(body.args[1]), fast, ("div", *body.args))
    return program.rewrite(bodies)


def _is_division(expr: Expr) -> bool:
    """Whether it divides by a field. Lowering has already handled division by a single number."""
    return expr.op == "div" and any(field.numel > 1 for field, _ in loads(expr.args[1:]))


def _key(expr: Expr) -> Hashable:
    return expr.detail if expr.op == "load" else expr


def _times_inverse(top: Expr, bottom: Expr, target: str) -> Expr:
    if target == "cuda":
        # One refinement step cubes the error, from 2^-19 to below the last place.
        rough = apply("rough_inverse", bottom)
        error = apply("fusible_sub", 1, bottom * rough)
        inverse = apply("fusible_add", rough, rough * apply("fusible_add", error, error * error))
    else:
        inverse = apply("div", 1, bottom)
    return inverse if top.op == "constant" and top.detail == 1 else top * inverse


def _guarded(test: Expr, fast: Expr, written: tuple[Any, ...]) -> Expr:
    """`fast` where `test` holds, and otherwise `written`, a tree of (operator, operands...).

    The tree goes into the Expr's `detail`, so that the cost model does not count the rare path.
    """
    operands: dict[Expr, int] = {}

    def numbered(tree: Any) -> Any:
        if isinstance(tree, Expr):
            return operands.setdefault(tree, 2 + len(operands))
        return tree[0], *map(numbered, tree[1:])

    formula = numbered(written)
    return Expr("guarded", fast.dtype, (test, fast, *operands), formula)


class _QuotientFinder:
    """Finds which fields are linear in quotients. None of the fields may be read at a shift."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self._found: dict[Field, _QuotientSum] = {}
        for field in fields:
            assert field.body is not None
            self._found[field] = self.quotients(field.body)

    def inlined(self, expr: Expr) -> Expr:
        """Replaces a load of a field that has quotients with that field's body."""
        while expr.op == "load" and self.quotients(expr).divisors:
            expr = expr.detail[0].body
        return expr

    def quotients(self, expr: Expr, depth: int = 0) -> _QuotientSum:
        if expr.op == "load":
            return self._found.get(expr.detail[0], _NONE)
        if _is_division(expr):
            divisor = expr.args[1]
            is_merged = len(self.quotients(divisor).divisors) > 1
            return _NONE if is_merged else _QuotientSum({_key(divisor): divisor}, 1)
        if expr.op not in (*_SUMS, "mul", "neg") or depth > _DEEPEST_BODY:
            return _NONE
        parts = [self.quotients(arg, depth + 1) for arg in expr.args]
        divisors = {key: value for part in parts for key, value in part.divisors.items()}
        size = 1 + sum(part.size for part in parts)
        is_power = expr.op == "mul" and len(divisors) < sum(len(part.divisors) for part in parts)
        if not divisors or is_power or size > _LARGEST_SUM:
            return _NONE
        return _QuotientSum(divisors, size)


class _CommonDenominator:
    """Clears the quotients from sums, by multiplying them by the product of the divisors.

    The factor also includes a power of two that makes it at least one. So an intermediate result
    underflows only if eager's does. It overflows whenever eager's does, which shows in the result.
    """

    def __init__(self, finder: _QuotientFinder, divisors: dict[Hashable, Expr]) -> None:
        self._finder, self._divisors = finder, divisors
        each = 1 << (_MAX_EXPONENT // len(divisors)).bit_length() - 1
        self._scale = constant(2.0 ** (each * len(divisors)), torch.float64)
        # A negative factor would flip the sign of a zero.
        self.test = _ExponentRange(-each, 2 * each, has_either_sign=False).holds(*divisors.values())

    def _has_quotients(self, expr: Expr) -> bool:
        return not self._divisors.keys().isdisjoint(self._finder.quotients(expr).divisors)

    def _factor(self, without: Hashable = None) -> Expr:
        others = (x for key, x in self._divisors.items() if key != without)
        return functools.reduce(operator.mul, others) * self._scale

    def scaled(self, expr: Expr) -> Expr:
        """`expr` times the factor, without any division."""
        if not self._has_quotients(expr):
            return _product(self._factor(), expr)
        expr = self._finder.inlined(expr)
        if expr.op == "div":
            return _product(self._factor(without=_key(expr.args[1])), expr.args[0])
        if expr.op == "mul":
            linear, other = expr.args[:: 1 if self._has_quotients(expr.args[0]) else -1]
            return _product(self.scaled(linear), other)
        return apply(expr.op, *map(self.scaled, expr.args))

    def as_written(self, expr: Expr) -> Any:
        """The original formula, as a tree for `_guarded`."""
        if not self._has_quotients(expr):
            return expr
        expr = self._finder.inlined(expr)
        return expr.op, *(expr.args if expr.op == "div" else map(self.as_written, expr.args))


def _product(scaled: Expr, factor: Expr) -> Expr:
    """`scaled * factor`, with (x·2^n)·c folded to x·(2^n·c) so that the scaling is free."""
    power = scaled.args[-1]
    if scaled.op == "mul" and power.op == factor.op == "constant":
        both = power.detail * factor.detail
        if abs(math.frexp(power.detail)[0]) == 0.5 and 1 <= abs(both) <= 2.0 ** (2 * _MAX_EXPONENT):
            return scaled.args[0] * both
    return scaled * factor
