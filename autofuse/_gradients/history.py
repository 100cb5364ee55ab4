"""Rebuild autograd's own graph for a call from its saved values, for second derivatives."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._gradients.adjoint import differentiably
from autofuse._graph import effects
from autofuse._graph.graph import Graph, Ref, TensorSpec
from autofuse._graph.operators import place


class Links:
    """Keeps the autograd edges of some tensors alive, without keeping their memory.

    A *link* is a tensor of zeros with stride 0, whose gradient flows back to those tensors.
    """

    def __init__(self, specs: Sequence[TensorSpec], device: torch.device) -> None:
        self._specs = specs
        #: The tensors of each dtype and device share one link, in which they lie end to end.
        self._kinds: dict[tuple[torch.dtype, str], list[int]] = {}
        for position, spec in enumerate(specs):
            self._kinds.setdefault((spec.dtype, spec.device), []).append(position)
        self.blanks = [
            torch.zeros((), dtype=dtype, device=place(where, device)).expand(
                sum(specs[position].numel for position in members)
            )
            for (dtype, where), members in self._kinds.items()
        ]
        #: A function that takes the tensors, and returns the links.
        self.to = functools.partial(_torch.bare_apply(_Link), self)

    def apart(self, links: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Split the links, or their gradients, into one piece for each tensor."""
        found: dict[int, torch.Tensor] = {}
        for link, members in zip(links, self._kinds.values(), strict=True):
            pieces = link.split([self._specs[position].numel for position in members])
            found.update(zip(members, pieces, strict=True))
        return [found[position].reshape(spec.shape) for position, spec in enumerate(self._specs)]


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, links: Links, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.links = links
        return tuple([blank.data for blank in links.blanks])

    @staticmethod
    @_torch.hide_from_dynamo
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        return (None, *context.links.apart(gradients))


def completed(graph: Graph, known: Mapping[Ref, Any], device: torch.device) -> list[Any]:
    """The Graph's inputs, with tensors of ones in place of those that were not saved."""

    def ones(spec: TensorSpec) -> torch.Tensor:
        where = place(spec.device, device)
        storage = torch.ones(spec.span, dtype=spec.dtype, device=where)
        return storage.as_strided(spec.shape, spec.stride)

    refs = map(Ref, range(len(graph.inputs)))
    return [known[ref] if ref in known else ones(graph.spec(ref)) for ref in refs]


def replayed(
    graph: Graph,
    known: Mapping[Ref, Any],
    histories: Mapping[Ref, torch.Tensor | None],
    device: torch.device,
) -> list[Any]:
    """Run the Graph under autograd, and return its inputs and then its outputs.

    Only the values that follow from the `known` ones are right, but no gradient reads any other.
    Each value in `histories` needs a gradient: as a leaf if its entry is None, and otherwise as a
    function of that tensor.
    """

    def settled(ref: Ref, value: Any) -> Any:
        if ref not in histories:
            return value
        if (history := histories[ref]) is None:
            return value.detach().requires_grad_()
        return _overwritten(torch.empty_like(value).copy_(history), value)

    inputs = [v.detach() if torch.is_tensor(v) else v for v in completed(graph, known, device)]
    values = [settled(Ref(index), value) for index, value in enumerate(inputs)]
    with effects.generators_kept(graph, device):
        for ref, node in graph.numbered_nodes():
            value = differentiably(node, values, device)
            values.append(settled(ref, _overwritten(value, known[ref]) if ref in known else value))
    return [*values[: len(inputs)], *(values[ref.index] for ref in graph.outputs)]


def _overwritten(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Replace the data without a version bump, since the tensor's operator may have saved it."""
    tensor.data.copy_(value.detach())
    return tensor
