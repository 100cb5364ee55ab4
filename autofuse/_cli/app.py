"""The commands, and how their errors end the program."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from autofuse._cli import (
    cache_export,
    cache_import,
    cache_list,
    cache_prune,
    cache_show,
    cache_verify,
    diff,
    doctor,
    explain,
    tune,
)
from autofuse._errors import BadRequest

cache = typer.Typer(
    no_args_is_help=True, help="Look at, move and clean the cache (AUTOFUSE_CACHE)."
)
cache.command("list")(cache_list.command)
cache.command("show")(cache_show.command)
cache.command("export")(cache_export.command)
cache.command("import")(cache_import.command)
cache.command("prune")(cache_prune.command)
cache.command("verify")(cache_verify.command)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    help="Tune PyTorch functions ahead of a run, find out why one is slow, and manage the cache.",
)
app.command("tune")(tune.command)
app.command("doctor")(doctor.command)
app.command("explain")(explain.command)
app.command("diff")(diff.command)
app.add_typer(cache, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="autofuse")
    except (BadRequest, OSError) as error:
        print(f"autofuse: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadRequest) else 1)
