"""The exceptions that end a trace early. None of them is an internal error.

Each message states a cause, whose subject "it" is the user's code, and then what to change.
"""

from __future__ import annotations

import re
from typing import Any

from autofuse._capture.advice import MOVE_OUT

#: The reason of every split at the start of a loop. A report drops it if the loop is then compiled.
LOOP = "the loop runs in Python, and only its body is fused"
KEEPS_A_VIEW = (
    "it needs gradients, and keeps both a view and a result computed from that view. "
    "Keep a `.clone()` of the view instead"
)
UNSETTLED = (
    "the next iteration starts from values of other types, shapes or layouts. "
    "Give each variable the same dtype, shape and strides in every iteration"
)
#: A value on Python's stack has no name in the source, so its label is such as "operand 2".
STACK_LABEL = "operand {}"
#: The label of what a `for` loop takes from its iterator.
LOOP_ITEM = "the loop's item"
_QUOTED_STACK_LABEL = re.compile(r"`[^` ]*operand \d+[^`]*`")


def message(cause: str, advice: str) -> str:
    cause = _QUOTED_STACK_LABEL.sub("a temporary value", cause).replace(f"`{LOOP_ITEM}`", LOOP_ITEM)
    # A loop is left to Python because of something in its body, whose message has the advice.
    return f"{cause.rstrip('.')}. {advice}" if advice and not cause.startswith(LOOP) else cause


class Refusal(Exception):
    """A Graph cannot hold this operation, or cannot be fused."""

    def __init__(self, cause: str, advice: str = "", *, shape_varies: bool = False) -> None:
        super().__init__(message(cause, advice))
        self.cause, self.advice, self.shape_varies = cause, advice, shape_varies


class Split(BaseException):
    """An instruction cannot be traced, so the graph must end before it: Dynamo's "graph break".

    It derives from BaseException, so that `except Exception` in library code does not catch it.
    """

    def __init__(
        self,
        cause: str,
        advice: str = MOVE_OUT,
        *,
        at: int | None = None,
        runs_instruction: bool = True,
        shape_varies: bool = False,
        is_error: bool = False,
        overlap: tuple[Any, ...] = (),
    ) -> None:
        super().__init__(cause)
        self.cause, self.advice = cause, advice
        #: The instruction count at which the trace must end. None means the current instruction.
        self.at = at
        #: Whether Python must run that instruction. If not, the next trace begins with it.
        self.runs_instruction = runs_instruction
        #: Whether the instruction may return a tensor of another shape on each call.
        self.shape_varies = shape_varies
        #: Whether the instruction raised an exception, which it may not do for other values.
        self.is_error = is_error
        #: The two tensors or arrays, if the cause is that they share memory.
        self.overlap = overlap
        #: Whether the cause lies in a generator, a property or another callback of the user's.
        self.is_in_callback = False

    @property
    def reason(self) -> str:
        return message(self.cause, self.advice)


class Raised(BaseException):
    """Carries an exception that the traced code raises, and that its own `except` may catch."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error
