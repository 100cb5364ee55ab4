"""What bounds a call: launches, memory or arithmetic. It only compares figures from the race."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal

from autofuse._units import amount, duration, share

Bound = Literal["launches", "memory", "arithmetic"]

#: The candidates that run one operator at a time.
_UNFUSED = ("eager", "jit")
_FREE_CALL = re.compile("view|resolve_|getitem")
#: Copying in, replaying and copying out.
_CUDA_GRAPH_LAUNCHES = 3
#: A cause that explains less of the time than this is only the largest of those measured.
_CONVINCING = 1 / 3
#: One that explains less than this is no cause at all.
_NEGLIGIBLE = 0.05
_CLOSE = 0.75
#: Real kernels match a launch or a copy, but not a probe that is all fused multiply-adds.
_ARITHMETIC_EFFICIENCY = 0.7
_NO_CAUSE = (
    "Launches, memory and arithmetic do not explain its time. Look with torch.profiler for an"
    " operator that is slow in itself, such as a sort or a gather."
)


@dataclass(frozen=True)
class Limits:
    """What one call needs at the least, on the machine that raced it."""

    #: One small operator, with the allocation of the call's outputs.
    launch_seconds: float
    #: Reading the inputs and writing the results, once.
    memory_seconds: float
    #: None where the winner was as fast as a copy, so that arithmetic cannot have mattered.
    arithmetic_seconds: float | None
    #: The seconds for each kind, such as "float64 matrix products". Kinds can overlap.
    arithmetic: dict[str, float]
    bytes: int
    #: The elements of its largest input or result.
    points: int
    #: What eager launches, and the bytes that those operators read and write.
    operators: int
    unfused_bytes: int
    #: The part of those that no fuser saves: of FFTs, matrix products and convolutions.
    library_bytes: int
    #: The threads that the GPU holds at once. None on a CPU.
    gpu_threads: int | None

    @property
    def seconds(self) -> float:
        """The machine's limit. The three can overlap, so it is the largest and not their sum."""
        return max(self.launch_seconds, self.memory_seconds, self.arithmetic_seconds or 0.0)

    def for_steps_a_pass(self, steps: int) -> Limits:
        """Of one step of a loop, if this many share their launch and their traffic."""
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
    limits: Limits
    winner: str
    seconds: float
    #: For a winner that generates code: its kernels, and the operators that it leaves to ATen.
    kernels: int | None = None
    aten_calls: tuple[str, ...] = ()

    @property
    def _is_unfused(self) -> bool:
        return self.winner.partition("+")[0] in _UNFUSED

    @property
    def _launches(self) -> int:
        if self.winner.endswith("+cudagraph"):
            return _CUDA_GRAPH_LAUNCHES
        if self._is_unfused:
            return max(1, self.limits.operators)
        calls = [name for name in self.aten_calls if not _FREE_CALL.search(name)]
        return max(1, (self.kernels or 0) + len(calls))

    @property
    def _bytes(self) -> int:
        limits = self.limits
        return max(limits.bytes, limits.unfused_bytes if self._is_unfused else limits.library_bytes)

    @property
    def _costs(self) -> dict[Bound, float]:
        """Of this winner, which may launch more and move more than the call needs."""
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

    def sentences(self) -> list[str]:
        if self.bound is None:
            return [_NO_CAUSE, self._comparison()]
        (bound, largest), (second, next_largest), _ = self._ranking
        opening = f"Bound by {bound}"
        if largest < _CONVINCING * self.seconds:
            part = share(self._costs[bound] / self.seconds)
            opening += f" more than by the others, though that explains only {part} of its time"
        elif next_largest > _CLOSE * largest:
            opening += f", with {second} close behind"
        return [f"{opening}. {self._cause()}", self._comparison()]

    def _cause(self) -> str:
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
        launches = "1 launch" if self._launches == 1 else f"{self._launches} launches"
        if limits.gpu_threads is None:
            return f"The work is too small for the cost of {launches}, so do more in each call."
        points = f"{limits.points:,} points"
        if limits.points < limits.gpu_threads:
            points += f", where this GPU holds {limits.gpu_threads:,} threads"
        return (
            f"The work ({points}) is too small for the cost of {launches}. The host sets the pace,"
            " so a faster GPU would not help: do more in each call."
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
