"""Time for each grid point against size, a line for each candidate."""

from __future__ import annotations

import collections
import importlib.util
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autofuse._backends import EAGER, REGISTRY
from autofuse._errors import BadRequest
from autofuse._report import Report
from autofuse._verdict import Limits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_MOST_PANELS = 12
_COLUMNS = 3
_NANO = 1e9
# Okabe and Ito's, which people with colour blindness tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#8C6D31", "#D55E00", "#7B3294")
_MARKERS = "osD^vPX<"
_BANDS = {"launches": "#FBF3E4", "memory": "#E8F1FA", "arithmetic": "#EAF5EC"}


class Sample(NamedTuple):
    #: The sweep's keywords.
    point: Mapping[str, Any]
    report: Report
    limits: Limits


def check_request(path: Path, points: int) -> None:
    """Before the races, which take minutes."""
    if points < 2:
        raise BadRequest("--plot needs a sweep over sizes, as in --sweep n=64,256,1024")
    if path.suffix.lower() not in _FORMATS:
        raise BadRequest(f"--plot takes a file name that ends in {', '.join(_FORMATS)}, not {path}")
    if not path.parent.is_dir():
        raise BadRequest(f"there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise BadRequest("--plot needs matplotlib: `pip install matplotlib`, or the extra `plot`")


def draw(title: str, results: Sequence[tuple[Mapping[str, Any], Report]]) -> Figure:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    panels = _panels(
        [Sample(p, r, r._limits) for p, r in results if r._limits and r._limits.points]
    )
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((2.2 + 5.8 * columns, 4.6 * rows), dpi=130, layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for axes, (name, samples) in zip(grid, panels.items(), strict=False):
        _draw_panel(axes, samples)
        axes.set_title(name, fontsize=10, parse_math=False)
    for axes in grid[len(panels) :]:
        axes.remove()
    for axes in grid[::columns]:
        axes.set_ylabel("nanoseconds for each point")
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    named = {label: line for label, line in lines.items() if not label.startswith("_")}
    figure.legend(named.values(), named.keys(), loc="outside right center", frameon=False)
    figure.suptitle(title, parse_math=False)
    return figure


def _panels(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """One for each combination of the keywords that do not change the size, such as a dtype."""
    keywords = list(samples[0].point) if samples else []
    of_size = [name for name in keywords if _changes_size(name, samples)]
    if not of_size:
        raise BadRequest("there is nothing to plot, because fewer than two sizes were raced")
    panels = collections.defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.limits.points):
        others = (f"{k}={v}" for k, v in sample.point.items() if k not in of_size)
        panels[", ".join(others).replace("=torch.", "=")].append(sample)
    if len(panels) > _MOST_PANELS:
        raise BadRequest(
            f"the plot would have {len(panels)} panels, and {_MOST_PANELS} is the limit"
        )
    return panels


def _changes_size(keyword: str, samples: Sequence[Sample]) -> bool:
    sizes = collections.defaultdict(set)
    for point, _, limits in samples:
        sizes[repr([value for name, value in point.items() if name != keyword])].add(limits.points)
    return any(len(found) > 1 for found in sizes.values())


def _draw_panel(axes: Axes, samples: Sequence[Sample]) -> None:
    sizes = [sample.limits.points for sample in samples]
    trials = [{t.name: t for t in sample.report.trials if t.seconds} for sample in samples]
    # In the race's order, so that a candidate looks the same in every panel.
    names = list(dict.fromkeys([*REGISTRY, *itertools.chain(*trials)]))
    for name in (name for name in names if any(name in each for each in trials)):
        found = [each.get(name) for each in trials]
        # NaN leaves a gap where the candidate was not timed.
        times = [
            _NANO * trial.seconds / size if trial and trial.seconds else math.nan
            for trial, size in zip(found, sizes, strict=True)
        ]
        factors = [1 + (trial.spread or 0.0) if trial else 1.0 for trial in found]
        style = _style(name, names)
        layer = 3 if any(sample.report.winner == name for sample in samples) else 2
        axes.plot(sizes, times, label=name, linewidth=1.8, markersize=5, zorder=layer, **style)
        ends = np.divide(times, factors), np.multiply(times, factors)
        axes.vlines(sizes, *ends, color=style["color"], linewidth=1)
    limit = [_NANO * sample.limits.seconds / sample.limits.points for sample in samples]
    axes.plot(sizes, limit, "--", color="black", linewidth=1.1, label="machine's limit")
    axes.set(xscale="log", yscale="log", xlabel="grid points (elements of the largest tensor)")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,g}")
    axes.grid(color="black", alpha=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.08)
    _shade_bounds(axes, samples)


def _style(name: str, names: Sequence[str]) -> dict[str, Any]:
    """A variant has its candidate's colour."""
    family, _, variant = name.partition("+")
    families = [other for other in names if "+" not in other and other != EAGER]
    colour = _COLOURS[families.index(family) % len(_COLOURS)] if family != EAGER else "#666666"
    marker = _MARKERS[names.index(name) % len(_MARKERS)]
    return {"color": colour, "marker": marker, "linestyle": ":" if variant else "-"}


def _shade_bounds(axes: Axes, samples: Sequence[Sample]) -> None:
    """A band behind each run of sizes over which the winner has one bound."""
    sizes = [sample.limits.points for sample in samples]
    left, right = axes.get_xlim()
    edges = [left, *(math.sqrt(a * b) for a, b in itertools.pairwise(sizes)), right]
    for bound, run in itertools.groupby(range(len(samples)), lambda i: samples[i].report.bound):
        if bound is None:
            continue
        positions = list(run)
        start, stop = edges[positions[0]], edges[positions[-1] + 1]
        axes.axvspan(start, stop, color=_BANDS[bound], linewidth=0, zorder=0)
        is_wide = math.log(stop / start) > math.log(right / left) / 3
        axes.text(
            math.sqrt(start * stop),
            0.985,
            f"winner bound by {bound}" if is_wide else bound,
            transform=axes.get_xaxis_transform(),
            horizontalalignment="center",
            verticalalignment="top",
            fontsize=9,
            color="#444444",
        )
    axes.set_xlim(left, right)
