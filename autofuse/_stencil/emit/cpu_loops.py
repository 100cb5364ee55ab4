"""Prints one phase of a block for a CPU: the loops over its rows."""

from __future__ import annotations

from collections.abc import Sequence

from autofuse._stencil.domain import Domain, Interior, Range, middle
from autofuse._stencil.emit.body import block, if_else, only_if
from autofuse._stencil.emit.cpu_rows import RowPrinter
from autofuse._stencil.emit.symbols import Symbols
from autofuse._stencil.expression import postorder
from autofuse._stencil.planning.costs import LARGE_BODY, operation_count
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.runs import Run, work

#: A vector loop that reads more rows than this, each at an address of its own, runs out of
#: registers. Away from the boundary, all are at constant distances.
_MOST_ADDRESSES = 8
#: Rows are computed together only if that leaves no more than this share of their work.
_WORTH_JOINING = 0.92


class LoopNest:
    def __init__(
        self, nest: Nest, phase: int, shape: Sequence[int], symbols: Symbols, most_rows: int
    ) -> None:
        self._nest, self._phase, self._shape, self._symbols = nest, phase, shape, symbols
        self._box, self._most_rows = nest.box(phase), most_rows
        self._alone = Run(len(shape), 0, 1)

    def lines(self) -> list[str]:
        *outer, inner = range(len(self._box))
        lines, run = self._row(self._box, self._alone), self._alone
        if shortcut := self._shortcut():
            clear, run = shortcut
            lines = self._with_shortcut(clear, run, lines)
        lines = ["const Index first = {}, last = {};".format(*self._limits(inner)), *lines]
        for n in reversed(outer):
            low, high = self._limits(n)
            if n == 0 and self._symbols.slides:
                own = f"const Index i0 = step + {self._nest.halos[self._phase][0][1]};"
                lines = block("", [own, *only_if([f"i0 >= {low}", f"i0 <= {high}"], lines)])
            else:
                header = f"for (Index i{n} = {low}; i{n} <= {high}; i{n} += {run.stride(n)})"
                lines = block(header, lines)
        return lines if outer else block("", lines)

    def _row(self, box: Sequence[Range], run: Run) -> list[str]:
        return RowPrinter(self._nest, self._phase, self._shape, self._symbols, box, run).lines()

    def _limits(self, n: int) -> tuple[str, str]:
        (first, last), size = self._box[n], self._shape[n]
        if size >= self._nest.kernel.extents[n]:
            return str(first), str(last)
        high = self._nest.halos[self._phase][n][1]
        return f"b{n} + {first}", f"minimum<Index>(b{n} + {size - 1 + high}, {last})"

    def _shortcut(self) -> tuple[list[Range], Run] | None:
        """The rows clear of the boundary and how many to take at once, if they gain from it."""
        *outer, columns = self._box
        general = self._nest.body(self._phase, Domain(self._box))
        if not outer or operation_count(a.value for a in general) > LARGE_BODY:
            return None
        interior = Interior(self._box, [*map(middle, outer), middle(columns)])
        body = self._nest.body(self._phase, interior)
        clear = [*interior.box[:-1], columns]
        if interior.holes:
            return None
        run = Run(len(clear), 0, 1 if self._symbols.slides else self._most_rows)
        if run.rows > 1 and min(self._shape[0], clear[0][1] - clear[0][0]) >= run.rows:
            joined = run.together(body, Domain(run.firsts(interior.box)))
            if work(joined) <= _WORTH_JOINING * run.rows * work(body):
                return clear, run
        is_worthwhile = clear != self._box and _wrapped_rows(general) > _MOST_ADDRESSES
        return (clear, self._alone) if is_worthwhile else None

    def _with_shortcut(self, clear: list[Range], run: Run, one_row: list[str]) -> list[str]:
        conditions = self._symbols.inside(run.firsts(clear), [], Domain(self._box))
        if run.rows > 1:
            reach, high = run.reach(0), self._limits(0)[1]
            conditions.append(f"i0 + {reach} <= {high}")
            header = f"for (Index i0 = top; i0 <= minimum<Index>(top + {reach}, {high}); ++i0)"
            one_row = ["const Index top = i0;", *block(header, one_row)]
        return if_else(conditions, self._row(clear, run), one_row)


def _wrapped_rows(body: Sequence[Assignment]) -> int:
    """How many rows it reads whose position is wrapped, clamped or the like."""
    loads = (e.detail for e in postorder(assignment.value for assignment in body) if e.op == "load")
    rows = {(field, point[:-1]) for field, point in loads}
    return sum(any(index.terms and index.axis is None for index in point) for _, point in rows)
