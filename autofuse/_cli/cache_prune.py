from __future__ import annotations

import time
from typing import Annotated

import typer
from rich.filesize import decimal

from autofuse._cache import folders, inventory, prune
from autofuse._cache.entry import RECORDING
from autofuse._cache.inventory import Item
from autofuse._cli.common import AsJson, Names, count, describe, print_json, select


def command(
    names: Names = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Written that long ago or more.")
    ] = None,
    outdated: Annotated[
        bool, typer.Option("--outdated", help="Made with another autofuse, Python or torch.")
    ] = False,
    recordings: Annotated[bool, typer.Option("--recordings", help="Not winners.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Clear the first cache folder of damaged entries, and of those that meet all conditions."""
    root = folders.roots()[0]
    if names:
        select(inventory.items([root]), names)

    def unwanted(item: Item) -> bool:
        assert item.entry is not None
        conditions = []
        if names:
            conditions.append(any(map(item.is_named, names)))
        if older_than is not None:
            conditions.append(time.time() - item.path.stat().st_mtime >= older_than * 86400)
        if outdated:
            conditions.append(bool(item.entry.key.other_software()))
        if recordings:
            conditions.append(item.entry.kind == RECORDING)
        return bool(conditions) and all(conditions)

    pruned = prune.plan(root, unwanted)
    entries = [describe(item) for item in pruned.items]
    if not dry_run:
        prune.carry_out(root, pruned)
    if as_json:
        return print_json({"entries": entries, "files": len(pruned.files), "bytes": pruned.bytes})
    for entry in entries:
        print(f"{entry['id']}  {entry['call']}" if entry["id"] else entry["path"])
    files = f"{count(len(pruned.files), 'file', 'files')}, {decimal(pruned.bytes)}"
    print(
        f"{'Would remove' if dry_run else 'Removed'} {count(len(entries))} ({files}) from {root}."
    )
