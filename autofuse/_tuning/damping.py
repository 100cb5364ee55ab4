"""Random inputs are too wild for some Graphs. Those are also probed nearer their real inputs.

Results that are nearly all NaN would let a wrong candidate pass. And where eager overflows, the
order of operations decides which elements become inf and which NaN, so a right one would be wrong.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from autofuse._backends.protocol import Job
from autofuse._graph import effects
from autofuse._graph.analysis import is_inexact, largest, stepwise
from autofuse._graph.graph import Node, Ref
from autofuse._graph.operators import base_name, evaluate
from autofuse._tuning import probes
from autofuse._tuning.probes import Probe
from autofuse._tuning.rounding import MOVES

_REACHES = [4.0**-step for step in range(6)]
#: A probe says little when less than this share of a result is finite.
_SIGHT = 1 / 2
#: Powers of a dtype's largest number. Beyond the first a square overflows, and beyond the second a
#: sum that is taken in another order may.
_HUGE, _BRINK = 0.5, 0.8


def forms_of(probe: Probe) -> list[Probe]:
    """The wildest first."""
    is_wild = probe.kind in (probes.RANDOM.kind, probes.SIGNED_ZEROS.kind)
    return [probe._replace(reach=reach) for reach in _REACHES] if is_wild else [probe]


def is_blind(probe: Probe, results: list[torch.Tensor]) -> bool:
    # A zero that is divided by stays a zero, however near the other values come.
    return probe.kind == probes.RANDOM.kind and any(
        result.isfinite().sum().item() < _SIGHT * result.numel() for result in results
    )


def overflowed_results(job: Job, probe: Probe) -> set[int]:
    """The positions of those that follow from an overflow, as opposed to a division by zero."""
    follows: set[Ref] = set()
    graph = job.graph
    inputs = probes.probe_inputs(graph, job.inputs, probe)
    with effects.generators_kept(graph, job.device):
        for index, (node, values) in enumerate(stepwise(graph, inputs), len(inputs)):
            if not follows.isdisjoint(node.refs()) or _overflows(node, values, job.device):
                follows.add(Ref(index))
    return {position for position, ref in enumerate(graph.results) if ref in follows}


def is_lost(result: torch.Tensor) -> torch.Tensor:
    """The elements that are NaN, inf or on their way there."""
    return ~(result.abs() <= torch.finfo(result.dtype).max ** _HUGE)


def _overflows(node: Node, values: list[Any], device: torch.device) -> bool:
    result = evaluate(node, values, device)
    before = _inexact(values[ref.index] for ref in node.refs())
    after = _inexact(result if isinstance(result, (tuple, list)) else [result])
    if base_name(node.op) in MOVES or not before:  # it may bring in a huge sentinel
        return False
    if _exceed(after, _BRINK) and not _exceed(before, _BRINK):
        return True
    is_new = _have_inf(after) and not _have_inf(before)
    return is_new and _exceed(before + after, _HUGE)


def _have_inf(tensors: list[torch.Tensor]) -> bool:
    return any(each.isinf().any() for each in tensors)


def _exceed(tensors: list[torch.Tensor], power: float) -> bool:
    return any(largest(each) > torch.finfo(each.dtype).max ** power for each in tensors)


def _inexact(values: Iterable[Any]) -> list[torch.Tensor]:
    return [each for each in values if torch.is_tensor(each) and is_inexact(each.dtype)]
