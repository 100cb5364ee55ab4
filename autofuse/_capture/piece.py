"""A closed function that was cut out of a call whose Python has to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from autofuse._capture.refusal import Location

#: A piece with fewer operators cannot save what dispatching to it costs.
FEWEST_OPERATORS = 4


class Piece(NamedTuple):
    #: Takes a flat tuple. Equal pieces have equal `text`.
    function: Callable[..., Any]
    text: str
    operators: int
    location: Location | None
