"""The passes, in order."""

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
    """One schedule of a Graph, ready for the target's compiler."""

    schedule: Schedule
    #: Each distinct kernel once: the steps of an unrolled loop mostly share theirs.
    kernels: list[str]
    host: dict[str, Any]
    launches: int
    aten_calls: list[str]
    #: For each of those operators, why.
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Whether some write goes through a temporary.
    copies: bool = False
    #: The Graph that `host` refers to, if it is a rewritten one.
    graph: Graph | None = None
    is_in_bounds: bool = False
    #: For a loop: several of its steps as one, and the host plan for that.
    blocked: tuple[Unrolled, dict[str, Any]] | None = None


PASSES = {"cpu": cpu_passes.PASSES, "cuda": cuda_passes.PASSES}
STREAMING_PASSES = PASSES | {"cuda": cuda_streaming.PASSES}
#: Is shown the result of each pass, with its name.
PassObserver = Callable[[str, Any], None]


def rewrite_graph(graph: Graph) -> Graph:
    """Runs the passes that come before lowering. Returns the same object if neither applies."""
    return split_complex(split_inverse_ffts(graph))


def translate(
    program: LoweredProgram, schedule: Schedule, watch: PassObserver = lambda *_: None
) -> Translation:
    watch("lower", program)
    return _schedule_and_emit(partition(program, schedule), schedule, watch, {})


def translate_streamed(
    graph: Graph, rounding: Rounding, schedule: Schedule, watch: PassObserver = lambda *_: None
) -> Translation:
    """Or NotStreamed. A loop also gets kernels for a single step, with the first schedule."""
    unrolled, plan = blocking.plan_streaming(graph, rounding, schedule)
    name = schedule.name + rounding.suffix
    texts: dict[str, int] = {}
    # One step's blocks are quick to start, and more of them even out the traffic.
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
    """`texts` numbers the distinct kernels, and may hold some already."""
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
    """Those of the schedules that come out differently."""
    seen: list[Any] = []
    for each in _candidates(graph, rounding, schedules or SCHEDULES[graph.device]):
        if (outcome := (each.kernels, each.host)) not in seen:
            seen.append(outcome)
            yield each


def _candidates(
    graph: Graph, rounding: Rounding, schedules: Sequence[Schedule]
) -> Iterator[Translation]:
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
            if graph.loop and not translation.blocked:  # it is no better a guess than the others
                deferred.append(translation)
            else:
                yield translation
    yield from deferred


def _unstreamed(
    graph: Graph, rounding: Rounding, schedules: Sequence[Schedule]
) -> Iterator[Translation]:
    rewritten_graph = rewrite_graph(graph)
    own_graph = None if rewritten_graph is graph else rewritten_graph

    def renamed(change: str) -> Schedule:
        name = f"{schedules[0].name}-{change}{rounding.suffix}"
        return dataclasses.replace(schedules[0], name=name)

    for number, (program, schedule) in enumerate(variants(rewritten_graph, rounding, schedules)):
        translation = translate(program, schedule)
        if number and schedule.lanes > 1 and not _is_mostly_packed(translation):
            continue  # It is much like one that has been raced.
        yield dataclasses.replace(translation, graph=own_graph)
    if translation.copies and len(program.writes) + len(program.aten_writes) < len(
        rewritten_graph.writes
    ):
        # Apart, the largest of the writes may be able to land in place.
        translation = translate(
            lower(rewritten_graph, rounding, merge_writes=False), renamed("unmerged")
        )
        yield dataclasses.replace(translation, graph=own_graph)
    if own_graph:
        # A lone complex operator between two calls may be better left to ATen.
        yield translate(lower(graph, rounding), renamed("unpaired"))


def _is_mostly_packed(translation: Translation) -> bool:
    packed = [kernel for kernel in translation.kernels if "Pack<" in kernel]
    return 2 * sum(map(len, packed)) > sum(map(len, translation.kernels))


def build_for_cpu(translation: Translation, seconds: float | None = None) -> tuple[str, bytes]:
    """The whole source, and a shared library."""
    code = "\n\n".join(translation.kernels)
    prelude = cpu.prelude(set(re.findall(rf"\b((?:{'|'.join(LIBRARY)})f?)\(", code)))
    return f"{prelude}\n{code}", cxx.compile_library(prelude, translation.kernels, seconds)


def build_for_cuda(
    translation: Translation, capability: tuple[int, int], lossy: bool
) -> tuple[str, bytes]:
    """The whole source, and a cubin or PTX."""
    code = "\n\n".join([cuda.PRELUDE, *translation.kernels])
    return code, nvrtc.compile_module(code, capability, lossy)
