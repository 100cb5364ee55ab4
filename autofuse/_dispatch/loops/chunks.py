"""Cuts a long loop into chunks, between which Ctrl-C and tuning have their turn."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch

from autofuse._backends.protocol import Runner
from autofuse._graph.graph import Graph
from autofuse._graph.loops import MAX_COUNT, LoopResult, Sliced, repeater, steps_a_pass

#: The longest that Ctrl-C should wait. Each chunk maps fresh buffers, so shorter ones cost time.
CHUNK_SECONDS = 0.3


class ChunkRunner:
    def __init__(self, graph: Graph, runner: Runner, seconds: float, device: torch.device) -> None:
        """`seconds` is an estimate for one iteration."""
        self._repeat, self._multiple = repeater(graph, runner), steps_a_pass(runner)
        self.seconds = self._estimate = seconds
        self._device = device
        # On a GPU, Ctrl-C also waits for the chunk before.
        self._most_seconds = CHUNK_SECONDS / (2 if device.type == "cuda" else 1)
        self._busy_until = 0.0

    def longest(self) -> int:
        """The most iterations that a chunk should have."""
        passes = min(int(self._most_seconds / self.seconds), MAX_COUNT) // self._multiple
        return max(passes, 1) * self._multiple

    def run(self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool) -> LoopResult:
        start = time.monotonic()
        if self._busy_until > start + self._most_seconds / 2:  # too far ahead of the GPU
            torch.cuda.current_stream(self._device).synchronize()
            self._busy_until = start = time.monotonic()
        finished = self._repeat(count, inputs, sliced, stops)
        seconds = time.monotonic() - start
        if self._device.type == "cuda" and not stops:
            self._busy_until = max(self._busy_until, start) + finished.done * self.seconds
        if seconds > 1.5 * CHUNK_SECONDS:  # as on subnormal numbers, or on a busy machine
            self.seconds = seconds / count
        else:  # whatever slowed an earlier chunk may have passed
            self.seconds = max(min(self.seconds, seconds / count), self._estimate)
        return finished


def estimated_seconds(operators: int, largest: int) -> float:
    """For an iteration that nothing has timed, from the elements of its largest tensor."""
    return max(operators, 1) * (5e-6 + largest * 1e-9)
