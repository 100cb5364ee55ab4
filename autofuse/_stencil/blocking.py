"""Temporal blocking: decides how many time steps of a loop one pass through memory computes.

    for n in range(steps):      →      for n in range(steps // 4):
        u = step(u)                        u = step(step(step(step(u))))    # one streamed kernel

`_graph/unrolled.py` unrolls the loop's body, and `planning/streaming.py` plans the kernel. A step
that cannot be unrolled still gains if it is a chain of stencils, as Runge-Kutta's stages are.
"""

from __future__ import annotations

from autofuse._graph.graph import Graph, Ref
from autofuse._graph.memory import byte_span
from autofuse._graph.unrolled import Unrolled, can_unroll, unrolled
from autofuse._stencil.algebra.variants import variants
from autofuse._stencil.expression import postorder
from autofuse._stencil.loops import cpu
from autofuse._stencil.lowering.program import LoweredProgram
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.costs import MACHINES, price
from autofuse._stencil.planning.kernel import Kernel, KernelPlan, NotStreamed
from autofuse._stencil.planning.nest import Nest
from autofuse._stencil.planning.rings import RegisterRings
from autofuse._stencil.planning.schedule import Schedule
from autofuse._stencil.planning.streaming import chain_length, streamed

#: Inputs and results smaller than this in total stay in the cache between steps, so blocking cannot
#: help.
LEAST_BYTES = {"cpu": 8 << 20, "cuda": 32 << 20}
#: The numbers of steps to try.
_DEPTHS = (8, 6, 4, 3, 2)
#: A step whose arithmetic costs more than this many times its traffic has little to gain.
_MOST_ARITHMETIC = 1.25


def plan_streaming(
    graph: Graph, rounding: Rounding, schedule: Schedule
) -> tuple[Unrolled | None, KernelPlan]:
    """Returns the unrolled body and the plan for as many steps as fit, or raises NotStreamed.

    If steps cannot be combined but one step is a chain of stencils, it returns None and the plan
    for that chain.
    """
    specs = [*filter(None, graph.inputs), *map(graph.spec, graph.results)]
    if sum(map(byte_span, specs)) < LEAST_BYTES[schedule.target]:
        raise NotStreamed("its fields fit in the cache")

    def lowered(body: Graph) -> LoweredProgram:
        return next(variants(body, rounding, [schedule]))[0]

    finals = _final_values(program := lowered(graph))
    traffic = sum(map(byte_span, specs)) * MACHINES[schedule.target].memory_byte
    arithmetic_ratio = _arithmetic(program) / traffic
    # Without streaming, each stage of a chain is a pass through memory of its own.
    if arithmetic_ratio > _MOST_ARITHMETIC * (stages := chain_length(program)):
        raise NotStreamed("arithmetic bounds it")
    nest = _nest(plan := streamed(program, schedule))
    if nest.tiles and not _fits(nest, schedule):
        raise NotStreamed("its tiles do not fit")
    if (
        arithmetic_ratio <= _MOST_ARITHMETIC
        and program.runs_natively
        and can_unroll(graph)
        and not _keeps_fields(graph, nest)
    ):
        for steps in (each for each in _DEPTHS if each <= schedule.steps):
            several_steps = unrolled(graph, steps, finals)
            if _copies_fields(several_steps.graph):
                continue
            deep = streamed(lowered(several_steps.graph), schedule)
            if (deep_nest := _nest(deep)).tiles and _fits(deep_nest, schedule):
                return several_steps, deep
    if stages < 2:
        raise NotStreamed("it has one stage, and takes one step at a time")
    return None, plan


def _nest(plan: KernelPlan) -> Nest:
    kernel = next(step for step in plan.steps if isinstance(step, Kernel) and step.is_streamed)
    return Nest(kernel, plan.levels)


def _final_values(program: LoweredProgram) -> dict[int, Ref]:
    """For each input that a step replaces, the Graph's node for the new value, where it has one."""
    count = len(program.graph.inputs) + len(program.graph.nodes)
    fields = {n: program.tensors[ref.index] for n, ref in program.replaced.items()}
    return {n: Ref(field.value) for n, field in fields.items() if field.value < count}


def _arithmetic(program: LoweredProgram) -> float:
    """The cost of computing each element of each field once."""
    return sum(
        field.numel * price(expr)
        for field in program.live_fields()
        for expr in postorder([field.body] if field.body else [])
        if expr.op != "load"
    )


def _fits(nest: Nest, schedule: Schedule) -> bool:
    if schedule.target == "cuda":
        return RegisterRings.of(nest, schedule).fits_hardware(nest, schedule)
    return cpu.has_room_for_tiles(nest, schedule.tile_bytes)


def _keeps_fields(graph: Graph, nest: Nest) -> bool:
    """Whether the loop keeps a whole field from every step, which must then reach memory anyway."""
    assert graph.loop is not None
    kept = [graph.outputs[n] for n in graph.loop.stacked]
    kept += [Ref(n) for n in graph.loop.sliced if n in graph.written_inputs]
    return any(2 * graph.spec(ref).numel > nest.kernel.points for ref in kept)


def _copies_fields(graph: Graph) -> bool:
    """Whether a field is both written in place and carried to another input, which needs a copy."""
    assert graph.loop is not None
    wholes = (
        w for w in graph.writes if graph.spec(w.value).shape == graph.spec(Ref(w.input)).shape
    )
    fields = {write.input for write in wholes if len(write.region) > 1}
    return any(each.input in fields for each in graph.loop.carried)
