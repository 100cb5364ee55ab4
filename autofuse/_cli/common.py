"""The options and the helpers that several commands share."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from autofuse._cache.inventory import Item
from autofuse._errors import BadRequest

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="NAME", help="Only these: function names, or ids from `cache list`."),
]
Inputs = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The function that returns the arguments (make_inputs)."),
]
Sweep = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=A,B", help="Values for a keyword of make_inputs. Repeatable."),
]
Device = Annotated[str | None, typer.Option(help="The device for the inputs: cpu, cuda, cuda:1.")]
Threads = Annotated[int | None, typer.Option(help="The number of CPU threads to tune for.")]
Budget = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="The time for each race, in place of the decorator's."),
]


def select(items: Iterable[Item], names: Sequence[str] | None) -> list[Item]:
    """The cache entries with these function names or ids, or all if no name is given."""
    found = [item for item in items if not names or any(map(item.is_named, names))]
    for name in names or ():
        if not any(item.is_named(name) for item in found):
            raise BadRequest(f"no entry has the name or id {name!r}: see `autofuse cache list`")
    return found


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_columns(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """One row a line, whatever the terminal's width, so that grep works."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
