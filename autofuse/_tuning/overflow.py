"""Helps the Verifier with Graphs that blow up on random inputs, as an unstable time step does.

Such a probe misleads in two ways. A result that is nearly all NaN lets a wrong candidate pass. And
after an overflow, the order of operations decides which elements become inf and which NaN, so a
correct candidate would fail. The Verifier therefore repeats the probe with inputs that are closer
and closer to the real ones, until neither happens.

The same is done where float16 underflows, as a gradient does on its way through layers of random
weights. Eager then loses digits that a fuser keeps, since a fuser computes in float32.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from autofuse._backends.protocol import Job
from autofuse._graph import effects
from autofuse._graph.analysis import is_inexact, largest, stepwise
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.operators import base_name, evaluate
from autofuse._tuning import probes
from autofuse._tuning.probes import Probe
from autofuse._tuning.rounding import EXACT_OPS

_STRENGTHS = [4.0**-step for step in range(6)]
#: A probe shows little if less than this share of a result is finite.
_ENOUGH_FINITE = 1 / 2
#: Exponents of a dtype's largest number. Above `max ** _HUGE` a square overflows. Above
#: `max ** _NEAR_MAX` a sum may overflow if its terms are added in another order.
_HUGE, _NEAR_MAX = 0.5, 0.8


def attempts_for(probe: Probe) -> list[Probe]:
    """The probe itself and then, if it is random, weaker and weaker forms of it."""
    if probe.kind not in (probes.RANDOM.kind, probes.SIGNED_ZEROS.kind):
        return [probe]
    return [probe._replace(strength=strength) for strength in _STRENGTHS]


def is_mostly_nan(probe: Probe, results: list[torch.Tensor]) -> bool:
    # Not for SIGNED_ZEROS: its weaker forms keep their zeros, so divisions by zero would remain.
    return probe.kind == probes.RANDOM.kind and any(
        not result.sum().isfinite()  # far quicker than counting
        and result.isfinite().sum().item() < _ENOUGH_FINITE * result.numel()
        for result in results
    )


def overflowed_results(job: Job, probe: Probe) -> set[int]:
    """The positions of the results that depend on an overflow. A division by zero is none."""
    follows: set[Ref] = set()
    graph = job.graph
    inputs = probes.probe_inputs(graph, job.inputs, probe)
    with effects.generators_kept(graph, job.device):
        for index, (node, values) in enumerate(stepwise(graph, inputs), len(inputs)):
            if not follows.isdisjoint(node.refs()) or _overflows(node, values, job.device):
                follows.add(Ref(index))
    return {position for position, ref in enumerate(graph.results) if ref in follows}


def is_overflowing(result: torch.Tensor) -> torch.Tensor:
    """A mask of the elements that are NaN, inf, or so large that their square would be."""
    return ~(result.abs() <= torch.finfo(result.dtype).max ** _HUGE)


def has_underflowed(graph: Graph, *results: torch.Tensor) -> bool:
    """Whether the Graph computes in float16, and these results are below its normal numbers."""
    tiny = torch.finfo(torch.float16).tiny
    specs = (node.spec for node in graph.nodes if isinstance(node.spec, TensorSpec))
    return any(spec.dtype == torch.float16 for spec in specs) and all(
        is_inexact(result.dtype) and (result.abs() < tiny).all() for result in results
    )


def _overflows(node: Node, values: list[Any], device: torch.device) -> bool:
    result = evaluate(node, values, device)
    before = _inexact(values[ref.index] for ref in node.refs())
    after = _inexact(result if isinstance(result, (tuple, list)) else [result])
    if base_name(node.op) in EXACT_OPS or not before:  # a huge fill value is no overflow
        return False
    if _exceed(after, _NEAR_MAX) and not _exceed(before, _NEAR_MAX):
        return True
    is_new = _have_inf(after) and not _have_inf(before)
    return is_new and _exceed(before + after, _HUGE)


def _have_inf(tensors: list[torch.Tensor]) -> bool:
    return any(each.isinf().any() for each in tensors)


def _exceed(tensors: list[torch.Tensor], power: float) -> bool:
    return any(largest(each) > torch.finfo(each.dtype).max ** power for each in tensors)


def _inexact(values: Iterable[Any]) -> list[torch.Tensor]:
    return [each for each in values if torch.is_tensor(each) and is_inexact(each.dtype)]
