"""Gives a short finite difference a canonical form, so that mirror images compare equal.

    (u[i+2] - 2·u[i+1] + u[i])²  and  (u[i] - 2·u[i+1] + u[i+2])²      →      one formula

It applies only to the operand of a square or of `abs`, where the sign does not matter. Below, a, b
and c are one value at three shifts, in order, and p, q and r are numbers.

    written, in any order    becomes                          where
    p·x + q·y                p·x + q·y                        |p| >= |q|
    p·a + q·b + r·c          (p·a + q·b) + r·c                |p| > |r|
    p·a + q·b - p·c          (p·a - p·c) + q·b
    p·a + q·b + p·c          (p·a + q/2·b) + (q/2·b + p·c)

As in eager, each term passes through at most one product and two sums, so the error has the same
bound: three roundings of |p·a| + |q·b| + |r·c|. No form prefers a direction, so a solver that keeps
a mirror symmetry to the last bit still does. The last form is exact for a smooth a - 2·b + c, as
eager's is.
"""

from __future__ import annotations

from typing import NamedTuple

from autofuse._stencil.algebra.formulas import FormulaTable, ShiftedFormula

#: Weights must lie between this and its inverse, where halving them is exact.
_LARGEST_WEIGHT = 2.0**30


class _Tap(NamedTuple):
    """One weighted term of a difference."""

    weight: float
    term: ShiftedFormula

    def times(self, factor: float) -> _Tap:
        return _Tap(self.weight * factor, self.term)


def up_to_sign(term: ShiftedFormula, formulas: FormulaTable) -> ShiftedFormula:
    """The canonical form of the term or of its negative, or the term itself if it has none."""
    taps = sorted(_taps(term), key=lambda tap: tap.term.order)
    is_stencil = len({tap.term for tap in taps}) == 3 and len({t.term.formula for t in taps}) == 1
    if len(taps) != 2 and not (len(taps) == 3 and is_stencil):
        return term
    if abs(taps[0].weight) < abs(taps[-1].weight):
        taps.reverse()
    first, *middle, last = (tap.times(-1 if taps[0].weight < 0 else 1) for tap in taps)

    def plus(left: _Tap, right: _Tap) -> _Tap:
        """Orders the sum by weight, since `scalars.fused_product` fuses the last product."""
        left, right = sorted((left, right), key=lambda tap: -abs(tap.weight))
        sign = -1 if left.weight < 0 else 1
        op = "fusible_sub" if sign * right.weight < 0 else "fusible_add"
        sizes = [_scaled(tap.term, abs(tap.weight), formulas) for tap in (left, right)]
        return _Tap(sign, formulas.apply(op, term.formula.dtype, sizes))

    if not middle:
        return plus(first, last).term
    if first.weight == last.weight:
        half = middle[0].times(0.5)
        return plus(plus(first, half), plus(half, last)).term
    if first.weight == -last.weight:
        return plus(plus(first, last), middle[0]).term
    return plus(plus(first, middle[0]), last).term


def _taps(term: ShiftedFormula, sums: int = 2) -> list[_Tap]:
    """Flattens up to `sums` levels of contractible sums into their weighted terms."""
    op, operands = term.formula.op, term.operands
    if sums and op in ("fusible_add", "fusible_sub"):
        left, right = (_taps(operand, sums - 1) for operand in operands)
        return [*left, *(tap.times(-1 if op == "fusible_sub" else 1) for tap in right)]
    if op == "neg":
        return [_Tap(-1, operands[0])]
    if op == "mul":
        for (factor, _), other in (operands, operands[::-1]):
            is_number = factor.op == "constant"
            if is_number and 1 / _LARGEST_WEIGHT < abs(factor.detail) < _LARGEST_WEIGHT:
                return [_Tap(factor.detail, other)]
    return [_Tap(1, term)]


def _scaled(term: ShiftedFormula, weight: float, formulas: FormulaTable) -> ShiftedFormula:
    if weight == 1:
        return term
    dtype = term.formula.dtype
    return formulas.apply("mul", dtype, [term, formulas.apply("constant", dtype, detail=weight)])
