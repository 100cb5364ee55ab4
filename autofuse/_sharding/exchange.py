"""Sends and receives the halos of one stage, in one batch of point-to-point messages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from autofuse._graph.graph import TensorSpec
from autofuse._sharding.communication import rank_in
from autofuse._sharding.local import LocalGraph, Piece

#: Keeps halos apart from the user's own messages.
_TAG = 0x6166
#: Tensors, each with the global rank that it goes to or comes from.
Messages = Sequence[tuple[torch.Tensor, int]]


def _group(mesh: Any) -> Any:
    """Diagonal neighbours share none of a mesh's groups, so they need the default one."""
    return mesh.get_group(0) if mesh.ndim == 1 else dist.group.WORLD


def _message_device(mesh: Any) -> torch.device:
    """Gloo sends only from the CPU, so with it the halos of CUDA tensors pass through there."""
    is_gloo = f"{mesh.device_type}:gloo" in dist.get_backend_config(_group(mesh))
    return torch.device("cpu" if is_gloo else mesh.device_type)


def can_connect(mesh: Any) -> bool:
    """NCCL needs all ranks of a group in its first operation, so none may be outside the mesh."""
    return _message_device(mesh).type == "cpu" or dist.get_world_size(_group(mesh)) == mesh.size()


def connect(mesh: Any) -> None:
    """Run that first operation. All ranks of the mesh must call this before an exchange."""
    if (device := _message_device(mesh)).type != "cpu":
        dist.all_reduce(torch.zeros(1, device=device), group=_group(mesh))


class Exchange:
    def __init__(
        self, mesh: Any, local: LocalGraph, wanted: Mapping[tuple[int, ...], Sequence[Piece]]
    ) -> None:
        """`wanted` has the pieces that each rank's Graph takes, by the rank's place in the mesh."""
        own, self._device = rank_in(mesh).coordinate, torch.device(mesh.device_type)
        self._group, self._message_device = _group(mesh), _message_device(mesh)
        self._pieces = local.pieces
        specs: Any = local.graph.inputs
        # Sender and receiver list the pieces between them in the same order.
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

    def start(self, shards: Mapping[int, Any]) -> Callable[[], list[Any]]:
        """Returns a function that waits for the halos, and gives the local Graph's inputs.

        `shards` has this rank's shard of each value.
        """
        inputs = [shards[piece.value] for piece in self._pieces]
        for position, spec, _ in self._incoming:
            inputs[position] = torch.empty(spec.shape, dtype=spec.dtype, device=self._device)
        wait = self._transfer(
            [(shards[piece.value][piece.slices].contiguous(), to) for piece, to in self._outgoing],
            [(inputs[position], source) for position, _, source in self._incoming],
        )

        def finish() -> list[Any]:
            wait()
            return inputs

        return finish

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
        self._transfer(sent, received)()
        for (part, _), (gradient, _) in zip(parts, received, strict=True):
            part += gradient
        for piece, gradient in zip(self._pieces, of_pieces, strict=True):
            if piece.box is None and piece.value in wanted:
                totals[piece.value].add_(gradient)

    def _transfer(self, sent: Messages, received: Messages) -> Callable[[], None]:
        """Starts one message each way between two ranks. Returns a function that waits for them."""
        device, incoming = self._message_device, _bytes_by_peer(received)
        buffers = {
            peer: torch.empty(sum(map(len, parts)), dtype=torch.uint8, device=device)
            for peer, parts in incoming.items()
        }
        packed = {peer: torch.cat(parts).to(device) for peer, parts in _bytes_by_peer(sent).items()}
        batch = [
            dist.P2POp(operation, buffer, peer, self._group, _TAG)
            for operation, messages in ((dist.irecv, buffers), (dist.isend, packed))
            for peer, buffer in messages.items()
        ]
        requests = dist.batch_isend_irecv(batch) if batch else []

        def wait() -> None:
            for request in requests:
                request.wait()
            batch.clear()  # it has kept the buffers alive until now
            for peer, parts in incoming.items():
                for part, x in zip(parts, buffers[peer].split([*map(len, parts)]), strict=True):
                    part.copy_(x)

        return wait


def _bytes_by_peer(tensors: Messages) -> dict[int, list[torch.Tensor]]:
    found: dict[int, list[torch.Tensor]] = {}
    for tensor, peer in tensors:
        flat = tensor.as_strided((tensor.numel(),), (1,))
        found.setdefault(peer, []).append(flat.view(torch.uint8))
    return found
