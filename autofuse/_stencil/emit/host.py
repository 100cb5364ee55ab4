"""Builds the host plan: the list of what the host does in one call.

    u.roll(1).lgamma() * 2      →      allocate b2;  launch kernel0(x0, b2)
                                       call x2 = lgamma(b2);  free b2
                                       allocate b3;  launch kernel1(x2, b3);  free x2

The plan is plain JSON, and is stored in caches, so its keys must not change. `runtime/runner.py`
turns it into Python, and has a method for each action.

    tables          the variable of each constant table, with its Graph value
    actions         "allocate", "launch", "call", "free" and "write", each with its arguments
    outputs         the variable of each output
    runs_natively   whether `runtime/loop.py` runs it as a loop without Python
    replaced        the inputs that such a loop gives a whole new value, with its variable
    overwritten     the inputs whose buffers it reuses, although the Graph does not write them
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from autofuse._stencil.emit.symbols import KernelCode
from autofuse._stencil.expression import Field
from autofuse._stencil.lowering.program import AtenCall, LoweredProgram
from autofuse._stencil.planning.layout import Layouts


class Launch(NamedTuple):
    code: KernelCode
    #: The n of the compiled function `kernel<n>`. Launches with equal text share a function.
    function: int


HostStep = Launch | AtenCall


def host_plan(
    program: LoweredProgram, steps: Sequence[HostStep], layouts: Layouts
) -> dict[str, Any]:
    return _HostPlanner(program, steps, layouts).plan()


class _HostPlanner:
    """Graph value n is the variable `x<n>`, or `t<n>` if it is a table. Buffers are `b<n>`."""

    def __init__(
        self, program: LoweredProgram, steps: Sequence[HostStep], layouts: Layouts
    ) -> None:
        self._program, self._steps, self._layouts = program, steps, layouts
        self._called = {step.value for step in steps if isinstance(step, AtenCall)}
        self._names = {field: f"x{value}" for value, field in program.sources.items()}
        #: The allocations that precede each step.
        self._before: dict[int, list[list[Any]]] = defaultdict(list)
        self._tables: dict[str, int] = {}
        #: The last step that reads or writes each field.
        self._last: dict[Field, int] = {}
        #: The first step that changes an input. Nothing may fail after it, so allocations precede
        #: it.
        self._first_write = len(steps)
        for position, step in enumerate(steps):
            if isinstance(step, Launch):
                self._last.update(dict.fromkeys(step.code.buffers, position))
                if any(field.body is None for field in step.code.written):
                    self._first_write = min(self._first_write, position)

    def plan(self) -> dict[str, Any]:
        graph = self._program.graph
        self._allocate()
        described = [self._describe(step) for step in self._steps]
        outputs = [self._variable(ref.index) for ref in graph.outputs]
        replaced = {n: self._variable(ref.index) for n, ref in self._program.replaced.items()}
        copies = [
            [n, self._variable(graph.writes[n].value.index)] for n in self._program.aten_writes
        ]

        last_use = {name: n for n, (_, names) in enumerate(described) for name in names}
        kept = {*outputs, *(name for _, name in copies), *self._tables}
        kept.update(f"x{value}" for value in range(len(graph.inputs)))
        freed_after = defaultdict(list)
        for name, position in last_use.items():
            if name not in kept:
                freed_after[position].append(name)
        actions = []
        for position, (action, _) in enumerate(described):
            actions += [*self._before[position], action]
            actions += [["free", freed_after[position]]] if freed_after[position] else []
        actions += self._before[len(described)]
        actions += [["write", *copy] for copy in copies]
        plan = {"tables": self._tables, "actions": actions, "outputs": outputs}
        launches = (step.code for step in self._steps if isinstance(step, Launch))
        changed = {field.value for code in launches for field in code.written if field.body is None}
        return plan | {
            "runs_natively": self._program.runs_natively,
            "replaced": replaced,
            "overwritten": sorted(changed - {write.input for write in self._program.writes}),
        }

    def _variable(self, value: int) -> str:
        field = None if value in self._called else self._program.tensors.get(value)
        return f"x{value}" if field is None else self._names[self._layouts[field].owner]

    def _allocate(self) -> None:
        """Gives each stored field a buffer, reusing one that the step before has finished with."""
        program = self._program
        operands = {f for step in self._steps if isinstance(step, AtenCall) for f in step.operands}
        # Never reuse an output, or an ATen call's operand, of which ATen may return a view.
        exposed = set(program.tensors.values()) - program.written | operands
        for field in dict.fromkeys(program.tensors.values()):
            if not field.numel:
                self._new_buffer(field, 0)
        free: dict[tuple[Any, ...], list[tuple[int, str]]] = defaultdict(list)
        for position, step in enumerate(self._steps):
            if isinstance(step, AtenCall):
                continue
            stored = [
                field for field in step.code.buffers if field.body and field in step.code.written
            ]
            for field in (field for field in stored if field not in self._names):
                reusable = free[self._spec(field)]
                # Keeping a free buffer for longer could raise the peak memory.
                is_recent = reusable and reusable[-1][0] >= min(position, self._first_write) - 1
                if is_recent and not (program.runs_natively and field in exposed):
                    self._names[field] = reusable.pop()[1]
                else:
                    self._new_buffer(field, min(position, self._first_write))
            for field in step.code.buffers:
                if field.body and self._last[field] == position and field not in exposed:
                    free[self._spec(field)].append((position, self._names[field]))

    def _spec(self, field: Field) -> tuple[Any, ...]:
        dtype = str(field.dtype).removeprefix("torch.")
        if field.is_reduction:
            return (self._layouts.partial_counts[field],), (1,), dtype
        return field.shape, self._layouts[field].stride, dtype

    def _new_buffer(self, field: Field, position: int) -> None:
        name = self._names[field] = f"b{len(self._names)}"
        self._before[position].append(["allocate", name, *self._spec(field)])

    def _describe(self, step: HostStep) -> tuple[list[Any], list[str]]:
        """The action, and the variables that it uses."""
        if isinstance(step, AtenCall):
            operands = {str(ref.index): self._variable(ref.index) for ref in step.node.refs()}
            stride = step.result.stride if step.result in self._last and step.result else None
            return ["call", step.value, operands, stride], [*operands.values(), f"x{step.value}"]
        code, function = step
        for field in code.buffers:
            if field not in self._names:
                self._names[field] = f"t{field.value}"
                self._tables[f"t{field.value}"] = field.value
        buffers = [self._names[field] for field in code.buffers]
        action = ["launch", function, code.launch, buffers, code.scalars]
        return action, [*buffers, *(f"x{value}" for value in code.scalars)]
