from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import typer

from autofuse._cache import folders, inventory
from autofuse._cache.entry import WINNER, Damaged
from autofuse._cache.inventory import Item
from autofuse._cli.common import AsJson, describe, notes, print_json, select
from autofuse._dispatch.winners import Winner
from autofuse._graph import codec
from autofuse._report import Report


def command(
    name: Annotated[str, typer.Argument(help="A function's name, or an id from `cache list`.")],
    as_json: AsJson = False,
) -> None:
    """Show an entry's race, and what it is valid for."""
    shown = [_with_report(item) for item in select(inventory.items(folders.roots()), [name])]
    if as_json:
        print_json([_as_data(*pair) for pair in shown])
    else:
        print("\n\n".join(_as_text(*pair) for pair in shown))


def _with_report(item: Item) -> tuple[Item, Report | None]:
    if item.entry is None or item.entry.kind != WINNER or item.state != "sound":
        return item, None
    try:
        return item, Winner.read(item.entry).report("cache", item.entry.content["call"])
    except Damaged as error:
        return dataclasses.replace(item, state="damaged", problem=str(error)), None


def _as_data(item: Item, report: Report | None) -> dict[str, Any]:
    assert item.entry is not None
    return {
        **describe(item),
        "key": dataclasses.asdict(item.entry.key),
        "trials": item.entry.content.get("trials", []),
        "code": report and report.code,
    }


def _as_text(item: Item, report: Report | None) -> str:
    assert item.entry is not None
    key, described = item.entry.key, describe(item)
    specs = [codec.decode(tensor[0]) for tensor in key.signature["tensors"]]
    facts = {
        **{name: described[name] for name in ("id", "path", "written", "threads")},
        **{
            f"tensor {index}": f"{spec.dtype}{list(spec.shape)}, strides {list(spec.stride)}"
            for index, spec in enumerate(specs)
        },
        **key.options,
        **key.environment,
        "note": notes(described) or None,
    }
    headline = str(report or f"{described['call']}: a {described['kind']}")
    return "\n".join([headline, *(f"{k}: {v}" for k, v in facts.items() if v is not None)])
