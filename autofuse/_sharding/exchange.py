"""Sends and receives the halos of one stage, in one batch of point-to-point messages."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from autofuse._graph.graph import Ref, TensorSpec
from autofuse._graph.memory import byte_span, contiguous
from autofuse._sharding.communication import rank_in
from autofuse._sharding.local import LocalGraph, Piece

#: Keeps halos apart from the user's own messages.
_TAG = 0x6166
#: Each piece of a message starts at a multiple of this, so that kernels can load it in vectors.
_ALIGNMENT = 16
#: Buffers are kept for the next exchange, unless they are as large as a gathered field makes them.
_MOST_KEPT_BYTES = 64 << 20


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


class _Messages:
    """Buffers for one message to or from each peer, with a view into them for each piece."""

    def __init__(self, pieces: Sequence[tuple[TensorSpec, int]], device: torch.device) -> None:
        """Each piece comes with its peer's global rank."""
        sizes, starts = collections.Counter[int](), []
        for spec, peer in pieces:
            starts.append(sizes[peer])
            sizes[peer] += byte_span(spec) + -byte_span(spec) % _ALIGNMENT
        self.buffers = {
            peer: torch.empty(size, dtype=torch.uint8, device=device)
            for peer, size in sizes.items()
        }
        self.views = [
            self.buffers[peer][start : start + byte_span(spec)].view(spec.dtype).view(spec.shape)
            for (spec, peer), start in zip(pieces, starts, strict=True)
        ]


class _Transfer:
    """One batch of messages: one each way between this rank and each of its peers."""

    def __init__(
        self,
        mesh: Any,
        sent: Sequence[tuple[TensorSpec, int]],
        received: Sequence[tuple[TensorSpec, int]],
    ) -> None:
        self._device = torch.device(mesh.device_type)
        self._sent, self._received = (_Messages(x, _message_device(mesh)) for x in (sent, received))
        self._batch = [
            dist.P2POp(operation, buffer, peer, _group(mesh), _TAG)
            for operation, messages in ((dist.irecv, self._received), (dist.isend, self._sent))
            for peer, buffer in messages.buffers.items()
        ]
        self.bytes = sum(each.tensor.nbytes for each in self._batch)

    def start(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Send these. Returns a function that waits, and gives the tensors that were received."""
        if tensors:
            torch._foreach_copy_(self._sent.views, list(tensors))
        requests = dist.batch_isend_irecv(self._batch) if self._batch else []

        def wait() -> list[torch.Tensor]:
            for request in requests:
                request.wait()
            return [view.to(self._device) for view in self._received.views]

        return wait


class Exchange:
    def __init__(
        self, mesh: Any, local: LocalGraph, wanted: Mapping[tuple[int, ...], Sequence[Piece]]
    ) -> None:
        """`wanted` has the pieces that each rank's Graph takes, by the rank's place in the mesh."""
        own, self._mesh, self._pieces = rank_in(mesh).coordinate, mesh, local.pieces
        # Sender and receiver list the pieces between them in the same order.
        #: The positions of the halos among the Graph's inputs, each with its owner's global rank.
        self._incoming = [
            (position, int(mesh.mesh[piece.owner]))
            for position, piece in enumerate(local.pieces)
            if piece.owner != own
        ]
        self._incoming_specs = [(local.graph.spec(Ref(n)), peer) for n, peer in self._incoming]
        self._outgoing = [
            (piece.value, piece.slices, int(mesh.mesh[place]))
            for place, pieces in wanted.items()
            for piece in pieces
            if piece.owner == own != place
        ]
        self._transfer: _Transfer | None = None

    def start(self, shards: Mapping[int, Any]) -> Callable[[], list[Any]]:
        """Returns a function that waits for the halos, and gives the local Graph's inputs.

        `shards` has this rank's shard of each value. The next exchange overwrites the halos.
        """
        sent = [shards[value][slices] for value, slices, _ in self._outgoing]
        transfer = self._transfer or _Transfer(
            self._mesh, _specs(sent, [to for *_, to in self._outgoing]), self._incoming_specs
        )
        self._transfer = transfer if transfer.bytes <= _MOST_KEPT_BYTES else None
        wait, inputs = transfer.start(sent), [shards[piece.value] for piece in self._pieces]

        def finish() -> list[Any]:
            for (position, _), halo in zip(self._incoming, wait(), strict=True):
                inputs[position] = halo
            return inputs

        return finish

    def add_gradients(self, of_pieces: Sequence[Any], totals: Mapping[int, torch.Tensor]) -> None:
        """The reverse: each piece's gradient goes to its owner, who adds it to the shard's."""
        sent = {n: to for n, to in self._incoming if self._pieces[n].value in totals}
        gradients = [of_pieces[position] for position in sent]
        targets = [each for each in self._outgoing if each[0] in totals]
        parts = [totals[value][slices] for value, slices, _ in targets]
        transfer = _Transfer(
            self._mesh, _specs(gradients, sent.values()), _specs(parts, [to for *_, to in targets])
        )
        for part, gradient in zip(parts, transfer.start(gradients)(), strict=True):
            part += gradient
        for piece, gradient in zip(self._pieces, of_pieces, strict=True):
            if piece.box is None and piece.value in totals:
                totals[piece.value].add_(gradient)


def _specs(tensors: Sequence[torch.Tensor], peers: Iterable[int]) -> list[tuple[TensorSpec, int]]:
    return [(contiguous(TensorSpec.of(x)), peer) for x, peer in zip(tensors, peers, strict=True)]
