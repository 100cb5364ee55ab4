"""Makes the Tasks for a tuning request and runs them, with progress on standard error."""

from __future__ import annotations

import collections
import contextlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from autofuse._cache import folders
from autofuse._cluster import slurm
from autofuse._cluster.recorded import recorded_tasks
from autofuse._cluster.sweep import Function, sweep_tasks
from autofuse._cluster.task import Result, Task, attempt
from autofuse._errors import BadRequest
from autofuse._options import DEFAULT_BUDGET, Options, quiet
from autofuse._tuning.progress import say


def requested_options(candidates: Any = None, budget: Any = DEFAULT_BUDGET) -> Options:
    """Validate these options as the decorator does, but raise BadRequest."""
    try:
        return Options.parse(candidates, None, False, budget, ())
    except (TypeError, ValueError) as error:
        raise BadRequest(str(error).removeprefix("autofuse: ")) from None


def tasks_for(
    function: Function | None,
    inputs: Function | None,
    sweep: Mapping[str, Any],
    device: Any,
    threads: int | None,
    budget: float | None,
) -> list[Task]:
    if threads is not None and not (isinstance(threads, numbers.Integral) and threads > 0):
        raise BadRequest(f"threads must be a whole number from 1 up, not {threads!r}")
    if budget is not None:
        budget = requested_options(budget=budget).budget
    threads = threads and int(threads)
    if function is None:
        if inputs is not None or sweep or device is not None:
            raise BadRequest("inputs, a sweep and a device need a function; recordings have theirs")
        return recorded_tasks(threads, budget)
    if inputs is None:
        raise BadRequest("a sweep needs `inputs`, a function that makes the arguments")
    return sweep_tasks(function, inputs, sweep, device, threads, budget)


def run(tasks: Sequence[Task], request: slurm.SlurmRequest | None) -> list[Result]:
    _require_writable_cache()
    if request and not slurm.is_present():
        say("there is no Slurm here, so this machine is tuned instead")
        request = None
    total = len(tasks) * (len(request.pools) if request else 1)
    results: list[Result] = []
    console = Console(stderr=True)
    with Progress(
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=1,  # drawing takes a core from the candidate that is being timed
        disable=quiet() or not console.is_terminal,
    ) as progress:
        bar = progress.add_task("", total=total)

        def announce(activity: str) -> None:
            progress.update(bar, description=activity, refresh=True)

        def here() -> Iterator[Result]:
            for task in tasks:  # one at a time, since two would disturb each other's timings
                announce(task.label)
                yield attempt(task)

        stream = slurm.run(tasks, request, announce) if request else here()
        with contextlib.closing(stream):  # type: ignore[type-var]
            for result in stream:
                results.append(result)
                progress.advance(bar)
                say(f"[{len(results)}/{total}] {result}")
    return results


def summary(results: Sequence[Result]) -> str:
    counts = collections.Counter(result.status for result in results)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _require_writable_cache() -> None:
    root = folders.roots()[0]
    try:
        folders.make(root, root)
        with folders.staged(root, b"probe"):
            return
    except OSError as error:
        raise BadRequest(
            f"cannot write to the cache {root}: {error}. Put a folder of yours first in"
            " AUTOFUSE_CACHE"
        ) from None
