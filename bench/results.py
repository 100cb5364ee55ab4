"""What a run measured: its rows, their ratios, the Markdown table and the JSON file."""

import json
import platform
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

NOISY_SPREAD = 0.1
#: These have no answer to compare with eager's.
_REFERENCES = ("eager", "copy")

Figure = str | int | float


@dataclass
class Outcome:
    """How one contender did on one case. A wrong one is timed too, but counts in no ratio."""

    #: "unfinished" means that the time limit or the deadline stopped its preparation.
    status: Literal["ok", "wrong", "failed", "unavailable", "unfinished"]
    reason: str | None = None
    #: From eager's answer, relative to its largest value. None if it was not compared.
    deviation: float | None = None
    #: Each measurement of the seconds that a call or a step takes.
    samples: list[float] = field(default_factory=list)

    @property
    def is_noisy(self) -> bool:
        if len(self.samples) < 2:
            return False
        low, median, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / median > NOISY_SPREAD


class Ratio(NamedTuple):
    """How many times as fast `ours` is as the fastest of `rivals`."""

    rivals: Sequence[str]
    ours: str = "autofuse"


@dataclass
class Row:
    """Every contender on one case."""

    name: str
    size: str
    n: int
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    #: Further columns of the table, such as autofuse's winner.
    figures: dict[str, Figure] = field(default_factory=dict)
    #: Why the case was not measured to its end.
    error: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name}/{self.size}" if self.size else self.name

    @property
    def is_complete(self) -> bool:
        return not self.error and all(o.status != "unfinished" for o in self.outcomes.values())

    def seconds(self, *contenders: str) -> float | None:
        """The median time of the fastest of these contenders, among those that were right."""
        outcomes = [self.outcomes[name] for name in contenders if name in self.outcomes]
        times = [statistics.median(o.samples) for o in outcomes if o.status == "ok" and o.samples]
        return min(times, default=None)

    def speed_up(self, ratio: Ratio) -> float | None:
        ours, theirs = self.seconds(ratio.ours), self.seconds(*ratio.rivals)
        return theirs / ours if ours and theirs else None


@dataclass
class Results:
    environment: dict[str, Any]
    commands: list[str] = field(default_factory=list)
    rows: dict[str, Row] = field(default_factory=dict)

    def add(self, row: Row) -> None:
        """Replaces an earlier row of the same case, unless the new one ended in an error."""
        earlier = self.rows.get(row.label)
        if earlier is None or earlier.error or not row.error:
            self.rows[row.label] = row

    def save(self, path: Path) -> None:
        """Writes and then renames, so that a killed run leaves the previous file whole."""
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        data = json.loads(path.read_text(encoding="utf-8"))
        results = cls(data["environment"], data["commands"])
        for row in data["rows"].values():
            outcomes = {name: Outcome(**fields) for name, fields in row.pop("outcomes").items()}
            results.add(Row(**row, outcomes=outcomes))
        return results


def describe_environment(device: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    installed = {n: d.version for n in ("triton", "jax") for d in metadata.distributions(name=n)}
    return {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "cpu": models[0] if models else platform.machine(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **installed,
    }


@dataclass(frozen=True)
class Table:
    """How a suite's rows are printed."""

    #: What the contenders' columns hold. Times are in microseconds if it begins with "µs".
    unit: str
    #: A column for each, by its heading.
    ratios: Mapping[str, Ratio] = field(default_factory=dict)

    def line(self, row: Row) -> str:
        """One row, for printing as soon as it is measured."""
        cells = [f"{heading} {cell}" for heading, cell in self._cells(row).items() if cell]
        return f"{row.label}: " + " | ".join([*cells, *([row.error] if row.error else [])])

    def markdown(self, rows: Sequence[Row]) -> str:
        lines = {row.label: self._cells(row) for row in rows}
        if self.ratios and len(rows) > 1:
            for size in dict.fromkeys(row.size for row in rows):
                if 1 < len(same_size := [row for row in rows if row.size == size]) < len(rows):
                    lines[f"geometric mean, {size}"] = self._means(same_size)
            lines["geometric mean"] = self._means(rows)
            lines = {label: cells for label, cells in lines.items() if cells}
        contenders = [name for row in rows for name in row.outcomes]
        figures = [name for row in rows for name in row.figures]
        used = [h for h in ["n", *contenders, *self.ratios, *figures] if _has(lines.values(), h)]
        headings = list(dict.fromkeys(used))
        grid = [[label, *(cells.get(h, "") for h in headings)] for label, cells in lines.items()]
        return "\n".join([*_aligned([self.unit, *headings], grid), "", *_notes(rows)]).strip()

    def _cells(self, row: Row) -> dict[str, str]:
        times = {name: self._time(outcome) for name, outcome in row.outcomes.items()}
        ratios = {heading: _format(row.speed_up(ratio)) for heading, ratio in self.ratios.items()}
        figures = {heading: _format(value) for heading, value in row.figures.items()}
        return {"n": str(row.n or ""), **times, **ratios, **figures}

    def _time(self, outcome: Outcome) -> str:
        if not outcome.samples:
            return "" if outcome.status in ("ok", "unavailable") else outcome.status
        time = statistics.median(outcome.samples) * (1e6 if self.unit.startswith("µs") else 1)
        text = ("~" if outcome.is_noisy else "") + _format(time)
        return text if outcome.status == "ok" else f"{text} ({outcome.status})"

    def _means(self, rows: Sequence[Row]) -> dict[str, str]:
        """A mean that leaves out some rows, for want of a right answer, says how many it has."""
        cells = {}
        for heading, ratio in self.ratios.items():
            if found := [value for row in rows if (value := row.speed_up(ratio))]:
                count = f" ({len(found)} of {len(rows)})" if len(found) < len(rows) else ""
                cells[heading] = _format(statistics.geometric_mean(found)) + count
        return cells


def _has(lines: Iterable[dict[str, str]], heading: str) -> bool:
    return any(cells.get(heading) for cells in lines)


def _format(value: Figure | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:#.3g}"


def _aligned(headings: list[str], grid: list[list[str]]) -> list[str]:
    widths = [max(3, *map(len, column)) for column in zip(headings, *grid, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return [
        "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]) + " |"
        for first, *others in [headings, rule, *grid]
    ]


def _notes(rows: Sequence[Row]) -> list[str]:
    """Explains each missing or doubtful time. Cases with the same explanation share a line."""
    labels: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row.error:
            labels[f"not measured: {row.error}"].append(row.label)
        for name, outcome in row.outcomes.items():
            if outcome.reason:
                labels[f"{name} {outcome.status}: {outcome.reason[:200]}"].append(row.label)
            elif outcome.deviation is None and name not in _REFERENCES:
                labels[f"{name} has no answer to compare with eager's"].append(row.label)
    notes = [
        f"- {note} ({'every case' if len(where) == len(rows) > 1 else ', '.join(where)})"
        for note, where in labels.items()
    ]
    if any(outcome.is_noisy for row in rows for outcome in row.outcomes.values()):
        notes.append(f"- ~ marks an interquartile range above {NOISY_SPREAD:.0%} of the median")
    return notes
