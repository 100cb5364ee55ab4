"""Substitutes points into expressions, inlines fields, and shares common subexpressions.

    d[i0] = sub(u[i0 + 1], u[i0])
    sub(d[i0], d[i0 - 1])      →      sub(sub(u[i0 + 1], u[i0]), sub(u[i0], u[i0 - 1]))

In the result, both `u[i0]` are one object. Branches that the domain decides are removed.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch

from autofuse._stencil.domain import Domain
from autofuse._stencil.expression import Expr, Field, constant, dense_strides, postorder
from autofuse._stencil.index import Point, dot

#: Decides how a field is read at a point. It returns the load to keep, or None to inline the body.
Reader = Callable[[Field, Point], Expr | None]


class Evaluator:
    def __init__(self, domain: Domain, read: Reader = Field.load) -> None:
        self._domain = domain
        self._read = read
        self._values: dict[tuple[Expr, Point], Expr] = {}
        self._unique: dict[tuple[Any, ...], Expr] = {}

    def value(self, expr: Expr, point: Point) -> Expr:
        """`expr` with `point[n]` in place of each `i<n>`. Equal results are the same object."""
        # `_evaluate` yields each subexpression that it needs, since recursion could overflow.
        stack = [((expr, point), self._evaluate(expr, point))]
        result: Any = None
        while stack:
            request, evaluation = stack[-1]
            try:
                needed = evaluation.send(result)
            except StopIteration as finished:
                result = self._values[request] = finished.value
                stack.pop()
            else:
                result = self._values.get(needed)
                if result is None:
                    stack.append((needed, self._evaluate(*needed)))
        return result

    def _evaluate(self, expr: Expr, point: Point) -> Generator[tuple[Expr, Point], Expr, Expr]:
        domain, detail = self._domain, expr.detail
        match expr.op:
            case "load":
                field, source = detail[0], domain.substitute_all(detail[1], point)
                kept = _known_element(field, source) or self._read(field, source)
                if kept is None:
                    return (yield field.body, source)
                return self._intern(kept.op, kept.dtype, (), kept.detail)
            case "tile":
                detail = detail[0], domain.substitute_all(detail[1], point)
            case "index":
                detail = domain.substitute(detail, point)
            case "branch":
                detail = domain.substitute_test(detail, point)
                if (outcome := domain.decide(detail)) is not None:
                    return (yield expr.args[0 if outcome else 1], point)
        args = []
        for arg in expr.args:
            args.append((yield arg, point))
        if expr.op == "branch" and args[0] is args[1]:
            return args[0]
        return self._intern(expr.op, expr.dtype, tuple(args), detail)

    def _intern(self, op: str, dtype: torch.dtype, args: tuple[Expr, ...], detail: Any) -> Expr:
        # Constants are compared by repr, so that 0.0 differs from -0.0 and NaN equals itself.
        key = op, dtype, args, repr(detail) if op == "constant" else detail
        if key not in self._unique:
            self._unique[key] = Expr(op, dtype, args, detail)
        return self._unique[key]


def reachable(roots: Iterable[Expr], domain: Domain, point: Point | None = None) -> list[Expr]:
    """The expressions in postorder, without the arms that no point of the domain takes."""

    def arms(expr: Expr) -> tuple[Expr, ...]:
        if expr.op != "branch":
            return expr.args
        outcome = domain.decide(
            expr.detail if point is None else domain.substitute_test(expr.detail, point)
        )
        return expr.args if outcome is None else (expr.args[0 if outcome else 1],)

    return postorder(roots, arms)


def _known_element(field: Field, point: Point) -> Expr | None:
    if field.elements is None or any(index.terms for index in point):
        return None
    position = dot(point, dense_strides(field.shape)).offset
    return constant(field.elements[position % field.numel], field.dtype)
