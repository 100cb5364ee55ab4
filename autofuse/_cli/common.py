"""What the commands share: options, choosing and describing entries, and printing."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from autofuse._cache.entry import WINNER
from autofuse._cache.inventory import Item
from autofuse._dispatch.winners import is_waiting
from autofuse._errors import BadRequest

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="Functions' names, or ids from `cache list`."),
]
Inputs = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Makes its arguments.", show_default="make_inputs"),
]
Sweep = Annotated[
    list[str] | None, typer.Option(metavar="NAME=A,B", help="A keyword of --inputs. Repeatable.")
]
Device = Annotated[str | None, typer.Option(help="Where the inputs are made.")]
Budget = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="For each race.", show_default="the decorator's"),
]


def select(items: Iterable[Item], names: Sequence[str] | None) -> list[Item]:
    """All of them, if there are no names."""
    found = [item for item in items if not names or any(map(item.is_named, names))]
    for name in names or ():
        if not any(item.is_named(name) for item in found):
            raise BadRequest(f"no entry has the name or id {name!r}: see `autofuse cache list`")
    return found


def describe(item: Item) -> dict[str, Any]:
    entry = item.entry
    content, environment = (entry.content, entry.key.environment) if entry else ({}, {})
    modified = datetime.datetime.fromtimestamp(item.path.stat().st_mtime).astimezone()
    is_winner = entry and entry.kind == WINNER
    return {
        "id": entry and entry.id,
        "kind": entry and entry.kind,
        "function": entry and entry.function,
        "call": content.get("call"),
        "winner": content.get("winner"),
        "spare": content.get("spare"),
        "compiles_on_load": content.get("compiles_on_load"),
        "unfinished": content.get("unfinished"),
        "finished": not is_waiting(entry) if entry and is_winner else None,
        "hardware": environment.get("gpu", environment.get("cpu")) if is_winner else None,
        "threads": content.get("threads"),
        "outdated": entry and entry.key.other_software(),
        "state": item.state,
        "problem": item.problem,
        "written": modified.isoformat(timespec="seconds"),
        "path": str(item.path),
    }


def notes(described: dict[str, Any]) -> str:
    found: list[Any] = [
        described["problem"] and f"{described['state']}: {described['problem']}",
        described["outdated"] and f"another {' and '.join(described['outdated'])}",
        described["finished"] is False and "its race is not finished",
        described["finished"]
        and described["unfinished"]
        and f"a larger budget would try {', '.join(described['unfinished'])}",
        described["compiles_on_load"] and f"compiles on load (spare: {described['spare']})",
    ]
    return "; ".join(filter(None, found))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_columns(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """One row a line, whatever the terminal's width, so that grep works."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def count(number: int, one: str = "entry", many: str = "entries") -> str:
    return f"{number} {one if number == 1 else many}"
