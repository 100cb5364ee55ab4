"""The roofline model: the least time for a Graph's work (`work.py`) at the machine's `rates.py`."""

from __future__ import annotations

import torch

from autofuse._backends.protocol import Job, Unavailable
from autofuse._graph import settings
from autofuse._tuning import rates
from autofuse._tuning.work import Arithmetic, bytes_moved, is_pointwise, reads_its_operands, work_of
from autofuse._verdict import Limits

_WORDS = {
    "plain": "additions and multiplications",
    "slow": "divisions and functions",
    "product": "matrix products",
    "convolution": "convolutions",
}
#: Without a compiler to measure it, an operation is taken to cost this many of a matrix product's.
_USUAL_PRICES = {"plain": 2, "slow": 16}
_THREADS_A_MULTIPROCESSOR = 2048
_BYTES_THAT_OUTLAST_A_LAUNCH = 1 << 27
#: The time to allocate one output and return it to Python.
_ALLOCATION_SECONDS = 1.5e-6


def copy_seconds_of(job: Job) -> float:
    """The time to copy the job's inputs and outputs once, which no candidate can beat by much.

    It errs low, because the race skips variants once the leader comes close to it.
    """
    copy = rates.copy_seconds(bytes_moved(job, is_pointwise), job.device)
    return copy + _ALLOCATION_SECONDS * max(1, len(job.graph.outputs))


def limits_of(job: Job, with_arithmetic: bool) -> Limits:
    graph, device, work = job.graph, job.device, work_of(job.graph)
    moved = bytes_moved(job, reads_its_operands)
    counts = work.arithmetic if with_arithmetic else {}
    costs = {what: count / _rate(what, job) for what, count in counts.items()}
    ends = [*filter(None, graph.inputs), *map(graph.spec, graph.results)]
    return Limits(
        launch_seconds=rates.launch_seconds(device),
        memory_seconds=_memory_seconds(moved, device),
        arithmetic_seconds=_together(costs, device) if with_arithmetic else None,
        arithmetic={_in_words(what): seconds for what, seconds in costs.items()},
        bytes=moved,
        points=max((spec.numel for spec in ends), default=0),
        operators=work.operators,
        unfused_bytes=work.unfused_bytes,
        library_bytes=work.library_bytes,
        gpu_threads=_gpu_threads(device),
    )


def _memory_seconds(moved: int, device: torch.device) -> float:
    """The time to move these bytes, without the cost of the launch."""
    if device.type == "cuda":  # the next launch is made while the GPU is still copying
        probed = max(moved, _BYTES_THAT_OUTLAST_A_LAUNCH)
        return rates.copy_seconds(probed, device) * moved / probed
    return max(0.0, rates.copy_seconds(moved, device) - rates.copy_seconds(0, device))


def _together(costs: dict[Arithmetic, float], device: torch.device) -> float:
    """A CPU's divider works in parallel with its multipliers. A GPU has no separate divider."""
    total = sum(costs.values())
    slow = sum(seconds for what, seconds in costs.items() if what.kind == "slow")
    return total if device.type == "cuda" else max(slow, total - slow)


def _rate(what: Arithmetic, job: Job) -> float:
    kind, dtype = what
    if kind in _USUAL_PRICES:
        try:
            return rates.pointwise_rate(dtype, job.device, divides=kind == "slow")
        except Unavailable:
            return rates.product_rate(dtype, job.device) / _USUAL_PRICES[kind]
    now = settings.current()
    is_on = now["cudnn_tf32"] if kind == "convolution" else now["matmul_precision"] != "highest"
    applies = job.device.type == "cuda" and dtype == torch.float32
    return rates.product_rate(dtype, job.device, tf32=applies and (is_on or job.lossy))


def _in_words(what: Arithmetic) -> str:
    return f"{str(what.dtype).removeprefix('torch.')} {_WORDS[what.kind]}"


def _gpu_threads(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    each = getattr(gpu, "max_threads_per_multi_processor", _THREADS_A_MULTIPROCESSOR)
    return gpu.multi_processor_count * each
