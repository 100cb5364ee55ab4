"""Prints a Compute statement as straight-line C++, for either target.

y[i0] = mul(u[i0 + 1], 2.0)      →      const float v0 = p0[i0 + 1];
                                        const float v2 = v0 * 2.0f;
                                        p1[i0] = v2;
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from autofuse._stencil.emit import scalars
from autofuse._stencil.emit.symbols import Symbols
from autofuse._stencil.expression import Expr, Field, postorder
from autofuse._stencil.loops.ir import Compute
from autofuse._stencil.planning.costs import price
from autofuse._stencil.planning.packs import Pack

#: A branch whose arms cost less than this computes both and selects, instead of jumping.
_WORTH_A_JUMP = 30
_DEEPEST_NESTING = 24

#: Returns the statement that adds one term to a reduction.
Accumulate = Callable[[Field, str], str]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *indented(lines), "}"]


def only_if(conditions: Sequence[str], lines: list[str]) -> list[str]:
    return block(f"if ({' && '.join(conditions)})", lines) if conditions else lines


def if_else(conditions: Sequence[str], then: list[str], otherwise: list[str]) -> list[str]:
    if not conditions:
        return block("", then)
    chosen = only_if(conditions, then)
    return [*chosen[:-1], *block("} else", otherwise)] if otherwise else chosen


def statements(compute: Compute, symbols: Symbols, accumulate: Accumulate) -> list[str]:
    return _ComputePrinter(compute, symbols, accumulate).lines()


@dataclass(eq=False)
class _Scope:
    """A C++ block: the top level, or one arm of a branch that jumps."""

    parent: _Scope | None = None
    depth: int = 0
    members: list[Expr] = dataclasses.field(default_factory=list)


def _enclosing(first: _Scope, second: _Scope) -> _Scope:
    while first is not second:
        first, second = (first, second) if first.depth >= second.depth else (second, first)
        assert first.parent is not None
        first = first.parent
    return first


def _scopes(
    order: Sequence[Expr], roots: Iterable[Expr], jumping: set[Expr]
) -> tuple[_Scope, dict[Expr, list[_Scope]]]:
    """Puts each expression in the innermost scope that holds all of its uses.

    Returns the top scope, and the scopes of the arms of each branch in `jumping`.
    """
    top = _Scope()
    homes = dict.fromkeys(roots, top)
    arms: dict[Expr, list[_Scope]] = {}
    for expr in reversed(order):
        home = homes[expr]
        home.members.append(expr)
        if expr in jumping and home.depth < _DEEPEST_NESTING:
            arms[expr] = [_Scope(home, home.depth + 1) for _ in expr.args]
        for arg, scope in zip(expr.args, arms.get(expr, [home] * len(expr.args)), strict=True):
            homes[arg] = _enclosing(scope, homes.get(arg, scope))
    return top, arms


def _worth_jumping(order: Sequence[Expr], roots: Iterable[Expr]) -> set[Expr]:
    _, arms = _scopes(order, roots, {expr for expr in order if expr.op == "branch"})
    avoidable: dict[Expr, float] = defaultdict(float)
    for expr in (expr for expr in order if expr in arms):
        members = (member for arm in arms[expr] for member in arm.members)
        avoidable[expr] = sum(price(member) + avoidable[member] for member in members)
    return {expr for expr in arms if avoidable[expr] >= _WORTH_A_JUMP}


class _ComputePrinter:
    def __init__(self, compute: Compute, symbols: Symbols, accumulate: Accumulate) -> None:
        self._assignments, self._domain = compute.assignments, compute.domain
        self._lanes, self._symbols, self._accumulate = compute.lanes, symbols, accumulate
        self._only_if = compute.only_if
        roots = [root for assignment in compute.assignments for root in assignment.roots]
        order = postorder(roots)
        self._top, self._arms = _scopes(
            order, roots, _worth_jumping(order, roots) if compute.jumps else set()
        )
        self._names: dict[Expr, str] = {}
        #: For each load whose pack has been read, the C++ for its element of that pack.
        self._unpacked: dict[Expr, str] = {}
        # A product that is only used inside fused multiply-adds needs no variable.
        self._named = set(roots)
        for expr in order:
            fused = scalars.fused_product(expr)
            self._named.update(arg for number, arg in enumerate(expr.args) if number != fused)

    def lines(self) -> list[str]:
        # Every load comes before every store, so that a point may replace what it reads.
        lines = self._scope(self._top)
        symbols, domain = self._symbols, self._domain
        stores: dict[tuple[str, ...], dict[Expr, str]] = defaultdict(dict)
        guards_of = {}
        for target, value, guards in self._assignments:
            conditions = tuple(part for test in guards for part in symbols.test(test, domain))
            conditions += tuple(self._only_if.get(target, ()))
            text = self._names[value]
            if target.op == "accumulator":
                lines.append(self._accumulate(target.detail, text))
            elif target.op == "scatter":
                lines += only_if(conditions, [self._scatter(target, text)])
            else:
                guards_of[conditions] = guards
                stores[conditions][target] = (
                    text if target.op == "tile" else scalars.to_memory(text, target.dtype)
                )
        for conditions, texts in stores.items():
            with symbols.guarded(guards_of[conditions]):
                lines += only_if(conditions, self._stores(texts))
        return lines

    def _scatter(self, target: Expr, text: str) -> str:
        field, adds = target.detail
        place = self._symbols.element_at(field, [self._names[x] for x in target.args], True)
        if adds:
            return f"add_to({place}, {text});"
        return f"{place} = {scalars.to_memory(text, target.dtype)};"

    def _stores(self, texts: dict[Expr, str]) -> list[str]:
        symbols, domain, lines = self._symbols, self._domain, []
        for pack in symbols.packs([x for x in texts if x.op == "load"], domain, self._lanes):
            kind, place = symbols.pack(pack, domain, is_written=True)
            element = scalars.STORED_TYPES[pack.owner.dtype]
            parts = ", ".join(f"({element})({texts.pop(each)})" for each in pack.elements)
            lines.append(f"{place} = {kind}{{{{{parts}}}}};")
        for target, text in texts.items():
            lines.append(f"{symbols.element(target, domain, is_written=True)} = {text};")
        return lines

    def _load(self, pack: Pack) -> str:
        name, (kind, place) = f"w{len(self._unpacked)}", self._symbols.pack(pack, self._domain)
        self._unpacked |= {load: f"{name}.at[{lane}]" for lane, load in enumerate(pack.elements)}
        return f"const {kind} {name} = {place};"

    def _scope(self, scope: _Scope) -> list[str]:
        lines, loads = [], (expr for expr in scope.members if expr.op == "load")
        packs = self._symbols.packs(loads, self._domain, self._lanes)
        pack_of = {load: pack for pack in packs for load in pack.elements}
        for expr in reversed(scope.members):
            if expr in pack_of and expr not in self._unpacked:
                lines.append(self._load(pack_of[expr]))
            if expr.op == "constant":
                self._names[expr] = scalars.literal(expr.detail, expr.dtype)
            elif expr.op == "scalar":
                conversion = f"({scalars.TYPES[expr.dtype]})" * (expr.dtype != torch.float64)
                self._names[expr] = conversion + self._symbols.scalar(expr.detail)
            elif expr.op == "total":
                self._names[expr] = f"total{self._symbols.reduction(expr.detail)}"
            elif expr in self._named:
                name = self._names[expr] = f"v{len(self._names)}"
                declaration = f"{scalars.TYPES[expr.dtype]} {name}"
                if expr in self._arms:
                    lines += [f"{declaration};", *self._jump(expr, name)]
                else:
                    lines.append(f"const {declaration} = {self._value(expr)};")
        return lines

    def _jump(self, expr: Expr, name: str) -> list[str]:
        inside, outside = (
            [*self._scope(scope), f"{name} = {self._names[arg]};"]
            for scope, arg in zip(self._arms[expr], expr.args, strict=True)
        )
        return if_else(self._symbols.test(expr.detail, self._domain), inside, outside)

    def _value(self, expr: Expr) -> str:
        symbols, domain, names = self._symbols, self._domain, self._names
        if expr.op == "load":
            stored = self._unpacked.get(expr) or symbols.element(expr, domain)
            return scalars.from_memory(stored, expr.dtype)
        if expr.op == "tile":
            return symbols.element(expr, domain)
        if expr.op == "index":
            return symbols.index(expr.detail, domain)
        if (fused := scalars.fused_product(expr)) is not None:
            factors = sorted(expr.args[fused].args, key=lambda factor: factor.op != "constant")
            operands = [*factors, expr.args[1 - fused]]
            texts, subtracted = [names[each] for each in operands], 0 if fused else 2
            if expr.op == "fusible_sub":
                texts[subtracted] = scalars.negative(operands[subtracted], texts[subtracted])
            return f"fused({', '.join(texts)})"
        args = [names[arg] for arg in expr.args]
        if expr.op == "gather":
            return scalars.from_memory(symbols.element_at(expr.detail, args), expr.dtype)
        if expr.op == "branch":
            return f"{symbols.condition(expr.detail, domain)} ? {args[0]} : {args[1]}"
        return scalars.spell(expr, args)
