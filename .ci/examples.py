"""Runs the Python and shell blocks of the manual. Usage: python .ci/examples.py [PAGE]...

Each page gets a new folder, with a copy of kernels/ and an empty cache. Each block is one process.
A comment on the line before a block changes what happens to it:

    <!-- not run: needs a GPU -->
    <!-- file: solver.py -->        saved under that name, before any block of the page runs

A page that submits Slurm jobs runs only on the test cluster: .ci/slurm python .ci/examples.py
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
SHELL = ["bash", "-euo", "pipefail"]
INTERPRETERS = {"python": [sys.executable], "sh": SHELL, "bash": SHELL}
NOT_CODE = ("", "text", "json", "toml")
SECONDS_FOR_A_BLOCK = 600
#: Slurm's commands, and the options with which `autofuse tune` and `tune()` submit jobs.
SLURM_WORDS = re.compile(r"\b(sbatch|srun|salloc|submitit|partition|constraint)\b")


class Block(NamedTuple):
    place: str
    language: str
    text: str
    mark: str | None
    """Either "not run" or "file"."""
    detail: str
    """The reason, or the file's name."""


def blocks_of(page: Path) -> Iterator[Block]:
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    for before, token in pairwise([None, *tokens]):
        if token and token.type == "fence" and token.map and token.info not in NOT_CODE:
            comment = before.content if before and before.type == "html_block" else ""
            marked = re.fullmatch(r"<!-- (not run|file): (.+) -->\s*", comment)
            mark, detail = marked.groups() if marked else (None, "")
            yield Block(f"{page.name}:{token.map[0] + 1}", token.info, token.content, mark, detail)


def uses_slurm(page: Path) -> bool:
    """Saved files count too, since a block that runs may start them."""
    return any(
        block.mark != "not run" and SLURM_WORDS.search(block.text) for block in blocks_of(page)
    )


def passes(block: Block, folder: Path) -> bool:
    if block.language not in INTERPRETERS:
        print(f"there is no interpreter for {block.language!r}")
        return False
    script = folder / ("example.py" if block.language == "python" else "example.sh")
    script.write_text(block.text, encoding="utf-8")
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SCRATCH": str(folder),
        "AUTOFUSE_CACHE": str(folder / "autofuse-cache"),
        "SBATCH_WAIT": "1",  # so that sbatch fails if its job does
        "_AUTOFUSE_STRICT": "1",
    }
    command = ["timeout", str(SECONDS_FOR_A_BLOCK), *INTERPRETERS[block.language], script.name]
    failed = subprocess.call(command, cwd=folder, env=os.environ | variables)
    for log in folder.glob("slurm-*.out"):
        print(log.read_text(encoding="utf-8"))
        log.unlink()
    return not failed


def outcomes_of(page: Path, folder: Path) -> Iterator[str]:
    shutil.copytree(ROOT / "kernels", folder / "kernels")
    blocks = list(blocks_of(page))
    for block in blocks:
        if block.mark == "file":
            (folder / block.detail).write_text(block.text, encoding="utf-8")
    for block in blocks:
        if block.mark == "not run":
            print(f"== {block.place} is not run: {block.detail}")
            yield "skipped"
        elif block.mark is None:
            print(f"== {block.place}", flush=True)
            outcome = "passed" if passes(block, folder) else "failed"
            print(f"== {block.place} {outcome}")
            yield outcome


def main() -> None:
    pages = [*map(Path, sys.argv[1:])] or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    slurm_pages = [page.name for page in pages if uses_slurm(page)]
    if slurm_pages and not os.environ.get("_AUTOFUSE_TEST_SLURM"):
        raise SystemExit(
            f"Slurm is used in {', '.join(slurm_pages)}. Run this under .ci/slurm, so that no"
            " example reaches a real cluster, or name only other pages."
        )
    outcomes: list[str] = []
    for page in pages:
        with tempfile.TemporaryDirectory() as folder:
            outcomes += outcomes_of(page, Path(folder))
    print(", ".join(f"{outcomes.count(word)} {word}" for word in ("passed", "failed", "skipped")))
    sys.exit("failed" in outcomes or "passed" not in outcomes)


if __name__ == "__main__":
    main()
