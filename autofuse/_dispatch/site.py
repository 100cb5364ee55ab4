"""A place where a trace begins: the start of the function, or a pause within it."""

from __future__ import annotations

import collections
import contextlib
import json
from typing import Any

from autofuse._cache import keys, store
from autofuse._cache.entry import TRACE, Damaged, Entry
from autofuse._capture.trace import Trace
from autofuse._collector import collector_paused
from autofuse._dispatch.segment import Segment
from autofuse._options import mode

#: For one place in one process: for tensors of the same shapes, and in all.
MAX_SEGMENTS, MAX_SHAPES = 128, 4096
MAX_GRAPHS_FOR_ONE_SIGNATURE = 8
#: An operator that raises while it is traced splits the graph only once it has done so this often.
ERRORS_BEFORE_A_SPLIT = 3


class Site:
    def __init__(self, is_loop: bool = False) -> None:
        #: Whether its traces are of whole iterations of the loop that begins here.
        self.is_loop = is_loop
        #: How often in a row no such trace has served.
        self.misses = 0
        #: In the order in which they are tried. It is replaced, never changed, as threads read it.
        self.segments: tuple[Segment, ...] = ()
        #: How often tracing here has met an error, and the latest of our own.
        self.errors, self.failure = 0, ""
        #: By the folder of their key: the traces that this process has used, and those stored.
        self._recent: dict[Any, list[Trace]] = {}
        self._stored: dict[Any, dict[str, Trace]] = {}

    def is_full(self) -> bool:
        if len(self.segments) < MAX_SEGMENTS:
            return False
        shapes = collections.Counter(tuple(g.spec for g in s.trace.tensors) for s in self.segments)
        return max(shapes.values()) >= MAX_SEGMENTS or len(self.segments) >= MAX_SHAPES

    def has_served(self, trace: Trace) -> bool:
        return any(segment.trace is trace for segment in self.segments)

    def recent(self, key: keys.Key) -> list[Trace]:
        return self._recent.setdefault(key.folder, [])

    @collector_paused()
    def stored(self, key: keys.Key) -> list[Trace]:
        """It reads the cache again, since other processes may have added to it."""
        known = self._stored.setdefault(key.folder, {})
        for entry in store.find(key, TRACE):
            if entry.variant not in known:
                with contextlib.suppress(Damaged, OSError):
                    known[entry.variant] = Trace.from_json(json.loads(entry.part("trace")))
        return list(known.values())

    def publish(self, key: keys.Key, trace: Trace, call: str) -> None:
        known = self._stored.setdefault(key.folder, {})
        # Ranks must trace alike, whatever each one's cache holds.
        is_general = not (trace.is_error or trace.is_data_dependent_refusal or trace.has_dtensors)
        if mode() in ("tune", "record") and is_general and trace not in known.values():
            text = json.dumps(trace.to_json())
            parts = {"trace": text.encode()}
            entry = Entry.new(TRACE, key, text, {"call": call}, parts)
            known[entry.variant] = trace
            store.publish_or_warn(entry, parts)

    def has_too_many_graphs(self, key: keys.Key, trace: Trace) -> bool:
        similar = filter(trace.has_tensors_like, self.recent(key))
        graphs = {each.graph_digest for each in (*similar, trace) if each.graph_text}
        return len(graphs) > MAX_GRAPHS_FOR_ONE_SIGNATURE

    def add(self, segment: Segment, comes_last: bool) -> None:
        if comes_last:
            self.segments += (segment,)
            return
        new = segment.trace
        kept = [old for old in self.segments if not _is_superseded(old.trace, new)]
        self.segments = tuple(sorted([segment, *kept], key=_rank))

    def remove(self, segment: Segment) -> None:
        self.segments = tuple(each for each in self.segments if each is not segment)


def _rank(segment: Segment) -> tuple[Any, ...]:
    """The most specific first, so that the choice does not depend on the order of the calls."""
    trace = segment.trace
    return (
        bool(trace.refusal),
        bool(trace.split_point),
        trace.is_error,
        len(trace.symbols),
    )


def _is_superseded(old: Trace, new: Trace) -> bool:
    """As when a counter that no operator uses is seen to change. Its guards only cost time."""
    is_same = (old.graph_text, old.split_point, old.refusal) == (
        new.graph_text,
        new.split_point,
        new.refusal,
    )
    kept = {label: value for label, value in old.constants.items() if label not in new.changing}
    is_again = new.has_condition and old.constants == new.constants and not old.pinned
    return (
        is_same
        and (kept != old.constants or is_again)
        and kept == new.constants
        and old.has_tensors_like(new)
        and not new.pinned
    )
