"""Measures a cache lookup among 10 entries and among 10,000."""

import dataclasses
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from autofuse import autofuse
from autofuse._cache import inventory, store
from autofuse._cache.entry import Entry
from autofuse._cache.keys import digest
from bench.environment import describe
from bench.options import parser_with_device_and_out
from bench.results import write_json
from bench.summary import table
from bench.targets import Verdict

SIZES = (10, 10_000)
ROUNDS = 301
TARGET_RATIO = 2


def step(u: Tensor) -> Tensor:
    return u + u.roll(1)


def fill(root: Path, model: Entry, size: int) -> None:
    """Half the other entries are other shapes of the same function, and half other functions."""
    os.environ["AUTOFUSE_CACHE"] = str(root)
    parts = model.all_parts()
    store.publish(model, parts)
    for number in range(1, size):
        code = model.key.code if number % 2 else digest(number)
        key = dataclasses.replace(model.key, code=code, signature={"tensors": number})
        other = dataclasses.replace(model, key=key)
        # Written directly, since publishing waits for the disk and would take minutes.
        path = root / other.place
        path.parent.mkdir(parents=True)
        path.write_bytes(other.to_bytes())
        for name, data in parts.items():
            path.with_name(other.file_of(name)).write_bytes(data)


def time_once(root: Path, model: Entry, u: Tensor) -> tuple[float, float]:
    """Seconds to find and read the entry, and for the whole first call of a new decorator."""
    os.environ["AUTOFUSE_CACHE"] = str(root)
    start = time.perf_counter()
    (entry,) = store.find(model.key)
    entry.all_parts()
    found = time.perf_counter()
    autofuse(step, candidates=["eager"])(u)
    return found - start, time.perf_counter() - found


def main() -> None:
    options = parser_with_device_and_out("python -m bench.lookup", __doc__).parse_args()
    u = torch.ones(8, device=options.device)
    # The folder for results, since the temporary one is often not on the filesystem of interest.
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="caches-", dir=options.out) as folder:
        os.environ.update(AUTOFUSE_CACHE=f"{folder}/model", AUTOFUSE_QUIET="1")
        autofuse(step, candidates=["eager"])(u)
        (item,) = inventory.items([Path(folder, "model")])
        assert item.entry is not None
        for size in SIZES:
            fill(Path(folder, str(size)), item.entry, size)
        os.environ["AUTOFUSE_MODE"] = "require"
        samples: dict[int, list[tuple[float, float]]] = {size: [] for size in SIZES}
        for _ in range(ROUNDS):
            for size in SIZES:
                samples[size].append(time_once(Path(folder, str(size)), item.entry, u))
    figures = {
        size: [statistics.median(column) * 1e6 for column in zip(*rows, strict=True)]
        for size, rows in samples.items()
    }
    ratio = figures[SIZES[1]][0] / figures[SIZES[0]][0]
    target = f"a lookup among {SIZES[1]:,} takes at most {TARGET_RATIO} times one among {SIZES[0]}"
    verdict = Verdict(target, ratio <= TARGET_RATIO, f"{ratio:.2f} times")
    write_json(
        options.out / "lookup.json",
        {"environment": describe(options.device), "microseconds": figures, "target": str(verdict)},
    )
    lines = [[f"{size:,}", *(f"{value:.0f}" for value in row)] for size, row in figures.items()]
    print(table(["entries", "lookup, µs", "first call, µs"], lines), verdict, sep="\n\n")


if __name__ == "__main__":
    main()
