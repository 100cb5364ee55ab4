"""`autofuse cache list`, `show`, `verify` and `prune`."""

from __future__ import annotations

import dataclasses
import datetime
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from autofuse._cache import folders, inventory, prune
from autofuse._cache.entry import KINDS, RECORDING, WINNER, Damaged, Entry
from autofuse._cache.inventory import Item
from autofuse._cli.common import AsJson, Names, print_columns, print_json, select
from autofuse._dispatch.graphs.winners import Winner, is_waiting, trials_of
from autofuse._graph import codec
from autofuse._report import Report, caveats
from autofuse._units import amount, count

#: The fields of an entry's content that `--json` repeats. A recording or an old entry lacks some.
_CONTENT = ("call", "file", "winner", "spare", "compiles_on_load", "unfinished", "threads")


def list_entries(names: Names = None, as_json: AsJson = False) -> None:
    """List the tuned and the recorded calls in every folder of AUTOFUSE_CACHE."""
    roots = folders.roots()
    entries = [_describe(item) for item in select(inventory.items(roots), names)]
    entries.sort(key=lambda entry: (entry["call"] or "", entry["file"] or "", entry["written"]))
    if as_json:
        return print_json(entries)
    if not entries:
        return print(f"There is nothing in {folders.listed()}.")
    rows = [
        {
            "id": entry["id"],
            "call": entry["call"] or entry["path"],
            "winner": "(recorded)" if entry["kind"] == RECORDING else entry["winner"],
            "file": entry["file"],
            "written": entry["written"][: len("2026-01-31T12:00")].replace("T", " "),
            "threads": entry["threads"],
            "hardware": entry["hardware"],
            # An entry lies at <cache>/v1/<kind>/<code>/<rest of key>/<variant>.json.
            "cache": Path(entry["path"]).parents[4] if len(roots) > 1 else None,
            "note": "; ".join(_notes(entry)),
        }
        for entry in entries
    ]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    print_columns([columns, *([str(row[name] or "") for name in columns] for row in rows)])


def show(
    name: Annotated[str, typer.Argument(help="A function's name, or an id from `cache list`.")],
    as_json: AsJson = False,
) -> None:
    """Show an entry's race, and the tensors, options and software that it is valid for."""
    shown, texts = [], []
    for item in select(inventory.items(folders.roots()), [name]):
        entry = item.entry
        assert entry is not None  # or it would have no name
        described, report = _describe(item), None
        try:
            if entry.kind == WINNER and item.state == "sound":
                report = Winner.read(entry).report("cache", described["call"])
        except Damaged as error:
            described |= {"state": "damaged", "problem": str(error)}
        key, trials = dataclasses.asdict(entry.key), entry.content.get("trials", [])
        shown.append({**described, "key": key, "trials": trials, "code": report and report.code})
        texts.append(_as_text(entry, described, report))
    if as_json:
        return print_json(shown)
    print("\n\n".join(texts))


def verify(as_json: AsJson = False) -> None:
    """Check the checksums and permissions of every entry. Nothing is loaded or changed."""
    checked = inventory.items(folders.roots(), KINDS, read_parts=True)
    items = [item for item in checked if item.is_listed]
    problems = [item for item in items if item.state != "sound"]
    if as_json:
        print_json({"checked": len(items), "problems": [_describe(item) for item in problems]})
    else:
        for item in problems:
            print(f"{item.path}: {item.state}: {item.problem}")
        sound = len(items) - len(problems)
        print(f"Checked {count(len(items), 'entry', 'entries')}: {sound} sound.")
    raise typer.Exit(1 if any(item.state != "newer" for item in problems) else 0)


def prune_entries(
    names: Names = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Only entries at least this old.")
    ] = None,
    outdated: Annotated[
        bool, typer.Option("--outdated", help="Only those of another autofuse, Python or torch.")
    ] = False,
    recordings: Annotated[bool, typer.Option("--recordings", help="Only recordings.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List, but remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove damaged entries from the first cache folder, and those that you select."""
    root = folders.roots()[0]
    if names:
        select(inventory.items([root]), names)  # it raises for an unknown name

    def is_selected(item: Item) -> bool:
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

    pruned = prune.plan(root, is_selected)
    entries = [_describe(item) for item in pruned.items]
    if not dry_run:
        prune.carry_out(root, pruned)
    if as_json:
        return print_json({"entries": entries, "files": len(pruned.files), "bytes": pruned.bytes})
    for entry in entries:
        print(f"{entry['id']}  {entry['call']}" if entry["id"] else entry["path"])
    verb = "Would remove" if dry_run else "Removed"
    size = f"{count(len(pruned.files), 'file')}, {amount(pruned.bytes, 'B')}"
    print(f"{verb} {count(len(entries), 'entry', 'entries')} ({size}) from {root}.")


def _describe(item: Item) -> dict[str, Any]:
    """An entry as `--json` prints it. Most fields are null if its file could not be parsed."""
    entry = item.entry
    content = entry.content if entry else {}
    tuned = entry if entry and entry.kind == WINNER else None
    environment = tuned.key.environment if tuned else {}
    modified = datetime.datetime.fromtimestamp(item.path.stat().st_mtime).astimezone()
    return {
        "id": entry and entry.id,
        "kind": entry and entry.kind,
        "function": entry and entry.function,
        **{name: content.get(name) for name in _CONTENT},
        "finished": tuned and not is_waiting(tuned),
        "caveats": (tuned and caveats(content["winner"], trials_of(tuned))) or None,
        "hardware": environment.get("gpu", environment.get("cpu")),
        "outdated": entry and entry.key.other_software(),
        "state": item.state,
        "problem": item.problem,
        "written": modified.isoformat(timespec="seconds"),
        "path": str(item.path),
    }


def _notes(entry: dict[str, Any]) -> Iterator[str]:
    if entry["problem"]:
        yield f"{entry['state']}: {entry['problem']}"
    if entry["outdated"]:
        yield f"made with another {' and '.join(entry['outdated'])}"
    if entry["caveats"]:
        yield entry["caveats"]
    # The winner is among the unfinished candidates if it had further builds to try.
    untried = [name for name in entry["unfinished"] or () if name != entry["winner"]]
    if entry["finished"] is False:
        yield "its race is not finished"
    elif untried and not entry["caveats"]:
        yield f"a larger budget would also try {', '.join(untried)}"
    if entry["compiles_on_load"]:
        yield f"compiles on load (portable fallback: {entry['spare']})"


def _as_text(entry: Entry, described: dict[str, Any], report: Report | None) -> str:
    specs = [codec.decode(tensor[0]) for tensor in entry.key.signature["tensors"]]
    facts = {
        **{name: described[name] for name in ("id", "file", "path", "written", "threads")},
        **{
            f"tensor {index}": f"{spec.dtype}{list(spec.shape)}, strides {list(spec.stride)}"
            for index, spec in enumerate(specs)
        },
        **entry.key.options,
        **entry.key.environment,
        "note": "; ".join(_notes(described)) or None,
    }
    race = report.details() if report else f"{described['call']}: a {entry.kind}"
    return "\n".join([race, "", *(f"{k}: {v}" for k, v in facts.items() if v is not None)])
