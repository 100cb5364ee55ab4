"""What happened on a call, for people to read."""

from __future__ import annotations

import functools
import html
import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from autofuse._units import duration, share, with_spread
from autofuse._verdict import Bound, Limits, Verdict

Status = Literal["ok", "wrong", "failed", "unavailable", "skipped"]
Origin = Literal["tuned", "cache", "fallback"]

NOT_YET = "its turn has not come yet"
NOT_RUN = "it has not run yet"
_COLUMNS = ("candidate", "status", "time", "speed-up", "of limit", "deviation", "note")
_NUMERIC_COLUMNS = _COLUMNS[2:6]
_WIDTH = 110


@dataclass(frozen=True)
class Trial:
    """How one candidate did in a race."""

    name: str
    status: Status
    #: Median time for one call, if it was timed.
    seconds: float | None = None
    #: Its largest difference from eager, relative to the size of that result.
    deviation: float | None = None
    #: Why it is not "ok".
    reason: str | None = None
    #: Half the interquartile range of its times, relative to `seconds`.
    spread: float | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """What served a call, and why."""

    winner: str
    source: Origin
    #: Why the call fell back to eager, else None.
    reason: str | None = None
    trials: tuple[Trial, ...] = ()
    #: For a winner that generates code: its source, its kernels, and what it leaves to ATen.
    code: str | None = None
    kernels: int | None = None
    aten_calls: tuple[str, ...] = ()
    #: How the whole call did, and then each line that kept something in Python.
    notes: tuple[str, ...] = ()
    #: False while some candidates wait for their turn.
    finished: bool = True
    _aten_reasons: dict[str, str] = field(default_factory=dict, compare=False)
    _steps_a_pass: int = field(default=1, compare=False)
    _call: str = field(default="", compare=False)
    _graphs: tuple[Report, ...] = ()
    #: Whether the call changes objects or is split, so that later calls may need other graphs.
    _has_state: bool = field(default=False, compare=False)
    #: The seconds of the whole call, and of the same call in eager.
    _call_seconds: tuple[float, float] | None = field(default=None, compare=False)
    _limits: Limits | None = field(default=None, compare=False)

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
    def _verdict(self) -> Verdict | None:
        seconds = next((trial.seconds for trial in self.trials if trial.name == self.winner), None)
        if not (self._limits and seconds):
            return None
        limits = self._limits.for_steps_a_pass(self._steps_a_pass)
        return Verdict(limits, self.winner, seconds, self.kernels, self.aten_calls)

    @property
    def graphs(self) -> tuple[Report, ...]:
        """A report for each graph of the call."""
        return self._graphs or (() if self.source == "fallback" else (self,))

    def __str__(self) -> str:
        first = self._headline() if self._graphs else self._table()
        notes = [f"- {note}" for note in self.notes]
        return "\n".join([first, *notes, *(f"\n{graph}" for graph in self._graphs)])

    def _table(self) -> str:
        if not self.trials:
            return self._headline()
        from rich import box, console, table, text

        # Plain ASCII, so that any terminal or log file can show it.
        grid = table.Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
        for name in _COLUMNS:
            justify: Literal["left", "right"] = "right" if name in _NUMERIC_COLUMNS else "left"
            grid.add_column(name, justify=justify, no_wrap=name != "note", overflow="fold")
        for row in self._rows():
            grid.add_row(*map(text.Text, row))
        output = io.StringIO()
        console.Console(file=output, width=_WIDTH, color_system=None, force_jupyter=False).print(
            grid
        )
        lines = [self._headline(), *output.getvalue().splitlines()]
        lines += [line for text in self._footnotes() for line in textwrap.wrap(text, _WIDTH)]
        return "\n".join(line.rstrip() for line in lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        parts = [f"<p>{html.escape(self._headline())}</p>"]
        parts += [f"<li>{html.escape(note)}</li>" for note in self.notes]
        parts += [graph._repr_html_() for graph in self._graphs]
        if self.trials and not self._graphs:
            rows = [row(_COLUMNS, "th"), *(row(cells, "td") for cells in self._rows())]
            parts.append(f"<table>{''.join(rows)}</table>")
            parts += [f"<p>{html.escape(text)}</p>" for text in self._footnotes()]
        return "".join(parts)

    @functools.cached_property
    def _seconds_saved(self) -> float:
        if self._graphs:
            return sum(graph._seconds_saved for graph in self._graphs)
        seconds = {trial.name: trial.seconds or 0.0 for trial in self.trials}
        return seconds["eager"] - seconds[self.winner] if seconds else 0.0

    @property
    def _seconds(self) -> float:
        if self._graphs:
            return sum(graph._seconds for graph in self._graphs)
        return next(
            (trial.seconds or 0.0 for trial in self.trials if trial.name == self.winner), 0.0
        )

    def _of_whole_call(self, call: str, operators: int, is_stateful: bool) -> Report:
        if self.source == "fallback":
            return replace(self, _call=call)
        note = _summary(operators * (self.winner != "eager"), operators, self._call_seconds, "")
        return replace(self, notes=(note, *self.notes), _call=call, _has_state=is_stateful)

    def _of_split_call(
        self, fused: int, operators: int, seconds: tuple[float, float], causes: Sequence[str]
    ) -> Report:
        notes = (_summary(fused, operators, seconds, "about "), *causes)
        return replace(self, notes=notes, _call_seconds=seconds, _has_state=True)

    def _speed_up(self, trial: Trial) -> str:
        eager = self.trials[0].seconds
        return f"{eager / trial.seconds:.1f}x" if eager and trial.seconds else ""

    def _outcome(self) -> str:
        verb = "wins" if self.finished else "leads the unfinished race"
        return f"{self.winner} {verb}{self._gain()}"

    def _gain(self) -> str:
        winner = next(trial for trial in self.trials if trial.name == self.winner)
        gain = self._speed_up(winner) if winner is not self.trials[0] else ""
        if self._call_seconds:
            gain = f"{self._call_seconds[1] / self._call_seconds[0]:.1f}x"
        return f", {gain} as fast as eager" if gain else ""

    def _headline(self) -> str:
        if self.source == "fallback":
            return f"{self._call} runs eagerly: {self.reason}"
        if len(self._graphs) > 1 and self._call_seconds:
            return f"{self._call}: {len(self._graphs)} graphs{self._gain()}"
        if len(self._graphs) > 1:
            return f"{self._call}: {len(self._graphs)} graphs. In the costliest, {self._outcome()}"
        origin = "just tuned" if self.source == "tuned" else "from the cache"
        return f"{self._call}: {self._outcome()} ({origin})"

    def _footnotes(self) -> list[str]:
        verdict = self._verdict.sentences() if self._verdict else []
        if self.kernels is None:
            return verdict
        left = ", ".join(self.aten_calls) or "nothing"
        reasons = (f"{op}: {reason}." for op, reason in self._aten_reasons.items())
        if self._steps_a_pass > 1:
            verdict.append(f"Each pass through memory takes {self._steps_a_pass} steps.")
        return [*verdict, f"Generated kernels: {self.kernels}. Left to ATen: {left}.", *reasons]

    def _rows(self) -> list[tuple[str, ...]]:
        limits = self._limits
        return [
            (
                trial.name + (" *" if trial.name == self.winner else ""),
                trial.status,
                "" if trial.seconds is None else with_spread(trial.seconds, trial.spread),
                self._speed_up(trial),
                share(limits.share_reached(trial.seconds)) if limits and trial.seconds else "",
                "" if trial.deviation is None else f"{trial.deviation:.1g}",
                trial.reason or "",
            )
            for trial in sorted(self.trials, key=lambda trial: trial.seconds or float("inf"))
        ]


def _summary(fused: int, operators: int, seconds: tuple[float, float] | None, hedge: str) -> str:
    text = f"{fused} of the {operators} operators that were captured run fused"
    if seconds is None:
        return text
    ours, eager = map(duration, seconds)
    return f"{text}. A call takes {ours}, against {hedge}{eager} in eager"


def fallback(reason: str, call: str) -> Report:
    return Report("eager", "fallback", reason, _call=call)


def combined(graphs: Sequence[Report], call: str) -> Report:
    """One report for the graphs of a call, of which at least one was raced."""
    parts = tuple(part for graph in graphs for part in graph._graphs or (graph,))
    raced = [part for part in parts if part.trials]
    costliest = max(raced, key=lambda part: part.trials[0].seconds or 0.0)
    source: Origin = "tuned" if any(part.source == "tuned" for part in raced) else "cache"
    finished = all(part.finished for part in parts)
    return replace(
        costliest, source=source, finished=finished, _call=call, _graphs=parts, _call_seconds=None
    )
