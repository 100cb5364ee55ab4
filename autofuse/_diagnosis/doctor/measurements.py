"""The facts that take a benchmark: the fusers, the machine's rates, and known faults of torch."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends import EAGER, REGISTRY
from autofuse._backends.protocol import Job
from autofuse._capture.tracer import trace_graph
from autofuse._diagnosis.doctor.facts import Rates
from autofuse._errors import summarise
from autofuse._graph import settings
from autofuse._report import OUT_OF_BUDGET, Trial
from autofuse._tuning import rates
from autofuse._tuning.worker_client import CandidateRejected, WorkerClient

_SIDE = {"cpu": 512, "cuda": 2048}
#: Far more than any hardware cache holds.
_COPIED_BYTES = {"cpu": 512 << 20, "cuda": 1 << 30}
_EAGER_SECONDS = 120
_CUDNN_FLAGS = {"default": {}, "benchmark": {"cudnn_benchmark": True}, "disabled": {"cudnn": False}}


def _pointwise(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A function that every fuser should be able to fuse."""
    blend = torch.relu(left * right + right)
    return torch.sigmoid(blend * left + right) * left


def fusers(
    device: torch.device, budget: float, announce: Callable[[str], None]
) -> tuple[tuple[Trial, ...], bool]:
    """Builds, checks and times each fuser. The flag is true if no worker process could start."""
    side = _SIDE[device.type]
    field = torch.linspace(1, 2, side * side, dtype=torch.float32, device=device).view(side, side)
    job = Job(*trace_graph(_pointwise, field, field.flip(0)), device)
    names = [name for name, entry in REGISTRY.items() if "+" not in name and not entry.refines]
    with (
        _torch.tuning_state(),
        tempfile.TemporaryDirectory(prefix="autofuse-race-") as folder,
        WorkerClient(job, None, Path(folder)) as worker,
    ):
        worker.open()
        trials = [_try(worker, 0, EAGER, time.monotonic() + _EAGER_SECONDS)]
        deadline = time.monotonic() + budget
        for number, name in enumerate(names[1:], 1):
            announce(name)
            trials.append(_try(worker, number, name, deadline))
        return tuple(trials), worker.is_in_process


def _try(worker: WorkerClient, number: int, name: str, deadline: float) -> Trial:
    def ask(step: str, *arguments: str) -> Any:
        return worker.run_step(step, number, *arguments, seconds=deadline - time.monotonic())

    location = REGISTRY[name].location
    try:
        if time.monotonic() >= deadline:
            raise TimeoutError
        worker.open()
        if not ask("build", location):
            return Trial(name, "unavailable", reason="it has no build for this graph")
        ask("load", location)
        deviation = ask("verify")
        seconds, spread = ask("time")
    except TimeoutError:
        return Trial(name, "skipped", reason=OUT_OF_BUDGET)
    except CandidateRejected as error:
        return Trial(name, error.status, deviation=error.deviation, reason=error.reason)
    return Trial(name, "ok", seconds, deviation, spread=spread)


def measured_rates(device: torch.device, can_generate_kernels: bool) -> Rates:
    dtypes = {"float32": torch.float32, "float64": torch.float64}
    products = {name: rates.product_rate(dtype, device) for name, dtype in dtypes.items()}
    moved, on_gpu = _COPIED_BYTES[device.type], device.type == "cuda"
    if on_gpu:
        moved = min(moved, torch.cuda.mem_get_info(device)[0] // 2)
        if torch.cuda.get_device_capability(device) >= (8, 0):
            products["tf32"] = rates.product_rate(torch.float32, device, tf32=True)
    generated = dtypes if can_generate_kernels else {}
    return Rates(
        rates.launch_seconds(device),
        moved / rates.copy_seconds(moved, device),
        products,
        {name: rates.pointwise_rate(dtype, device, False) for name, dtype in generated.items()},
        {name: rates.pointwise_rate(dtype, device, True) for name, dtype in generated.items()},
    )


def convolution_seconds(device: torch.device) -> dict[str, dict[str, float]]:
    """Forward and backward, for one sample of a batch, under each of cuDNN's flags."""
    layers = {
        "conv2d": (torch.nn.Conv2d(64, 64, 3, padding=1), (64, 56, 56)),
        "conv3d": (torch.nn.Conv3d(16, 32, 3, padding=1), (16, 16, 32, 32)),
    }
    found: dict[str, dict[str, float]] = {kind: {} for kind in layers}
    before = settings.current()
    for kind, (layer, shape) in layers.items():
        # Torch caches the algorithm for a shape whatever the flags, so each gets a new batch size.
        for batch, (name, flags) in enumerate(_CUDNN_FLAGS.items(), 15):
            settings.adopt(before | flags)
            try:
                samples = torch.rand(batch, *shape, device=device, requires_grad=True)
                found[kind][name] = _training_seconds(layer.to(device), samples) / batch
            finally:
                settings.adopt(before)
    return found


def _training_seconds(layer: torch.nn.Module, samples: torch.Tensor) -> float:
    def step() -> None:
        torch.autograd.grad(layer(samples).sum(), [samples, *layer.parameters()])

    step()  # cuDNN chooses its algorithms in the first step
    return rates.best_seconds(step, samples.device)


def transformer_error(device: torch.device) -> str | None:
    """What an encoder raises under autocast, where old releases wrongly take its fast path."""
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).to(device).eval()
    tokens = torch.rand(2, 4, 16, device=device)
    with torch.no_grad():
        encoder(tokens)  # if this raises too, autocast is not the cause
        try:
            with torch.autocast(device.type):
                encoder(tokens)
        except RuntimeError as error:
            return summarise(error)
    return None
