"""Replaces fields that are shifts of each other with loads of one field, which is computed once.

    left[i]  = f(u[i], u[i + 1])                 shared[i] = f(u[i], u[i + 1])
    right[i] = f(u[i + 1], u[i + 2])      →      left[i]   = shared[i]
                                                 right[i]  = shared[i + 1]

Such fields arise when a program shifts first and computes afterwards. WENO's reconstructions from
the left and from the right of a face, for example, compute the same smoothness indicators.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from autofuse._stencil.algebra.differences import up_to_sign
from autofuse._stencil.algebra.formulas import Formula, FormulaTable, ShiftedFormula
from autofuse._stencil.domain import Domain, full_box
from autofuse._stencil.expression import Expr, Field, dense_strides, postorder, read_at_other_points
from autofuse._stencil.index import axis
from autofuse._stencil.lowering.program import LoweredProgram

#: In float32 operations. A cheaper formula is recomputed faster than it is read from a tile.
_WORTH_SHARING = 8
#: Larger formulas are not analysed, which keeps the pass linear in the size of the program.
_LARGEST_FORMULA = 160
#: The largest distance between the shifts of fields that are shared.
_FARTHEST = 4
_NO_FORMULA = ("index", "branch", "gather", "reduce", "check", "scatter", "copy")


def share_shifted_fields(program: LoweredProgram) -> bool:
    """Rewrites the program in place, and returns whether anything changed."""
    fields = program.live_fields()
    terms = _terms(fields)
    repeated = {field for group in _groups(terms, terms) for field in group}
    # Share only the outermost repeated fields. Their operands are inlined into the shared body.
    outermost = set(program.tensors.values())
    for field in (field for field in fields if field not in repeated):
        outermost.update(source for source, _ in field.reads())

    bodies: dict[Field, Expr] = {}
    for group in _groups([field for field in terms if field in outermost], terms):
        bodies |= _as_loads(group, terms)
    return program.rewrite(bodies)


def _terms(fields: Sequence[Field]) -> dict[Field, ShiftedFormula]:
    """The formula of each field that has one.

    A formula includes the fields that it reads, except those that some reader takes at a shift.
    """
    operands = read_at_other_points(fields)
    of_rank = functools.cache(FormulaTable)
    terms: dict[Field, ShiftedFormula] = {}
    inlined: dict[Field, ShiftedFormula] = {}
    for field in fields:
        term = _term(field, inlined, of_rank(len(field.shape)))
        if term and term.formula.size <= _LARGEST_FORMULA:
            terms[field] = term
            if field not in operands:
                inlined[field] = term
    return terms


def _term(
    field: Field, inlined: Mapping[Field, ShiftedFormula], formulas: FormulaTable
) -> ShiftedFormula | None:
    assert field.body is not None
    found: dict[Expr, ShiftedFormula] = {}
    for expr in postorder([field.body]):
        operands = [found[arg] for arg in expr.args]
        if expr.op in _NO_FORMULA or any(term.formula.size > _LARGEST_FORMULA for term in operands):
            return None
        if expr.op == "abs" or (expr.op == "mul" and operands[0] == operands[1]):
            operands = [up_to_sign(operands[0], formulas)] * len(operands)
        if expr.op != "load":
            found[expr] = formulas.apply(expr.op, expr.dtype, operands, expr.detail)
        elif term := inlined.get(expr.detail[0]) or formulas.load(*expr.detail):
            found[expr] = term
        else:
            return None
    return found[field.body]


def _groups(fields: Collection[Field], terms: Mapping[Field, ShiftedFormula]) -> list[list[Field]]:
    """Groups the fields that have the same costly formula at different, nearby shifts."""
    alike: dict[Formula, list[Field]] = defaultdict(list)
    for field in fields:
        if terms[field].formula.work >= _WORTH_SHARING:
            alike[terms[field].formula].append(field)

    def spread(group: list[Field]) -> int:
        along = zip(*(terms[field].order[1] for field in group), strict=True)
        return max((max(distances) - min(distances) for distances in along), default=0)

    return [group for group in alike.values() if 0 < spread(group) <= _FARTHEST]


def _as_loads(group: Sequence[Field], terms: Mapping[Field, ShiftedFormula]) -> dict[Field, Expr]:
    """A new body for each field of the group: a load of one new field that covers them all."""
    first, formula = group[0], terms[group[0]].formula
    shifts = [terms[field].order[1] for field in group]
    origin = tuple(map(min, zip(*shifts, strict=True)))
    shape, periods = [], _periods(formula)
    for n, start in enumerate(origin):
        extents = [field.shape[n] for field in group]
        ends = [shift[n] - start + extent for shift, extent in zip(shifts, extents, strict=True)]
        shape.append(extents[0] if len({*extents, *periods[n]}) == 1 else max(ends))

    body = _expression_builder(Domain(full_box(shape)))(ShiftedFormula(formula, origin))
    shared = Field(first.value, tuple(shape), first.dtype, dense_strides(shape, first.stride), body)
    bodies = {}
    for field, shift in zip(group, shifts, strict=True):
        domain = Domain(full_box(field.shape))
        point = (domain.mod(axis(n).shifted(d - origin[n]), shape[n]) for n, d in enumerate(shift))
        bodies[field] = shared.load(tuple(point))
    return bodies


def _periods(formula: Formula) -> dict[int, set[int]]:
    """For each axis, the extents of the fields that are read along it."""
    periods: dict[int, set[int]] = defaultdict(set)
    stack = [formula]
    while stack:
        formula = stack.pop()
        stack.extend({operand.formula for operand in formula.operands})
        if formula.op == "load":
            source, follows = formula.detail
            for followed, extent in zip(follows, source.shape, strict=True):
                if isinstance(followed, int):
                    periods[followed].add(extent)
    return periods


def _expression_builder(domain: Domain) -> Callable[[ShiftedFormula], Expr]:
    """Returns a function that converts a formula back to an Expr."""

    @functools.cache
    def written(term: ShiftedFormula) -> Expr:
        formula = term.formula
        if formula.op != "load":
            args = tuple(map(written, term.operands))
            return Expr(formula.op, formula.dtype, args, formula.detail)
        source, follows = formula.detail
        return source.load(
            tuple(
                domain.mod(axis(n).shifted(term.shift[n] or 0), extent) if isinstance(n, int) else n
                for n, extent in zip(follows, source.shape, strict=True)
            )
        )

    return written
