from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from autofuse._cache import archive, folders, inventory
from autofuse._cache.entry import TRACE
from autofuse._cli.common import AsJson, Names, count, print_json, select
from autofuse._dispatch.winners import is_waiting
from autofuse._errors import BadRequest


def command(
    target: Annotated[Path, typer.Argument(metavar="ARCHIVE", help="The zip file to write.")],
    names: Names = None,
    as_json: AsJson = False,
) -> None:
    """Write winners and recordings, from every cache folder, to one archive."""
    items = select(inventory.items(folders.roots(), read_parts=True), names)
    left_out = {str(item.path): item.problem for item in items if item.state != "sound"}
    for path, problem in left_out.items():
        print(f"autofuse: leaving out {path}: {problem}", file=sys.stderr)
    entries = [item.entry for item in items if item.entry and item.state == "sound"]
    if not entries:
        raise BadRequest(f"there is nothing to export in {folders.listed()}")
    codes = {entry.key.code for entry in entries}
    traces = inventory.items(folders.roots(), [TRACE], read_parts=True)
    entries += [
        i.entry for i in traces if i.entry and i.state == "sound" and i.entry.key.code in codes
    ]
    written = archive.write(entries, target.expanduser())
    unfinished = [entry.content["call"] for entry in entries if is_waiting(entry)]
    if as_json:
        return print_json({"exported": written, "left_out": left_out, "unfinished": unfinished})
    print(f"Exported {count(written)} to {target}.")
    for call in unfinished:
        print(f"The race for {call} is not finished. `report()` or `autofuse tune` finishes it.")
