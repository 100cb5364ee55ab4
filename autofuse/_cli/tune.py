from __future__ import annotations

import sys
from typing import Annotated

import typer

from autofuse._cli.common import Budget, Device, Inputs, Sweep
from autofuse._cluster import campaign, slurm, spelling
from autofuse._cluster.named import Named
from autofuse._errors import BadRequest
from autofuse._options import quiet


def command(
    function: Annotated[
        str | None,
        typer.Argument(metavar="[FILE.py:FUNCTION]", help="Sweep this, in place of recordings."),
    ] = None,
    inputs: Inputs = None,
    sweep: Sweep = None,
    device: Device = None,
    threads: Annotated[
        int | None, typer.Option(help="CPU threads to tune for.", show_default="as recorded")
    ] = None,
    budget: Budget = None,
    partition: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Tune there, by Slurm. Repeatable.")
    ] = None,
    constraint: Annotated[
        list[str] | None, typer.Option(metavar="FEATURE", help="Tune on such nodes. Repeatable.")
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION=VALUE", help="For sbatch, as in account=fluids. Repeatable."),
    ] = None,
) -> None:
    """Tune what AUTOFUSE_MODE=record has saved, or sweep a function. A rerun does what is left."""
    pairs = (option.strip().partition("=") for option in sbatch or ())
    options = {name.strip(): value.strip() if equals else True for name, equals, value in pairs}
    request = slurm.Request.parse(partition or (), constraint or (), options)
    grid = spelling.sweep(sweep or ())
    if function is None and inputs is not None:
        raise BadRequest("--inputs needs a function to sweep")
    target = None if function is None else Named.parse(function)
    maker = target and Named.parse(inputs or "make_inputs", beside=target)
    results = campaign.run(
        campaign.tasks_for(target, maker, grid, device, threads, budget), request
    )
    failures = [result for result in results if result.report is None]
    for result in failures if quiet() else ():  # or else progress has shown them
        print(f"autofuse: {result}", file=sys.stderr)
    print(f"{campaign.summary(results)}.")
    raise typer.Exit(1 if failures else 0)
