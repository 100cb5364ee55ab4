"""Value numbering up to a shift: expressions that differ only by a shift get the same Formula.

u[i + 1] - u[i]         →      formula F at shift 0
u[i] - u[i - 1]         →      formula F at shift -1
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autofuse._stencil.expression import Expr, Field
from autofuse._stencil.index import Point
from autofuse._stencil.planning.costs import price

#: A distance along each axis, or None for an axis on which the value does not depend.
Shift = tuple[int | None, ...]
_COMMUTATIVE = ("add", "fusible_add", "mul")


@dataclass(eq=False)
class Formula:
    """Like an Expr, but each operand has a shift relative to the formula's own position.

    The detail of a load is the field and, for each of its axes, either a constant Index or the
    number of the loop axis that it follows. Loads wrap around the field, so slices and rolls look
    alike.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[ShiftedFormula, ...]
    detail: Any
    number: int
    #: The number of operations, and their cost in float32. A subexpression that two different
    #: operands share is counted twice.
    size: int
    work: float


class ShiftedFormula(NamedTuple):
    """A formula, evaluated at the index plus a shift."""

    formula: Formula
    shift: Shift

    @property
    def operands(self) -> list[ShiftedFormula]:
        return [
            ShiftedFormula(own, _moved(shift, self.shift, 1))
            for own, shift in self.formula.operands
        ]

    @property
    def order(self) -> tuple[int, list[int]]:
        return self.formula.number, [distance or 0 for distance in self.shift]


def _moved(shift: Shift, by: Shift, sign: int) -> Shift:
    return tuple(a if a is None else a + sign * (b or 0) for a, b in zip(shift, by, strict=True))


class FormulaTable:
    """Interns the formulas of all fields of one rank."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._unique: dict[tuple[Any, ...], Formula] = {}

    def apply(
        self,
        op: str,
        dtype: torch.dtype,
        operands: Sequence[ShiftedFormula] = (),
        detail: Any = None,
    ) -> ShiftedFormula:
        shift = tuple(
            min((d for term in operands if (d := term.shift[n]) is not None), default=None)
            for n in range(self._rank)
        )
        relative = tuple(ShiftedFormula(own, _moved(at, shift, -1)) for own, at in operands)
        ordered = sorted(relative, key=lambda term: term.order) if op in _COMMUTATIVE else relative
        key = op, dtype, repr(detail) if op == "constant" else detail, *ordered
        if key not in self._unique:
            distinct = [term.formula for term in dict.fromkeys(relative)]
            size = 1 + sum(formula.size for formula in distinct)
            work = price(Expr(op, torch.float32)) * bool(distinct) + sum(f.work for f in distinct)
            self._unique[key] = Formula(op, dtype, relative, detail, len(self._unique), size, work)
        return ShiftedFormula(self._unique[key], shift)

    def load(self, field: Field, point: Point) -> ShiftedFormula | None:
        """None unless each index is a constant, or a distinct loop axis shifted or rolled."""
        follows: list[Any] = []
        shift: list[int | None] = [None] * self._rank
        for index, extent in zip(point, field.shape, strict=True):
            atom = index.atom
            if atom and atom.kind == "mod" and atom.parameters == (extent,) and not index.offset:
                index = atom.operand
            if not index.terms:
                follows.append(index)
            elif index.axis is None or shift[index.axis] is not None:
                return None
            else:
                follows.append(index.axis)
                shift[index.axis] = index.offset
        formula, _ = self.apply("load", field.dtype, detail=(field, tuple(follows)))
        return ShiftedFormula(formula, tuple(shift))
