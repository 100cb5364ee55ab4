"""The entry point: it registers the commands, and turns their errors into exit codes."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

from autofuse._cli import archives, cache, diff, doctor, explain, tune
from autofuse._errors import BadRequest

cache_app = typer.Typer(no_args_is_help=True, help="Inspect, move and clean the cache.")
cache_app.command("list")(cache.list_entries)
cache_app.command("show")(cache.show)
cache_app.command("export")(archives.export_archive)
cache_app.command("import")(archives.import_archive)
cache_app.command("prune")(cache.prune_entries)
cache_app.command("verify")(cache.verify)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("tune")(tune.command)
app.command("doctor")(doctor.command)
app.command("explain")(explain.command)
app.command("diff")(diff.command)
app.add_typer(cache_app, name="cache")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        try:
            ours = importlib.metadata.version("torch-autofuse")
        except importlib.metadata.PackageNotFoundError:
            ours = "(not installed)"  # it runs from a checkout
        print(f"autofuse {ours}, torch {torch.__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tune PyTorch functions ahead of a run, find out why one is slow, and manage the cache."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="autofuse")
    except (BadRequest, OSError) as error:
        print(f"autofuse: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadRequest) else 1)
