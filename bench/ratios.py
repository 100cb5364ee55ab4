"""How many times faster autofuse is than its rivals: for each workload, and on average."""

import statistics
from collections.abc import Iterable, Sequence

from bench.contenders import PEERS
from bench.results import Measurement

RIVALS: dict[str, Sequence[str]] = {
    "eager": ["eager"],
    "compile": ["compile"],
    "best peer": PEERS,
    "copy": ["copy"],
}


def fastest(row: Measurement, contenders: Sequence[str]) -> tuple[float, str] | None:
    """The time and name of the fastest of the contenders that were right."""
    return min(((s, name) for name in contenders if (s := row.seconds(name))), default=None)


def speed_up(row: Measurement, rivals: Sequence[str]) -> float | None:
    ours, best = row.seconds("autofuse"), fastest(row, rivals)
    return best[0] / ours if ours and best else None


def speed_ups(rows: Iterable[Measurement], rivals: Sequence[str]) -> dict[str, float]:
    """By label, for the workloads where both sides have a time."""
    return {row.label: ratio for row in rows if (ratio := speed_up(row, rivals))}


def mean_speed_up(rows: Iterable[Measurement], rivals: Sequence[str]) -> float | None:
    """The geometric mean."""
    ratios = speed_ups(rows, rivals)
    return statistics.geometric_mean(ratios.values()) if ratios else None
