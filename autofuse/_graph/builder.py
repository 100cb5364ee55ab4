"""Build a Graph node by node, for the passes that derive one Graph from another."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from autofuse._graph.cuts import Subgraph, part_of
from autofuse._graph.graph import Graph, Node, Ref, Tape, TensorSpec
from autofuse._graph.memory import contiguous

CLONE = "aten.clone.default"


class Builder:
    """A growing list of nodes, from which `part` cuts out a Graph.

    `add` reuses an equal node, so an operator that draws random numbers must use `append`.
    """

    def __init__(self, inputs: Sequence[TensorSpec | None], nodes: Sequence[Node] = ()) -> None:
        self.inputs, self.nodes = tuple(inputs), list(nodes)
        self._known = {repr(n): Ref(index) for index, n in enumerate(nodes, len(self.inputs))}

    def producer(self, ref: Ref) -> Node | None:
        position = ref.index - len(self.inputs)
        return self.nodes[position] if position >= 0 else None

    def spec(self, ref: Ref) -> Any:
        node = self.producer(ref)
        return node.spec if node else self.inputs[ref.index]

    def append(self, node: Node) -> Ref:
        self.nodes.append(node)
        return Ref(len(self.inputs) + len(self.nodes) - 1)

    def add(self, op: str, args: tuple[Any, ...], spec: Any, **kwargs: Any) -> Ref:
        key = repr(node := Node(op, args, kwargs, spec))
        if key not in self._known:
            self._known[key] = self.append(node)
        return self._known[key]

    def placeholder(self, spec: TensorSpec) -> Ref:
        """A value without a computation, which must be among those offered to `part`."""
        return self.append(Node("placeholder", (), {}, spec))

    def zeros(self, spec: TensorSpec) -> Ref:
        options = {"dtype": spec.dtype, "device": torch.device(spec.device)}
        return self.add("aten.full.default", (spec.shape, 0), spec, **options)

    def reshaped(self, ref: Ref, shape: Sequence[int]) -> Ref:
        spec = contiguous(dataclasses.replace(self.spec(ref), shape=tuple(shape)))
        return self.add("aten.reshape.default", (ref, spec.shape), spec)

    def viewed(self, ref: Ref, views: Sequence[Node]) -> Ref:
        for view in views:
            if view.op in ("aten.view.default", "aten._unsafe_view.default"):
                ref = self.reshaped(ref, view.spec.shape)  # type: ignore[union-attr]
            else:
                ref = self.add(view.op, (ref, *view.args[1:]), view.spec, **view.kwargs)
        return ref

    def laid_out(self, ref: Ref, spec: TensorSpec) -> Ref:
        """The value with the strides of `spec`, cloned if it has others."""
        return ref if self.spec(ref) == spec else self.add(CLONE, (ref,), spec)

    def original(self, ref: Ref) -> Ref:
        """The value before any clones of it."""
        while (node := self.producer(ref)) and node.op == CLONE:
            ref = node.args[0]
        return ref

    def after_writes(self, graph: Graph, position: int) -> Ref:
        """The contents of an input of `graph`, once that Graph's writes have been made."""
        value = Ref(position)
        for write in (each for each in graph.writes if each.input == position):
            value = self.overwritten(value, write.region, self.original(write.value))
        return value

    def overwritten(self, whole: Ref, region: Sequence[Any], part: Ref, axis: int = 0) -> Ref:
        """The value of `whole` after `whole[region] = part`, as nested `slice_scatter`s."""
        spec = self.spec(whole)
        if axis == len(region):
            return part
        if region[axis] == (0, spec.shape[axis], 1):
            return self.overwritten(whole, region, part, axis + 1)
        bounds = (axis, *region[axis])
        shape = (*spec.shape[:axis], len(range(*region[axis])), *spec.shape[axis + 1 :])
        inner = contiguous(dataclasses.replace(spec, shape=shape))
        within = self.add("aten.slice.Tensor", (whole, *bounds), inner)
        within = self.overwritten(within, region, part, axis + 1)
        return self.add("aten.slice_scatter.default", (whole, within, *bounds), contiguous(spec))

    def part(
        self, offered: Sequence[Ref | None], outputs: Sequence[Ref], kept: Sequence[Ref] = ()
    ) -> Subgraph:
        """The subgraph that computes `outputs`.

        `offered` are the values that the caller can pass in, and those that are needed become its
        inputs. The `kept` values stay even if nothing reads them.
        """
        whole = Graph(self.inputs, tuple(self.nodes), (), (), Tape((), ()))
        return part_of(whole, offered, outputs, kept=kept)
