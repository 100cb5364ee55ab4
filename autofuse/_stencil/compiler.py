"""Runs the compiler's passes in order, and lists the builds that enter the race.

`translate` shows the path of one schedule from a lowered program to source text. `translations` is
the entry point: it yields one Translation for each schedule that is worth building.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autofuse._graph.graph import CONSTANT, GETITEM, Graph
from autofuse._graph.unrolled import Unrolled
from autofuse._stencil import blocking, cxx, nvrtc
from autofuse._stencil.algebra.variants import variants
from autofuse._stencil.complex_pairs import split_complex
from autofuse._stencil.emit import cpu, cuda
from autofuse._stencil.emit.host import HostStep, Launch, host_plan
from autofuse._stencil.emit.scalars import LIBRARY
from autofuse._stencil.emit.symbols import KERNEL_NAME
from autofuse._stencil.fft import split_inverse_ffts
from autofuse._stencil.loops import cpu as cpu_passes
from autofuse._stencil.loops import cuda as cuda_passes
from autofuse._stencil.loops import cuda_streaming
from autofuse._stencil.loops.ir import LoopKernel
from autofuse._stencil.lowering.program import AtenCall, LoweredProgram, lower
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.kernel import KernelPlan, NotStreamed
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Nest
from autofuse._stencil.planning.partition import partition
from autofuse._stencil.planning.schedule import SCHEDULES, Schedule
from autofuse._stencil.planning.writes import place_writes


@dataclass(frozen=True)
class Translation:
    """The generated source and host plan of a Graph under one schedule. Nothing is compiled yet."""

    schedule: Schedule
    #: The source of each distinct kernel. Launches with equal source share an entry.
    kernels: list[str]
    #: What the host does in one call. See `emit/host.py`.
    host: dict[str, Any]
    launches: int
    aten_calls: list[str]
    #: For each operator in `aten_calls`, why it was not lowered.
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Whether some write to an input goes through a temporary.
    copies: bool = False
    #: The Graph that `host` refers to, if `rewrite_graph` changed the original.
    graph: Graph | None = None
    #: Whether every address in the kernels was proved to lie within its tensor.
    is_in_bounds: bool = False
    #: With temporal blocking: the loop body unrolled over several steps, and its host plan.
    blocked: tuple[Unrolled, dict[str, Any]] | None = None


PASSES = {"cpu": cpu_passes.PASSES, "cuda": cuda_passes.PASSES}
STREAMING_PASSES = PASSES | {"cuda": cuda_streaming.PASSES}
#: Called with the name and the result of each pass.
PassObserver = Callable[[str, Any], None]


def rewrite_graph(graph: Graph, rounding: Rounding) -> Graph:
    """Runs the passes that come before lowering. Returns the same object if neither applies."""
    return split_complex(split_inverse_ffts(graph), rounding is Rounding.BITWISE)


def translate(
    program: LoweredProgram, schedule: Schedule, watch: PassObserver = lambda *_: None
) -> Translation:
    """Translates a lowered program under a schedule that is not streamed."""
    watch("lower", program)
    return _schedule_and_emit(partition(program, schedule), schedule, watch, {})


def translate_streamed(
    graph: Graph, rounding: Rounding, schedule: Schedule, watch: PassObserver = lambda *_: None
) -> Translation:
    """Translates a Graph under a streamed schedule, or raises NotStreamed.

    A loop that is unrolled also gets ordinary single-step kernels, for the steps that are left
    over.
    """
    unrolled, plan = blocking.plan_streaming(graph, rounding, schedule)
    name = schedule.name + rounding.suffix
    texts: dict[str, int] = {}
    # Without unrolling a block has little to fill before it starts, so more blocks are affordable.
    # They even out the memory traffic.
    schedule = dataclasses.replace(schedule, name=name, waves=schedule.waves if unrolled else 3)
    streamed = _schedule_and_emit(plan, schedule, watch, texts)
    if unrolled is None:
        if streamed.copies:
            raise NotStreamed("it would write in place through copies")
        return streamed
    program, first = next(variants(graph, rounding, SCHEDULES[schedule.target]))
    single = _schedule_and_emit(partition(program, first), first, lambda *_: None, texts)
    return dataclasses.replace(
        single,
        schedule=streamed.schedule,
        is_in_bounds=single.is_in_bounds and streamed.is_in_bounds,
        blocked=(unrolled, streamed.host),
    )


def _schedule_and_emit(
    plan: KernelPlan, schedule: Schedule, watch: PassObserver, texts: dict[str, int]
) -> Translation:
    """Runs the passes that follow partitioning.

    `texts` maps the source of each distinct kernel to its number. New kernels are added to it.
    """
    watch("partition", plan)
    program = plan.program
    steps = [step if isinstance(step, AtenCall) else Nest(step, plan.levels) for step in plan.steps]
    placement = place_writes(plan, steps)
    layouts = Layouts(plan, placement.in_place)
    steps = [step for step in steps if step not in placement.redundant]

    def scheduled(nest: Nest) -> LoopKernel:
        watch("expand", kernel := LoopKernel.of(nest, layouts, schedule))
        passes = STREAMING_PASSES if nest.kernel.is_streamed else PASSES
        for each in passes[schedule.target]:
            watch(each.__name__, kernel := each(kernel))
        return kernel

    host_steps: list[HostStep] = []
    for kind, group in itertools.groupby([*steps, *placement.copies], key=type):
        alike: list[Any] = list(group)
        if kind is AtenCall:
            host_steps += alike
            continue
        kernels = list(map(scheduled, alike))
        on_gpu = schedule.target == "cuda"
        for code in cuda.emit(kernels, program) if on_gpu else map(cpu.emit, kernels):
            host_steps.append(Launch(code, texts.setdefault(code.text, len(texts))))

    calls = [step for step in steps if isinstance(step, AtenCall)]
    launches = [step for step in host_steps if isinstance(step, Launch)]
    computing = [call for call in calls if call.node.op not in (CONSTANT, GETITEM)]
    return Translation(
        schedule,
        kernels=[text.replace(KERNEL_NAME, f"kernel{n}") for text, n in texts.items()],
        host=host_plan(program, host_steps, layouts),
        launches=len(launches),
        aten_calls=[call.node.op for call in computing],
        reasons={call.node.op: call.reason for call in computing},
        copies=bool(placement.copies),
        is_in_bounds=all(launch.code.is_in_bounds for launch in launches),
    )


def translations(
    graph: Graph, rounding: Rounding = Rounding.EAGER, schedules: Sequence[Schedule] | None = None
) -> Iterator[Translation]:
    """Yields a Translation for each schedule and variant, except those equal to an earlier one."""
    seen: list[Any] = []
    for each in _candidates(graph, rounding, schedules or SCHEDULES[graph.device]):
        if (outcome := (each.kernels, each.host)) not in seen:
            seen.append(outcome)
            yield each


def _candidates(
    graph: Graph, rounding: Rounding, schedules: Sequence[Schedule]
) -> Iterator[Translation]:
    """Yields translations in the order of `schedules`, skipping those that cannot be streamed."""
    deferred = []
    for is_streamed, group in itertools.groupby(schedules, lambda each: bool(each.steps)):
        alike = list(group)
        if not is_streamed:
            yield from _unstreamed(graph, rounding, alike)
            continue
        for schedule in alike:
            try:
                translation = translate_streamed(graph, rounding, schedule)
            except NotStreamed:
                continue
            if graph.loop and not translation.blocked:  # without blocking it is a poor first guess
                deferred.append(translation)
            else:
                yield translation
    yield from deferred


def _unstreamed(
    graph: Graph, rounding: Rounding, schedules: Sequence[Schedule]
) -> Iterator[Translation]:
    """Yields the variants of each schedule, and then builds that leave out one optimisation."""
    rewritten = rewrite_graph(graph, rounding)
    own_graph = None if rewritten is graph else rewritten

    def renamed(change: str) -> Schedule:
        name = f"{schedules[0].name}-{change}{rounding.suffix}"
        return dataclasses.replace(schedules[0], name=name)

    for number, (program, schedule) in enumerate(variants(rewritten, rounding, schedules)):
        translation = translate(program, schedule)
        if number and schedule.lanes > 1 and not _is_mostly_packed(translation):
            continue  # With few vector accesses, it is nearly the same as an earlier schedule.
        yield dataclasses.replace(translation, graph=own_graph)
    has_merged_writes = len(program.writes) + len(program.aten_writes) < len(rewritten.writes)
    if translation.copies and has_merged_writes:
        # Without merging, the largest of the writes may need no temporary.
        translation = translate(lower(rewritten, rounding, merge_writes=False), renamed("unmerged"))
        yield dataclasses.replace(translation, graph=own_graph)
    if own_graph:
        # A single complex operator between two ATen calls may be faster in ATen too.
        yield translate(lower(graph, rounding), renamed("unpaired"))


def _is_mostly_packed(translation: Translation) -> bool:
    packed = [kernel for kernel in translation.kernels if "Pack<" in kernel]
    return 2 * sum(map(len, packed)) > sum(map(len, translation.kernels))


def build_for_cpu(translation: Translation, seconds: float | None = None) -> tuple[str, bytes]:
    """Returns the whole source and the bytes of a shared library. `seconds` limits each compile."""
    code = "\n\n".join(translation.kernels)
    prelude = cpu.prelude(set(re.findall(rf"\b((?:{'|'.join(LIBRARY)})f?)\(", code)))
    return f"{prelude}\n{code}", cxx.compile_library(prelude, translation.kernels, seconds)


def build_for_cuda(
    translation: Translation, capability: tuple[int, int], lossy: bool
) -> tuple[str, bytes]:
    """Returns the whole source and a cubin or PTX. `lossy` approximates division and roots."""
    code = "\n\n".join([cuda.PRELUDE, *translation.kernels])
    return code, nvrtc.compile_module(code, capability, lossy)
