"""A second worker, which makes the slowest build while the first races the quick candidates."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

from autofuse._graph.graph import Graph
from autofuse._graph.memory import byte_span
from autofuse._tuning import allowances, process

#: What a worker and its compiler take, on the host or on a GPU, beside its copies of the inputs.
_WORKER_BYTES = 1 << 30
#: It may take only this share of the memory, so that it squeezes no candidate out.
_SHARE = 1 / 4
#: Up to this many elements, torch runs an operator on one thread.
_GRAIN = 1 << 15
_UNTIMED_STEPS = ("build", "load", "verify", "deviation")


def has_spare_core(graph: Graph, device: torch.device) -> bool:
    """Threads that share a core wait for it after every operator."""
    specs = (*graph.inputs, *(node.spec for node in graph.nodes))
    is_threaded = device.type == "cpu" and any(getattr(s, "numel", 0) > _GRAIN for s in specs)
    return min(allowances.processors().values()) > (torch.get_num_threads() if is_threaded else 1)


def has_memory(graph: Graph, device: torch.device, copies: int = 2) -> bool:
    """For a worker that the user is not waiting for, with this many copies of the inputs."""
    free = allowances.memory()
    if device.type == "cuda":
        free = min(free, torch.cuda.mem_get_info(device)[0])
    return _WORKER_BYTES + copies * sum(map(byte_span, filter(None, graph.inputs))) <= _SHARE * free


class HeadStart:
    def __init__(self, worker: process.Worker, opening: dict[str, Any], *build: Any) -> None:
        """`build` is the arguments of the build step. Nothing here waits for the worker."""
        self.worker = worker
        if opening["device"] == "cpu":
            # It is often killed in mid-build, and the compiler's files must go with it. A GPU's
            # are written atomically, and loading the build needs them where they usually are.
            environment = {**opening["environment"], "TMPDIR": str(worker.scratch)}
            opening = {**opening, "environment": environment}
        worker.send(opening)
        worker.send({"step": "build", "arguments": build})

    def beside(self, step: str) -> contextlib.AbstractContextManager[None]:
        """For as long as the first worker takes this step."""
        return contextlib.nullcontext() if step in _UNTIMED_STEPS else self.worker.paused()

    def answer(self, seconds: float) -> dict[str, Any] | None:
        """To the build, or None if the worker could not get as far as trying it."""
        deadline = time.monotonic() + seconds
        try:
            if "status" in self.worker.receive(seconds):
                return None
        except process.WorkerDied:
            return None
        return self.worker.receive(deadline - time.monotonic())
