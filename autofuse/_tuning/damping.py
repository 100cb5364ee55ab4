"""Random inputs are too wild for some Graphs. Those are probed nearer their real inputs.

Where eager blows up, the order of operations decides which elements become inf and which NaN, so a
right candidate would be wrong. And results that are nearly all NaN would let a wrong one pass.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from autofuse._backends.protocol import Job
from autofuse._graph import effects
from autofuse._graph.analysis import is_inexact, largest, stepwise
from autofuse._tuning import probes
from autofuse._tuning.probes import Probe

_REACHES = [4.0**-step for step in range(6)]
#: A probe says little when this share of a result is NaN or inf.
_BLIND = 1 / 2


def forms_of(probe: Probe) -> list[Probe]:
    """The wildest first."""
    is_wild = probe.kind in (probes.RANDOM.kind, probes.SIGNED_ZEROS.kind)
    return [probe._replace(reach=reach) for reach in _REACHES] if is_wild else [probe]


def is_blind(probe: Probe, results: list[torch.Tensor]) -> bool:
    # A zero that is divided by stays a zero, however near the other values come.
    return probe.kind == probes.RANDOM.kind and any(
        result.isfinite().sum().item() < (1 - _BLIND) * result.numel() for result in results
    )


def blows_up(job: Job, probe: Probe, results: list[torch.Tensor]) -> bool:
    """As opposed to leaving a function's domain, where every candidate must give eager's NaN."""
    if all(result.isfinite().all() for result in results):
        return False
    inputs = probes.probe_inputs(job.graph, job.inputs, probe)
    with effects.generators_kept(job.graph, job.device):
        return _has_huge(results) or any(
            _has_huge(values[ref.index] for ref in node.refs())
            for node, values in stepwise(job.graph, inputs)
        )


def _has_huge(values: Iterable[Any]) -> bool:
    """A number whose square overflows."""
    return any(
        largest(value) > math.sqrt(torch.finfo(value.dtype).max)
        for value in values
        if isinstance(value, torch.Tensor) and is_inexact(value.dtype)
    )
