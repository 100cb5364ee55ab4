from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from autofuse._backends import REGISTRY
from autofuse._cache import keys
from autofuse._cli.common import (
    AsJson,
    Budget,
    Device,
    Inputs,
    Sweep,
    count,
    print_columns,
    print_json,
)
from autofuse._cluster import campaign, spelling
from autofuse._cluster.named import Named
from autofuse._cluster.task import Result
from autofuse._diagnosis import plot as plotting
from autofuse._diagnosis.explanation import ExplainTask
from autofuse._report import Report
from autofuse._units import share, with_spread


def command(
    function: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="What to explain.")],
    inputs: Inputs = None,
    sweep: Sweep = None,
    device: Device = None,
    threads: Annotated[int | None, typer.Option(help="CPU threads.")] = None,
    budget: Budget = None,
    candidates: Annotated[
        str | None,
        typer.Option(
            metavar="A,B|all", help="Time these, even if hopeless.", show_default="the decorator's"
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw time for each point against size.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Race a function, and say whether launches, memory or arithmetic bound it."""
    named, grid = _candidates(candidates), spelling.sweep(sweep or ())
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
        print_json([_as_data(result) for result in results])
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
        else f"{keys.cpu_model()}, {count(task.threads, 'thread', 'threads')}"
        for task in tasks
        if not task.on_gpu or torch.cuda.is_available()
    ]
    return f"{' and '.join(dict.fromkeys(names))}, torch {torch.__version__}"


def _print(results: Sequence[Result]) -> None:
    print("\n\n".join(str(result.report or result) for result in results))
    if len(results) > 1:
        print()
        print_columns([("", "winner", "time", "of limit", "bound by"), *map(_row, results)])


def _row(result: Result) -> tuple[str, ...]:
    report = result.report
    if report is None or report.source == "fallback":
        return result.label, f"({result.status})", "", "", ""
    winner = next(trial for trial in report.trials if trial.name == report.winner)
    time = with_spread(winner.seconds or 0.0, winner.spread)
    reached = "" if report.share_of_limit is None else share(report.share_of_limit)
    return result.label, report.winner, time, reached, report.bound or ""


def _as_data(result: Result) -> dict[str, Any]:
    found = {"point": result.label, "failure": result.failure}
    if report := result.report:
        return {**found, **_graph_data(report), "graphs": list(map(_graph_data, report._graphs))}
    return found


def _graph_data(report: Report) -> dict[str, Any]:
    plain = ("winner", "source", "reason", "bound", "share_of_limit", "notes")
    return {
        "call": report._call,
        **{name: getattr(report, name) for name in plain},
        "verdict": report._verdict and " ".join(report._verdict.sentences()),
        "limits": report._limits and dataclasses.asdict(report._limits),
        "trials": [dataclasses.asdict(trial) for trial in report.trials],
    }
