"""The backend for the stencil fuser, autofuse's own compiler. It yields one build per schedule."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from autofuse._backends.protocol import (
    PLAIN_SCHEDULE,
    SCHEDULE,
    STEPS_A_PASS,
    Artifact,
    Job,
    Runner,
    Unavailable,
)
from autofuse._errors import MissingTool
from autofuse._graph import codec
from autofuse._graph.unrolled import Unrolled
from autofuse._stencil.runtime import runner

if TYPE_CHECKING:
    from autofuse._stencil.compiler import Translation
    from autofuse._stencil.planning.schedule import Schedule

#: In an Artifact's details: the temporally blocked form of a loop, which takes several steps.
_BLOCKED = "blocked"


def why_not(device_type: str) -> str | None:
    """Which compiler is missing for this type of device, if any."""
    from autofuse._stencil import cxx, nvrtc

    try:
        nvrtc.library() if device_type == "cuda" else cxx.command()
    except MissingTool as missing:
        return str(missing)
    return None


@dataclasses.dataclass(frozen=True)
class StencilBackend:
    #: Whether its builds use fused multiply-adds, or with `lossy=True` also approximations.
    contracts: bool = False
    #: Whether it leaves to ATen every operator that it cannot round exactly as eager does.
    bitwise: bool = False

    def build(self, job: Job, schedules: Sequence[Schedule] | None = None) -> Iterator[Artifact]:
        for translation in self.translations(job, schedules):
            if not (job.has_best and translation.schedule.name == job.best_schedule):
                yield self.compiled(job, translation)

    def compiled(self, job: Job, translation: Translation) -> Artifact:
        # Imported late, since loading a cached build needs no compiler.
        from autofuse._stencil import compiler

        try:
            if job.graph.device == "cuda":
                capability = torch.cuda.get_device_capability(job.device)
                approximates = job.lossy and self.contracts
                code, payload = compiler.build_for_cuda(translation, capability, approximates)
            else:
                code, payload = compiler.build_for_cpu(translation, job.build_seconds)
        except MissingTool as missing:
            raise Unavailable(str(missing)) from missing
        details = {
            "code": code,
            "kernels": translation.launches,
            "aten_calls": translation.aten_calls,
            "aten_reasons": translation.reasons,
            SCHEDULE: translation.schedule.name,
            "host": translation.host,
            "graph": translation.graph and codec.encode_graph(translation.graph),
        }
        if self.contracts:
            details[PLAIN_SCHEDULE] = job.best_schedule
        if translation.blocked:
            several, host = translation.blocked
            details[_BLOCKED] = {"unrolled": several.encoded(), "host": host}
            details[STEPS_A_PASS] = several.steps
        return Artifact(payload, details)

    def translations(
        self, job: Job, schedules: Sequence[Schedule] | None = None
    ) -> Iterator[Translation]:
        """The generated code for each schedule, with the most promising first."""
        from autofuse._stencil.compiler import translations
        from autofuse._stencil.lowering.rounding import Rounding
        from autofuse._stencil.planning.schedule import SCHEDULES, STREAMED

        if reason := why_not(job.graph.device):
            raise Unavailable(reason)
        usual, streamed = SCHEDULES[job.graph.device], STREAMED[job.graph.device]
        name = job.best_schedule.partition("-")[0]
        best = [each for each in (*usual, *streamed) if each.name == name]
        if not job.graph.loop:
            others = [usual[0], streamed[0], *usual, streamed[1]]
        elif job.has_best and best and best[0].steps:  # temporal blocking has already won
            others = [*streamed, usual[0]]
        else:
            others = [streamed[0], *usual, *streamed]
        ordered = list(dict.fromkeys([*best, *others]))
        plain = Rounding.BITWISE if job.bitwise or self.bitwise else Rounding.EAGER
        if not self.contracts:
            yield from translations(job.graph, plain, schedules or ordered)
        elif job.lossy and not job.bitwise:
            yield from translations(job.graph, Rounding.LOSSY, schedules or ordered)
        elif not job.bitwise:
            # Contraction changes the registers and shared fields, and so which schedule is best.
            schedules = schedules or list(dict.fromkeys([*best, *usual]))
            unchanged = next(translations(job.graph, plain, schedules)).kernels
            for translation in translations(job.graph, Rounding.CONTRACTED, schedules):
                if translation.kernels == unchanged:
                    return
                yield translation

    def load(self, job: Job, artifact: Artifact) -> Runner:
        rewritten = artifact.details["graph"]
        graph = codec.decode_graph(rewritten) if rewritten else job.graph
        single: Any = runner.load(graph, job.device, artifact.payload, artifact.details["host"])
        if not (blocked := artifact.details.get(_BLOCKED)):
            return single
        from autofuse._stencil.runtime.blocked_loop import BlockedLoop

        several = Unrolled.decoded(blocked["unrolled"])
        passes: Any = runner.load(several.graph, job.device, artifact.payload, blocked["host"])
        return BlockedLoop(graph, single, several, passes)


def one_step_at_a_time(artifact: Artifact) -> Artifact:
    """The build without its temporal blocking, which leaves the kernels of the "tiled" schedule."""
    details = {
        name: each
        for name, each in artifact.details.items()
        if name not in (_BLOCKED, STEPS_A_PASS)
    }
    return Artifact(artifact.payload, details | {SCHEDULE: "tiled"})


BACKEND = StencilBackend()
CONTRACTED = StencilBackend(contracts=True)
BITWISE = StencilBackend(bitwise=True)
