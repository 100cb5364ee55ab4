"""The verdict in a report: whether launches, memory or arithmetic bound the winner's speed.

The race measures `Limits` and stores them in the cache. Nothing here times anything.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal

from autofuse._units import amount, count, duration, share

Bound = Literal["launches", "memory", "arithmetic"]

#: ATen operators that launch no kernel.
_FREE_OPERATORS = re.compile("view|resolve_|getitem")
#: A CUDA graph copies the inputs in, replays, and copies the results out.
_CUDA_GRAPH_LAUNCHES = 3
#: If the largest cost explains less than this share of the winner's time, the verdict says so.
_CONVINCING = 1 / 3
#: If it explains less than this share, there is no verdict.
_NEGLIGIBLE = 0.05
#: The second cost is mentioned if it is at least this share of the largest.
_CLOSE = 0.75
#: The arithmetic rate is measured on pure multiply-adds. Real kernels reach about this share of it.
_ARITHMETIC_EFFICIENCY = 0.7
_NO_CAUSE = (
    "Launches, memory and arithmetic do not explain its time. Look with torch.profiler for an"
    " operator that is slow in itself, such as a sort or a gather."
)


#: The candidates that run one operator at a time. Their variants, such as `eager+tf32`, do too.
UNFUSED_CANDIDATES = ("eager", "jit")


def is_unfused(candidate: str) -> bool:
    return candidate.partition("+")[0] in UNFUSED_CANDIDATES


@dataclass(frozen=True)
class Limits:
    """The least time that one call needs on the machine that raced it, and the counts behind it."""

    #: The time of one small operator, with the allocation of the call's outputs.
    launch_seconds: float
    #: The time to read the inputs and write the results, once.
    memory_seconds: float
    #: None where the winner was as fast as a copy, so that arithmetic cannot have mattered.
    arithmetic_seconds: float | None
    #: The seconds for each kind, such as "float64 matrix products". Kinds can run at once.
    arithmetic: dict[str, float]
    #: The size of the inputs and the results.
    bytes: int
    #: The number of elements in the largest input or result.
    points: int
    #: How many operators eager launches, and the bytes that they read and write.
    operators: int
    unfused_bytes: int
    #: The part of `unfused_bytes` that FFTs, matrix products and convolutions move. It cannot be
    #: fused away.
    library_bytes: int
    #: The threads that the GPU holds at once. None on a CPU.
    gpu_threads: int | None

    @property
    def seconds(self) -> float:
        """The machine's limit. The three costs overlap, so it is the largest and not their sum."""
        return max(self.launch_seconds, self.memory_seconds, self.arithmetic_seconds or 0.0)

    def for_steps_a_pass(self, steps: int) -> Limits:
        """The limits of one step of a loop, if `steps` steps share one pass through memory."""
        return dataclasses.replace(
            self,
            launch_seconds=self.launch_seconds / steps,
            memory_seconds=self.memory_seconds / steps,
            bytes=self.bytes // steps,
        )

    def share_reached(self, seconds: float) -> float:
        return min(1.0, self.seconds / seconds)  # a limit is measured too, so it can be beaten


@dataclass(frozen=True)
class Verdict:
    """Compares the winner's time with what its launches, memory traffic and arithmetic cost."""

    limits: Limits
    winner: str
    seconds: float
    #: For a winner that generates code: its kernels, and the operators that it leaves to ATen.
    kernels: int | None = None
    aten_calls: tuple[str, ...] = ()

    @property
    def _launches(self) -> int:
        if self.winner.endswith("+cudagraph"):
            return _CUDA_GRAPH_LAUNCHES
        if is_unfused(self.winner):
            return max(1, self.limits.operators)
        calls = [name for name in self.aten_calls if not _FREE_OPERATORS.search(name)]
        return max(1, (self.kernels or 0) + len(calls))

    @property
    def _bytes(self) -> int:
        limits = self.limits
        moved = limits.unfused_bytes if is_unfused(self.winner) else limits.library_bytes
        return max(limits.bytes, moved)

    @property
    def _costs(self) -> dict[Bound, float]:
        """In seconds. The winner may launch more and move more than the call strictly needs."""
        limits = self.limits
        return {
            "launches": limits.launch_seconds * self._launches,
            "memory": limits.memory_seconds * self._bytes / max(limits.bytes, 1),
            "arithmetic": limits.arithmetic_seconds or 0.0,
        }

    @property
    def _ranking(self) -> list[tuple[Bound, float]]:
        """The causes by the time that each is likely to take, the largest first."""
        likely = self._costs
        likely["arithmetic"] /= _ARITHMETIC_EFFICIENCY
        return sorted(likely.items(), key=lambda pair: -pair[1])

    @property
    def bound(self) -> Bound | None:
        bound, largest = self._ranking[0]
        return bound if largest >= _NEGLIGIBLE * self.seconds else None

    def sentences(self) -> tuple[str, str]:
        """What bounds the winner and what would help; and how near it is to the machine's limit."""
        if self.bound is None:
            return _NO_CAUSE, self._comparison()
        (bound, largest), (second, next_largest), _ = self._ranking
        opening = f"Bound by {bound}"
        if largest < _CONVINCING * self.seconds:
            part = share(self._costs[bound] / self.seconds)
            opening += f", though that explains only {part} of its time"
        elif next_largest > _CLOSE * largest:
            opening += f", with {second} close behind"
        return f"{opening}. {self._advice()}", self._comparison()

    def _advice(self) -> str:
        limits = self.limits
        if self.bound == "arithmetic":
            kinds = sorted(limits.arithmetic.items(), key=lambda pair: -pair[1])[:2]
            listed = ", and ".join(f"{duration(seconds)} for {kind}" for kind, seconds in kinds)
            return f"It needs {listed}."
        if self.bound == "memory":
            if self._bytes > 1.5 * limits.bytes:
                return (
                    "Operators that are not fused pass their results through memory, so"
                    f" {self.winner} moves at least {amount(self._bytes, 'B')}."
                )
            return "To go much faster, move fewer bytes or take several steps in one call."
        launches = count(self._launches, "launch", "launches")
        if limits.gpu_threads is None:
            return f"The work is small beside the fixed cost of {launches}: do more in each call."
        points = f"{limits.points:,} points"
        if limits.points < limits.gpu_threads:
            points += f", where this GPU holds {limits.gpu_threads:,} threads"
        return (
            f"The work ({points}) is small beside the fixed cost of {launches}. The GPU waits for"
            " the CPU, so a faster GPU would not help: do more in each call."
        )

    def _comparison(self) -> str:
        limits = self.limits
        parts = [
            f"a launch takes {duration(limits.launch_seconds)}",
            f"moving {amount(limits.bytes, 'B')} takes {duration(limits.memory_seconds)}",
        ]
        if limits.arithmetic_seconds is not None:
            parts.append(f"the arithmetic takes {duration(limits.arithmetic_seconds)}")
        reached = share(limits.share_reached(self.seconds))
        return f"{self.winner} reaches {reached} of the machine's limit: {', '.join(parts)}."
