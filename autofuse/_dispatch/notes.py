"""The notes of a report: what ran in Python or eagerly, why, and at which line of the user's."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from autofuse._capture.advice import DICT_VIEW
from autofuse._capture.refusal import LOOP, UNSETTLED, message
from autofuse._capture.trace import Trace
from autofuse._report import NOT_RUN, TOO_SMALL, Report, combined, fallback

if TYPE_CHECKING:
    from autofuse._capture.location import Location
    from autofuse._dispatch.specialization import Specialization

LOOP_IS_COMPILED = "the loop is compiled"
LOOP_STAYS_IN_PYTHON = "iterations of the loop stay in Python, and only their body is fused"
_MAX_NOTES = 12


def report_and_notes(
    trace: Trace,
    call: str,
    is_part: bool,
    places: tuple[Location | None, Location | None],
    graph: Report | None,
) -> tuple[Report, list[str]]:
    """For one specialization. `places` are where its trace begins and ends."""
    start, end = places
    report = graph or fallback(TOO_SMALL, call)
    if trace.refusal:
        report = fallback(_at(trace.refusal, end), call, eager_raises=trace.is_error)
        if not trace.is_iteration:
            return report, [f"a graph runs eagerly: {report.reason}"]
        body = f" (from {os.path.basename(start.file)}:{start.line})" if start else ""
        return report, [f"{LOOP_STAYS_IN_PYTHON}{body}: {report.reason}"]
    if not is_part:
        report = report._of_whole_call(call, trace.operators, is_stateful=bool(trace.changed))
    notes, reason = [], report.reason
    if reason and reason not in (TOO_SMALL, NOT_RUN):
        notes.append(f"a graph runs eagerly: {_at(reason, start)}")
    if reason and not is_part and "AUTOFUSE_MODE" not in reason:
        report = dataclasses.replace(report, reason=_at(reason, start))
    if trace.is_iteration:
        notes += [_at(LOOP_IS_COMPILED, start), *report.notes]
    elif trace.split_point:
        notes += [*report.notes, _at(trace.split_point.reason, end)]
    return report, notes


def _at(text: str, place: Location | None) -> str:
    return f"{text} ({place})" if place else text


def split_call_report(
    call: str, counts: Mapping[Specialization, int], seconds: float, saved: float, first_note: str
) -> Report:
    """`counts` says how often each part ran. The call took `seconds`, `saved` less than eager."""
    reports = {each: each.compiled.report for each in counts if each.compiled and not each.is_eager}
    raced = list({id(r): r for r in reports.values() if r.source != "fallback"}.values())
    causes = [first_note] * bool(first_note) + _distinct_notes(list(counts))
    notes = causes[:_MAX_NOTES]
    if len(causes) > _MAX_NOTES:
        notes.append(f"and {len(causes) - _MAX_NOTES} more")
    if not raced:
        reason = min(
            causes, key=lambda note: note.startswith("the loop"), default="it has not finished"
        )
        return dataclasses.replace(fallback(reason, call), notes=tuple(notes))
    fused = sum(s.trace.operators * counts[s] for s, r in reports.items() if r.winner != "eager")
    total = sum(each.trace.operators * count for each, count in counts.items())
    # On a GPU the call can return before its last graph has run.
    ours = max(seconds, sum(report._seconds * counts[each] for each, report in reports.items()))
    eager = max(ours + saved, ours / 100)
    return combined(raced, call)._of_split_call(fused, total, (ours, eager), notes)


def _distinct_notes(parts: Sequence[Specialization]) -> list[str]:
    loops = [each for each in parts if each.trace.is_iteration]
    if any(not each.is_eager for each in loops):
        # As after `old = u`, only the first iterations differed from the rest.
        parts = [each for each in parts if each.trace.refusal != UNSETTLED]
    notes = list(dict.fromkeys(note for each in parts for note in each.notes))
    if any(note.startswith(LOOP) for note in notes):
        # Python iterates over a dict only because of a split in the loop, which has its own note.
        dict_note = message(*DICT_VIEW)
        notes = [note for note in notes if not note.startswith(dict_note)]
    if loops:  # their own notes say more
        notes = [note for note in notes if not note.startswith(LOOP)]
    # A split within a loop is also the end of the note on that loop.
    return [note for note in notes if not any(other.endswith(f": {note}") for other in notes)]
