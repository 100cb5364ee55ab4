"""Collectives on the tensors' own mesh: all-reduces, and votes on what to run next."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from autofuse._errors import Disagreement
from autofuse._sharding.boxes import Axes, Rank

OTHER_GRAPHS = "its ranks have come to different graphs, as when only one prints within a step"


def rank_in(mesh: Any) -> Rank:
    return Rank(tuple(mesh.shape), tuple(mesh.get_coordinate()))


class Intent(enum.IntEnum):
    """What a rank is about to do with sharded tensors."""

    EAGER = enum.auto()
    GRAPH = enum.auto()
    LOOP = enum.auto()


class Decision(NamedTuple):
    #: The iterations that all ranks can run. If 0, a loop runs its next iteration as a plain graph.
    iterations: int
    #: Whether every rank has planned its exchanges already.
    all_have_planned: bool
    #: Whether every rank is ready to time a loop's halo depths.
    all_may_race: bool = False


def vote(
    mesh: Any,
    intent: Intent,
    what: str = "",
    count: int = 1,
    has_planned: bool = True,
    may_race: bool = False,
) -> Decision:
    """Check that all ranks are about to run the same thing, before any halo is sent.

    Each rank runs its own Python, so they can come to different graphs. Then Disagreement is raised
    on every rank.
    """
    signature = int.from_bytes(hashlib.sha256(f"{intent} {what}".encode()).digest()[:7], "big")
    while True:
        votes = [signature, -signature, -intent, count, has_planned, may_race]
        lowest, minus_highest, minus_intent, iterations, planned, races = minimum(mesh, votes)
        if lowest == -minus_highest:
            return Decision(iterations, bool(planned), bool(races))
        if intent is Intent.LOOP:
            return Decision(0, False)
        if -minus_intent != Intent.LOOP:  # ranks that proposed a loop will vote again without it
            raise Disagreement(OTHER_GRAPHS)


def minimum(mesh: Any, numbers: Sequence[int]) -> list[int]:
    """Element by element, over all ranks. It stays on the CPU if it can, to let a GPU run ahead."""
    has_cpu_backend = "cpu:" in dist.get_backend_config(mesh.get_group(0))
    device = "cpu" if has_cpu_backend else mesh.device_type
    least = torch.tensor(numbers, dtype=torch.int64, device=device)
    for dimension in range(mesh.ndim):
        dist.all_reduce(least, dist.ReduceOp.MIN, mesh.get_group(dimension))
    return least.tolist()


def from_every_rank(mesh: Any, own: Any) -> list[Any]:
    found = [own]
    for dimension, size in enumerate(mesh.shape):
        lists: list[Any] = [None] * size
        dist.all_gather_object(lists, found, mesh.get_group(dimension))
        found = [each for part in lists for each in part]
    return found


def summed(tensor: torch.Tensor, mesh: Any, dimensions: Iterable[int]) -> torch.Tensor:
    """Over these dimensions of the mesh."""
    dtype = torch.int32 if tensor.dtype in (torch.bool, torch.int16) else tensor.dtype
    total = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
    for dimension in dimensions:
        dist.all_reduce(total, group=mesh.get_group(dimension))
    return total.to(tensor.dtype)


def sharded_along(axes: Axes) -> list[int]:
    return [dimension for dimension, axis in enumerate(axes) if axis is not None]
