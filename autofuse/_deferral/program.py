"""Write a path of steps as a closed function, which can be traced, raced and cached."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autofuse._capture.piece import Piece
from autofuse._deferral.arguments import FLOATS, Value, leaves
from autofuse._deferral.probe import Effect
from autofuse._deferral.steps import Step
from autofuse._graph.source import Source, tuple_of


@dataclass
class Program:
    #: It takes the `inputs`, a tensor to fill for each live Value, and the floats.
    piece: Piece
    #: Positions among the tensors that entered the segment.
    inputs: list[int]
    #: For each live Value, the variable that holds it.
    variables: list[str]
    #: The door's own notes on it.
    sightings: int = 0
    runner: Callable[..., Any] | None = None


class Run(NamedTuple):
    program: Program
    arguments: list[Any]
    #: Those of the arguments that have no values yet.
    results: list[torch.Tensor]
    #: Whether it is all that its call does.
    is_whole: bool

    def salvage(self, error: BaseException) -> None:
        """If an operator raised, keep the results before it, and mark those after it with NaN.

        Python has gone on as if they had all run, so the user's objects already hold them.
        """
        code = self.program.piece.function.__code__
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code is code:
                for result, variable in zip(self.results, self.program.variables, strict=True):
                    if variable in frame.f_locals:
                        result.copy_(frame.f_locals[variable])
                    else:
                        is_inexact = result.is_floating_point() or result.is_complex()
                        result.fill_(math.nan if is_inexact else 0)


def write(last: Step, live: Sequence[Value]) -> Program:
    path = last.path()
    operators = _needed([step for step in path if step.function], live)
    last_use = {value: step for step in operators for value in step.operands()}
    entered = [step.values[0] for step in path if not step.function]
    inputs = [index for index, value in enumerate(entered) if value in last_use]

    writer = _Writer()
    parameters = [writer.define(entered[index]) for index in inputs]
    results = [writer.source.variable() for _ in live]
    for step in operators:
        writer.operator(step)
        # Or every intermediate would stay in memory until the end.
        for value in dict.fromkeys((*step.operands(), *step.values)):
            if last_use.get(value, step) is step and value not in live:
                writer.source.lines.append(f"del {writer.variables[value]}")
    for result, value in zip(results, live, strict=True):
        writer.source.lines.append(f"{result}.copy_({writer.variables[value]})")
    signature = ", ".join([*parameters, *results, *writer.floats])
    text = "\n".join([signature, *writer.source.lines, *writer.constants])
    count = sum(step.outcome.effect is not Effect.VIEWS for step in operators if step.outcome)
    piece = Piece(writer.source.function(signature), text, count, last.location)
    return Program(piece, inputs, [writer.variables[value] for value in live])


def _needed(steps: list[Step], live: Sequence[Value]) -> list[Step]:
    """Without the views that only Python looked at. Their inputs might overlap others."""
    used, kept = set(live), []
    for step in reversed(steps):
        assert step.outcome is not None
        has_floats = any(leaf in FLOATS for leaf in leaves(step.arguments))
        if step.outcome.effect is not Effect.VIEWS or has_floats or used & set(step.values):
            used.update(step.operands())
            kept.append(step)
    return kept[::-1]


class _Writer:
    def __init__(self) -> None:
        self.source = Source()
        self.variables: dict[Value, str] = {}
        self.floats: list[str] = []
        #: The name of each object that the text refers to, by its description.
        self.constants: dict[str, str] = {}

    def define(self, value: Value) -> str:
        return self.variables.setdefault(value, self.source.variable())

    def operator(self, step: Step) -> None:
        function, outcome = step.function, step.outcome
        assert function is not None and outcome is not None
        parts = [self._expression(item) for item in step.arguments]
        positional = parts[: len(parts) - len(step.keywords)]
        keywords = zip(step.keywords, parts[len(positional) :], strict=True)
        if function.is_reflected:
            positional.reverse()
        if function.callable is None:
            call = f"{positional.pop(0)}.{function.name}"
        else:
            call = self._name(function.callable)
        if not function.is_attribute:
            # The keywords are those of a call that torch has accepted.
            call += f"({', '.join([*positional, *(f'{k}={v}' for k, v in keywords)])})"
        results = [self.define(value) for value in step.values]
        target = tuple_of(results) if outcome.container else "".join(results)
        self.source.lines.append(f"{target} = {call}" if target else call)

    def _name(self, item: Any) -> str:
        description = f"{type(item).__name__} {item!r}"
        if description not in self.constants:
            self.constants[description] = self.source.name(item)
        return self.constants[description]

    def _expression(self, item: Any) -> str:
        if type(item) is Value:
            return self.variables[item]
        if item in FLOATS:
            self.floats.append(self.source.variable())
            return self.floats[-1]
        if type(item) is not tuple:
            return repr(item) if item in (None, ...) or type(item) is int else self._name(item)
        kind, *parts = item
        if kind is slice:
            bounds = (bound if bound is None else int(bound) for bound in parts)
            return f"{self._name(slice)}{tuple(bounds)!r}"
        if kind in (tuple, list):
            text = tuple_of(map(self._expression, parts))
            return text if kind is tuple else f"[{text[1:-1]}]"
        return self._name(parts[-1])
