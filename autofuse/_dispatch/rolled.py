"""The hot path of a loop: one generated function that runs a chunk of its iterations.

    guards, as for any segment
    the loop's Python arithmetic and guards, for the iterations to come, until a guard fails
    the Graph, repeated for that many iterations, or until its condition fails
    the effects that every iteration has, then all those of the last one

The user's objects then hold the iterations done. One that goes another way, as to print or to
leave the loop, is run as any split call is.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import iterators
from autofuse._capture.program import MISS, Emitter
from autofuse._capture.recurrence import Recurrence
from autofuse._dispatch import interrupts, packing
from autofuse._dispatch.segment import Segment
from autofuse._graph import loops
from autofuse._graph.graph import Ref
from autofuse._graph.loops import Finished
from autofuse._graph.memory import byte_span, may_overlap
from autofuse._graph.slices import Slices, addresses
from autofuse._graph.source import Source, tuple_of

#: Ctrl-C and tuning wait for the end of a chunk, and on a GPU for the one before it too.
CHUNK_SECONDS = 0.15
_BASIC = (int, np.int64, np.int32)


class RolledLoop(Segment):
    """`serve(frames, None, interpreter)` gives the iterations done, whether the loop has to go
    another way next, and the lists that grew. It gives MISS if a guard fails.
    """

    split_seconds = 0.0

    def generate(self, values: Sequence[Any], owner: Any, pins_functions: bool = True) -> None:
        if self.compiled and self.compiled.runner and not self.is_eager:
            graph = self.compiled.graph
            self._recurrence = Recurrence(self.trace, values, graph)
            self._repeat = loops.repeater(graph, self.compiled.runner)
            self._packed = getattr(self.compiled.runner, "packed", ())
            self._values, self._device = values, self.trace.device()
            largest = max(guard.spec.numel for guard in self.trace.tensors)
            guess = self.trace.operators * (5e-6 + largest * 1e-9)
            self._seconds = self.compiled.report._seconds or guess
            #: For a loop that stops by itself: the iterations of this run, and the next chunk's.
            self._so_far, self._expected = 0, 16
            self._busy_until = 0.0
        try:
            super().generate(values, owner, pins_functions)
        finally:
            self._values = ()

    def _named_steps(self) -> list[Ref]:
        if self.is_eager:
            return []
        return [ref for ref, step in self._recurrence.steps.items() if not step.is_effect]

    def _written(self) -> frozenset[int]:
        """With the tensors that take turns with those."""
        loop = self._recurrence.loop
        rings = (loops.upstream(loop, position)[0] for position in self.trace.written)
        return frozenset(itertools.chain(*rings))

    def _emit_run(self, source: Source, emitter: Emitter, inputs: list[str], owner: Any) -> None:
        assert self.compiled is not None
        recurrence, lines, me = self._recurrence, source.lines, source.name(self)
        lines.append(f"inputs = [{', '.join(inputs)}]")
        records = self._emit_look_ahead(source, emitter)
        sliced = (
            f"{position}: {records[self._input(position)]}" for position in recurrence.loop.sliced
        )
        lines.append(f"sliced = {{{', '.join(sliced)}}}")
        lines.append(f"count = {me}.usable(count, inputs, sliced)")
        lines.append(f"if not count: return {source.name(MISS)}")
        lines.append(f"handler = {source.name(interrupts.hold)}()")
        start = len(lines)
        lines.append(f"finished = {me}.run(count, inputs, sliced)")
        if _torch.autocast_dtypes() or _torch.function_mode_count():  # the Graph holds what they do
            switches = _torch.without_function_modes, _torch.without_autocast
            source.indent_from(start, f"with {'(), '.join(map(source.name, switches))}():")
        effects = len(lines)
        grown = self._emit_effects(source, emitter, records)
        source.indent_from(effects, "if done := finished.done:")
        source.indent_from(start, "try:")
        lines.append(f"finally: {source.name(interrupts.release)}(handler)")
        recover = f"{source.name(owner.recover)}({me}, finished.error, inputs, args, None)"
        lines.append(f"if finished.error and not done: {recover}")
        lines.append(f"return done, done < limit, {tuple_of(grown)}")

    def _input(self, position: int) -> Ref:
        return next(ref for ref, own in self._recurrence.positions.items() if own == position)

    def _iterator(self, emitter: Emitter) -> str | None:
        steps = self._recurrence.computed.values()
        return next((emitter.text(step.args[0]) for step in steps if step.op == "upcoming"), None)

    def _moving_key(self, ref: Ref) -> dict[int, Ref] | None:
        """For `table[:, n]` and the like, which needs no view: where its changing integers are."""
        recurrence, step = self._recurrence, self._recurrence.computed.get(ref)
        changing = {*recurrence.computed, *recurrence.carried}
        if not step or step.op != "item" or step.args[0] in changing:
            return None
        key = recurrence.steps[step.args[1]]
        parts = key.args if key.op == "tuple" else step.args[1:]
        moving = {n: part for n, part in enumerate(parts) if type(part) is Ref and part in changing}
        users = (each for each in recurrence.computed.values() if ref in filter(_is_ref, each.args))
        is_simple = (
            type(self._values[step.args[0].index]) is torch.Tensor
            and all(type(self._values[part.index]) in _BASIC for part in moving.values())
            and all(each.op == "type" or each.args[1:] == ("shape",) for each in users)
        )
        return moving if is_simple else None

    def _emit_look_ahead(self, source: Source, emitter: Emitter) -> dict[Ref, str]:
        """Counts the iterations that pass their guards, and lists the values that change."""
        recurrence, lines, text = self._recurrence, source.lines, emitter.text
        wanted = [*map(self._input, recurrence.loop.sliced), *recurrence.used]
        wanted = [ref for ref in wanted if ref in recurrence.computed or ref in recurrence.carried]
        keys = {ref: key for ref in wanted if (key := self._moving_key(ref))}
        listed = [
            *(r for r in wanted if r not in keys),
            *(r for k in keys.values() for r in k.values()),
        ]
        records = {ref: source.assign("[]") for ref in dict.fromkeys(listed)}
        first_keys = {
            ref: source.assign(f"[{text(recurrence.steps[ref].args[1])}][0]") for ref in keys
        }
        if iterator := self._iterator(emitter):
            lines.append(f"ahead = {source.name(iterators.ahead)}({iterator}); next(ahead)")
        lines.append(f"count, limit = 0, {source.name(self)}.limit()")

        start = len(lines)
        lines += [f"{record}.append({text(ref)})" for ref, record in records.items()]
        lines.append("if (count := count + 1) == limit: break")
        if carried := recurrence.carried:
            lines.append(
                f"{tuple_of(map(text, carried))} = {tuple_of(map(text, carried.values()))}"
            )
        skipped = set(keys)
        for ref, step in recurrence.computed.items():
            if ref in skipped or not skipped.isdisjoint(filter(_is_ref, step.args)):
                skipped.add(ref)
            elif step.op == "upcoming":
                lines.append(f"{text(ref)} = next(ahead)")
            else:
                emitter.emit_again(ref, "break")
                if any(guard.ref == ref for guard in self.trace.tensors):
                    guard = _torch.tensor_guard([self._values[ref.index]])
                    lines.append(f"if not {source.name(guard)}({text(ref)}): break")
        source.indent_from(start, "while True:")
        source.indent_from(start, "try:")
        lines.append(
            "except Exception: pass"
        )  # the iterator has ended, or Python will raise it again

        for ref, key in keys.items():
            step = recurrence.steps[ref]
            is_tuple = recurrence.steps[step.args[1]].op == "tuple"
            parts = first_keys[ref] if is_tuple else tuple_of([first_keys[ref]])
            moving = ", ".join(f"{place}: {records[part]}" for place, part in key.items())
            records[ref] = source.assign(
                f"{source.name(Slices)}({text(step.args[0])}, {parts}, {{{moving}}})"
            )
        return records

    def _emit_effects(self, source: Source, emitter: Emitter, records: dict[Ref, str]) -> list[str]:
        """It returns the lists that are appended to."""
        assert self.compiled is not None
        recurrence, lines, graph = self._recurrence, source.lines, self.compiled.graph
        positions, repeated = recurrence.positions, recurrence.repeated

        def restore(refs: Iterable[Ref], iteration: str, inputs: str) -> None:
            for ref in refs:
                value = (
                    f"{records[ref]}[{iteration}]"
                    if ref in records
                    else f"{inputs}[{positions[ref]}]"
                )
                lines.append(f"{emitter.text(ref)} = {value}")

        if repeated:
            numbers = {step.args[1] for step in repeated.values() if step.op == "number"}
            rows = {}
            for ref, step in repeated.items():
                if step.op == "output":
                    stacked = f"finished.stacked[{step.args[0]}]"
                    rows[step.args[0]] = source.assign(
                        f"{source.name(_on_host)}({stacked})" if ref in numbers else stacked
                    )
            header, used = "for iteration in range(done - 1):", recurrence.used_by_repeated()
            if any(ref not in records for ref in used):
                inputs_of_each = source.name(functools.partial(loops.inputs_of_each, graph))
                each = f"{inputs_of_each}(inputs, sliced, finished)"
                header = f"for iteration, given in zip(range(done - 1), {each}):"
            start = len(lines)
            restore(used, "iteration", "given")
            emitter.emit_effects(
                [f"{rows.get(n)}[iteration]" for n in range(len(graph.outputs))], repeated
            )
            source.indent_from(start, header)
        restore(recurrence.used, "done - 1", "finished.inputs")
        emitter.emit_effects(
            [source.assign(f"finished.outputs[{n}]") for n in range(len(graph.outputs))]
        )
        lines.append(f"interpreter.frames = {emitter.text(self.trace.result)}")
        if iterator := self._iterator(emitter):
            lines.append(f"{source.name(_advance)}({iterator}, done)")
        return [
            emitter.text(step.args[0]) for step in repeated.values() if step.args[1:] == ("append",)
        ]

    # The generated function calls these.

    def limit(self) -> int:
        most = min(max(int(CHUNK_SECONDS / self._seconds), 1), loops.MAX_COUNT)
        return most if self._recurrence.loop.condition is None else min(most, self._expected)

    def usable(self, count: int, inputs: Sequence[Any], sliced: dict[int, Any]) -> int:
        """The iterations before the first with a bad index, or a write that overlaps a slice."""
        count = min([count, *map(len, sliced.values())])
        specs, written = self._hazards.specs, self._hazards.written
        count = packing.independent_count(self._packed, written, count, inputs, sliced)
        if not written or specs.keys().isdisjoint(sliced):
            return count
        starts = {
            n: addresses(sliced[n])[:count] if n in sliced else inputs[n].data_ptr() for n in specs
        }
        for a, b in itertools.combinations(specs, 2):
            if (a in sliced or b in sliced) and (a in written or b in written):
                distances: Any = starts[b] - starts[a]
                is_near = (distances > -byte_span(specs[b])) & (distances < byte_span(specs[a]))
                for distance in np.unique(distances[is_near]).tolist() if is_near.any() else ():
                    if may_overlap(specs[a], specs[b], distance):
                        count = min(count, int((distances == distance).argmax()))
        return count

    def run(self, count: int, inputs: Sequence[Any], sliced: dict[int, Any]) -> Finished:
        start = time.monotonic()
        if self._busy_until > start + CHUNK_SECONDS / 2:  # or a GPU's queue would grow without end
            torch.cuda.current_stream(self._device).synchronize()
            self._busy_until = start = time.monotonic()
        finished = self._repeat(count, inputs, sliced)
        done, seconds = finished.done, time.monotonic() - start
        if self._device.type == "cuda" and self._recurrence.loop.condition is None:
            self._busy_until = max(self._busy_until, start) + done * self._seconds
        if seconds > 2 * CHUNK_SECONDS:  # as on subnormal numbers, or on a busy machine
            self._seconds = seconds / count
        self._so_far += done
        if done < count:
            self._so_far, self._expected = 0, 8 * math.ceil((1.1 * self._so_far + 2) / 8)
        elif count == self._expected:
            self._expected *= 2
        for race in self.races:
            race.calls_left -= done - 1
        return finished


def _is_ref(argument: Any) -> bool:
    return type(argument) is Ref


def _on_host(rows: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """In one copy, and not one for each number."""
    return torch.stack(list(rows)).cpu().unbind() if rows[0].is_cuda else rows


def _advance(iterator: Any, count: int) -> None:
    collections.deque(itertools.islice(iterator, count), maxlen=0)
