"""Runs a loop with temporal blocking: several iterations in each pass, and the remainder singly.

19 iterations, 8 in a pass      →      3 single iterations, then 2 passes
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autofuse._graph.graph import Graph, Ref
from autofuse._graph.loops import LoopResult, Sliced, carry
from autofuse._graph.memory import byte_span
from autofuse._graph.slices import Reordered, addresses
from autofuse._graph.unrolled import Unrolled
from autofuse._stencil.runtime.loop import NativeLoop


class BlockedLoop:
    """A Runner, whose call runs one iteration and whose `repeat` runs many.

    `single` runs the loop's own body, and `blocked` runs the unrolled body.
    """

    def __init__(
        self, graph: Graph, single: NativeLoop, unrolled: Unrolled, blocked: NativeLoop
    ) -> None:
        assert graph.loop is not None
        self._graph, self._loop, self._unrolled = graph, graph.loop, unrolled
        self._single, self._blocked = single, blocked
        self.steps_a_pass = unrolled.steps
        #: The iterations that a check must run to cover every path: two passes and a remainder.
        self.depth = 2 * unrolled.steps + 1

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        return self._single(*inputs)

    def repeat(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool = True
    ) -> LoopResult:
        left_over = count % self.steps_a_pass
        if left_over == count or self._slices_overlap(left_over, count, sliced):
            return self._single.repeat(count, inputs, sliced)
        # If a pass fails, the third part repeats it in single steps to find the failing iteration.
        parts = (self._single_steps, left_over), (self._passes, count), (self._single_steps, count)
        finished = LoopResult(0)
        for run, stop in parts:
            if finished.done < stop:
                part = run(np.arange(finished.done, stop), inputs, sliced)
                if part.done:
                    finished = _joined(finished, part)
                    inputs = carry(self._loop, _overlaid(inputs, part.inputs), part.outputs)
                if part.error and run == self._single_steps:
                    return finished._replace(error=part.error)
        return finished

    def _single_steps(self, steps: np.ndarray, inputs: Sequence[Any], sliced: Sliced) -> LoopResult:
        own = {position: _taken(values, steps) for position, values in sliced.items()}
        return self._single.repeat(len(steps), inputs, own)

    def _passes(self, steps: np.ndarray, inputs: Sequence[Any], sliced: Sliced) -> LoopResult:
        """Runs iterations in the unrolled body, and maps its results to the original body's."""
        unrolled, depth = self._unrolled, self.steps_a_pass
        assert unrolled.graph.loop is not None
        given = [*inputs, *[inputs[n] for n in self._loop.sliced] * (depth - 1)]
        originals = itertools.product(range(depth), self._loop.sliced)
        own = {
            position: _taken(sliced[n], steps[step::depth])
            for position, (step, n) in zip(unrolled.graph.loop.sliced, originals, strict=True)
            if n in sliced
        }
        done, *results, rows, error = self._blocked.repeat(len(steps) // depth, given, own)
        if not done:
            return LoopResult(0, error=error)
        kept: list[list[Any]] = [[None] * len(inputs), [None] * len(self._graph.outputs)]
        for found, places in zip(kept, (unrolled.last_inputs, unrolled.last_outputs), strict=True):
            for position, (is_output, place) in places.items():
                found[position] = results[is_output][place]
        stacked = {
            position: list(itertools.chain(*zip(*(rows[n] for n in places), strict=True)))
            for position, places in unrolled.stacked.items()
        }
        return LoopResult(done * depth, kept[0], kept[1], stacked, error)

    def _slices_overlap(self, first: int, stop: int, sliced: Sliced) -> bool:
        """Whether an iteration writes to a sliced input that another iteration of its pass uses."""
        written = set(self._graph.written_inputs).intersection(self._loop.sliced)
        if not written or not written.issubset(sliced):
            return bool(written)
        starts = {
            n: addresses(values)[first:stop].reshape(-1, self.steps_a_pass)
            for n, values in sliced.items()
            if self._graph.inputs[n]
        }
        for a, b in itertools.product(written, starts):
            distances = starts[b][:, None, :] - starts[a][:, :, None]
            before, after = (byte_span(self._graph.spec(Ref(n))) for n in (b, a))
            is_other = ~np.eye(self.steps_a_pass, dtype=bool)
            if (is_other & (distances > -before) & (distances < after)).any():
                return True
        return False


def _taken(values: Sequence[Any], steps: np.ndarray) -> Sequence[Any]:
    if isinstance(values, list):
        return [values[step] for step in steps]
    return Reordered([], values, steps)


def _overlaid(inputs: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
    return [each if last is None else last for each, last in zip(inputs, kept, strict=True)]


def _joined(earlier: LoopResult, later: LoopResult) -> LoopResult:
    rows = {n: [*earlier.stacked.get(n, ()), *each] for n, each in later.stacked.items()}
    return LoopResult(earlier.done + later.done, later.inputs, later.outputs, rows)
