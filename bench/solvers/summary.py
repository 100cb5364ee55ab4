"""The solvers' table, and the targets that they are held to."""

from bench.ratios import mean_speed_up, speed_up, speed_ups
from bench.results import Measurement, Outcome
from bench.solvers import SOLVERS
from bench.summary import ratio_cell, table
from bench.targets import Verdict

SIZES = ("small", "million", "large")
LEAST_MEAN_SPEED_UP = {"eager": 3, "compile": 1.5}
LEAST_SPEED_UP = 0.95
#: Over eager, for each solver on its small grid.
LEAST_SMALL_SPEED_UP = {"cpu": 5, "cuda": 10}
#: Over eager, for torch-cfd's large grid on a GPU.
LEAST_WRAPPED_SPEED_UP = 4


def geometric_means(rows: list[Measurement]) -> dict[str, dict[str, float | None]]:
    """Of autofuse's speed-up, by size and then by rival."""
    return {
        size: {
            rival: mean_speed_up([row for row in rows if row.size == size], [rival])
            for rival in LEAST_MEAN_SPEED_UP
        }
        for size in dict.fromkeys(row.size for row in rows)
    }


def verdicts(rows: list[Measurement]) -> list[Verdict]:
    def gaps(judged: int, wanted: int) -> str:
        return f"{judged} of {wanted} workloads" if judged < wanted else ""

    found = []
    large = [row for row in rows if row.size == "large"]
    for rival, least in LEAST_MEAN_SPEED_UP.items():
        target = f"large sizes, geometric mean, at least {least}× {rival}"
        mean, lacking = (
            mean_speed_up(large, [rival]),
            gaps(len(speed_ups(large, [rival])), len(SOLVERS)),
        )
        found.append(
            Verdict(target, mean >= least, f"{mean:.2f}×", lacking)
            if mean
            else Verdict(target, None)
        )

    target = f"at every size, right and at least {LEAST_SPEED_UP}× eager"
    ratios = speed_ups(rows, ["eager"])
    ours = {row.label: row.outcomes["autofuse"] for row in rows if "autofuse" in row.outcomes}
    if broken := [f"{label} {o.status}" for label, o in ours.items() if o.status != "ok"]:
        return [*found, Verdict(target, False, ", ".join(broken))]
    if not ratios:
        return [*found, Verdict(target, None)]
    worst = min(ratios, key=ratios.__getitem__)
    figure = f"lowest {worst} {ratios[worst]:.2f}×"
    lacking = gaps(len(ratios), len(SOLVERS) * len({"small", "large"} | {r.size for r in rows}))
    return [*found, Verdict(target, ratios[worst] >= LEAST_SPEED_UP, figure, lacking)]


def single_verdicts(rows: list[Measurement], device: str) -> list[Verdict]:
    wanted = {row.label: LEAST_SMALL_SPEED_UP[device] for row in rows if row.size == "small"}
    wanted |= {"torch_cfd/large": LEAST_WRAPPED_SPEED_UP} if device == "cuda" else {}
    return [
        Verdict(f"{label} at least {wanted[label]}× eager", ratio >= wanted[label], f"{ratio:.1f}×")
        for label, ratio in speed_ups(rows, ["eager"]).items()
        if label in wanted
    ]


def as_markdown(rows: list[Measurement], device: str = "cpu") -> str:
    contenders = [*LEAST_MEAN_SPEED_UP, "autofuse"]
    lines = [
        [
            row.label,
            str(row.n),
            *(_time_cell(row.outcomes.get(name)) for name in contenders),
            *(ratio_cell(speed_up(row, [rival])) for rival in LEAST_MEAN_SPEED_UP),
            row.outcomes.get("autofuse", Outcome("abandoned")).details.get("winner", "–"),
        ]
        for row in rows
    ]
    lines += [
        [f"geometric mean, {size}", "", "", "", "", *map(ratio_cell, means.values()), ""]
        for size, means in geometric_means(rows).items()
    ]
    header = ["workload", "n", *contenders, *(f"× {r}" for r in LEAST_MEAN_SPEED_UP), "winner"]
    notes = [
        f"- {row.label}, {name}: {reason}"
        for row in rows
        for name, outcome in row.outcomes.items()
        if (reason := outcome.reason or outcome.details.get("reason"))
    ]
    sections = [
        "Median µs a call, and how many times faster autofuse is.",
        table(header, lines),
        "\n".join(notes),
        "\n".join(map(str, [*verdicts(rows), *single_verdicts(rows, device)])),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _time_cell(outcome: Outcome | None) -> str:
    if outcome and outcome.status != "ok":
        return outcome.status
    return f"{outcome.seconds * 1e6:,.0f}" if outcome and outcome.seconds else "–"
