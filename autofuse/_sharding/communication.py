"""Everything that ranks say to each other: votes, halos and sums, on the tensors' own mesh."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from autofuse._errors import Disagreement
from autofuse._graph.graph import TensorSpec
from autofuse._sharding.boxes import Axes, Rank
from autofuse._sharding.local import Local, Piece

#: Keeps halos apart from the user's own messages.
_TAG = 0x6166
OTHER_GRAPHS = "its ranks have come to different graphs, as when only one prints within a step"


def rank_in(mesh: Any) -> Rank:
    return Rank(tuple(mesh.shape), tuple(mesh.get_coordinate()))


class Intent(enum.IntEnum):
    """What a rank is about to do with sharded tensors."""

    EAGER = enum.auto()
    GRAPH = enum.auto()
    LOOP = enum.auto()


class Decision(NamedTuple):
    #: The iterations that all ranks can run. With none, a loop leaves its next one to a graph.
    iterations: int
    all_have_planned: bool


def vote(
    mesh: Any, intent: Intent, what: str = "", count: int = 1, has_planned: bool = True
) -> Decision:
    """Each rank's Python runs by itself, so before any halo is sent they compare their next steps.

    It raises Disagreement on every rank, or on none.
    """
    signature = int.from_bytes(hashlib.sha256(f"{intent} {what}".encode()).digest()[:7], "big")
    while True:
        votes = [signature, -signature, -intent, count, has_planned]
        least = torch.tensor(votes, dtype=torch.int64, device=mesh.device_type)
        for dimension in range(mesh.ndim):
            dist.all_reduce(least, dist.ReduceOp.MIN, mesh.get_group(dimension))
        lowest, minus_highest, minus_intent, shared_count, have_planned = least.tolist()
        if lowest == -minus_highest:
            return Decision(shared_count, bool(have_planned))
        if intent is Intent.LOOP:
            return Decision(0, False)
        if -minus_intent != Intent.LOOP:  # or else those ranks will vote again, without the loop
            raise Disagreement(OTHER_GRAPHS)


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


class Exchange:
    """The halos of one stage. `wanted` has the pieces that each rank takes, by its place."""

    def __init__(
        self, mesh: Any, local: Local, wanted: Mapping[tuple[int, ...], Sequence[Piece]]
    ) -> None:
        own, self._device = rank_in(mesh).coordinate, torch.device(mesh.device_type)
        self._pieces = local.pieces
        specs: Any = local.graph.inputs
        #: Each with the other rank. Both sides list a pair's messages in the same order.
        self._incoming: list[tuple[int, TensorSpec, int]] = [
            (position, specs[position], int(mesh.mesh[piece.owner]))
            for position, piece in enumerate(local.pieces)
            if piece.owner != own
        ]
        self._outgoing = [
            (piece, int(mesh.mesh[place]))
            for place, pieces in wanted.items()
            for piece in pieces
            if piece.owner == own != place
        ]

    def pieces(self, shards: Mapping[int, Any]) -> list[Any]:
        """The local Graph's inputs, from this rank's shard of each value."""
        found = [shards[piece.value] for piece in self._pieces]
        for position, spec, _ in self._incoming:
            found[position] = torch.empty(spec.shape, dtype=spec.dtype, device=self._device)
        _transfer(
            [(shards[piece.value][piece.slices].contiguous(), to) for piece, to in self._outgoing],
            [(found[position], source) for position, _, source in self._incoming],
        )
        return found

    def add_gradients(
        self, of_pieces: Sequence[Any], totals: Mapping[int, torch.Tensor], wanted: Collection[int]
    ) -> None:
        """The reverse: each piece's gradient goes to its owner, and is added to that shard's."""
        sent = [
            (of_pieces[n].contiguous(), to)
            for n, _, to in self._incoming
            if self._pieces[n].value in wanted
        ]
        parts = [
            (totals[p.value][p.slices], source) for p, source in self._outgoing if p.value in wanted
        ]
        received = [(part.new_empty(part.shape), source) for part, source in parts]
        _transfer(sent, received)
        for (part, _), (gradient, _) in zip(parts, received, strict=True):
            part += gradient
        for piece, gradient in zip(self._pieces, of_pieces, strict=True):
            if piece.box is None and piece.value in wanted:
                totals[piece.value].add_(gradient)


def _transfer(
    sent: Sequence[tuple[torch.Tensor, int]], received: Sequence[tuple[torch.Tensor, int]]
) -> None:
    """In one batch, with one message each way between two ranks."""
    outgoing, incoming = _bytes_by_peer(sent), _bytes_by_peer(received)
    buffers = {peer: parts[0].new_empty(sum(map(len, parts))) for peer, parts in incoming.items()}
    batch = [dist.P2POp(dist.irecv, each, peer, tag=_TAG) for peer, each in buffers.items()]
    batch += [dist.P2POp(dist.isend, torch.cat(x), peer, tag=_TAG) for peer, x in outgoing.items()]
    for request in dist.batch_isend_irecv(batch) if batch else ():
        request.wait()
    for peer, parts in incoming.items():
        for part, values in zip(parts, buffers[peer].split([*map(len, parts)]), strict=True):
            part.copy_(values)


def _bytes_by_peer(tensors: Sequence[tuple[torch.Tensor, int]]) -> dict[int, list[torch.Tensor]]:
    found: dict[int, list[torch.Tensor]] = {}
    for tensor, peer in tensors:
        flat = tensor.as_strided((tensor.numel(),), (1,))
        found.setdefault(peer, []).append(flat.view(torch.uint8))
    return found
