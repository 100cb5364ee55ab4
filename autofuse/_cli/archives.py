"""`autofuse cache export` and `import`, which move entries between caches in a zip file."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from autofuse._cache import archive, folders, inventory
from autofuse._cache.entry import TRACE
from autofuse._cli.common import AsJson, Names, print_json, select
from autofuse._dispatch.graphs.winners import is_waiting
from autofuse._errors import BadRequest
from autofuse._units import count


def export_archive(
    target: Annotated[Path, typer.Argument(metavar="ARCHIVE", help="The zip file to write.")],
    names: Names = None,
    as_json: AsJson = False,
) -> None:
    """Write the entries of every cache folder to one zip file."""
    items = select(inventory.items(folders.roots(), read_parts=True), names)
    left_out = {str(item.path): item.problem for item in items if item.state != "sound"}
    for path, problem in left_out.items():
        print(f"autofuse: leaving out {path}: {problem}", file=sys.stderr)
    entries = [item.entry for item in items if item.entry and item.state == "sound"]
    if not entries:
        raise BadRequest(f"there is nothing to export in {folders.listed()}")
    functions = {entry.key.code for entry in entries}
    for trace in inventory.items(folders.roots(), [TRACE], read_parts=True):
        if trace.entry and trace.state == "sound" and trace.entry.key.code in functions:
            entries.append(trace.entry)
    written = archive.write(entries, target.expanduser())
    unfinished = [entry.content["call"] for entry in entries if is_waiting(entry)]
    if as_json:
        return print_json({"exported": written, "left_out": left_out, "unfinished": unfinished})
    print(f"Exported {count(written, 'entry', 'entries')} to {target}.")
    for call in unfinished:
        print(f"The race for {call} is not finished. `report()` or `autofuse tune` finishes it.")


def import_archive(
    source: Annotated[Path, typer.Argument(metavar="ARCHIVE", help="A file from `cache export`.")],
    as_json: AsJson = False,
) -> None:
    """Add an archive to the first cache folder. It holds code, so import only what you trust."""
    if not source.expanduser().is_file():
        raise BadRequest(f"there is no file {source}")
    merge = archive.merge(source.expanduser())
    for name, problem in (merge.newer | merge.damaged).items():
        print(f"autofuse: leaving out {name}: {problem}", file=sys.stderr)
    if as_json:
        print_json(dataclasses.asdict(merge))
    else:
        print(
            f"Added {count(merge.added, 'entry', 'entries')} to {folders.roots()[0]}, replaced"
            f" {merge.replaced}, and kept {merge.kept} that it already had."
        )
    raise typer.Exit(1 if merge.damaged else 0)
