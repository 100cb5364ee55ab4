from __future__ import annotations

from autofuse._cache import folders, inventory
from autofuse._cli.common import AsJson, Names, describe, notes, print_columns, print_json, select


def command(names: Names = None, as_json: AsJson = False) -> None:
    """List the winners and the recordings in every cache folder."""
    entries = [describe(item) for item in select(inventory.items(folders.roots()), names)]
    entries.sort(key=lambda entry: (entry["call"] or "", entry["path"]))
    if as_json:
        return print_json(entries)
    if not entries:
        return print(f"There is nothing in {folders.listed()}.")
    rows = [("id", "call", "winner", "threads", "hardware", "note")] + [
        (
            entry["id"] or "",
            entry["call"] or entry["path"],
            entry["winner"] or ("(recorded)" if entry["kind"] else ""),
            str(entry["threads"] or ""),
            entry["hardware"] or "",
            notes(entry),
        )
        for entry in entries
    ]
    print_columns(rows)
