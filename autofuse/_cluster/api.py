"""The public function `autofuse.tune`. Its imports are late, to keep `import autofuse` fast."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from autofuse._report import Report


def tune(
    function: Callable[..., Any] | None = None,
    inputs: Callable[..., Any] | None = None,
    *,
    sweep: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
    threads: int | None = None,
    budget: float | None = None,
    partition: str | Iterable[str] = (),
    constraint: str | Iterable[str] = (),
    sbatch: Mapping[str, Any] | None = None,
) -> list[Report]:
    """Fill the cache ahead of a run, as the command `autofuse tune` does.

    Without a function, it tunes whatever `AUTOFUSE_MODE=record` has saved. What the cache holds
    already is not tuned again.

    Args:
        function: The function to sweep, decorated or not.
        inputs: Makes its arguments from one point of the sweep: a tuple, a dict or one tensor.
        sweep: Values for the keywords of `inputs`, as in {"n": [512, 1024]}. All combinations run.
        device: Where the inputs are made.
        threads: The CPU threads to tune for. By default, the recording's or this process's.
        budget: Seconds for each race, in place of the decorator's.
        partition: Submit a Slurm job array to each of these partitions.
        constraint: The same for each of these node features.
        sbatch: Other options of sbatch, as in {"account": "fluids", "exclusive": True}.

    Returns:
        A report for each recording or point, on each kind of node.

    Raises:
        RuntimeError: If a task failed. It is raised once all others are done and in the cache.
    """
    from autofuse._cluster import campaign, slurm

    tasks = campaign.tasks_for(function, inputs, sweep or {}, device, threads, budget)
    results = campaign.run(tasks, slurm.SlurmRequest.parse(partition, constraint, sbatch or {}))
    if failures := [str(result) for result in results if result.report is None]:
        headline = f"autofuse: {len(failures)} of {len(results)} tuning tasks failed:"
        raise RuntimeError("\n".join([headline, *failures]))
    return [result.report for result in results if result.report]
