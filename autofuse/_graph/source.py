"""Generate straight-line Python, for hot paths where interpreting a list would be too slow."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any


class Source:
    """The body of one function. Values enter by name only, so users' text never becomes code."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._namespace: dict[str, Any] = {}
        self._variables = 0

    def copy(self) -> Source:
        other = Source()
        other.lines = list(self.lines)
        other._namespace = dict(self._namespace)
        other._variables = self._variables
        return other

    def name(self, value: Any) -> str:
        """The name under which the generated code finds `value`."""
        name = f"k{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def assign(self, expression: str) -> str:
        """A variable that holds the expression's value."""
        if expression.isidentifier():
            return expression
        variable = self.variable()
        self.lines.append(f"{variable} = {expression}")
        return variable

    def indent_from(self, start: int, header: str) -> None:
        """Put the lines from `start` on under a header such as "try:"."""
        self.lines[start:] = [header, *(f"    {line}" for line in self.lines[start:] or ["pass"])]

    def function(self, parameters: str) -> Callable[..., Any]:
        text = "\n    ".join([f"def generated({parameters}):", *self.lines])
        namespace = {"__name__": __name__, **self._namespace}
        exec(compile(text, "<autofuse>", "exec"), namespace)
        function = namespace["generated"]
        namespace["generated"] = weakref.proxy(function)  # avoids a reference cycle
        return function


def tuple_of(expressions: Any) -> str:
    return "(" + "".join(f"{expression}, " for expression in expressions) + ")"
