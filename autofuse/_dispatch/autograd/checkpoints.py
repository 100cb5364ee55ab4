"""Runs a Scan forwards and its gradient backwards, within a budget of memory.

The *history* is what every step saves for the backward sweep. If it does not fit, about √N
checkpoints are kept instead, and the backward sweep computes the steps after each one again. If
their history does not fit either, they get checkpoints of their own.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from autofuse._dispatch.autograd import memory_budget
from autofuse._dispatch.autograd.lazy_graphs import LazyGraph, LazyGraphs
from autofuse._gradients.scan import Scan
from autofuse._gradients.scan_loops import BackwardLoop, ForwardLoop, StepGradient
from autofuse._graph import history_memory
from autofuse._graph.cuts import Subgraph
from autofuse._graph.graph import Graph, Ref
from autofuse._graph.memory import byte_span, restrided
from autofuse._graph.slices import Reordered, Slices

#: ATen's operators under autograd hold several times as much for a step, so they take few at once.
_EAGER_STEPS = 16


@dataclass(eq=False)
class StepRange:
    """Consecutive steps. `inputs` are those of the run, with the state as it was before `first`."""

    first: int
    count: int
    inputs: Sequence[Any]
    history: Mapping[int, Sequence[torch.Tensor]] | None = None


@dataclass
class ForwardResult:
    """The outputs of a forward sweep, and what it has kept for the backward sweep."""

    done: int = 0
    #: For each output of the body, its value in the last step. One that is stacked has a list
    #: instead: of its value in every step, or of one block for each chunk.
    outputs: dict[int, Any] = field(default_factory=dict)
    ranges: list[StepRange] = field(default_factory=list)
    error: Exception | None = None
    held_bytes: int = 0


@dataclass
class LoopGradients:
    """The state of a backward sweep."""

    #: For each output of the body, its gradient. The state's is that after the steps at hand. A
    #: stacked output has a block, or a list with None for each step that gets no gradient.
    incoming: dict[int, Any]
    #: The steps of the whole run.
    count: int
    #: For each input of the body, its gradient so far. A sliced input's has a row for each step.
    found: dict[int, torch.Tensor] = field(default_factory=dict)


class CheckpointedScan:
    def __init__(self, scan: Scan, to_save: Sequence[Ref], passes: LazyGraphs) -> None:
        self._scan, self._passes, self._device = scan, passes, passes.device
        saving = ForwardLoop(scan, to_save)
        self._saving = saving, self._new_pass("forward", saving.graph)
        self._plain = self._saving
        self._saved_outputs = saving.graph.loop.history if saving.graph.loop else ()
        if to_save:
            plain = ForwardLoop(scan)
            self._plain = plain, self._new_pass("forward", plain.graph)
        self.saved = saving.saved
        #: The parts of the state that the backward sweep does not need beside the history.
        self._unneeded = set(scan.state).difference(*(each.firsts for each in self.saved.values()))
        #: The bytes that one step adds to the history, and those of a checkpoint.
        self.step_bytes = sum({s.output: byte_span(s.spec) for s in self.saved.values()}.values())
        self._state_bytes = max(sum(byte_span(scan.body.spec(Ref(n))) for n in scan.state), 1)

    def _new_pass(self, role: str, graph: Graph) -> LazyGraph:
        return self._passes.new(role, Subgraph(graph, list(range(len(graph.inputs)))))

    def _spacing(self, count: int, budget: int) -> int | None:
        """The steps from one checkpoint to the next. None if the history fits."""
        if count * self.step_bytes <= budget or count == 1:
            return None
        least_memory = math.isqrt(count * self._state_bytes // self.step_bytes) + 1
        most_checkpoints = max(budget // 2 // self._state_bytes, 1)
        return max(least_memory, -(-count // most_checkpoints))

    def forward(
        self, count: int, inputs: Sequence[Any], may_keep: bool, stops_now: Callable[[], bool]
    ) -> ForwardResult:
        """Run up to `count` steps. Without `may_keep`, it keeps nothing but the inputs."""
        budget = memory_budget.to_keep(self._device) if may_keep and self.saved else 0
        spacing = self._spacing(count, budget) if may_keep or not self.saved else count
        sweep = self._advance(StepRange(0, count, inputs), spacing, stops_now)
        while memory_budget.is_out_of_memory(sweep.error) and (spacing or 0) < count:
            tried = sweep.held_bytes if spacing else count * self.step_bytes
            budget, sweep = min(budget, tried) // 2, ForwardResult()
            spacing = self._spacing(count, budget) or count
            sweep = self._advance(StepRange(0, count, inputs), spacing, stops_now)
        return sweep

    def _advance(
        self, whole: StepRange, spacing: int | None, stops_now: Callable[[], bool] | None = None
    ) -> ForwardResult:
        """Run the steps, with checkpoints `spacing` apart, or with their history if that is None.

        `stops_now` is None when steps are computed again, which must not stop early.
        """
        is_first = stops_now is not None
        scan, (loop, run) = self._scan, self._saving if spacing is None else self._plain
        inputs, stops = whole.inputs, is_first and scan.condition is not None
        sweep = ForwardResult(outputs={output: [] for output in scan.rows if is_first})
        while sweep.done < whole.count and not (stops_now and stops_now()):
            first, given = whole.first + sweep.done, scan.at_step(inputs, whole.first + sweep.done)
            # A chunk of the backward sweep takes about twice as long.
            count = min(whole.count - sweep.done, max(run.longest_chunk(given) // 2, 1))
            count = min(count, spacing - sweep.done % spacing) if spacing else count
            steps = np.arange(first, first + count)
            sliced = {position: _rows(inputs[position], steps) for position in scan.sliced}
            finished = run.repeat(count, given, sliced, stops)
            sweep.error = finished.error
            if sweep.error and memory_budget.is_out_of_memory(sweep.error):
                sweep.error.__traceback__ = None  # its frames would hold on to the history
            if not finished.done:
                break
            if spacing is None:
                history = {
                    each.output: finished.stacked[each.output] for each in self.saved.values()
                }
                needed = [None if n in self._unneeded else x for n, x in enumerate(inputs)]
                self._keep(sweep, StepRange(first, finished.done, needed, history))
            elif sweep.done % spacing:
                sweep.ranges[-1].count += finished.done
            else:
                self._keep(sweep, StepRange(first, finished.done, inputs))
            for output, (is_output, place) in enumerate(loop.places):
                if output not in scan.rows:
                    values = finished.outputs if is_output else finished.inputs
                    sweep.outputs[output] = values[place]
                elif is_first and output in scan.blocks:
                    sweep.outputs[output].append(_as_block(finished.stacked[place]))
                elif is_first:
                    sweep.outputs[output] += finished.stacked[place]
            inputs = scan.advanced(inputs, [sweep.outputs[n] for n in range(len(scan.state))])
            sweep.done += finished.done
            if finished.done < count:
                break
        return sweep

    def _keep(self, sweep: ForwardResult, span: StepRange) -> None:
        size = self._state_bytes if span.history is None else span.count * self.step_bytes
        memory_budget.count(span, size, self._device)
        sweep.ranges.append(span)
        sweep.held_bytes += size

    def is_shared(self, output: int) -> bool:
        """Whether a sweep's value of that output may lie in an input or in the history."""
        is_output, place = self._saving[0].places[output]
        return not is_output or place in self._saved_outputs

    def backward(
        self, ranges: list[StepRange], reverse: Callable[[StepRange], None], needs_history: bool
    ) -> int:
        """Call `reverse` on each range, last first, and free it. Returns the steps recomputed."""
        again, given = 0, set(map(id, ranges))
        with history_memory.reusing() as spare:
            while ranges:
                span, is_own = ranges[-1], id(ranges.pop()) not in given
                given.discard(id(span))
                if needs_history and span.history is None:
                    budget = memory_budget.to_borrow(self._device)
                    spacing = self._spacing(span.count, budget)
                elif not needs_history and span.count > _EAGER_STEPS:
                    spacing = max(math.isqrt(span.count), _EAGER_STEPS)
                else:
                    reverse(span)
                    history = (span.history or {}).values() if is_own else ()
                    spare += [rows.base for rows in history if isinstance(rows, Slices)]
                    continue
                again += span.count
                ranges += self._recomputed(span, spacing)
        return again

    def _recomputed(self, span: StepRange, spacing: int | None) -> list[StepRange]:
        half = -(-span.count // 2)
        sweep = self._advance(span, spacing and min(spacing, half))
        if memory_budget.is_out_of_memory(sweep.error) and span.count > 1:
            del sweep
            sweep = self._advance(span, half)
        if sweep.error:
            raise sweep.error
        return sweep.ranges

    def reverser(self, step: StepGradient) -> Callable[[LoopGradients, StepRange], None]:
        loop = BackwardLoop(self._scan, step, self.saved)
        return _BackwardRunner(self._scan, loop, self._new_pass("backward", loop.graph), self, step)


def _as_block(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    return rows.base[: len(rows)] if isinstance(rows, Slices) else torch.stack(list(rows))


def _rows(values: Any, steps: np.ndarray) -> Sequence[Any]:
    return Slices.of_rows(values, steps) if torch.is_tensor(values) else [values[n] for n in steps]


class _BackwardRunner:
    """The compiled backward loop, over one range of steps that has its history."""

    def __init__(
        self,
        scan: Scan,
        loop: BackwardLoop,
        run: LazyGraph,
        sweeps: CheckpointedScan,
        step: StepGradient,
    ) -> None:
        self._scan, self._loop, self._run, self._saved = scan, loop, run, sweeps.saved
        self._examples: Mapping[int, torch.Tensor] | None = step.tangents

    def __call__(self, gradients: LoopGradients, span: StepRange) -> None:
        scan, loop = self._scan, self._loop
        assert loop.graph.loop is not None
        inputs = [self._input(n, gradients, span) for n in range(len(loop.takes))]
        sliced = {position: inputs[position] for position in loop.graph.loop.sliced}
        inputs = [each[0] if n in sliced else each for n, each in enumerate(inputs)]
        if examples := self._examples:  # the first real gradients are often all zero
            pairs = zip(loop.takes, inputs, strict=True)
            self._run.prepare([examples[k] if kind == "tangent" else x for (kind, k), x in pairs])
            self._examples = None
        finished = self._run.repeat(span.count, inputs, sliced, False)
        if finished.error:
            raise finished.error
        for output, position in enumerate(loop.gives):
            if position in scan.sliced:
                rows = _as_block(finished.stacked[output]).flip(0)
                store_rows(gradients, position, span, rows)
                continue
            gradients.found[position] = finished.outputs[output]
            if position in scan.state:
                gradients.incoming[scan.state.index(position)] = finished.outputs[output]

    def _input(self, position: int, gradients: LoopGradients, span: StepRange) -> Any:
        scan, (kind, key), spec = (
            self._scan,
            self._loop.takes[position],
            self._loop.graph.inputs[position],
        )
        backwards = np.arange(span.count)[::-1]
        if kind == "input":
            value = span.inputs[key]
            return _rows(value, span.first + backwards) if key in scan.sliced else value
        if kind == "saved":
            assert span.history is not None
            output, firsts, _ = self._saved[key]
            return Reordered([span.inputs[n] for n in firsts], span.history[output], backwards)

        def or_zeros(value: torch.Tensor | None) -> torch.Tensor:
            assert spec is not None
            if value is not None:
                return restrided(value.resolve_conj().resolve_neg(), spec.stride)
            return self._run.zeros(spec)

        if kind == "total":
            return or_zeros(gradients.found.get(key))
        if key < len(scan.state):
            return or_zeros(gradients.incoming.get(key))
        stop = span.first + span.count
        if key in scan.lasts:
            last = [or_zeros(gradients.incoming.get(key))] * (stop == gradients.count)
            return Reordered(last, [or_zeros(None)], np.minimum(backwards[::-1], len(last)))
        rows = gradients.incoming[key][span.first : stop]
        if key in scan.blocks:
            return Slices.of_rows(rows.resolve_conj().resolve_neg().contiguous(), backwards)
        with contextlib.suppress(TypeError):  # some are None
            if all(map(torch.Tensor.is_contiguous, rows)) and not rows[0].is_complex():
                return Reordered([], rows, backwards)
        zeros = or_zeros(None)
        block = torch.stack([zeros if row is None else row for row in rows]).contiguous()
        return Slices.of_rows(block, backwards)


def store_rows(
    gradients: LoopGradients, position: int, span: StepRange, rows: torch.Tensor
) -> None:
    """Store the gradient of a sliced input for these steps."""
    block = span.inputs[position]
    if len(rows) == len(block):
        gradients.found[position] = rows
        return
    if position not in gradients.found:
        gradients.found[position] = rows.new_zeros(block.shape)
    gradients.found[position][span.first : span.first + span.count] = rows
