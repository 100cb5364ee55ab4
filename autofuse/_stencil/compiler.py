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
from autofuse._stencil.emit import cpu, cuda
from autofuse._stencil.emit.host import HostStep, host_plan
from autofuse._stencil.emit.scalars import LIBRARY
from autofuse._stencil.emit.symbols import NAME
from autofuse._stencil.loops import cpu as cpu_passes
from autofuse._stencil.loops import cuda as cuda_passes
from autofuse._stencil.loops import cuda_streaming
from autofuse._stencil.loops.ir import LoopKernel
from autofuse._stencil.lowering.program import Call, Program, lower
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.kernel import NotStreamed, Plan
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Nest
from autofuse._stencil.planning.partition import partition
from autofuse._stencil.planning.schedule import SCHEDULES, Schedule
from autofuse._stencil.planning.writes import land_writes
from autofuse._stencil.transforms import rewritten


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
Watcher = Callable[[str, Any], None]


def translate(
    program: Program, schedule: Schedule, watch: Watcher = lambda *_: None
) -> Translation:
    watch("lower", program)
    return _emitted(partition(program, schedule), schedule, watch, {})


def translate_streamed(
    graph: Graph, rounding: Rounding, schedule: Schedule, watch: Watcher = lambda *_: None
) -> Translation:
    """Or NotStreamed. A loop also gets kernels for a single step, with the first schedule."""
    several, plan = blocking.deepest(graph, rounding, schedule)
    name = schedule.name + "-contracted" * (rounding >= Rounding.CONTRACTED)
    texts: dict[str, int] = {}
    # One step's blocks are quick to start, and more of them even out the traffic.
    schedule = dataclasses.replace(schedule, name=name, waves=schedule.waves if several else 3)
    streamed = _emitted(plan, schedule, watch, texts)
    if several is None:
        if streamed.copies:
            raise NotStreamed("it would write in place through copies")
        return streamed
    program, first = next(variants(graph, rounding, SCHEDULES[schedule.target]))
    single = _emitted(partition(program, first), first, lambda *_: None, texts)
    return dataclasses.replace(
        single,
        schedule=streamed.schedule,
        is_in_bounds=single.is_in_bounds and streamed.is_in_bounds,
        blocked=(several, streamed.host),
    )


def _emitted(plan: Plan, schedule: Schedule, watch: Watcher, texts: dict[str, int]) -> Translation:
    """`texts` numbers the distinct kernels, and may hold some already."""
    watch("partition", plan)
    program = plan.program
    steps = [step if isinstance(step, Call) else Nest(step, plan.levels) for step in plan.steps]
    landing = land_writes(plan, steps)
    layouts = Layouts(plan, landing.in_place)
    steps = [step for step in steps if step not in landing.idle]

    def scheduled(nest: Nest) -> LoopKernel:
        watch("expand", kernel := LoopKernel.of(nest, layouts, schedule))
        passes = STREAMING_PASSES if nest.kernel.is_streamed else PASSES
        for each in passes[schedule.target]:
            watch(each.__name__, kernel := each(kernel))
        return kernel

    host_steps: list[HostStep] = []
    for kind, group in itertools.groupby([*steps, *landing.copies], key=type):
        alike: list[Any] = list(group)
        if kind is Call:
            host_steps += alike
            continue
        kernels = list(map(scheduled, alike))
        on_gpu = schedule.target == "cuda"
        for code in cuda.emit(kernels, program) if on_gpu else map(cpu.emit, kernels):
            host_steps.append((code, texts.setdefault(code.text, len(texts))))

    calls = [step for step in steps if isinstance(step, Call)]
    computing = [call for call in calls if call.node.op not in (CONSTANT, GETITEM)]
    return Translation(
        schedule,
        kernels=[text.replace(NAME, f"kernel{n}") for text, n in texts.items()],
        host=host_plan(program, host_steps, layouts),
        launches=len(host_steps) - len(calls),
        aten_calls=[call.node.op for call in computing],
        reasons={call.node.op: call.reason for call in computing},
        copies=bool(landing.copies),
        is_in_bounds=all(step[0].is_in_bounds for step in host_steps if not isinstance(step, Call)),
    )


def translations(
    graph: Graph, rounding: Rounding = Rounding.EAGER, schedules: Sequence[Schedule] | None = None
) -> Iterator[Translation]:
    """Those of the schedules that come out differently."""
    seen: list[Any] = []
    for each in _in_order(graph, rounding, schedules or SCHEDULES[graph.device]):
        if (outcome := (each.kernels, each.host)) not in seen:
            seen.append(outcome)
            yield each


def _in_order(
    graph: Graph, rounding: Rounding, schedules: Sequence[Schedule]
) -> Iterator[Translation]:
    last = []
    for is_streamed, group in itertools.groupby(schedules, lambda each: bool(each.steps)):
        alike = list(group)
        if not is_streamed:
            yield from _tiled(graph, rounding, alike)
            continue
        for schedule in alike:
            try:
                translation = translate_streamed(graph, rounding, schedule)
            except NotStreamed:
                continue
            if graph.loop and not translation.blocked:  # it is no better a guess than the others
                last.append(translation)
            else:
                yield translation
    yield from last


def _tiled(
    graph: Graph, rounding: Rounding, schedules: Sequence[Schedule]
) -> Iterator[Translation]:
    real = rewritten(graph)
    own_graph = None if real is graph else real

    def renamed(change: str) -> Schedule:
        suffix = "-contracted" * (rounding >= Rounding.CONTRACTED)
        return dataclasses.replace(schedules[0], name=f"{schedules[0].name}-{change}{suffix}")

    for number, (program, schedule) in enumerate(variants(real, rounding, schedules)):
        translation = translate(program, schedule)
        if number and schedule.lanes > 1 and not _is_mostly_packed(translation):
            continue  # It is much like one that has been raced.
        yield dataclasses.replace(translation, graph=own_graph)
    if translation.copies and len(program.writes) + len(program.aten_writes) < len(real.writes):
        # Apart, the largest of the writes may be able to land in place.
        translation = translate(lower(real, rounding, merge_writes=False), renamed("unmerged"))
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
