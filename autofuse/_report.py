"""The report of a call: which candidate serves it, how the others did, and how that is printed."""

from __future__ import annotations

import enum
import functools
import html
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from autofuse._units import duration, share, with_spread
from autofuse._verdict import Bound, Limits, Verdict, is_unfused

Status = Literal["ok", "wrong", "failed", "unavailable", "skipped"]
Origin = Literal["tuned", "cache", "fallback"]

#: Why a candidate was skipped. Cache entries store these texts, so they must not change.
NOT_YET = "its turn has not come yet"
OUT_OF_BUDGET = "the budget ran out"
#: Reasons to run eagerly that cost the user nothing, or only for a moment.
NOT_RUN = "it has not run yet"
TOO_SMALL = "the graph is too small to gain from fusing"
NO_OPERATORS = "it runs no operator on tensors"
NO_BUDGET_LEFT = "the budget ran out before this graph"
BEING_TIMED = "it is being timed as a part of its caller"
GRADIENTS_DO_NOT_GAIN = "with gradients, eager is faster than the fused passes together"
_HARMLESS = (NOT_RUN, TOO_SMALL, NO_OPERATORS, NO_BUDGET_LEFT, BEING_TIMED, GRADIENTS_DO_NOT_GAIN)

_TIMED_OUT = re.compile("did not finish|timed out")
#: Every torch lacks some of the other fusers, so only the absence of these is worth a mention.
_MAIN_FUSERS = ("stencil", "inductor")

_SCREEN_LINES, _SCREEN_COLUMNS = 24, 100
#: On the screen, a longer paragraph or table cell is shortened to this many characters.
_LONGEST_PARAGRAPH, _LONGEST_CELL = 600, 120
#: This many notes, and this many failed candidates, come before the rest of the table.
_FIRST_FEW = 3
_COLUMNS = ("candidate", "status", "time", "speed-up", "of limit", "deviation")
_SHORTENED = "(Shortened. report.details() returns the full text.)"


