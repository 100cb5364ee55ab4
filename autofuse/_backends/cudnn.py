"""Runs a Graph's convolutions under other cuDNN flags, without affecting the user's other calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autofuse._backends.protocol import Artifact, Backend, Job, Runner, Unavailable
from autofuse._graph import settings
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import Substitutes
from autofuse._threads import is_only_thread

CONVOLUTION = "aten.convolution.default"


def _require_cudnn(job: Job) -> None:
    if job.device.type != "cuda" or not any("convolution" in n.op for n in job.graph.nodes):
        raise Unavailable("this graph has no convolution on a GPU")
    if torch.version.hip or not (
        torch.backends.cudnn.is_available() and settings.current()["cudnn"]
    ):
        raise Unavailable("cuDNN is missing, or switched off")


def _is_deterministic() -> bool:
    users = settings.current()
    return bool(users["cudnn_deterministic"] or users["deterministic"])


def convolution_with(**changes: bool) -> Callable[..., torch.Tensor]:
    """`aten.convolution` with some flags changed. `_convolution` takes them as arguments."""
    users = settings.current() | changes
    flags: Any = users["cudnn_benchmark"], _is_deterministic(), users["cudnn"], users["cudnn_tf32"]
    return lambda *args: torch._convolution(*args, *flags)


def without_cudnn(job: Job) -> Substitutes:
    _require_cudnn(job)
    if _is_deterministic():
        raise Unavailable("you asked for determinism, which only cuDNN's kernels guarantee")
    if any("convolution_backward" in node.op for node in job.graph.nodes):
        raise Unavailable("a backward convolution avoids cuDNN only by a flag for all threads")
    return {CONVOLUTION: convolution_with(cudnn=False)}


@dataclasses.dataclass(frozen=True)
class WithBenchmarkFlag:
    """The inner backend, run as if `torch.backends.cudnn.benchmark` had this value."""

    inner: Backend
    benchmark: bool

    def build(self, job: Job) -> Iterator[Artifact]:
        self._check(job)
        yield next(iter(self.inner.build(job)))

    def load(self, job: Job, artifact: Artifact) -> Runner:
        self._check(job)
        return _OnItsOwnThread(self.inner.load(job, artifact), job, self.benchmark)

    def _check(self, job: Job) -> None:
        _require_cudnn(job)
        if settings.current()["cudnn_benchmark"] == self.benchmark:
            raise Unavailable(f"cudnn.benchmark is {self.benchmark} already")
        if self.benchmark and _is_deterministic():
            raise Unavailable("you asked for determinism, and its choice can differ between runs")


class _OnItsOwnThread:
    """Calls a Runner on a dedicated thread, so that it gets its own cuDNN plans.

    Torch caches the plans per thread, and the benchmark flag is not part of the cache's key. On the
    caller's thread, this Runner and the user's other calls would share plans. On a new thread, the
    flag needs to be set only during the first call. It is global, though, so it is left alone if
    the program has other threads.
    """

    def __init__(self, runner: Runner, job: Job, benchmark: bool) -> None:
        def plan(*inputs: Any) -> Sequence[torch.Tensor]:
            torch.cuda.synchronize(job.device)  # this gives the new thread its CUDA context
            with settings.overridden("cudnn_benchmark", benchmark if is_only_thread() else users):
                return runner(*inputs)

        users = settings.current()["cudnn_benchmark"]
        self._runner, self._device = runner, job.device
        self._thread = ThreadPoolExecutor(1, "autofuse-cudnn")
        self._run_on_thread(plan, copy_inputs(job.inputs))

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        return self._run_on_thread(self._runner, inputs)

    def _run_on_thread(self, runner: Runner, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        stream, inference = (
            torch.cuda.current_stream(self._device),
            torch.is_inference_mode_enabled(),
        )

        def run() -> Sequence[torch.Tensor]:
            torch.cuda.set_stream(stream)
            with torch.inference_mode(inference), torch.no_grad():
                return runner(*inputs)

        return self._thread.submit(run).result()
