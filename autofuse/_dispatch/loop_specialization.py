"""The hot path of a loop: one generated function that runs a chunk of its iterations.

    guards, as for any specialization
    the loop's Python arithmetic and guards, for the iterations to come, until a guard fails
    the Graph, repeated for that many iterations, or until its condition fails
    the effects that every iteration has, then all those of the last one

The user's objects then hold the results of those iterations. An iteration that goes another way,
as to print or to leave the loop, is run as any split call is.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import iterators
from autofuse._capture.codegen import MISS, Emitter
from autofuse._capture.recurrence import Recurrence
from autofuse._dispatch.loops import interrupts, packing
from autofuse._dispatch.loops.chunks import ChunkRunner, estimated_seconds
from autofuse._dispatch.specialization import Specialization, SpecializationOwner
from autofuse._graph import loops
from autofuse._graph.graph import Ref
from autofuse._graph.loops import LoopResult
from autofuse._graph.memory import byte_span, may_overlap
from autofuse._graph.slices import Slices, addresses
from autofuse._graph.source import Source, tuple_of

#: With gradients, this many iterations can be one node of autograd's graph.
_LONGEST_SCAN = 1 << 16
_BASIC = (int, np.int64, np.int32)


class ChunkResult(NamedTuple):
    iterations: int
    #: Whether the loop's next iteration goes another way, as to print or to end.
    has_stopped: bool
    #: The lists that the iterations appended to.
    grown: tuple[Any, ...]
    #: The iterations that Python must run next, before the loop can be served again.
    in_python: int


class LoopSpecialization(Specialization):
    """`serve(frames, None, interpreter)` returns a ChunkResult, or MISS if a guard fails."""

    split_seconds = 0.0

    def generate(
        self, values: Sequence[Any], owner: SpecializationOwner, pins_functions: bool = True
    ) -> None:
        if self.compiled and self.compiled.runner and not self.is_eager:
            graph = self.compiled.graph
            self._recurrence = Recurrence(self.trace, values, graph)
            runner: Any = self.compiled.runner
            is_sharded = any(_torch.is_dtensor(values[ref.index]) for ref in self.trace.inputs)
            #: The runner, if it is a ScannedLoop, and if it is a ShardedLoop.
            self._scanned: Any = runner if self.is_scan else None
            self._sharded: Any = runner if is_sharded else None
            self._packed, self._values = self.compiled.packed_inputs, values
            largest = max(guard.spec.numel for guard in self.trace.tensors)
            seconds = self._sharded.seconds if self._sharded else self.compiled.report._seconds
            seconds = seconds or estimated_seconds(self.trace.operators, largest)
            self._chunks = ChunkRunner(graph, runner, seconds, self.trace.device())
            #: For a loop that stops by itself: the iterations of this run, and the next chunk's.
            self._so_far, self._expected = 0, 16
        try:
            super().generate(values, owner, pins_functions)
        finally:
            self._values = ()

    def _named_steps(self) -> list[Ref]:
        if self.is_eager:
            return []
        return [ref for ref, step in self._recurrence.steps.items() if not step.is_effect]

    def _written(self) -> frozenset[int]:
        """The written inputs, and those that swap places with them."""
        loop = self._recurrence.loop
        rings = (loops.upstream(loop, position)[0] for position in self.trace.written)
        return frozenset(itertools.chain(*rings))

    def _emit_run(
        self, source: Source, emitter: Emitter, inputs: list[str], owner: SpecializationOwner
    ) -> None:
        assert self.compiled is not None
        recurrence, lines, me = self._recurrence, source.lines, source.name(self)
        result = source.name(ChunkResult)
        lines.append(f"inputs = [{', '.join(inputs)}]")
        records = self._emit_look_ahead(source, emitter)
        sliced = (
            f"{position}: {records[self._input(position)]}" for position in recurrence.loop.sliced
        )
        lines.append(f"sliced = {{{', '.join(sliced)}}}")
        lines.append(f"count = {me}.usable(count, inputs, sliced)")
        if self._sharded:
            lines.append(f"agreed = count and {source.name(self._sharded.agreed_count)}(count)")
            # Another rank's shorter chunk does not mean that this rank's loop has stopped.
            lines.append("if agreed < count: count = limit = agreed")
        lines.append(f"if not count: return {source.name(MISS)}")
        lines.append("tail = 0")
        # With gradients, Python runs the first `head` and the last `tail` iterations.
        if self._scanned and (head := self._scanned.head):
            lines.append(f"if interpreter.warmed_up is not {me}:")
            lines.append(f"    interpreter.warmed_up = {me} if count > {head} else None")
            lines.append(f"    return {result}(0, count <= {head}, (), min(count, {head}))")
            lines.append("interpreter.warmed_up = None")
        if self._scanned and any(self._scanned.tails):
            lines.append(f"count -= (tail := {me}.tail(count, {self._iterator(emitter)}))")
            lines.append(f"if not count: return {result}(0, True, (), tail)")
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
        if self._scanned:
            lines.append(
                f"if done < count: tail = {self._scanned.tails[False]} * (not finished.error)"
            )
        lines.append(f"return {result}(done, done + tail < limit, {tuple_of(grown)}, tail)")

    def _input(self, position: int) -> Ref:
        return next(ref for ref, own in self._recurrence.positions.items() if own == position)

    def _iterator(self, emitter: Emitter) -> str | None:
        steps = self._recurrence.computed.values()
        return next((emitter.text(step.args[0]) for step in steps if step.op == "upcoming"), None)

    def _moving_key(self, ref: Ref) -> dict[int, Ref] | None:
        """If the step is such as `table[:, n]`: the integers of its key that change, by position.

        The rows of such a table are found by address, without making a view for each iteration.
        """
        recurrence, step = self._recurrence, self._recurrence.computed.get(ref)
        changing = {*recurrence.computed, *recurrence.carried}
        if not step or step.op != "item" or step.args[0] in changing:
            return None
        key = recurrence.steps[step.args[1]]
        parts = key.args if key.op == "tuple" else step.args[1:]
        moving = {n: part for n, part in enumerate(parts) if type(part) is Ref and part in changing}
        users = (each for each in recurrence.computed.values() if ref in filter(_is_ref, each.args))
        is_simple = (
            type(self._values[step.args[0].index]) in (torch.Tensor, torch.nn.Parameter)
            and all(type(self._values[part.index]) in _BASIC for part in moving.values())
            and all(each.op == "type" or each.args[1:] == ("shape",) for each in users)
        )
        return moving if is_simple else None

    def _emit_look_ahead(self, source: Source, emitter: Emitter) -> dict[Ref, str]:
        """Code that counts the coming iterations whose guards hold, and lists what changes.

        Returns, for each step whose value changes, the variable that holds that list.
        """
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
        # Either the iterator has ended, or Python will raise the error again in that iteration.
        lines.append("except Exception: pass")

        for ref, key in keys.items():
            step = recurrence.steps[ref]
            is_tuple = recurrence.steps[step.args[1]].op == "tuple"
            parts = first_keys[ref] if is_tuple else tuple_of([first_keys[ref]])
            moving = ", ".join(f"{place}: {records[part]}" for place, part in key.items())
            records[ref] = source.assign(
                f"{source.name(Slices)}({text(step.args[0])}, {parts}, {{{moving}}})"
            )
        return records

    def _is_traced(self, ref: Ref) -> bool:
        """Whether the effect gives an output, or a view of what changes between iterations."""
        recurrence = self._recurrence
        while (step := recurrence.made(ref)) and step.op == "view":
            ref = recurrence.plain(step.args[0])
        return step.op == "output" if step else ref in recurrence.following

    def _emit_effects(self, source: Source, emitter: Emitter, records: dict[Ref, str]) -> list[str]:
        """Code for the effects of the iterations done. Returns the lists that are appended to."""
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

        # For each tensor that is kept from every iteration, its key in `finished.stacked`.
        keys = {ref: step.args[0] for ref, step in repeated.items() if step.op == "output"}
        if self._scanned:
            keys = self._scanned.rows
            lines.append("interpreter.rows += finished.stacked.values()")
            repeated = {r: s for r, s in repeated.items() if r in keys or not self._is_traced(r)}
        numbers = {step.args[1] for step in repeated.values() if step.op == "number"}
        rows = {
            ref: source.assign(
                f"{source.name(_on_host) * (ref in numbers)}(finished.stacked[{key}])"
            )
            for ref, key in keys.items()
        }
        if repeated:
            header = "for iteration in range(done - 1):"
            used = [
                ref for ref in recurrence.used_by_repeated() if ref in records or not self._scanned
            ]
            if any(ref not in records for ref in used):
                inputs_of_each = source.name(functools.partial(loops.inputs_of_each, graph))
                each = f"{inputs_of_each}(inputs, sliced, finished)"
                header = f"for iteration, given in zip(range(done - 1), {each}):"
            start = len(lines)
            restore(used, "iteration", "given")
            lines += [
                f"{emitter.text(r)} = {rows[r]}[iteration]" for r in rows if r not in repeated
            ]
            emitter.emit_effects([], repeated, {r: f"{row}[iteration]" for r, row in rows.items()})
            source.indent_from(start, header)
        restore(recurrence.used, "done - 1", "finished.inputs")
        outputs = [source.assign(f"finished.outputs[{n}]") for n in range(len(graph.outputs))]
        views = (r for r in rows if r in repeated and repeated[r].op == "view")
        emitter.emit_effects(outputs, None, {ref: f"{rows[ref]}[done - 1]" for ref in views})
        lines.append(f"interpreter.frames = {emitter.text(self.trace.result)}")
        if iterator := self._iterator(emitter):
            lines.append(f"{source.name(_advance)}({iterator}, done)")
        return [
            emitter.text(step.args[0]) for step in repeated.values() if step.args[1:] == ("append",)
        ]

    # The generated function calls these.

    def limit(self) -> int:
        """The most iterations of the next chunk."""
        most = _LONGEST_SCAN if self._scanned else self._chunks.longest()
        return most if self._recurrence.loop.condition is None else min(most, self._expected)

    def usable(self, count: int, inputs: Sequence[Any], sliced: dict[int, Any]) -> int:
        """The iterations before the first with a bad index, or a write that overlaps a slice."""
        count = min([count, *map(len, sliced.values())])
        specs, written = self._overlap.specs, self._overlap.written
        count = packing.independent_count(self._packed, written, count, inputs, sliced)
        if not written or specs.keys().isdisjoint(sliced):
            return count
        starts = {
            n: addresses(sliced[n])[:count]
            if n in sliced
            else _torch.memory_of(inputs[n]).data_ptr()
            for n in specs
        }
        for a, b in itertools.combinations(specs, 2):
            if (a in sliced or b in sliced) and (a in written or b in written):
                distances: Any = starts[b] - starts[a]
                is_near = (distances > -byte_span(specs[b])) & (distances < byte_span(specs[a]))
                for distance in np.unique(distances[is_near]).tolist() if is_near.any() else ():
                    if may_overlap(specs[a], specs[b], distance):
                        count = min(count, int((distances == distance).argmax()))
        return count

    def tail(self, count: int, iterator: Any) -> int:
        """The iterations that Python runs after a chunk with gradients."""
        has_ended = iterator is not None and iterators.remaining(iterator, count + 1) == count
        return min(self._scanned.tails[has_ended], count)

    def run(self, count: int, inputs: Sequence[Any], sliced: dict[int, Any]) -> LoopResult:
        if self._scanned:
            finished = self._scanned.repeat(count, inputs, sliced, self._scanned.tails[False])
        else:
            finished = self._chunks.run(count, inputs, sliced, self.trace.has_condition)
            for race in self.races:
                race.calls_left -= finished.done - 1
        done = finished.done
        self._so_far += done
        if done < count:
            self._so_far, self._expected = 0, 8 * math.ceil((1.1 * self._so_far + 2) / 8)
        elif self._expected // 2 < count <= self._expected:
            self._expected *= 2
        return finished


def _is_ref(argument: Any) -> bool:
    return type(argument) is Ref


def _on_host(rows: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The rows on the CPU, in one copy."""
    return torch.stack(list(rows)).cpu().unbind() if rows[0].is_cuda else rows


def _advance(iterator: Any, count: int) -> None:
    collections.deque(itertools.islice(iterator, count), maxlen=0)