@dataclass(frozen=True)
class Trial:
    """How one candidate did in a race."""

    name: str
    status: Status
    #: Median time for one call, if it was timed.
    seconds: float | None = None
    #: Its largest difference from eager, relative to the size of that result.
    deviation: float | None = None
    #: Why it is not "ok". For an "ok" candidate, what went wrong with another of its builds.
    reason: str | None = None
    #: Half the interquartile range of its times, relative to `seconds`.
    spread: float | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """What served a call, and why. It prints on one screen, and `details()` has the full text."""

    winner: str
    source: Origin
    #: Why the call fell back to eager, else None.
    reason: str | None = None
    #: One for each candidate, eager first.
    trials: tuple[Trial, ...] = ()
    #: For a winner that generates code: its source, its kernels, and what it leaves to ATen.
    code: str | None = None
    kernels: int | None = None
    aten_calls: tuple[str, ...] = ()
    #: How the whole call did, and then each line of the user's that ran in Python.
    notes: tuple[str, ...] = ()
    #: False while some candidates wait for their turn.
    finished: bool = True
    #: Why each of `aten_calls` was not fused.
    _aten_reasons: dict[str, str] = field(default_factory=dict, compare=False)
    #: The steps of a time loop that the winner takes in one pass through memory.
    _steps_a_pass: int = field(default=1, compare=False)
    #: The function's name and its tensors, as in "step(float64[64, 64] on cpu)".
    _call: str = field(default="", compare=False)
    #: Set by `combined`. The fields above then describe the costliest of these graphs.
    _graphs: tuple[Report, ...] = ()
    #: Whether the call changes objects or is split, so that later calls may need other graphs.
    _has_state: bool = field(default=False, compare=False)
    #: The seconds of the whole call, and of the same call in eager.
    _call_seconds: tuple[float, float] | None = field(default=None, compare=False)
    _limits: Limits | None = field(default=None, compare=False)
    #: For a fallback: whether AUTOFUSE_FALLBACK=error lets it pass.
    _is_harmless: bool = field(default=False, compare=False)

    @property
    def bound(self) -> Bound | None:
        """What the winner's time goes to: "launches", "memory" or "arithmetic", if any."""
        return self._verdict.bound if self._verdict else None

    @property
    def share_of_limit(self) -> float | None:
        """From 0 to 1: the least time that the machine needs for the call, over the winner's."""
        verdict = self._verdict
        return verdict.limits.share_reached(verdict.seconds) if verdict else None

    @property
    def graphs(self) -> tuple[Report, ...]:
        """A report for each graph of the call."""
        return self._graphs or (() if self.source == "fallback" else (self,))

    def details(self) -> str:
        """The full text, with every note, graph and candidate. Long lines are not wrapped."""
        if self._graphs:
            summary = "\n".join(_as_text(self._summary_lines()))
            return "\n\n".join([summary, *(graph.details() for graph in self._graphs)])
        return "\n".join(_as_text(self._lines()))

    def __str__(self) -> str:
        lines, is_shortened = self._screen()
        return "\n".join([*_as_text(lines, wrap=True), *([_SHORTENED] if is_shortened else [])])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        lines, is_shortened = self._screen()
        if not is_shortened:
            return _as_html(lines)
        details = f"<summary>report.details()</summary><pre>{html.escape(self.details())}</pre>"
        return f"{_as_html(lines)}<details>{details}</details>"

    @property
    def _winning_trial(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.name == self.winner), None)

    @property
    def _seconds(self) -> float:
        """The winners' time for one run of each graph. Zero if nothing was timed."""
        if self._graphs:
            return sum(graph._seconds for graph in self._graphs)
        return (self._winning_trial.seconds or 0.0) if self._winning_trial else 0.0

    @functools.cached_property
    def _seconds_saved(self) -> float:
        """Eager's time for one run of each graph, less the winners'."""
        if self._graphs:
            return sum(graph._seconds_saved for graph in self._graphs)
        return self._eager_seconds - self._seconds

    @property
    def _eager_seconds(self) -> float:
        return (self.trials[0].seconds or 0.0) if self.trials else 0.0

    @property
    def _verdict(self) -> Verdict | None:
        trial = self._winning_trial
        if not (self._limits and trial and trial.seconds):
            return None
        limits = self._limits.for_steps_a_pass(self._steps_a_pass)
        return Verdict(limits, self.winner, trial.seconds, self.kernels, self.aten_calls)

    def _of_whole_call(self, call: str, operators: int, is_stateful: bool) -> Report:
        """This graph's report, as the report of a call that is not split."""
        if self.source == "fallback":
            return replace(self, _call=call)
        fused = 0 if self.winner == "eager" else operators
        note = _first_note(fused, operators, self._call_seconds, is_estimate=False)
        return replace(self, notes=(note, *self.notes), _call=call, _has_state=is_stateful)

    def _of_split_call(
        self, fused: int, operators: int, seconds: tuple[float, float], causes: Sequence[str]
    ) -> Report:
        """This combined report, with the totals of a split call and the causes of its splits."""
        notes = (_first_note(fused, operators, seconds, is_estimate=True), *causes)
        return replace(self, notes=notes, _call_seconds=seconds, _has_state=True)

    def _outcome(self) -> str:
        """Such as "stencil wins, 3.0x as fast as eager", or "eager wins, but stencil failed"."""
        verb = "wins" if self.finished else "leads the unfinished race"
        return f"{self.winner} {verb}{self._gain()}{self._caveat()}"

    def _gain(self) -> str:
        """Such as ", 3.0x as fast as eager". Empty where eager itself is the winner."""
        if self._call_seconds:
            gain = f"{self._call_seconds[1] / self._call_seconds[0]:.1f}x"
        elif self._winning_trial and self.winner != "eager":
            gain = self._speed_up(self._winning_trial)
        else:
            gain = ""
        return f", {gain} as fast as eager" if gain else ""

    def _speed_up(self, trial: Trial) -> str:
        eager = self._eager_seconds
        return f"{eager / trial.seconds:.1f}x" if eager and trial.seconds else ""

    def _caveat(self) -> str:
        """Such as ", but stencil failed", over all the graphs that run unfused."""
        unfused = [graph for graph in self.graphs if caveats(graph.winner, graph.trials)]
        if not unfused:
            return ""
        text = caveats("eager", [trial for graph in unfused for trial in graph.trials])
        if len(self.graphs) == 1:
            return f", but {text}"
        return f", but in {len(unfused)} of {len(self.graphs)} graphs {text}"

    def _headline(self) -> _Line:
        if self.source == "fallback":
            return _Line(_Priority.ALWAYS, (f"{self._call} runs eagerly:", str(self.reason)))
        subject, graphs = f"{self._call}:", len(self._graphs)
        if graphs <= 1:
            outcome = self._outcome()
        elif self._call_seconds:
            outcome = f"{graphs} graphs{self._gain()}{self._caveat()}"
        else:
            subject, outcome = f"{subject} {graphs} graphs.", f"In the costliest, {self._outcome()}"
        origin = "just tuned" if self.source == "tuned" else "from the cache"
        return _Line(_Priority.ALWAYS, (subject, outcome, f"({origin})"))

    def _summary_lines(self) -> list[_Line]:
        return [self._headline(), *self._note_lines()]

    def _lines(self) -> list[_Line]:
        """All that there is to say of a single graph."""
        return [self._headline(), *self._table(), *self._winner_lines(), *self._note_lines()]

    def _note_lines(self) -> Iterator[_Line]:
        for index, note in enumerate(self.notes):
            if note != self.reason:  # the headline has that one
                yield _Line(_Priority.HIGH if index < _FIRST_FEW else _Priority.LOW, (f"- {note}",))

    def _table(self) -> Iterator[_Line]:
        if not self.trials:
            return
        yield _Line(_Priority.ALWAYS, _COLUMNS, is_row=True)
        failed = [trial for trial in self.trials if trial.status in ("failed", "wrong")]
        for trial in sorted(self.trials, key=lambda trial: trial.seconds or float("inf")):
            if trial.name in (self.winner, "eager"):
                priority = _Priority.ALWAYS
            elif trial.name in _MAIN_FUSERS or trial in failed[:_FIRST_FEW]:
                priority = _Priority.HIGH
            else:
                priority = _Priority.MEDIUM if trial.seconds else _Priority.LOWEST
            name = f"{trial.name} *" if trial.name == self.winner else trial.name
            if trial.seconds is None:
                yield _Line(priority, (name, trial.status, trial.reason or ""), is_row=True)
                continue
            yield _Line(priority, (name, trial.status, *self._figures(trial)), is_row=True)
            if trial.reason:
                yield _Line(_Priority.LOW, ("", "", trial.reason), is_row=True)

    def _figures(self, trial: Trial) -> tuple[str, ...]:
        limits = self._limits and self._limits.for_steps_a_pass(self._steps_a_pass)
        seconds = trial.seconds or 0.0
        return (
            with_spread(seconds, trial.spread),
            self._speed_up(trial),
            share(limits.share_reached(seconds)) if limits and seconds else "",
            "" if trial.deviation is None else f"{trial.deviation:.1g}",
        )

    def _winner_lines(self) -> Iterator[_Line]:
        """What bounds the winner's speed, and what code it generated."""
        if self._verdict:
            cause, comparison = self._verdict.sentences()
            yield _Line(_Priority.MEDIUM, (cause,))
            yield _Line(_Priority.LOW, (comparison,))
        if self.kernels is None:
            return
        if self._steps_a_pass > 1:
            text = f"Each pass through memory takes {self._steps_a_pass} steps of the loop."
            yield _Line(_Priority.LOW, (text,))
        unfused = ", ".join(self.aten_calls) or "none"
        text = f"Generated kernels: {self.kernels}. Operators left unfused: {unfused}."
        yield _Line(_Priority.LOW, (text,))
        for operator, reason in self._aten_reasons.items():
            yield _Line(_Priority.LOWEST, (f"{operator} is not fused: {reason}.",))

    def _screen(self) -> tuple[list[_Line], bool]:
        """The lines that fit on one screen, and whether `details` has more."""
        if not self._graphs:
            return _fit(self._lines(), has_more=False)
        costliest, *others = sorted(self._graphs, key=lambda graph: -graph._eager_seconds)
        blank = _Line(_Priority.ALWAYS, ("",))
        lines = [*self._summary_lines(), blank, *costliest._lines()]
        if others:
            lines.append(_Line(_Priority.ALWAYS, (f"Other graphs ({len(others)}):",)))
        for graph in others:
            priority = _Priority.MEDIUM if graph._caveat() else _Priority.LOW
            lines.append(replace(graph._headline(), priority=priority))
        return _fit(lines, has_more=any(graph.trials or graph.notes for graph in others))


