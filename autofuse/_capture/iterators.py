"""Look ahead in the iterator of a `for` loop, without consuming it."""

from __future__ import annotations

import gc
import itertools
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_SEQUENCES: tuple[Any, ...] = (range(0), range(1 << 70), [], (), np.empty(0))
_OVER_SEQUENCES = {type(order(sequence)) for sequence in _SEQUENCES for order in (iter, reversed)}


def ahead(iterator: Any) -> Iterator[Any] | None:
    """A copy of the iterator, or None unless taking its items is known to have no side effect."""
    kind = type(iterator)
    if kind is types.GeneratorType:
        return ahead(_within_progress_bar(iterator))
    if kind in (enumerate, zip):
        _, parts, *strict = iterator.__reduce__()
        inner = [ahead(part) for part in (parts[:1] if kind is enumerate else parts)]
        if any(each is None for each in inner) or len(set(map(id, parts))) < len(parts):
            return None
        return kind(*inner, *parts[len(inner) :], **{"strict": True} if strict else {})
    if kind is itertools.count:
        numbers = repr(iterator).removeprefix("count(").removesuffix(")").split(", ")
        is_whole = all(number.lstrip("-").isdigit() for number in numbers)
        return itertools.count(*map(int, numbers)) if is_whole else None
    if kind not in _OVER_SEQUENCES:
        return None
    make, (sequence,), *position = iterator.__reduce__()
    if type(sequence) not in (range, list, tuple, np.ndarray):
        return None
    other = make(sequence)
    if position and position[0] is not None:
        other.__setstate__(*position)
    return other


def _within_progress_bar(generator: Any) -> Any:
    """The iterator that a tqdm bar wraps, whose items the bar yields unchanged. Otherwise None."""
    frame = generator.gi_frame
    is_tqdm = frame and frame.f_globals.get("__name__", "").partition(".")[0] == "tqdm"
    if not is_tqdm or frame.f_code.co_name != "__iter__":
        return None
    held = {id(each): each for each in gc.get_referents(generator, frame)}
    inner = [each for each in held.values() if hasattr(type(each), "__next__")]
    return inner[0] if len(inner) == 1 else None


def sequences(iterator: Any) -> list[Any]:
    """The sequences from which the iterator takes its items."""
    other: Any = ahead(iterator)
    if type(other) in (enumerate, zip):
        return [each for part in other.__reduce__()[1] for each in sequences(part)]
    return list(other.__reduce__()[1]) if type(other) in _OVER_SEQUENCES else []


def upcoming(iterator: Any) -> Any:
    """The iterator's next item, without advancing it."""
    return next(ahead(iterator))  # type: ignore[arg-type]


def remaining(iterator: Any, most: int) -> int | None:
    """How many items are left, or None if that is unknown. It counts at most `most` one by one."""
    if (items := ahead(iterator)) is None:
        return None
    return operator.length_hint(items) or sum(1 for _ in itertools.islice(items, most))
