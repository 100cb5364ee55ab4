"""`autofuse explain`: tunes a function over a sweep, and prints the full report of each point."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from autofuse._backends import REGISTRY
from autofuse._cache import keys
from autofuse._cli import common
from autofuse._cluster import campaign, parsing
from autofuse._cluster.named import Named
from autofuse._cluster.task import Result
from autofuse._diagnosis import plot as plotting
from autofuse._diagnosis.explanation import ExplainTask
from autofuse._report import Report, caveats
from autofuse._units import count, share, with_spread


def command(
    function: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="What to explain.")],
    inputs: common.Inputs = None,
    sweep: common.Sweep = None,
    device: common.Device = None,
    threads: common.Threads = None,
    budget: common.Budget = None,
    candidates: Annotated[
        str | None, typer.Option(metavar="A,B|all", help="Time these instead of the decorator's.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Plot the times against the grid size.")
    ] = None,
    as_json: common.AsJson = False,
) -> None:
    """Time a function with each fuser, and say whether launches, memory or arithmetic limit it."""
    named, grid = _candidates(candidates), parsing.sweep(sweep or ())
    if plot:
        plot = plot.expanduser()
        plotting.check_request(plot, math.prod(map(len, grid.values())))
    target = Named.parse(function)
    maker = Named.parse(inputs or "make_inputs", beside=target)
    # What the user's code prints must not spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        sweep_tasks = campaign.tasks_for(target, maker, grid, device, threads, budget)
        tasks = [ExplainTask.of(task, named) for task in sweep_tasks]
        results = campaign.run(tasks, None)
    if as_json:
        common.print_json([_as_data(result) for result in results])
    else:
        _print(results)
    reports = [(t.sweep.point, r.report) for t, r in zip(tasks, results, strict=True) if r.report]
    if plot and reports:
        plotting.draw(f"{target.name} on {_hardware(tasks)}", reports).savefig(plot)
    raise typer.Exit(0 if len(reports) == len(results) else 1)


def _candidates(text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    names = [name.strip().lower() for name in text.split(",")]
    return campaign.requested_options(REGISTRY if names == ["all"] else names).candidates


def _hardware(tasks: Sequence[ExplainTask]) -> str:
    names = [
        torch.cuda.get_device_name(task.sweep.point.get("device"))
        if task.threads is None
        else f"{keys.cpu_model()}, {count(task.threads, 'thread')}"
        for task in tasks
        if not task.on_gpu or torch.cuda.is_available()
    ]
    return f"{' and '.join(dict.fromkeys(names))}, torch {torch.__version__}"


def _print(results: Sequence[Result]) -> None:
    print("\n\n".join(each.report.details() if each.report else str(each) for each in results))
    if len(results) > 1:
        print()
        header = ("point", "winner", "time", "of limit", "bound by", "")
        common.print_columns([header, *map(_row, results)])


def _row(result: Result) -> tuple[str, ...]:
    report = result.report
    if report is None or (winner := report._winning_trial) is None:
        return result.label, f"({result.status})", "", "", "", ""
    time = with_spread(winner.seconds or 0.0, winner.spread)
    reached = "" if report.share_of_limit is None else share(report.share_of_limit)
    note = caveats(report.winner, report.trials)
    return result.label, report.winner, time, reached, report.bound or "", note


def _as_data(result: Result) -> dict[str, object]:
    found: dict[str, object] = {"point": result.label, "failure": result.failure}
    if report := result.report:
        return {**found, **_graph_data(report), "graphs": list(map(_graph_data, report._graphs))}
    return found


def _graph_data(report: Report) -> dict[str, object]:
    plain = ("winner", "source", "reason", "bound", "share_of_limit", "notes")
    return {
        "call": report._call,
        **{name: getattr(report, name) for name in plain},
        "verdict": report._verdict and " ".join(report._verdict.sentences()),
        "limits": report._limits and dataclasses.asdict(report._limits),
        "trials": [dataclasses.asdict(trial) for trial in report.trials],
    }