def fallback(reason: str, call: str, eager_raises: bool = False) -> Report:
    """The report of a call that runs eagerly without a race."""
    is_harmless = eager_raises or reason.startswith(_HARMLESS)
    return Report("eager", "fallback", reason, _call=call, _is_harmless=is_harmless)


def combined(graphs: Sequence[Report], call: str) -> Report:
    """One report for the graphs of a call, of which at least one was raced."""
    parts = tuple(part for graph in graphs for part in graph._graphs or (graph,))
    raced = [part for part in parts if part.trials]
    costliest = max(raced, key=lambda part: part._eager_seconds)
    source: Origin = "tuned" if any(part.source == "tuned" for part in raced) else "cache"
    finished = all(part.finished for part in parts)
    return replace(
        costliest, source=source, finished=finished, _call=call, _graphs=parts, _call_seconds=None
    )


def caveats(winner: str, trials: Sequence[Trial]) -> str:
    """What to add wherever a winner that fuses nothing is named. Empty if it won a fair race.

    "eager wins" alone would suggest that the fusers ran and were slower. So this says, for
    example, "stencil failed; the budget ran out for 7 candidates".
    """
    if not is_unfused(winner):
        return ""
    names: dict[str, set[str]] = {}
    # Failures come first, since skipped candidates are often only their consequence.
    for trial in sorted(trials, key=lambda trial: trial.status not in ("failed", "wrong")):
        if phrase := _caveat_phrase(trial):
            names.setdefault(phrase, set()).add(trial.name)
    clauses = []
    for phrase, group in names.items():
        who = " and ".join(sorted(group)) if len(group) < 3 else f"{len(group)} candidates"
        clauses.append(phrase.format(who, have="has" if len(group) == 1 else "have"))
    return "; ".join(clauses)


