"""Lists the inputs whose buffers a loop body might overwrite, so that its state takes less cache.

    u, old = 2 * u - old + f(u), u      →      the new u may be stored in the buffer of old

Each candidate is a field and a Write of that field over a whole input. `writes.py` accepts a
candidate only if no point still needs the old values.
"""

from __future__ import annotations

from collections.abc import Iterator

from autofuse._graph.graph import Graph, Ref, Write
from autofuse._graph.loops import upstream
from autofuse._graph.memory import byte_span
from autofuse._stencil.expression import Field
from autofuse._stencil.lowering.program import LoweredProgram
from autofuse._stencil.lowering.write_merging import whole_region
from autofuse._stencil.planning.costs import MACHINES


def is_worth_overwriting(program: LoweredProgram, target: str) -> bool:
    """Whether two copies of the loop's state overflow the cache.

    If they fit, a kernel with separate input and output buffers is faster.
    """
    graph = program.graph
    if not program.runs_natively:
        return False
    assert graph.loop is not None
    state = [*(each.input for each in graph.loop.carried), *program.replaced]
    return 2 * sum(byte_span(graph.spec(Ref(n))) for n in state) > MACHINES[target].cache_bytes


def possible_overwrites(program: LoweredProgram) -> Iterator[tuple[Field, Write]]:
    """Pairs each result that is carried to the next iteration with each input it might replace."""
    graph, loop = program.graph, program.graph.loop
    assert loop is not None

    def onto(position: int, value: Ref) -> tuple[Field, Write]:
        region = whole_region(graph.spec(Ref(position)).shape)
        return program.tensors[value.index], Write(position, region, value)

    for position, value in program.replaced.items():
        yield onto(position, value)
    sources = [each.source for each in loop.carried if each.is_output]
    for position in (
        each.input for each in loop.carried if _is_dead_after_iteration(graph, each.input)
    ):
        # Try the input's own next value first, which probably reads it without a shift.
        for output in dict.fromkeys([upstream(loop, position)[1], *sources]):
            if output is not None and _is_reusable_output(graph, output):
                spec = graph.spec(graph.outputs[output])
                if spec == graph.inputs[position] and spec.numel > 1:
                    yield onto(position, graph.outputs[output])


def scatters_in_place(program: LoweredProgram) -> Iterator[tuple[Field, Write]]:
    """Pairs each copy that a scatter updates with its input, if that could be updated instead."""
    graph = program.graph
    for field in program.items if program.runs_natively else ():
        if not (isinstance(field, Field) and field.body and field.body.op == "copy"):
            continue
        if (copied := field.body.args[0]).op != "load":
            continue
        source, point = copied.detail
        if (
            source.value in program.sources
            and program.sources[source.value] is source
            and source.value < len(graph.inputs)
            and _is_dead_after_iteration(graph, source.value)
            and source.is_identity_read(point, field.shape)
            and source.stride == field.stride
        ):
            yield field, Write(source.value, whole_region(field.shape), Ref(field.value))


def _is_dead_after_iteration(graph: Graph, position: int) -> bool:
    """Whether nothing needs the input after an iteration, and nothing else refers to its memory."""
    loop = graph.loop
    assert loop is not None
    inputs, output = upstream(loop, position)
    passes_on = any(each.source == position and not each.is_output for each in loop.carried)
    return (
        not (passes_on or position in loop.kept_inputs)
        and set(inputs).isdisjoint(graph.written_inputs)
        and not any(each.views for each in loop.carried if not each.is_output)
        and output is not None
        and _is_reusable_output(graph, output)
    )


def _is_reusable_output(graph: Graph, output: int) -> bool:
    """Whether the output is neither kept from every iteration nor carried as a view."""
    loop = graph.loop
    assert loop is not None
    is_viewed = any(each.views for each in loop.carried if each.is_output and each.source == output)
    return output not in loop.stacked and not is_viewed
