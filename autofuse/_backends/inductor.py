"""The backend for Inductor, the compiler behind torch.compile.

A build is either an AOTInductor package or Inductor's Python source. `inductor_build.py` makes
them, and is a separate module because loading a package must not import Dynamo.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import FORM, Artifact, Job, Runner, Unavailable
from autofuse._backends.pure_function import PureFunction, require_same_arithmetic
from autofuse._graph import codec
from autofuse._graph.analysis import checked_inputs
from autofuse._graph.graph import TensorSpec
from autofuse._graph.operators import constant_tensor
from autofuse._threads import adopting_threads

#: Triton kernels assume this many bytes of alignment of every input that had it at build time.
_ALIGNMENT = 16
_GPU_INDEX = re.compile(
    r"""(_DeviceGuard\(|set_device\(|get_raw_stream\(|['"]cuda:|type=['"]cuda['"], index=)\d+"""
)


@dataclasses.dataclass(frozen=True)
class Inductor:
    autotune: bool

    def build(self, job: Job) -> Iterator[Artifact]:
        if reason := why_not_inductor():
            raise Unavailable(reason)
        require_same_arithmetic(job.graph)
        if job.device.type == "cpu" and checked_inputs(job.graph):
            raise Unavailable("a bad index or a zero divisor would abort it, where eager raises")
        from autofuse._backends import inductor_build  # it imports Dynamo, which takes seconds

        yield from inductor_build.builds(job, self.autotune, _ALIGNMENT)

    def load(self, job: Job, artifact: Artifact) -> Runner:
        load = _load_package if artifact.details[FORM] == "package" else _load_source
        with adopting_threads():
            compiled = load(job, artifact)
        if aligned := artifact.details["aligned"]:
            compiled = _aligning(compiled, aligned)
        if job.device.type == "cpu" and torch.get_num_threads() > 1:
            compiled = _until_a_fork(compiled)
        return PureFunction(job).runner(compiled, boxed=True)


def why_not_inductor() -> str | None:
    if not importlib.util.find_spec("torch._inductor"):
        return "this torch has no Inductor"
    loader = getattr(getattr(torch._C, "_aoti", None), "AOTIModelPackageLoader", None)
    # The loader must take a device as its fifth argument, which only its docstring shows.
    if loader is None or not re.search(r"arg4|device_index", loader.__init__.__doc__ or ""):
        return "this torch's Inductor cannot save and load its builds as torch 2.8 and later do"
    return None


def _load_package(job: Job, artifact: Artifact) -> Callable[..., Any]:
    """The C loader takes milliseconds, where `aoti_load_package` takes seconds."""
    on_gpu = job.device.type == "cuda"
    with tempfile.TemporaryDirectory(prefix="autofuse-") as folder:
        path = Path(folder, "model.pt2")
        path.write_bytes(artifact.payload)
        with torch.cuda.device(job.device if on_gpu else -1):
            loader = torch._C._aoti.AOTIModelPackageLoader(
                str(path), "model", on_gpu, 1, job.device.index if on_gpu else -1
            )
    return loader.boxed_run


def _load_source(job: Job, artifact: Artifact) -> Callable[..., Any]:
    from torch._inductor.codecache import PyCodeCache

    constants = {
        name: constant_tensor(codec.decode(node), job.device)
        for name, node in artifact.details["constants"].items()
    }
    key, path = PyCodeCache.write(for_gpu(artifact.payload.decode(), job.device.index))
    call = PyCodeCache.load_by_key_path(key, path, attrs=constants).call
    call(PureFunction(job).example_arguments())  # the first call compiles and tunes its kernels
    return call


def for_gpu(source: str, index: int) -> str:
    """Replace the index of the GPU that the source was built on, since each rank has its own."""
    return _GPU_INDEX.sub(lambda found: f"{found[1]}{index}", source)


def _until_a_fork(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """In a forked child, a call would wait for ever for OpenMP threads that no longer exist."""
    forks = len(_torch.forks)

    def call(arguments: list[torch.Tensor]) -> Any:
        if len(_torch.forks) != forks:
            raise Unavailable("its threads did not survive the fork")
        return compiled(arguments)

    return call


def _aligning(compiled: Callable[..., Any], positions: list[int]) -> Callable[..., Any]:
    """Copy each argument at these positions whose address is not aligned."""

    def call(arguments: list[torch.Tensor]) -> Any:
        for position in positions:
            if (tensor := arguments[position]).data_ptr() % _ALIGNMENT:
                span = TensorSpec.of(tensor).span
                moved = tensor.as_strided((span,), (1,)).clone()
                arguments[position] = moved.as_strided(tensor.shape, tensor.stride())
        return compiled(arguments)

    return call


DEFAULT = Inductor(autotune=False)
AUTOTUNE = Inductor(autotune=True)
