"""The plot of `autofuse explain`: time per grid point against size, a line for each candidate."""

from __future__ import annotations

import collections
import importlib.util
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
#: Mostly Okabe and Ito's palette, whose colours people with colour blindness can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#8C6D31", "#D55E00", "#7B3294")
_MARKERS = "osD^vPX<"
_BANDS = {"launches": "#FBF3E4", "memory": "#E8F1FA", "arithmetic": "#EAF5EC"}


class SweepResult(NamedTuple):
    keywords: Mapping[str, Any]
    report: Report
    limits: Limits


def check_request(path: Path, points: int) -> None:
    """Raises if the plot cannot be written. Call it before the races, which take minutes."""
    if points < 2:
        raise BadRequest("--plot needs a sweep over sizes, as in --sweep n=64,256,1024")
    if path.suffix.lower() not in _FORMATS:
        raise BadRequest(f"--plot takes a file name that ends in {', '.join(_FORMATS)}, not {path}")
    if not path.parent.is_dir():
        raise BadRequest(f"there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise BadRequest("--plot needs matplotlib: run `pip install matplotlib`")


def draw(title: str, reports: Sequence[tuple[Mapping[str, Any], Report]]) -> Figure:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    raced = [SweepResult(k, r, r._limits) for k, r in reports if r._limits and r._limits.points]
    panels = _panels(raced)
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((2.2 + 5.8 * columns, 4.6 * rows), dpi=130, layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for axes, (name, results) in zip(grid, panels.items(), strict=False):
        _draw_panel(axes, results)
        axes.set_title(name, fontsize=10, parse_math=False)
    for axes in grid[len(panels) :]:
        axes.remove()
    for axes in grid[::columns]:
        axes.set_ylabel("nanoseconds per grid point")
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    named = {label: line for label, line in lines.items() if not label.startswith("_")}
    figure.legend(named.values(), named.keys(), loc="outside right center", frameon=False)
    figure.suptitle(title, parse_math=False)
    return figure


def _panels(results: Sequence[SweepResult]) -> dict[str, list[SweepResult]]:
    """A panel for each combination of the keywords that do not change the size, such as dtype."""
    keywords = list(results[0].keywords) if results else []
    of_size = [name for name in keywords if _changes_size(name, results)]
    if not of_size:
        raise BadRequest("there is nothing to plot, because fewer than two sizes were raced")
    panels = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result.limits.points):
        others = (f"{k}={v}" for k, v in result.keywords.items() if k not in of_size)
        panels[", ".join(others).replace("=torch.", "=")].append(result)
    if len(panels) > _MOST_PANELS:
        raise BadRequest(f"the plot would have {len(panels)} panels; the limit is {_MOST_PANELS}")
    return panels


def _changes_size(keyword: str, results: Sequence[SweepResult]) -> bool:
    sizes = collections.defaultdict(set)
    for keywords, _, limits in results:
        others = [value for name, value in keywords.items() if name != keyword]
        sizes[repr(others)].add(limits.points)
    return any(len(found) > 1 for found in sizes.values())


def _draw_panel(axes: Axes, results: Sequence[SweepResult]) -> None:
    sizes = [result.limits.points for result in results]
    # NaN leaves a gap in the line where a candidate was not timed.
    lines: dict[str, list[float]] = collections.defaultdict(lambda: [math.nan] * len(sizes))
    for index, (size, result) in enumerate(zip(sizes, results, strict=True)):
        for trial in result.report.trials:
            if trial.seconds:
                time = lines[trial.name][index] = _NANO * trial.seconds / size
                spread = 1 + (trial.spread or 0.0)
                axes.vlines(size, time / spread, time * spread, _style(trial.name)["color"], lw=1)
    for name, times in lines.items():
        layer = 3 if any(result.report.winner == name for result in results) else 2
        axes.plot(sizes, times, label=name, lw=1.8, markersize=5, zorder=layer, **_style(name))
    limit = [_NANO * result.limits.seconds / result.limits.points for result in results]
    axes.plot(sizes, limit, "--", color="black", linewidth=1.1, label="machine's limit")
    axes.set(xscale="log", yscale="log", xlabel="grid points (elements of the largest tensor)")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,g}")
    axes.grid(color="black", alpha=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.08)
    _shade_bounds(axes, results)


def _style(name: str) -> dict[str, Any]:
    """The same in every panel. A variant such as "inductor+cudagraph" has inductor's colour."""
    names = list(REGISTRY)
    family, _, variant = name.partition("+")
    families = [other for other in names if "+" not in other and other != EAGER]
    colour = _COLOURS[families.index(family) % len(_COLOURS)] if family != EAGER else "#666666"
    marker = _MARKERS[names.index(name) % len(_MARKERS)]
    return {"color": colour, "marker": marker, "linestyle": ":" if variant else "-"}


def _shade_bounds(axes: Axes, results: Sequence[SweepResult]) -> None:
    """Shades each range of sizes by what bounds the winner there."""
    sizes = [result.limits.points for result in results]
    left, right = axes.get_xlim()
    edges = [left, *(math.sqrt(a * b) for a, b in itertools.pairwise(sizes)), right]
    for bound, run in itertools.groupby(range(len(results)), lambda i: results[i].report.bound):
        if bound is None:
            continue
        positions = list(run)
        start, stop = edges[positions[0]], edges[positions[-1] + 1]
        axes.axvspan(start, stop, color=_BANDS[bound], linewidth=0, zorder=0)
        is_wide = math.log(stop / start) > math.log(right / left) / 3
        label = f"winner bound by {bound}" if is_wide else bound
        middle, top = math.sqrt(start * stop), 0.985
        axes.text(middle, top, label, transform=axes.get_xaxis_transform(), ha="center", va="top")
    axes.set_xlim(left, right)
