"""Remove the tensors of zeros that autograd makes for views and gathers.

    g + index_put(zeros, i, v)                                   →   index_put(g, i, v)
    slice_scatter(g, zeros, r) + slice_scatter(zeros, h, r)      →   slice_scatter(g, h, r)
    slice_scatter(g, slice(g, r), r)                             →   g

So the gradient of `u[20, 30] += q` leaves `g` as it is, and that of `u[i]` adds to it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from autofuse._graph.builder import Builder
from autofuse._graph.cuts import Subgraph
from autofuse._graph.graph import Graph, Node, Ref, map_refs
from autofuse._graph.operators import UNCHECKED_PUT, base_name, named_arguments

_ADD, _PUT = "aten.add.Tensor", "aten.index_put.default"
#: The forward pass has checked the indices. A GPU may add these terms in any order.
_UNCHECKED_PUT = UNCHECKED_PUT if hasattr(torch.ops.aten, base_name(UNCHECKED_PUT)) else _PUT
_SCATTERS = ("_index_put_impl", "_unsafe_index_put", "index_put", "index_add", "scatter_add")
_WRITES = {"slice_scatter": "slice", "select_scatter": "select"}


def simplified(part: Subgraph) -> Subgraph:
    graph = part.graph
    builder = _Simplifier(graph)
    new = {Ref(index): Ref(index) for index in range(len(graph.inputs))}
    inputs = list(new)
    for ref, node in graph.numbered_nodes():
        args, kwargs = map_refs((node.args, node.kwargs), new.__getitem__)
        new[ref] = builder.simplest(Node(node.op, args, kwargs, node.spec))
    outputs = [builder.laid_out(new[ref], graph.spec(ref)) for ref in graph.outputs]
    result = builder.part(inputs, outputs)
    return Subgraph(result.graph, [part.takes[index] for index in result.takes])


class _Simplifier(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.inputs)
        #: For each accumulating scatter into zeros, the node as autograd gave it.
        self._onto_zeros: dict[Ref, Node] = {}

    def simplest(self, node: Node) -> Ref:
        """Add the node, or something simpler with the same value."""
        name = base_name(node.op)
        if name == "clone":
            return node.args[0]
        if name in _WRITES:
            return self._written(node)
        if node.op == _ADD and (found := self._sum(node)):
            return found
        if name in _SCATTERS:
            return self._scattered(node)
        return self.add(node.op, node.args, node.spec, **node.kwargs)

    def _is_zero(self, ref: Ref) -> bool:
        node = self.producer(ref)
        return node is not None and node.op == "aten.full.default" and node.args[1] == 0

    def _region(self, node: Node, shape: tuple[int, ...]) -> tuple[int, Any]:
        """The axis that a slice, select or scatter acts on, and the positions on that axis."""
        arguments = named_arguments(node)
        axis = arguments["dim"] % len(shape)
        if "index" in arguments:
            return axis, arguments["index"] % shape[axis]
        return axis, range(shape[axis])[arguments["start"] : arguments["end"] : arguments["step"]]

    def _written(self, node: Node) -> Ref:
        (whole, part), shape = node.args[:2], self.spec(node.args[0]).shape
        view, region = self.producer(part), self._region(node, shape)
        is_own = (
            view and base_name(view.op) == _WRITES[base_name(node.op)] and view.args[0] == whole
        )
        if view and is_own and self._region(view, shape) == region:
            return whole
        if self._is_zero(whole) and self._is_zero(part):
            return whole
        if region[1] == range(shape[region[0]]) and self.spec(part).dtype == self.spec(whole).dtype:
            return part
        return self.add(node.op, node.args, node.spec, **node.kwargs)

    def _sum(self, node: Node) -> Ref | None:
        spec: Any = node.spec
        kinds = {
            type(arg) is Ref and (self.spec(arg).shape, self.spec(arg).dtype) for arg in node.args
        }
        if node.kwargs or kinds != {(spec.shape, spec.dtype)}:
            return None
        for this, other in (node.args[::-1], node.args):
            if self._is_zero(this):
                return other
            if scatter := self._onto_zeros.get(this):
                return self.simplest(dataclasses.replace(scatter, args=(other, *scatter.args[1:])))
            part, rest = self.producer(this), self.producer(other)
            if part and rest and part.op == rest.op and base_name(part.op) in _WRITES:
                is_same_region = self._region(part, spec.shape) == self._region(rest, spec.shape)
                if is_same_region and self._is_zero(part.args[0]):
                    pieces = rest.args[1], part.args[1]
                    within = self.simplest(Node(_ADD, pieces, {}, self.spec(pieces[0])))
                    args = rest.args[0], within, *rest.args[2:]
                    return self._written(dataclasses.replace(rest, args=args))
        return None

    def _scattered(self, node: Node) -> Ref:
        arguments = named_arguments(node)
        adds = arguments.get("accumulate", True)
        if "accumulate" in arguments:
            args = tuple(arguments[name] for name in ("self", "indices", "values", "accumulate"))
            are_integers = all(self.spec(i).dtype == torch.int64 for i in args[1] if i)
            node = Node(_UNCHECKED_PUT if adds and are_integers else _PUT, args, {}, node.spec)
        result = self.add(node.op, node.args, node.spec, **node.kwargs)
        if adds and self._is_zero(node.args[0]):
            self._onto_zeros[result] = node
        return result
