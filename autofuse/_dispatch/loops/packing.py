"""Runs a loop on contiguous copies of slices such as `traces[:, n]`.

Their stride is the number of steps, which would otherwise be compiled into the kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._backends.protocol import Runner
from autofuse._graph import slices
from autofuse._graph.graph import Graph, TensorSpec
from autofuse._graph.loops import LoopResult, Sliced, repeater, steps_a_pass
from autofuse._graph.memory import contiguous, overlaps_itself
from autofuse._graph.operators import base_name

#: Copying a larger slice would take a noticeable share of a step.
_MOST_ELEMENTS = 1 << 12


def worth_packing(graph: Graph, inputs: Sequence[Any]) -> list[int]:
    """The sliced inputs that have gaps, and whose memory the loop reaches in no other way."""
    loop = graph.loop
    if loop is None or any(base_name(n.op) == "_reshape_alias" for n in graph.tape.nodes):
        return []
    passed_on = {each.source for each in loop.carried if not each.is_output}
    found = [n for n in loop.sliced if n not in passed_on and _has_gaps(graph.inputs[n])]
    tensors = {n: [each] for n, each in enumerate(inputs) if torch.is_tensor(each)}
    return [n for n in found if not is_aliased(n, tensors, graph.written_inputs)]


def _has_gaps(spec: TensorSpec | None) -> bool:
    if spec is None or not 0 < spec.numel <= _MOST_ELEMENTS:
        return False
    is_in_order = all(a >= b > 0 for a, b in itertools.pairwise((*spec.stride, 1)))
    return is_in_order and spec != contiguous(spec)


def is_aliased(
    position: int, tensors: Mapping[int, Sequence[torch.Tensor]], written: Collection[int]
) -> bool:
    """Whether an input's storage meets another's, where one of the two is written."""
    others = (n for n in (tensors if position in written else written) if n != position)
    theirs = {_storage_range(each) for n in others for each in tensors[n]}
    ours = {_storage_range(each) for each in tensors[position]} if theirs else ()
    return any(a.start < b.stop and b.start < a.stop for a in ours for b in theirs)


def _storage_range(tensor: torch.Tensor) -> range:
    storage = _torch.storage_of(_torch.first_sample(tensor))
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def independent_count(
    positions: Collection[int],
    written: Collection[int],
    count: int,
    inputs: Sequence[Any],
    sliced: Sliced,
) -> int:
    """How many iterations can work on copies of these slices, and miss no write."""
    if not positions or not written:
        return count
    tensors = {
        n: [rows.base] if isinstance(rows := sliced.get(n, [each]), slices.Slices) else rows[:count]
        for n, each in enumerate(inputs)
        if torch.is_tensor(each)
    }
    if any(is_aliased(position, tensors, written) for position in positions):
        return 1
    for rows in (sliced[position] for position in positions if position in written):
        starts = slices.addresses(rows)[:count]
        firsts = np.sort(np.unique(starts, return_index=True)[1])
        count = int((firsts == np.arange(len(firsts))).sum())
        if _may_overlap(rows, starts[:count]):
            return 1
    return count


def _may_overlap(rows: Sequence[torch.Tensor], starts: np.ndarray) -> bool:
    """Whether rows at different addresses may share elements, as `u[n : n + 3]` do."""
    if isinstance(rows, slices.Slices):
        return overlaps_itself(TensorSpec.of(rows.base))
    spec, size = TensorSpec.of(rows[0]), rows[0].element_size()
    are_apart = (np.diff(np.sort(starts)) >= spec.span * size).all()
    return not are_apart and np.ptp(starts) >= min(spec.stride, default=0) * size


class PackedLoop:
    """Wraps a runner that was built for contiguous inputs at these positions."""

    def __init__(self, graph: Graph, runner: Runner, positions: Sequence[int]) -> None:
        self._repeat, self._packed = repeater(graph, runner), positions
        self.steps_a_pass = steps_a_pass(runner)
        self._written = [n for n in positions if n in graph.written_inputs]

    def repeat(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool = True
    ) -> LoopResult:
        try:
            with torch.no_grad():
                blocks = {n: slices.packed(sliced[n], 0, count) for n in self._packed}
        except Exception as error:  # for want of memory
            return LoopResult(0, error=error)
        rows = {n: slices.Slices.of_rows(block, np.arange(count)) for n, block in blocks.items()}
        first = [rows[n][0] if n in rows else each for n, each in enumerate(inputs)]
        finished = self._repeat(count, first, {**sliced, **rows}, stops)
        with torch.no_grad():
            for position in self._written if finished.done else ():
                slices.unpack(sliced[position], 0, blocks[position][: finished.done])
        return finished
