"""Lists that a call only appends to, such as a detector's readings.

Dynamo would guard on such a list's length and items, and so compile again on every call.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch._dynamo
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import ConstantVariable, ListVariable, VariableTracker

from autofuse import _torch


class Logs:
    """For one compilation. If `was_read` afterwards, it has to be done again without logs."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._seen: set[int] = set()
        self.was_read = False

    def wrap(self, builder: Any, value: Any) -> VariableTracker | None:
        """Dynamo's model of the value, if it is a list whose first use is `append`."""
        if type(value) is not list or not self._enabled:
            return None
        if id(value) in self._seen:  # under another name
            self.read()
        if not _is_about_to_append(builder.tx.output._current_tx):
            return None
        self._seen.add(id(value))
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        log = _Log([], source=builder.source)
        log.logs = self
        return log

    def read(self) -> NoReturn:
        self.was_read = True
        _torch.split_graph("a list")


def _is_about_to_append(translators: list[Any]) -> bool:
    if not translators:  # the frame's arguments are being wrapped
        return False
    # Dynamo may look at a value when it is loaded, or only when it is used.
    translator = translators[-1]
    position = translator.instruction_pointer or 0
    near = translator.instructions[max(position - 1, 0) : position + 1]
    return any(i.opname in ("LOAD_ATTR", "LOAD_METHOD") and i.argval == "append" for i in near)


class _Log(ListVariable):
    logs: Logs

    @property
    def items(self) -> Any:
        """Whatever else Dynamo does with a list begins here."""
        self.logs.read()

    @items.setter
    def items(self, _: Any) -> None:
        pass

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        if name != "append":
            self.logs.read()
        assert self.source is not None
        return _Append(source=torch._dynamo.source.AttrSource(self.source, name))

    tp_getattro_impl = var_getattr  # its name from torch 2.14 on


class _Append(VariableTracker):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
        # Meant for `print`: these calls are made after the graph, in their order.
        tx.output.root_tx.debug_locals.append((self, list(args)))
        return ConstantVariable.create(None)