def _caveat_phrase(trial: Trial) -> str | None:
    reason = trial.reason or ""
    if trial.status == "wrong":
        return "{} gave wrong results"
    if _TIMED_OUT.search(reason):
        return "{} timed out"
    if trial.status == "failed":
        return "{} failed"
    if reason.endswith(OUT_OF_BUDGET):
        return "the budget ran out for {}"
    if reason == NOT_YET:
        return "{} {have} not run yet"
    if trial.status == "unavailable" and trial.name in _MAIN_FUSERS:
        return "{} could not be used"
    return None


def _first_note(
    fused: int, operators: int, seconds: tuple[float, float] | None, is_estimate: bool
) -> str:
    text = f"{fused} of the {operators} operators are in compiled graphs"
    if seconds is None:
        return text
    ours, eager = map(duration, seconds)
    return f"{text}. A call takes {ours} ({'about ' if is_estimate else ''}{eager} in eager)"


class _Priority(enum.IntEnum):
    """The order in which lines get their room on the screen."""

    ALWAYS, HIGH, MEDIUM, LOW, LOWEST = range(5)


@dataclass(frozen=True)
class _Line:
    """A row of the table of candidates, or a paragraph."""

    priority: _Priority
    #: A row has a cell for each column, or else a name, a status and a text that spans the rest.
    #: A paragraph that is too wide breaks between its parts first.
    parts: tuple[str, ...]
    is_row: bool = False

    def shortened(self) -> _Line:
        """It drops the middle of a long text, because a reason ends with the user's line."""
        half = (_LONGEST_CELL if self.is_row else _LONGEST_PARAGRAPH) // 2
        parts = (p if len(p) <= 2 * half else f"{p[:half]} ... {p[-half:]}" for p in self.parts)
        return replace(self, parts=tuple(parts))


