from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from autofuse._cache import archive, folders
from autofuse._cli.common import AsJson, count, print_json
from autofuse._errors import BadRequest


def command(
    source: Annotated[Path, typer.Argument(metavar="ARCHIVE", help="A file from `cache export`.")],
    as_json: AsJson = False,
) -> None:
    """Merge an archive into the first cache folder. Entries are code: trust their source."""
    if not source.expanduser().is_file():
        raise BadRequest(f"there is no file {source}")
    merge = archive.merge(source.expanduser())
    for name, problem in (merge.newer | merge.damaged).items():
        print(f"autofuse: leaving out {name}: {problem}", file=sys.stderr)
    if as_json:
        print_json(dataclasses.asdict(merge))
    else:
        print(
            f"Added {count(merge.added)} to {folders.roots()[0]}, replaced {merge.replaced}, and"
            f" kept {merge.kept} that it had."
        )
    raise typer.Exit(1 if merge.damaged else 0)
