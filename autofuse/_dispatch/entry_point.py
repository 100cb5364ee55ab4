"""A place where traces begin: the start of the function, a split, or the start of an iteration."""

from __future__ import annotations

import collections
import contextlib
import json
from pathlib import PurePath

from autofuse._cache import keys, store
from autofuse._cache.entry import TRACE, Damaged, Entry
from autofuse._capture.trace import Trace
from autofuse._collector import collector_paused
from autofuse._dispatch.specialization import Specialization
from autofuse._options import mode

#: For one entry point in one process: for tensors of the same shapes, and for all shapes together.
MAX_SPECIALIZATIONS, MAX_SHAPES = 128, 4096
#: For the same tensors. Graphs differ when a Python number that they hold does.
MAX_GRAPHS = 8
#: If an operator raises while it is traced, the call runs eagerly. Once that has happened this
#: often, the graph is split before the operator instead.
ERRORS_BEFORE_A_SPLIT = 3


class EntryPoint:
    def __init__(self, is_loop: bool = False) -> None:
        #: Whether its traces are of whole iterations of the loop that begins here.
        self.is_loop = is_loop
        #: For a loop: the iterations in a row that no specialization has served.
        self.misses = 0
        #: In the order in which they are tried. Threads read it, so it is only ever replaced.
        self.specializations: tuple[Specialization, ...] = ()
        #: How often tracing here has met an error, and why autofuse last gave up.
        self.errors, self.failure = 0, ""
        #: By their key's folder: the traces that this process has used, and those in the cache.
        self._used: dict[PurePath, list[Trace]] = {}
        self._stored: dict[PurePath, dict[str, Trace]] = {}

    def is_full(self) -> bool:
        known = self.specializations
        if len(known) < MAX_SPECIALIZATIONS:
            return False
        shapes = collections.Counter(tuple(g.spec for g in each.trace.tensors) for each in known)
        return max(shapes.values()) >= MAX_SPECIALIZATIONS or len(known) >= MAX_SHAPES

    def has_served(self, trace: Trace) -> bool:
        return any(each.trace is trace for each in self.specializations)

    def used_traces(self, key: keys.Key) -> list[Trace]:
        return self._used.setdefault(key.folder, [])

    @collector_paused()
    def stored_traces(self, key: keys.Key) -> list[Trace]:
        """It reads the cache again each time, since other processes may have added to it."""
        known = self._stored.setdefault(key.folder, {})
        for entry in store.find(key, TRACE):
            if entry.variant not in known:
                with contextlib.suppress(Damaged, OSError):
                    known[entry.variant] = Trace.from_json(json.loads(entry.part("trace")))
        return list(known.values())

    def publish(self, key: keys.Key, trace: Trace, call: str) -> None:
        """Store a trace in the cache, if it holds for other runs too."""
        known = self._stored.setdefault(key.folder, {})
        # With DTensors, all ranks must trace alike, whatever each one's cache holds.
        is_general = not (trace.is_error or trace.is_data_dependent_refusal or trace.has_dtensors)
        if mode() in ("tune", "record") and is_general and trace not in known.values():
            text = json.dumps(trace.to_json())
            parts = {"trace": text.encode()}
            entry = Entry.new(TRACE, key, text, {"call": call}, parts)
            known[entry.variant] = trace
            store.publish_or_warn(entry, parts)

    def has_too_many_graphs(self, key: keys.Key, trace: Trace) -> bool:
        similar = filter(trace.has_tensors_like, self.used_traces(key))
        graphs = {each.graph_digest for each in (*similar, trace) if each.graph_text}
        return len(graphs) > MAX_GRAPHS

    def add(self, key: keys.Key, trace: Trace, new: Specialization, comes_last: bool) -> None:
        """Keep a specialization of this trace, unless it suits only the present call."""
        if trace.is_data_dependent_refusal or (
            trace.is_error and self.errors < ERRORS_BEFORE_A_SPLIT
        ):
            return
        if not trace.is_error and trace not in self.used_traces(key):
            self.used_traces(key).append(trace)
        if comes_last:
            self.specializations += (new,)
        else:
            kept = (old for old in self.specializations if not _is_superseded(old.trace, new.trace))
            self.specializations = tuple(sorted([new, *kept], key=_order))

    def remove(self, old: Specialization) -> None:
        self.specializations = tuple(each for each in self.specializations if each is not old)


def _order(specialization: Specialization) -> tuple[int, ...]:
    """The most specific first, so that the choice does not depend on the order of the calls."""
    trace = specialization.trace
    kind = bool(trace.refusal), bool(trace.split_point), trace.is_error, trace.ends_at_loop
    return (*kind, len(trace.symbols))


def _is_superseded(old: Trace, new: Trace) -> bool:
    """Whether `new` has the same Graph and serves every call that `old` does.

    That happens when a counter that no operator uses is seen to change.
    """
    is_same = all(
        getattr(old, name) == getattr(new, name)
        for name in ("graph_text", "split_point", "refusal")
    )
    unchanged = {label: x for label, x in old.constants.items() if label not in new.changing}
    is_retraced_loop = new.has_condition and old.constants == new.constants and not old.pinned
    return (
        is_same
        and (unchanged != old.constants or is_retraced_loop)
        and unchanged == new.constants
        and old.has_tensors_like(new)
        and not new.pinned
    )
