"""The stencil fuser as a candidate: our own C++ and CUDA code generator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from autofuse._backends.protocol import Artifact, Job, Runner, Unavailable
from autofuse._stencil.runtime import runner
from autofuse._stencil.transforms import rewritten

if TYPE_CHECKING:
    from autofuse._stencil.planning.schedule import Schedule


class StencilBackend:
    def build(self, job: Job, schedules: Sequence[Schedule] | None = None) -> Iterator[Artifact]:
        # Imported late, since loading a cached build needs no compiler.
        from autofuse._stencil import compiler, toolchain

        on_gpu = job.graph.device == "cuda"
        try:
            toolchain.nvrtc() if on_gpu else toolchain.cxx()
        except toolchain.MissingTool as missing:
            raise Unavailable(str(missing)) from missing
        for translation in compiler.translations(job.graph, job.lossy, schedules):
            if on_gpu:
                capability = torch.cuda.get_device_capability(job.device)
                code, payload = compiler.build_for_cuda(translation, capability, job.lossy)
            else:
                code, payload = compiler.build_for_cpu(translation)
            details = {
                "code": code,
                "kernels": translation.launches,
                "aten_calls": translation.aten_calls,
                "schedule": translation.schedule.name,
                "host": translation.host,
                "rewritten": translation.is_rewritten,
            }
            yield Artifact(payload, details)

    def load(self, job: Job, artifact: Artifact) -> Runner:
        graph = rewritten(job.graph) if artifact.details["rewritten"] else job.graph
        return runner.load(graph, job.device, artifact.payload, artifact.details["host"])


BACKEND = StencilBackend()
