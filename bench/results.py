"""What a run measured, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Status = Literal["ok", "wrong", "failed", "unavailable", "timeout", "abandoned"]


@dataclass
class Outcome:
    """One contender on one workload. A wrong one is timed too, but counts in no ratio."""

    status: Status
    reason: str | None = None
    seconds: float | None = None
    spread: float | None = None
    deviation: float | None = None
    peak_bytes: int | None = None
    preparation_seconds: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def failed(cls, error: Exception) -> "Outcome":
        first_line = str(error).strip().partition("\n")[0]
        return cls("failed", f"{type(error).__name__}: {first_line}")


@dataclass
class Measurement:
    """Every contender on one workload."""

    case: str
    size: str
    n: int
    dtype: str
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    error: str | None = None
    """Why nothing was timed."""

    @property
    def label(self) -> str:
        return f"{self.case}/{self.size}"

    def seconds(self, contender: str) -> float | None:
        """The time per call, if the contender ran and was right."""
        outcome = self.outcomes.get(contender)
        return outcome.seconds if outcome and outcome.status == "ok" else None

    def covers(self, contenders: list[str]) -> bool:
        """Whether each of the contenders has had its chance, so that a resumed run can move on."""
        settled = {name for name, outcome in self.outcomes.items() if outcome.status != "abandoned"}
        return self.error is None and settled.issuperset(contenders)


@dataclass
class Results:
    environment: dict[str, Any]
    commands: list[str] = field(default_factory=list)
    measurements: dict[str, Measurement] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return str(self.environment["device"])

    def add(self, measurement: Measurement) -> None:
        """Replaces an earlier attempt at the workload, unless this one timed nothing."""
        earlier = self.measurements.get(measurement.label)
        if earlier is None or earlier.error or not measurement.error:
            self.measurements[measurement.label] = measurement

    def of_size(self, size: str) -> list[Measurement]:
        return [row for row in self.measurements.values() if row.size == size]

    def save(self, path: Path, summary: dict[str, Any]) -> None:
        write_json(path, {**asdict(self), "summary": summary})

    @classmethod
    def load(cls, path: Path) -> "Results":
        data = json.loads(path.read_text(encoding="utf-8"))
        results = cls(data["environment"], data["commands"])
        for row in data["measurements"].values():
            outcomes = {name: Outcome(**fields) for name, fields in row.pop("outcomes").items()}
            results.add(Measurement(**row, outcomes=outcomes))
        return results


def write_json(path: Path, data: dict[str, Any]) -> None:
    """By rename, so that a killed run leaves the previous file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(data, indent=1, default=str) + "\n", encoding="utf-8")
    partial.replace(path)
