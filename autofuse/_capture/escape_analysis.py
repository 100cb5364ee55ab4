"""Escape analysis for loops: which tensors of an iteration can the code after the loop reach?

A loop's gradient needs no autograd node for a tensor that the user can never refer to.
"""

from __future__ import annotations

import inspect
import itertools

from autofuse._capture.bytecode import Code
from autofuse._capture.interpreter import Frame
from autofuse._capture.primitives import NULL
from autofuse._capture.recurrence import Recurrence
from autofuse._graph.graph import Ref


def kept_operands(recurrence: Recurrence, frame: Frame, has_ended: bool) -> set[Ref]:
    """The operands that the last iteration stores, but for dead variables if a `for` loop has
    ended.
    """
    steps, code, dead = recurrence.steps, frame.code, set()
    own = next(step.args[2] for step in reversed(steps.values()) if step.op == "frame")
    start = code.iteration_starts[frame.position]
    if has_ended and code.is_for_loop(start):
        after = code.instructions[start + 3].argument
        dead = {index for index in range(len(code.names)) if not code.is_live(index, after)}
    return {
        arg
        for ref, step in steps.items()
        if step.is_effect and step.op != "view" and ref not in recurrence.repeated
        for index, arg in enumerate(step.args)
        if type(arg) is Ref and not (ref == own and index in dead)
    }


def are_only_joined(recurrence: Recurrence, frame: Frame, allows_last: bool = True) -> bool:
    """Whether the loop collects only into local lists that go only to `stack`, `cat` or `len`.

    With `allows_last`, the code may also read the last item of such a list.
    """
    steps = recurrence.steps
    own = next(step.args[2] for step in reversed(steps.values()) if step.op == "frame")
    variables = [recurrence.plain(arg) for arg in steps[own].args]
    for step in recurrence.repeated.values():
        if step.op == "attribute" or (step.op == "set_item" and type(step.args[1]) is Ref):
            owner = recurrence.plain(step.args[0])
            holders = [index for index, each in enumerate(variables) if each == owner]
            if not holders or not all(_is_only_joined(frame.code, n, allows_last) for n in holders):
                return False
    return True


def _is_only_joined(code: Code, variable: int, allows_last: bool) -> bool:
    """Whether the variable holds only a new list, which the code uses only in those ways."""
    if variable < len(inspect.getargs(code.original).args):
        return False
    instructions = [each for each in code.instructions if each[:2] != ("const", NULL)]

    def text_at(position: int) -> object:
        op, argument, _, _ = instructions[position]
        return argument if op == "const" and type(argument) in (str, int) else None

    for position, (op, argument, line, _) in enumerate(instructions):
        if op == "load" and argument == variable:
            is_passed = text_at(position - 2) in ("stack", "cat", "len")
            if not (is_passed or text_at(position + 1) in ("append", *[-1] * allows_last)):
                return False
        elif op == "store" and argument == variable:
            before = reversed(instructions[:position])
            statement = list(itertools.takewhile(lambda each: each.line == line, before))  # noqa: B023
            is_new = any(each.op == "build" and each.argument[0] is list for each in statement)
            if not is_new or any(each.op == "copy" for each in statement):
                return False
    return True
