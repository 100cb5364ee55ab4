"""Draws each contender's speed-up over eager, from the results of the `kernels` suite."""

import argparse
from pathlib import Path

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.gallery import COMPILE_MODES, PEERS
from bench.job import Options
from bench.results import Ratio, Results, Row

# Only one case has a medium size, so it joins the large ones.
PANELS = {"large grids": ("large", "medium"), "small grids": ("small",)}
OTHER_MODES = [name for name in COMPILE_MODES if name != "compile"]
# A label, the contenders whose best it shows, a marker, and one of Okabe and Ito's colours.
SERIES = (
    ("autofuse", ["autofuse"], "o", "#0072B2"),
    ("torch.compile", ["compile"], "s", "#E69F00"),
    ("its best other mode", OTHER_MODES, "x", "#8C6D31"),
    ("NNC", ["nnc"], "^", "#CC79A7"),
    ("JAX", ["jax"], "D", "#009E73"),
)
LOSS, LOSS_BAND = "#B3261E", "#FCE8E6"


def draw(runs: list[Results]) -> Figure:
    """A row of panels for each run, and a column for each size."""
    panels = [_panels(run) for run in runs]
    if not all(panels):
        raise ValueError("a run has no case on which eager was timed")
    heights = [1.2 + 0.27 * max(map(len, sizes.values())) for sizes in panels]
    figure = Figure(figsize=(6.5 * max(map(len, panels)), sum(heights) + 0.5), layout="constrained")
    grid = figure.add_gridspec(len(runs), max(map(len, panels)), height_ratios=heights)
    legend = {}
    for line, (run, sizes) in enumerate(zip(runs, panels, strict=True)):
        for column, (title, rows) in enumerate(sizes.items()):
            axes = figure.add_subplot(grid[line, column])
            _draw_panel(axes, rows)
            axes.set_title(f"{_hardware(run)}: {title}", loc="left", fontsize=11)
            legend.update({marks.get_label(): marks for marks in axes.collections})
    labels = [label for label, *_ in SERIES if label in legend]
    handles = [legend[label] for label in labels]
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    return figure


def _panels(run: Results) -> dict[str, list[Row]]:
    """By title, the cases in order of autofuse's lead, so that its losses stand together."""
    rows = sorted(run.rows.values(), key=lambda row: -(row.speed_up(Ratio(PEERS)) or 0))
    return {
        title: chosen
        for title, sizes in PANELS.items()
        if (chosen := [row for row in rows if row.size in sizes and row.seconds("eager")])
    }


def _hardware(run: Results) -> str:
    found = run.environment
    return found.get("gpu") or f"{found['cpu']}, {found['threads']} threads"


def _draw_panel(axes: Axes, rows: list[Row]) -> None:
    for order, (label, contenders, marker, colour) in enumerate(SERIES):
        points = [
            (eager / best, place)
            for place, row in enumerate(rows)
            if (eager := row.seconds("eager")) and (best := row.seconds(*contenders))
        ]
        if points:
            xs, ys = zip(*points, strict=True)
            # Autofuse's mark is larger and drawn first, so that a peer which ties stays in view.
            area = 100 if label == "autofuse" else 28
            axes.scatter(xs, ys, area, colour, marker=marker, label=label, zorder=3 + order)
    for place, row in enumerate(rows):
        _note_lead(axes, place, row.speed_up(Ratio(PEERS)))
    axes.text(1.02, 1.01, "over the\nbest peer", transform=axes.transAxes, fontsize=9)

    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(left=min(axes.get_xlim()[0], 0.8))
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3), numticks=20))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlabel("speed-up over eager")
    axes.set_yticks(range(len(rows)), [f"{row.name}, n = {row.n}" for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _note_lead(axes: Axes, place: int, lead: float | None) -> None:
    """Autofuse against the fastest of its peers, in the margin. A loss shades its row."""
    loses = lead is None or lead < 1
    text = "no result" if lead is None else f"{lead:.2f}×" + (" loses" if loses else "")
    colour = LOSS if loses else "black"
    axes.text(1.02, place, text, transform=axes.get_yaxis_transform(), va="center", color=colour)
    if loses:
        axes.axhspan(place - 0.5, place + 0.5, color=LOSS_BAND, linewidth=0, zorder=0)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench chart", description=__doc__)
    parser.add_argument(
        "results",
        nargs="*",
        type=Path,
        default=[Options.out],
        help="each run's kernels.json, or its folder (default: bench/results)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Options.out / "chart.png",
        help="a .png, .svg or .pdf file (default: bench/results/chart.png)",
    )
    options = parser.parse_args(arguments)
    try:
        paths = [path / "kernels.json" if path.is_dir() else path for path in options.results]
        figure = draw([Results.load(path) for path in paths])
        options.out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(options.out, dpi=110)
    except KeyError as error:
        parser.error(f"this is not what `python -m bench` writes: it lacks {error}")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(options.out)
