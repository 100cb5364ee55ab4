"""Runs a loop's kernels without Python, from a table with a row of arguments for each iteration.

A row holds these 8-byte values for each launch:

    the number of threads on a CPU, or the order of the blocks on a GPU
    the kernel's pointers, and then its scalars
    the address of the loop's condition, or null. If that is false, the kernel does nothing.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._graph.graph import Graph
from autofuse._graph.history_memory import new_block
from autofuse._graph.loops import MAX_COUNT, LoopResult, Sliced, origin, upstream, viewed
from autofuse._graph.memory import byte_span
from autofuse._graph.slices import Slices, addresses
from autofuse._stencil.runtime import cpu, cuda_graphs
from autofuse._stencil.runtime.rotation import ArgumentSource, rotation

#: If a stacked output is no larger than this, all of its iterations share one allocation.
_SMALL_BYTES = 64 << 10
_THREADS, _NULL, _ONE = (ArgumentSource("number", key) for key in ("threads", 0, 1))


class NativeLoop:
    """A Runner, whose call runs one iteration and whose `repeat` runs many."""

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        payload: bytes,
        plan: dict[str, Any],
        tables: dict[str, torch.Tensor],
    ) -> None:
        assert graph.loop is not None
        self._graph, self._loop, self._device, self._tables = graph, graph.loop, device, tables
        self._outputs, self._replaced = plan["outputs"], plan["replaced"]
        launches = [action[1:] for action in plan["actions"] if action[0] == "launch"]
        may_fail = any(settings.get("may_fail") for _, settings, _, _ in launches)
        may_stop = may_fail or self._loop.condition is not None
        self._rotation, self._cycle = rotation(graph, plan, may_stop)
        #: The iterations that a check must run: each arrangement of the buffers twice, and one
        #: more.
        self.depth = 2 * len(self._rotation) - self._cycle + 1
        n, period = np.arange(MAX_COUNT), len(self._rotation) - self._cycle
        #: For each iteration, the position in `_rotation` of its arrangement of the buffers.
        self._template_of = np.minimum(n, self._cycle + (n - self._cycle) % period)
        self._specs = {
            name: (tuple(shape), tuple(stride), getattr(torch, dtype))
            for _, name, shape, stride, dtype in (a for a in plan["actions"] if a[0] == "allocate")
        }
        # Inputs whose buffers the kernels reuse. They are cloned first, to protect the user's
        # tensors.
        self._copied = {n for each in plan["overwritten"] for n in upstream(self._loop, each)[0]}
        self._by_value = {value for *_, scalars in launches for value in scalars}
        self._build_row_templates(launches)
        starts = np.cumsum([0, *(len(b) + len(s) + 2 for _, _, b, s in launches)]).tolist()
        kernels = [(f"kernel{function}", settings) for function, settings, _, _ in launches]
        self._launch: Callable[[np.ndarray], int] = (
            cuda_graphs.CudaLoopLauncher(payload, device, kernels, starts)
            if device.type == "cuda"
            else cpu.CpuLoopLauncher(payload, kernels, starts)
        )

    def _build_row_templates(self, launches: Sequence[Any]) -> None:
        """Precomputes a template row for each arrangement of the buffers.

        A *fixed* argument has one value for a whole call of `repeat`, such as a buffer's address. A
        *varying* one differs in every iteration: a sliced input, a stacked output or a condition.
        """
        condition = None if self._loop.condition is None else self._outputs[self._loop.condition]
        rows = []
        for iteration, places in enumerate(self._rotation):
            row, age = [], 1
            for number, (_, _, buffers, scalars) in enumerate(launches, iteration * len(launches)):
                row.append((_NULL, _ONE)[number % 2] if self._device.type == "cuda" else _THREADS)
                row += [places.get(name) or ArgumentSource("table", name) for name in buffers]
                row += [places[f"x{value}"] for value in scalars]
                row.append(ArgumentSource("flag", None, age) if condition else _NULL)
                age = 0 if condition in buffers else age
            rows.append(row)
        varying = ("sliced", "stacked", "flag")
        sources = [
            [_NULL if p.kind in varying else ArgumentSource(*p[:2]) for p in row] for row in rows
        ]
        self._fixed = list(dict.fromkeys(place for row in sources for place in row))
        self._fixed_indices = np.array([list(map(self._fixed.index, row)) for row in sources])
        self._offsets = np.array([[place.offset for place in row] for row in rows])
        self._varying = [
            (slot, place) for slot, place in enumerate(rows[-1]) if place.kind in varying
        ]

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        finished = self.repeat(1, inputs, {}, stops=False)
        if finished.error:
            raise finished.error
        return finished.outputs

    def repeat(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool = True
    ) -> LoopResult:
        """Runs up to `count` iterations, as `_graph.loops.Repeat` describes."""
        if self._device.type == "cuda" and _torch.current_device_getter()() != self._device.index:
            with torch.cuda.device(self._device):
                return self.repeat(count, inputs, sliced, stops)
        try:
            memory = _LoopMemory(self, count, inputs, sliced)
        except Exception as error:  # out of memory
            return LoopResult(0, error=error)
        templates = np.array(memory.fixed)[self._fixed_indices] + self._offsets
        table = templates[self._template_of[:count]]
        for slot, (kind, key, age, offset) in self._varying:
            if age < count and (stops or kind != "flag"):
                table[age:, slot] = memory.columns[kind, key][: count - age] + offset
        done = launched = self._launch(table)
        if stops and self._loop.condition is not None:
            flags = memory.flags[:launched].cpu().numpy() if launched else ()
            done = launched if np.all(flags) else int(np.argmin(flags))
        finished = memory.finish(done) if done else LoopResult(0)
        if done == launched < count:
            return finished._replace(error=IndexError("an index is out of range"))
        return finished


class _LoopMemory:
    """Allocates the buffers for one call of `repeat`, and collects its results."""

    def __init__(
        self, owner: NativeLoop, count: int, inputs: Sequence[Any], sliced: Sliced
    ) -> None:
        self._owner, self._inputs, self._sliced = owner, inputs, sliced
        self._allocate = _torch.current_allocator(owner._device)
        #: The tensor of each buffer and of each cloned input, by the key of its ArgumentSource.
        self._tensors: dict[Any, torch.Tensor] = {n: inputs[n].clone() for n in owner._copied}
        self.fixed = list(map(self._value, owner._fixed))
        #: For each varying argument, its value in every iteration.
        self.columns: dict[tuple[str, Any], np.ndarray] = {}
        self._rows: dict[int, Any] = {}
        for position in owner._loop.sliced:
            values = sliced.get(position) or [inputs[position]] * count
            is_number = owner._graph.inputs[position] is None
            column = np.array(values, np.float64).view(np.int64) if is_number else addresses(values)
            self.columns["sliced", position] = column
        for position in owner._loop.stacked:
            self.columns["stacked", position] = self._stack(position, count)
        if (condition := owner._loop.condition) is not None:
            self.flags = torch.zeros(count, dtype=torch.bool, device=owner._device)
            column = self.flags.data_ptr() + np.arange(count)
            self.columns["flag", None] = self.columns["stacked", condition] = column

    def _value(self, place: ArgumentSource) -> int:
        kind, key = place[:2]
        if kind == "number":
            return cpu.thread_count() if key == "threads" else key
        if kind == "table":
            return self._owner._tables[key].data_ptr()
        if kind == "buffer":
            self._tensors[key] = self._allocate(*self._owner._specs[key[0]])
        elif key in self._owner._by_value:
            return struct.unpack("q", struct.pack("d", self._inputs[key]))[0]
        return self._in_memory(key).data_ptr()

    def _in_memory(self, key: Any) -> torch.Tensor:
        return self._tensors[key] if key in self._tensors else self._inputs[key]

    def _stack(self, position: int, count: int) -> np.ndarray:
        """Allocates a stacked output for every iteration, and returns the addresses."""
        graph = self._owner._graph
        spec = graph.spec(graph.outputs[position])
        if byte_span(spec) > _SMALL_BYTES and position not in self._owner._loop.history:
            rows = [self._allocate(spec.shape, spec.stride, spec.dtype) for _ in range(count)]
            self._rows[position] = rows
            return addresses(rows)
        if position in self._owner._loop.history:
            block = new_block(count, spec, self._owner._device)
        else:
            block = self._allocate((count, *spec.shape), (spec.span, *spec.stride), spec.dtype)
        self._rows[position] = block
        return block.data_ptr() + byte_span(spec) * np.arange(count)

    def finish(self, count: int) -> LoopResult:
        """Collects the results after `count` iterations, and copies replaced inputs back."""
        owner, loop = self._owner, self._owner._loop
        self._rows = {
            n: Slices.of_rows(rows, np.arange(count)) if n in loop.history else _first(rows, count)
            for n, rows in self._rows.items()
        }
        inputs = [
            self._input(position, count - 1) if position in loop.kept_inputs else None
            for position in range(len(self._inputs))
        ]
        outputs = [self._output(position, count - 1) for position in range(len(owner._outputs))]
        written = {
            int(position): self._named(name, count - 1)
            for position, name in owner._replaced.items()
        }
        for position, values in written.items():
            if values is not self._inputs[position]:
                self._inputs[position].detach().copy_(values)
        if owner._graph.writes:
            changed = {n for first in owner._graph.written_inputs for n in upstream(loop, first)[0]}
            lists = (
                rows for n, rows in self._sliced.items() if n in changed and type(rows) is list
            )
            others = [row for rows in lists for row in rows[1:count]]
            _torch.version_bumper()([*(self._inputs[n] for n in changed), *others])
        return LoopResult(count, inputs, outputs, self._rows)

    def _named(self, name: str, iteration: int) -> torch.Tensor:
        owner = self._owner
        return self._in_memory(owner._rotation[owner._template_of[iteration]][name].key)

    def _output(self, position: int, iteration: int) -> torch.Tensor:
        if position in self._rows:
            return self._rows[position][iteration]
        if position == self._owner._loop.condition:
            return self.flags[iteration]
        return self._named(self._owner._outputs[position], iteration)

    def _input(self, position: int, iteration: int) -> Any:
        """An iteration's input as in eager: the user's tensor, an earlier output, or a view."""
        position, is_output, iteration, views = origin(self._owner._loop, position, iteration)
        if is_output:
            return viewed(self._output(position, iteration), views)
        rows = self._sliced.get(position)
        return viewed(rows[iteration] if rows else self._inputs[position], views)


def _first(rows: Any, count: int) -> Sequence[torch.Tensor]:
    """The first `count` rows. Rows of one allocation each get a version counter of their own."""
    if isinstance(rows, list):
        return rows[:count]
    if rows.ndim == 2 and rows.stride() == (rows.shape[1], 1) and rows.numel():
        return rows.flatten()[: count * rows.shape[1]].unsafe_split(rows.shape[1])
    return [row.data for row in rows[:count].unbind()]
