from __future__ import annotations

import typer

from autofuse._cache import folders, inventory
from autofuse._cache.entry import KINDS
from autofuse._cli.common import AsJson, count, describe, print_json


def command(as_json: AsJson = False) -> None:
    """Check the checksums and permissions of every entry. It loads and changes nothing."""
    checked = inventory.items(folders.roots(), KINDS, read_parts=True)
    items = [item for item in checked if item.is_listed]
    problems = [item for item in items if item.state != "sound"]
    if as_json:
        print_json({"checked": len(items), "problems": [describe(item) for item in problems]})
    else:
        for item in problems:
            print(f"{item.path}: {item.state}: {item.problem}")
        print(f"Checked {count(len(items))}: {len(items) - len(problems)} sound.")
    raise typer.Exit(1 if any(item.state != "newer" for item in problems) else 0)