def _fit(lines: Sequence[_Line], has_more: bool) -> tuple[list[_Line], bool]:
    """The most important lines that fit on the screen, and whether anything is missing."""
    short = [line.shortened() for line in lines]
    if not has_more and short == list(lines) and len(_as_text(short, wrap=True)) <= _SCREEN_LINES:
        return short, False
    chosen: list[int] = []
    for index in sorted(range(len(short)), key=lambda index: short[index].priority):
        with_it = sorted([*chosen, index])
        # One line of the screen is kept to say that the report is shortened.
        if len(_as_text([short[n] for n in with_it], wrap=True)) < _SCREEN_LINES:
            chosen = with_it
    return [short[n] for n in chosen], True


def _as_text(lines: Sequence[_Line], wrap: bool = False) -> list[str]:
    """The table is drawn in plain ASCII, so that any terminal or log file can show it."""
    rows = [line.parts for line in lines if line.is_row]
    widths = [
        max((len(row[n]) for row in rows if n < 2 or len(row) == len(_COLUMNS)), default=0)
        for n in range(len(_COLUMNS))
    ]
    output: list[str] = []
    for line in lines:
        parts, indent = [" ".join(part.split()) for part in line.parts], "  "
        if line.is_row:
            name, status, *rest = parts
            if len(parts) == len(_COLUMNS):
                rest = list(map(str.rjust, rest, widths[2:]))
            parts = [" | ".join([name.ljust(widths[0]), status.ljust(widths[1]), *rest]).rstrip()]
            indent = f"{'':{widths[0]}} | {'':{widths[1]}} | "
        output += _wrapped(parts, indent) if wrap else [" ".join(parts)]
        if line.parts == _COLUMNS:
            output.append("-|-".join("-" * width for width in widths))
    return output


def _wrapped(parts: Sequence[str], indent: str) -> list[str]:
    """A part that does not fit on the current line starts a new one."""
    wrapper = textwrap.TextWrapper(
        _SCREEN_COLUMNS, subsequent_indent=indent, break_on_hyphens=False
    )
    lines = wrapper.wrap(parts[0]) or [""]
    for part in parts[1:]:
        if len(lines[-1]) + 1 + len(part) <= _SCREEN_COLUMNS:
            lines[-1] += f" {part}"
        else:
            lines += wrapper.wrap(indent + part)
    return lines


def _as_html(lines: Sequence[_Line]) -> str:
    def row(line: _Line) -> str:
        tag = "th" if line.parts == _COLUMNS else "td"
        *cells, last = map(html.escape, line.parts)
        start = "".join(f"<{tag}>{cell}</{tag}>" for cell in cells)
        return f'<tr>{start}<{tag} colspan="{len(_COLUMNS) - len(cells)}">{last}</{tag}></tr>'

    output = []
    for is_row, group in itertools.groupby(lines, key=lambda line: line.is_row):
        if is_row:
            output.append(f"<table>{''.join(map(row, group))}</table>")
        else:
            output += [f"<p>{html.escape(' '.join(line.parts))}</p>" for line in group]
    return "".join(output)
