"""Prints the result of each pass, for debugging. docs/stencil.md shows how to call `stages`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from autofuse._graph.graph import Graph
from autofuse._stencil import compiler
from autofuse._stencil.emit.body import indented
from autofuse._stencil.expression import Expr, Field
from autofuse._stencil.index import UNBOUNDED, Index
from autofuse._stencil.loops import ir
from autofuse._stencil.lowering.program import AtenCall, LoweredProgram, lower
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.costs import operation_count
from autofuse._stencil.planning.kernel import KernelPlan
from autofuse._stencil.planning.schedule import SCHEDULES, Schedule


def stages(graph: Graph, schedule: Schedule | None = None) -> str:
    """The result of every pass, under its name. Loop passes are shown for each kernel."""
    lines: list[str] = []

    def show(name: str, result: Any) -> None:
        printers: dict[type, Any] = {LoweredProgram: _program, KernelPlan: _plan}
        text = printers.get(type(result), lambda kernel: _statements(kernel.body))
        lines.extend([f"== {name}", *text(result), ""])

    schedule = schedule or SCHEDULES[graph.device][0]
    if schedule.steps:
        translation = compiler.translate_streamed(graph, Rounding.EAGER, schedule, show)
    else:
        program = lower(compiler.rewrite_graph(graph, Rounding.EAGER), Rounding.EAGER)
        translation = compiler.translate(program, schedule, show)
    return "\n".join([*lines, "== emit", *translation.kernels])


def _program(program: LoweredProgram) -> list[str]:
    return [
        _call(item)
        if isinstance(item, AtenCall)
        else f"{_name(item)}{list(item.shape)} = {_expression(item.body)}"
        for item in program.items
    ]


def _call(call: AtenCall) -> str:
    return f"x{call.value} = {call.node.op}, left to ATen: {call.reason}"


def _plan(plan: KernelPlan) -> list[str]:
    lines = []
    for step in plan.steps:
        if isinstance(step, AtenCall):
            lines.append(_call(step))
        else:
            stored = ", ".join(dict.fromkeys(_name(store.field) for store in step.stores))
            tiled = "".join(f", tiles {_name(field)}" for field in step.tiled)
            exported = dict.fromkeys(_name(store.field) for store in step.exports)
            tiled += "".join(f", exports {name}" for name in exported)
            lines.append(f"kernel over {list(step.extents)}: stores {stored}{tiled}")
    return lines


def _statements(body: Sequence[ir.Statement]) -> list[str]:
    lines = []
    for each in body:
        lines.append(_heading(each))
        lines += indented(_statements(getattr(each, "body", ())))
        if otherwise := getattr(each, "otherwise", ()):
            lines += ["else:", *indented(_statements(otherwise))]
    return lines


def _heading(statement: ir.Statement) -> str:
    match statement:
        case ir.Points(phase, box, group):
            return f"points of phase {phase} in {list(box)}, {group.points} at a time"
        case ir.Compute(assignments, domain):
            targets = ", ".join(_expression(each.target) for each in assignments)
            count = operation_count(each.value for each in assignments)
            return f"compute {targets} in {count} operations, within {domain.box}"
        case ir.Let(name, Field() as field):
            return f"{name} = total of {_name(field)}"
        case ir.Let(name, value):
            return f"{name} = {value}"
        case ir.For(counter, first, last, _, step, kind, skips):
            left_out = "".join(f", but for {span}" for span, _ in skips)
            return f"for {counter} from {first} to {last} by {step}, {kind}{left_out}:"
        case ir.If(conditions, by_warp=by_warp):
            return f"if {'the whole warp has ' * by_warp}{' and '.join(conditions) or 'true'}:"
        case ir.IfAligned():
            return "if aligned:"
        case ir.VectorLoop(compute):
            return f"vector loop: {_heading(compute)}"
        case ir.EdgeVectors(compute, lanes, starts):
            return f"vectors of {lanes} at {list(starts)}: {_heading(compute)}"
        case ir.AccumulatorStep(stage, field):
            return f"{stage.replace('_', ' ')}: accumulator of {_name(field)}"
    return type(statement).__name__.lower()


def _name(field: Field) -> str:
    return f"x{field.value}" + (f"_{field.helper}" if field.helper else "")


def _expression(expr: Expr | None) -> str:
    assert expr is not None
    args, detail = list(map(_expression, expr.args)), expr.detail
    match expr.op:
        case "constant":
            return repr(detail)
        case "scalar":
            return f"x{detail}"
        case "index":
            return _index(detail)
        case "load":
            return f"{_name(detail[0])}[{_joined(map(_index, detail[1]))}]"
        case "tile":
            return f"tile of {_name(detail[0].field)}[{_joined(map(_index, detail[1]))}]"
        case "branch":
            lowest, highest = (bound if abs(bound) < UNBOUNDED // 2 else "" for bound in detail[1:])
            return f"({args[0]} if {_index(detail.subject)} in {lowest}..{highest} else {args[1]})"
        case "gather" | "total" | "accumulator":
            args.insert(0, _name(detail))
        case "scatter":
            args.insert(0, _name(detail[0]))
        case "reduce":
            args.insert(0, detail)
    return f"{expr.op}({_joined(args)})"


def _index(index: Index) -> str:
    parts = []
    for (kind, operand, parameters, _), weight in index.terms:
        call = f"{kind}({_joined([_index(operand), *map(str, parameters)])})"
        parts.append(
            f"{weight}*" * (weight != 1) + (f"i{parameters[0]}" if kind == "axis" else call)
        )
    parts += [str(index.offset)] * bool(index.offset or not parts)
    return " + ".join(parts).replace("+ -", "- ")


def _joined(texts: Iterable[str]) -> str:
    return ", ".join(texts)
