"""Runs a Scan forwards and its gradient backwards, within a budget of memory.

A history that is too large is not kept. Checkpoints are, about √N of them, and the backward sweep
computes each stretch again from its checkpoint. If that is still too large, it has checkpoints too.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from autofuse._dispatch import memory_budget
from autofuse._dispatch.passes import Pass, Passes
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
class Stretch:
    """Some steps, with the inputs of the run and the state as it was before them."""

    first: int
    count: int
    inputs: Sequence[Any]
    history: Mapping[int, Sequence[torch.Tensor]] | None = None


@dataclass
class Sweep:
    """What a forward sweep has given."""

    done: int = 0
    #: By the body's output: its value in the last step, or for a row in every step, or for
    #: a block in every chunk.
    outputs: dict[int, Any] = field(default_factory=dict)
    stretches: list[Stretch] = field(default_factory=list)
    error: Exception | None = None
    held_bytes: int = 0


@dataclass
class Gradients:
    """A backward sweep changes it as it goes."""

    #: By the body's output: the state's gradient after the stretch at hand, and the last step's
    #: others. A row has a block, or a list with None where no gradient comes.
    incoming: dict[int, Any]
    #: The steps of the whole run.
    count: int
    #: By the body's input. That of a sliced one has a row for each step.
    found: dict[int, torch.Tensor] = field(default_factory=dict)


class Sweeps:
    def __init__(self, scan: Scan, to_save: Sequence[Ref], passes: Passes) -> None:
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

    def _new_pass(self, role: str, graph: Graph) -> Pass:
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
    ) -> Sweep:
        """It also ends early at a failed condition, and at an error."""
        budget = memory_budget.to_keep(self._device) if may_keep and self.saved else 0
        spacing = self._spacing(count, budget) if may_keep or not self.saved else count
        sweep = self._advance(Stretch(0, count, inputs), spacing, stops_now)
        while memory_budget.is_out_of_memory(sweep.error) and (spacing or 0) < count:
            tried = sweep.held_bytes if spacing else count * self.step_bytes
            budget, sweep = min(budget, tried) // 2, Sweep()
            spacing = self._spacing(count, budget) or count
            sweep = self._advance(Stretch(0, count, inputs), spacing, stops_now)
        return sweep

    def _advance(
        self, whole: Stretch, spacing: int | None, stops_now: Callable[[], bool] | None = None
    ) -> Sweep:
        """With the history, or else with checkpoints this far apart. Only a first run can stop."""
        is_first = stops_now is not None
        scan, (loop, run) = self._scan, self._saving if spacing is None else self._plain
        inputs, stops = whole.inputs, is_first and scan.condition is not None
        sweep = Sweep(outputs={output: [] for output in scan.rows if is_first})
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
                self._keep(sweep, Stretch(first, finished.done, needed, history))
            elif sweep.done % spacing:
                sweep.stretches[-1].count += finished.done
            else:
                self._keep(sweep, Stretch(first, finished.done, inputs))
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

    def _keep(self, sweep: Sweep, stretch: Stretch) -> None:
        size = self._state_bytes if stretch.history is None else stretch.count * self.step_bytes
        memory_budget.count(stretch, size, self._device)
        sweep.stretches.append(stretch)
        sweep.held_bytes += size

    def is_shared(self, output: int) -> bool:
        """Whether a sweep's value of that output may lie in an input or in the history."""
        is_output, place = self._saving[0].places[output]
        return not is_output or place in self._saved_outputs

    def backward(
        self, stretches: list[Stretch], reverse: Callable[[Stretch], None], needs_history: bool
    ) -> int:
        """It empties the list, last stretch first. It returns the steps that it computed again."""
        again, given = 0, set(map(id, stretches))
        with history_memory.reusing() as spare:
            while stretches:
                stretch, is_own = stretches[-1], id(stretches.pop()) not in given
                given.discard(id(stretch))
                if needs_history and stretch.history is None:
                    budget = memory_budget.to_borrow(self._device)
                    spacing = self._spacing(stretch.count, budget)
                elif not needs_history and stretch.count > _EAGER_STEPS:
                    spacing = max(math.isqrt(stretch.count), _EAGER_STEPS)
                else:
                    reverse(stretch)
                    history = (stretch.history or {}).values() if is_own else ()
                    spare += [rows.base for rows in history if isinstance(rows, Slices)]
                    continue
                again += stretch.count
                stretches += self._recomputed(stretch, spacing)
        return again

    def _recomputed(self, stretch: Stretch, spacing: int | None) -> list[Stretch]:
        half = -(-stretch.count // 2)
        sweep = self._advance(stretch, spacing and min(spacing, half))
        if memory_budget.is_out_of_memory(sweep.error) and stretch.count > 1:
            del sweep
            sweep = self._advance(stretch, half)
        if sweep.error:
            raise sweep.error
        return sweep.stretches

    def reverser(self, step: StepGradient) -> Callable[[Gradients, Stretch], None]:
        loop = BackwardLoop(self._scan, step, self.saved)
        return _Reverser(self._scan, loop, self._new_pass("backward", loop.graph), self, step)


def _as_block(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    return rows.base[: len(rows)] if isinstance(rows, Slices) else torch.stack(list(rows))


def _rows(values: Any, steps: np.ndarray) -> Sequence[Any]:
    return Slices.of_rows(values, steps) if torch.is_tensor(values) else [values[n] for n in steps]


class _Reverser:
    """The compiled backward loop, over one stretch that has its history."""

    def __init__(
        self, scan: Scan, loop: BackwardLoop, run: Pass, sweeps: Sweeps, step: StepGradient
    ) -> None:
        self._scan, self._loop, self._run, self._saved = scan, loop, run, sweeps.saved
        self._examples: Mapping[int, torch.Tensor] | None = step.tangents

    def __call__(self, gradients: Gradients, stretch: Stretch) -> None:
        scan, loop = self._scan, self._loop
        assert loop.graph.loop is not None
        inputs = [self._input(n, gradients, stretch) for n in range(len(loop.takes))]
        sliced = {position: inputs[position] for position in loop.graph.loop.sliced}
        inputs = [each[0] if n in sliced else each for n, each in enumerate(inputs)]
        if examples := self._examples:  # the first real gradients are often all zero
            pairs = zip(loop.takes, inputs, strict=True)
            self._run.prepare([examples[k] if kind == "tangent" else x for (kind, k), x in pairs])
            self._examples = None
        finished = self._run.repeat(stretch.count, inputs, sliced, False)
        if finished.error:
            raise finished.error
        for output, position in enumerate(loop.gives):
            if position in scan.sliced:
                rows = _as_block(finished.stacked[output]).flip(0)
                store_rows(gradients, position, stretch, rows)
                continue
            gradients.found[position] = finished.outputs[output]
            if position in scan.state:
                gradients.incoming[scan.state.index(position)] = finished.outputs[output]

    def _input(self, position: int, gradients: Gradients, stretch: Stretch) -> Any:
        scan, (kind, key), spec = (
            self._scan,
            self._loop.takes[position],
            self._loop.graph.inputs[position],
        )
        backwards = np.arange(stretch.count)[::-1]
        if kind == "input":
            value = stretch.inputs[key]
            return _rows(value, stretch.first + backwards) if key in scan.sliced else value
        if kind == "saved":
            assert stretch.history is not None
            output, firsts, _ = self._saved[key]
            return Reordered(
                [stretch.inputs[n] for n in firsts], stretch.history[output], backwards
            )

        def or_zeros(value: torch.Tensor | None) -> torch.Tensor:
            assert spec is not None
            if value is not None:
                return restrided(value.resolve_conj().resolve_neg(), spec.stride)
            return self._run.zeros(spec)

        if kind == "total":
            return or_zeros(gradients.found.get(key))
        if key < len(scan.state):
            return or_zeros(gradients.incoming.get(key))
        stop = stretch.first + stretch.count
        if key in scan.lasts:
            last = [or_zeros(gradients.incoming.get(key))] * (stop == gradients.count)
            return Reordered(last, [or_zeros(None)], np.minimum(backwards[::-1], len(last)))
        rows = gradients.incoming[key][stretch.first : stop]
        if key in scan.blocks:
            return Slices.of_rows(rows.resolve_conj().resolve_neg().contiguous(), backwards)
        with contextlib.suppress(TypeError):  # some are None
            if all(map(torch.Tensor.is_contiguous, rows)) and not rows[0].is_complex():
                return Reordered([], rows, backwards)
        zeros = or_zeros(None)
        block = torch.stack([zeros if row is None else row for row in rows]).contiguous()
        return Slices.of_rows(block, backwards)


def store_rows(gradients: Gradients, position: int, stretch: Stretch, rows: torch.Tensor) -> None:
    """The gradient of some steps' slices."""
    block = stretch.inputs[position]
    if len(rows) == len(block):
        gradients.found[position] = rows
        return
    if position not in gradients.found:
        gradients.found[position] = rows.new_zeros(block.shape)
    gradients.found[position][stretch.first : stretch.first + stretch.count] = rows
