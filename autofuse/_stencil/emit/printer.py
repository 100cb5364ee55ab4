"""Prints the statements of the loop IR that both targets share. Subclasses print the rest."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from autofuse._stencil.emit import scalars
from autofuse._stencil.emit.body import block, if_else, statements
from autofuse._stencil.emit.symbols import Symbols
from autofuse._stencil.expression import Field
from autofuse._stencil.loops import ir


class LoopPrinter(abc.ABC):
    def __init__(self, kernel: ir.LoopKernel, symbols: Symbols | None = None) -> None:
        self.kernel, self.symbols = kernel, symbols or Symbols(kernel)

    def lines(self, body: Sequence[ir.Statement]) -> list[str]:
        return [line for statement in body for line in self._statement(statement)]

    def _statement(self, statement: ir.Statement) -> list[str]:
        match statement:
            case ir.Compute():
                return statements(statement, self.symbols, self.accumulate)
            case ir.Let(name, Field() as field):
                return [f"const Index {name} = total{self.symbols.reduction(field)};"]
            case ir.Let(name, value):
                return [f"const Index {name} = {value};"]
            case ir.For(kind="blocks" | "threads"):
                return self.shared_loop(statement)
            case ir.For():
                return self._loop(statement)
            case ir.If(conditions, body, otherwise, by_warp):
                if by_warp:
                    conditions = [f"__all_sync(__activemask(), {' && '.join(conditions)})"]
                return if_else(conditions, self.lines(body), self.lines(otherwise))
            case ir.Barrier():
                return ["__syncthreads();"]
            case ir.AccumulatorStep():
                return self.reduce(statement)
        return self.own_statement(statement)

    def _loop(self, loop: ir.For) -> list[str]:
        i, skips = loop.counter, []
        for (start, stop), conditions in loop.skips:
            covered = " && ".join([f"{i} >= {start}", f"{i} <= {stop}", *conditions])
            skips.append(f"if ({covered}) {{ {i} = {stop}; continue; }}")
        header = f"for (Index {i} = {loop.first}; {i} <= {loop.last}; {i} += {loop.step})"
        pragma = [f"#pragma unroll {loop.unroll}"] * bool(loop.unroll)
        return [*pragma, *block(header, [*skips, *self.lines(loop.body)])]

    def total(self, field: Field) -> tuple[str, str, str]:
        """The C++ type, name and value of the total of an earlier kernel's reduction."""
        kind, combine, start = scalars.reduction(field)
        count, partials = self.kernel.layouts.partial_counts[field], self.symbols.buffer(field)
        value = f"total<{combine}, {count}, {self.kernel.threads}, {kind}>({partials}, {start})"
        return kind, f"total{self.symbols.reduction(field)}", value

    @abc.abstractmethod
    def shared_loop(self, loop: ir.For) -> list[str]:
        """Prints a loop over blocks or threads."""

    @abc.abstractmethod
    def accumulate(self, field: Field, term: str) -> str:
        """Prints the statement that adds a term to a reduction."""

    @abc.abstractmethod
    def reduce(self, statement: ir.AccumulatorStep) -> list[str]: ...

    @abc.abstractmethod
    def own_statement(self, statement: ir.Statement) -> list[str]:
        """Prints a statement that only this target has."""
