"""The passes, in order."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse._graph.graph import CONSTANT, GETITEM, Graph
from autofuse._stencil import toolchain
from autofuse._stencil.algebra.variants import variants
from autofuse._stencil.emit import cpu, cuda
from autofuse._stencil.emit.cpu_rows import vector_bytes
from autofuse._stencil.emit.host import HostStep, host_plan
from autofuse._stencil.emit.scalars import LIBRARY
from autofuse._stencil.emit.symbols import NAME
from autofuse._stencil.lowering.program import Call, Program, lower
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
    #: Whether some write goes through a temporary.
    copies: bool = False
    #: Whether it is of `rewritten(graph)`, whose values are numbered differently.
    is_rewritten: bool = False


def translate(program: Program, schedule: Schedule) -> Translation:
    plan = partition(program, schedule)
    steps = [step if isinstance(step, Call) else Nest(step, plan.levels) for step in plan.steps]
    landing = land_writes(plan, steps)
    layouts = Layouts(plan, landing.in_place)

    texts: dict[str, int] = {}
    host_steps: list[HostStep] = []
    for step in [*steps, *landing.copies]:
        if isinstance(step, Call):
            host_steps.append(step)
            continue
        if schedule.target == "cuda":
            code = cuda.emit(step, layouts, schedule)
        else:
            code = cpu.emit(step, layouts, schedule, torch.get_num_threads())
        host_steps.append((code, texts.setdefault(code.text, len(texts))))

    calls = [step.node.op for step in steps if isinstance(step, Call)]
    return Translation(
        schedule,
        kernels=[text.replace(NAME, f"kernel{n}") for text, n in texts.items()],
        host=host_plan(program, host_steps, layouts),
        launches=len(host_steps) - len(calls),
        aten_calls=[op for op in calls if op not in (CONSTANT, GETITEM)],
        copies=bool(landing.copies),
    )


def translations(
    graph: Graph, lossy: bool = False, schedules: Sequence[Schedule] | None = None
) -> Iterator[Translation]:
    """Those of the schedules that come out differently."""
    schedules, real = schedules or SCHEDULES[graph.device], rewritten(graph)
    seen: list[Any] = []
    for program, schedule in variants(real, lossy, schedules):
        translation = translate(program, schedule)
        if seen and schedule.lanes > 1 and not _is_mostly_packed(translation):
            continue  # It is much like one that has been raced.
        if (outcome := (translation.kernels, translation.host)) not in seen:
            seen.append(outcome)
            yield dataclasses.replace(translation, is_rewritten=real is not graph)
    if translation.copies and len(program.writes) + len(program.aten_writes) < len(real.writes):
        # Apart, the largest of the writes may be able to land in place.
        unmerged = dataclasses.replace(schedules[0], name="unmerged")
        translation = translate(lower(real, lossy, merge_writes=False), unmerged)
        yield dataclasses.replace(translation, is_rewritten=real is not graph)
    if real is not graph:
        # A lone complex operator between two calls may be better left to ATen.
        yield translate(lower(graph, lossy), dataclasses.replace(schedules[0], name="unpaired"))


def _is_mostly_packed(translation: Translation) -> bool:
    packed = [kernel for kernel in translation.kernels if "Pack<" in kernel]
    return 2 * sum(map(len, packed)) > sum(map(len, translation.kernels))


def build_for_cpu(translation: Translation) -> tuple[str, bytes]:
    """The whole source, and a shared library."""
    code = "\n\n".join(translation.kernels)
    used = set(re.findall(rf"\b((?:{'|'.join(LIBRARY)})f?)\(", code))
    vectorised = toolchain.vectorised(used)
    prelude = cpu.prelude(used, vectorised)
    library = toolchain.compile_cxx(prelude, translation.kernels, bool(vectorised), vector_bytes())
    return f"{prelude}\n{code}", library


def build_for_cuda(
    translation: Translation, capability: tuple[int, int], lossy: bool
) -> tuple[str, bytes]:
    """The whole source, and a cubin."""
    code = "\n\n".join([cuda.PRELUDE, *translation.kernels])
    return code, toolchain.compile_cuda(code, capability, lossy)
