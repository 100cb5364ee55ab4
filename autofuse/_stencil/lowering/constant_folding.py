"""Evaluates integer tensors that depend on no input, such as `(arange(n) + 1) % n`, on demand."""

from __future__ import annotations

import torch

from autofuse import _torch
from autofuse._graph.graph import CONSTANT, Graph, Node, Ref, TensorSpec, map_refs
from autofuse._graph.operators import bind, constant_tensor, overload, schema_of
from autofuse._stencil.expression import NotLowered

_LARGEST = 1 << 20
_CPU = torch.device("cpu")


class ConstantFolder:
    def __init__(self, graph: Graph) -> None:
        self._pending: dict[Ref, Node] = {}
        self._tensors: dict[Ref, torch.Tensor] = {}
        for ref, node in graph.numbered_nodes():
            if _is_repeatable(node) and all(source in self._pending for source in node.refs()):
                self._pending[ref] = node

    def tensor(self, ref: Ref) -> torch.Tensor:
        """The value, computed on the CPU. Raises NotLowered if it is not a constant."""
        if ref not in self._pending:
            raise NotLowered("its index comes from data")
        missing, stack = set(), [ref]
        while stack:
            if (source := stack.pop()) not in missing and source not in self._tensors:
                missing.add(source)
                stack.extend(self._pending[source].refs())
        for source in sorted(missing, key=lambda source: source.index):
            self._tensors[source] = self._compute(self._pending[source])
        return self._tensors[ref]

    def _compute(self, node: Node) -> torch.Tensor:
        if node.op == CONSTANT:
            assert isinstance(node.spec, TensorSpec)
            on_host = TensorSpec(node.spec.shape, node.spec.stride, node.spec.dtype, "cpu")
            return constant_tensor(Node(CONSTANT, node.args, {}, on_host), _CPU)
        function, args, kwargs = bind(node, _CPU)
        if any(parameter.name == "device" for parameter in schema_of(node.op).arguments):
            kwargs["device"] = _CPU
        lookup = self._tensors.__getitem__
        return function(*map_refs(args, lookup), **map_refs(kwargs, lookup))


def _is_repeatable(node: Node) -> bool:
    """Whether the node is small, and gives the same elements every time and on every device."""
    spec = node.spec
    if not isinstance(spec, TensorSpec) or spec.numel > _LARGEST:
        return False
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        return False
    if not node.op.startswith("aten."):
        return node.op == CONSTANT
    return not _torch.has_tag(overload(node.op), "nondeterministic_seeded")
