"""`autofuse tune`. The work is done in `autofuse._cluster`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from autofuse._cli.common import Budget, Device, Inputs, Sweep, Threads
from autofuse._cluster import campaign, parsing, slurm
from autofuse._cluster.named import Named
from autofuse._errors import BadRequest
from autofuse._options import quiet


def command(
    function: Annotated[
        str | None,
        typer.Argument(metavar="FILE.py:FUNCTION", help="Tune this, instead of the recordings."),
    ] = None,
    inputs: Inputs = None,
    sweep: Sweep = None,
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    partition: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A Slurm partition. Repeatable.")
    ] = None,
    constraint: Annotated[
        list[str] | None, typer.Option(metavar="FEATURE", help="A Slurm feature. Repeatable.")
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION=VALUE", help="Passed to sbatch, as in mem=32G. Repeatable."),
    ] = None,
) -> None:
    """Fill the cache ahead of a run, from a function or from what AUTOFUSE_MODE=record saved."""
    pairs = (option.strip().partition("=") for option in sbatch or ())
    options = {name.strip(): value.strip() if equals else True for name, equals, value in pairs}
    request = slurm.SlurmRequest.parse(partition or (), constraint or (), options)
    grid = parsing.sweep(sweep or ())
    if function is None and inputs is not None:
        raise BadRequest("--inputs needs a function to tune, as in FILE.py:FUNCTION")
    target = None if function is None else Named.parse(function)
    maker = target and Named.parse(inputs or "make_inputs", beside=target)
    results = campaign.run(
        campaign.tasks_for(target, maker, grid, device, threads, budget), request
    )
    failures = [result for result in results if result.report is None]
    for result in failures if quiet() else ():  # otherwise the progress lines show them
        print(f"autofuse: {result}", file=sys.stderr)
    print(f"{campaign.summary(results)}.")
    raise typer.Exit(1 if failures else 0)
