"""A run's tables, ratios and verdicts, as Markdown and as data."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from bench.contenders import CONTENDERS, PEERS
from bench.ratios import RIVALS, fastest, mean_speed_up, speed_up, speed_ups
from bench.results import Measurement, Outcome, Results
from bench.targets import verdicts
from kernels import GALLERY

SIZES = ("small", "medium", "large")
NOISY_SPREAD = 0.1
HEADINGS = {
    "max-autotune-no-cudagraphs": "autotune",
    "reduce-overhead": "graphs",
    "max-autotune": "both",
}


def as_data(results: Results) -> dict[str, Any]:
    rows = results.measurements.values()
    return {
        "speed_up_over": {rival: speed_ups(rows, names) for rival, names in RIVALS.items()},
        "geometric_mean": {
            size: {
                rival: mean_speed_up(results.of_size(size), names)
                for rival, names in RIVALS.items()
            }
            for size in SIZES
        },
        "targets": [asdict(verdict) for verdict in verdicts(results)],
    }


def as_markdown(results: Results) -> str:
    rows = sorted(
        results.measurements.values(),
        key=lambda row: (SIZES.index(row.size), list(GALLERY).index(row.case)),
    )
    names = [name for name in CONTENDERS if any(name in row.outcomes for row in rows)]
    modes = [f" `{HEADINGS[name]}` is the mode {name}." for name in names if name in HEADINGS]
    times = [
        [row.label, str(row.n), *(_time_cell(row.outcomes.get(name)) for name in names)]
        for row in rows
    ]
    sections = [
        ", ".join(f"{key}: {value}" for key, value in results.environment.items() if value),
        f"Median µs a call. ~ marks a spread above {NOISY_SPREAD:.0%}." + "".join(modes),
        table(["workload", "n", *(HEADINGS.get(name, name) for name in names)], times),
        "How many times faster autofuse is than each.",
        table(["workload", *RIVALS, "the peer", "winner"], _ratio_lines(results, rows)),
        "\n".join(f"- {note}" for note in _notes(rows)),
        "The project's targets:\n" + "\n".join(f"- {verdict}" for verdict in verdicts(results)),
    ]
    return "\n\n".join(section for section in sections if section) + "\n"


def table(header: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]

    def join(cells: list[str]) -> str:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        return "| " + " | ".join([cells[0].ljust(widths[0]), *padded[1:]]) + " |"

    return "\n".join(map(join, [header, ["-" * width for width in widths], *lines]))


def ratio_cell(ratio: float | None) -> str:
    return f"{ratio:.2f}" if ratio else "–"


def _time_cell(outcome: Outcome | None) -> str:
    if outcome is not None and outcome.status not in ("ok", "unavailable"):
        return outcome.status
    if outcome is None or outcome.seconds is None:
        return "–"
    microseconds = outcome.seconds * 1e6
    mark = "~" if (outcome.spread or 0) > NOISY_SPREAD else ""
    return mark + (f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:,.0f}")


def _ratio_lines(results: Results, rows: list[Measurement]) -> list[list[str]]:
    lines = []
    for row in rows:
        peer, ours = fastest(row, PEERS), row.outcomes.get("autofuse")
        lines.append(
            [
                row.label,
                *(ratio_cell(speed_up(row, names)) for names in RIVALS.values()),
                HEADINGS.get(peer[1], peer[1]) if peer else "–",
                ours.details.get("winner", "–") if ours else "–",
            ]
        )
    for size in ("small", "large"):
        if sized := results.of_size(size):
            means = [ratio_cell(mean_speed_up(sized, names)) for names in RIVALS.values()]
            lines.append([f"geometric mean, {size}", *means, "", ""])
    return lines


def _notes(rows: list[Measurement]) -> list[str]:
    """Why a cell has no time, with the workloads that share a reason on one line."""
    labels: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row.error:
            labels[f"not timed: {row.error}"].append(row.label)
        for name, outcome in row.outcomes.items():
            if outcome.reason:
                labels[f"{name} {outcome.status}: {outcome.reason[:200]}"].append(row.label)
            if outcome.details.get("source") == "fallback":
                labels[f"{name} fell back: {outcome.details['reason']}"].append(row.label)
    return [
        f"{note} ({'everywhere' if len(where) == len(rows) > 1 else ', '.join(where)})"
        for note, where in labels.items()
    ]
