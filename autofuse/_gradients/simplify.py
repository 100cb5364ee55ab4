"""Removes the fields of zeros that autograd makes for views and gathers.

    g + index_put(zeros, i, v)                                   →   index_put(g, i, v)
    slice_scatter(g, zeros, r) + slice_scatter(zeros, h, r)      →   slice_scatter(g, h, r)
    slice_scatter(g, slice(g, r), r)                             →   g

So the gradient of `u[20, 30] += q` leaves `g` as it is, and that of `u[i]` adds to it.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from autofuse._graph.builder import Builder
from autofuse._graph.cuts import Part
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec, map_refs
from autofuse._graph.memory import contiguous
from autofuse._graph.operators import base_name, named_arguments

_ADD, _INDEX_PUT = "aten.add.Tensor", "aten.index_put.default"
_WRITES = {"slice_scatter": "slice", "select_scatter": "select"}


def simplified(part: Part) -> Part:
    graph = part.graph
    builder = _Simplifier(graph)
    new = {Ref(index): Ref(index) for index in range(len(graph.inputs))}
    inputs = list(new)
    for ref, node in graph.numbered_nodes():
        args, kwargs = map_refs((node.args, node.kwargs), new.__getitem__)
        new[ref] = builder.simplest(Node(node.op, args, kwargs, node.spec))
    outputs = [builder.laid_out(new[ref], graph.spec(ref)) for ref in graph.outputs]
    result = builder.part(inputs, outputs)
    return Part(result.graph, [part.takes[index] for index in result.takes])


class _Simplifier(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.inputs)
        #: For each accumulating scatter into zeros, the node as autograd gave it.
        self._onto_zeros: dict[Ref, Node] = {}

    def simplest(self, node: Node) -> Ref:
        name = base_name(node.op)
        if name == "clone":
            return node.args[0]
        if name in _WRITES:
            return self._written(node)
        if node.op == _ADD and (found := self._sum(node)):
            return found
        if name in ("_index_put_impl", "index_put", "index_add", "scatter_add"):
            return self._scattered(node)
        return self.add(node.op, node.args, node.spec, **node.kwargs)

    def _is_zero(self, ref: Ref) -> bool:
        node = self.producer(ref)
        return node is not None and node.op == "aten.full.default" and node.args[1] == 0

    def _region(self, node: Node, shape: tuple[int, ...]) -> tuple[int, Any]:
        """The axis, and the positions on it, of a view or of a write to one."""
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
        if "accumulate" in arguments:
            names = "self", "indices", "values", "accumulate"
            node = Node(_INDEX_PUT, tuple(arguments[name] for name in names), {}, node.spec)
        adds = arguments.get("accumulate", True)
        result = adds and node.op == _INDEX_PUT and self._as_index_add(node)
        result = result or self.add(node.op, node.args, node.spec, **node.kwargs)
        if adds and self._is_zero(node.args[0]):
            self._onto_zeros[result] = node
        return result

    def _as_index_add(self, node: Node) -> Ref | None:
        """A GPU sorts the indices of `index_put`, which no kernel of ours can take over."""
        target, indices, values, _ = node.args
        spec, dims = self.spec(target), [n for n, each in enumerate(indices) if each is not None]
        specs = [self.spec(indices[dim]) for dim in dims]
        are_plain = all(s.dtype == torch.int64 and s.device == spec.device for s in specs)
        if spec.device != "cuda" or not are_plain or dims[-1] - dims[0] >= len(dims):
            return None
        indexed = tuple(torch.broadcast_shapes(*(each.shape for each in specs)))
        before, after = spec.shape[: dims[0]], spec.shape[dims[-1] + 1 :]
        if self.spec(values).shape != (*before, *indexed, *after) or math.prod(indexed) <= 8:
            return None
        integers = contiguous(TensorSpec(indexed, (), torch.int64, spec.device))
        flat = self.zeros(integers)
        for dim, own in zip(dims, specs, strict=True):
            index = self.add("aten.remainder.Scalar", (indices[dim], spec.shape[dim]), own)
            flat = self.add("aten.mul.Tensor", (flat, spec.shape[dim]), integers)
            flat = self.add(_ADD, (flat, index), integers)
        extent, count = math.prod(spec.shape[dim] for dim in dims), math.prod(indexed)
        # The forward pass has checked them, and this shows a kernel that they are in range.
        flat = self.add("aten.remainder.Scalar", (flat, extent), integers)
        target = self.reshaped(target, (*before, extent, *after))
        rest = self.reshaped(flat, (count,)), self.reshaped(values, (*before, count, *after))
        added = self.add("aten.index_add.default", (target, dims[0], *rest), self.spec(target))
        return self.reshaped(added, spec.shape)
