"""Functionalization: turn views and in-place operators into pure nodes and explicit writes.

u[1:-1] += d        a = slice(u, 1, -1)
return u * 2   →    b = add(a, d)
                    c = slice_scatter(u, b, 1, -1)
                    output mul(c, 2), and write b to u[1:-1]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autofuse._capture.refusal import Refusal
from autofuse._graph.graph import CONSTANT, Node, Ref, TensorSpec, Write
from autofuse._graph.memory import contiguous
from autofuse._graph.operators import base_name, is_view, named_arguments

RESHAPE = "aten.reshape.default"
#: The first argument of each node in a chain of views. It stands for the previous view.
PARENT = Ref(0)

Region = tuple[tuple[int, int, int], ...]
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")


@dataclass(eq=False)
class Buffer:
    """One allocation. `value` is the node that gives its current contents."""

    spec: TensorSpec
    value: Ref
    #: Its position among the call's tensors, or None if the call allocates it.
    input: int | None = None
    writes: list[tuple[Region, Ref]] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    """A tensor object, as a buffer and the chain of view operators that leads from it."""

    buffer: Buffer
    chain: tuple[Node, ...] = ()

    @property
    def spec(self) -> TensorSpec:
        return _spec(self.chain[-1]) if self.chain else self.buffer.spec

    def through(self, step: Node) -> View:
        return View(self.buffer, (*self.chain, step))


class Functionalizer:
    """Builds the pure nodes. Inputs have negative Refs, as their count is not yet known."""

    def __init__(self) -> None:
        self._aliases: tuple[str, ...] = ("alias", "detach")
        self.nodes: list[Node] = []
        self._input_specs: dict[Ref, TensorSpec] = {}
        self._views: dict[tuple[Any, ...], Ref] = {}

    def keep_dependences(self) -> None:
        """Keep the structure that autograd sees, for a Graph that will be differentiated.

        `detach` stays a node. A slice that has just been written is read from the whole tensor, and
        not from the written value.
        """
        self._aliases = ("alias",)

    def input(self, ref: Ref, spec: TensorSpec, position: int | None) -> View:
        self._input_specs[ref] = spec
        return View(Buffer(spec, ref, position))

    def add(self, op: str, args: tuple[Any, ...], spec: Any, **kwargs: Any) -> Ref:
        self.nodes.append(Node(op, args, kwargs, spec))
        return Ref(len(self.nodes) - 1)

    def spec(self, ref: Ref) -> TensorSpec:
        return self._input_specs[ref] if ref.index < 0 else _spec(self.nodes[ref.index])

    def producer(self, ref: Ref) -> Node | None:
        return self.nodes[ref.index] if ref.index >= 0 else None

    def full(self, spec: TensorSpec, value: Any) -> Ref:
        device = torch.device(spec.device)
        return self.add(
            "aten.full.default", (spec.shape, value), spec, dtype=spec.dtype, device=device
        )

    def read(self, view: View) -> Ref:
        """The node that gives the view's current contents."""
        return self._values_along(view)[-1]

    def _values_along(self, view: View) -> list[Ref]:
        values = [view.buffer.value]
        for step in view.chain:
            key = _view_key(step, values[-1])
            if key not in self._views:
                self._views[key] = self._apply(step, values[-1])
            values.append(self._views[key])
        return values

    def _apply(self, step: Node, parent: Ref) -> Ref:
        name, spec, producer = base_name(step.op), _spec(step), self.producer(parent)
        keeps_shape = spec.shape == self.spec(parent).shape
        if name in self._aliases or (name in ("slice", "expand") and keeps_shape):
            return parent
        if step.op != "aten.view.dtype" and name in ("view", "_unsafe_view", "_reshape_alias"):
            # A pure value may have other strides than eager's tensor, so `view` could fail.
            return self._reshaped(parent, spec.shape)
        if name == "_conj" and producer is not None and producer.op == step.op:
            return producer.args[0]
        return self.add(step.op, (parent, *step.args[1:]), spec, **step.kwargs)

    def _reshaped(self, value: Ref, shape: tuple[int, ...]) -> Ref:
        if self.spec(value).shape == shape:
            return value
        return self.add(RESHAPE, (value, shape), _dense(self.spec(value), shape=shape))

    def converted(self, value: Ref, dtype: torch.dtype, device: str) -> Ref:
        spec, producer = self.spec(value), self.producer(value)
        if (spec.dtype, spec.device) == (dtype, device):
            return value
        target = _dense(spec, dtype=dtype, device=device)
        if producer is not None and producer.op == CONSTANT and spec.dtype == dtype:
            return self.add(CONSTANT, producer.args, target)
        where = {} if spec.device == device else {"device": torch.device(device)}
        return self.add("aten._to_copy.default", (value,), target, dtype=dtype, **where)

    def write(self, view: View, value: Ref) -> None:
        """`view.copy_(value)`."""
        spec, values = view.spec, self._values_along(view)
        if spec.numel == 0 or value == values[-1]:
            return
        value = self.converted(value, spec.dtype, spec.device)
        if self.spec(value).shape != spec.shape:
            value = self.add("aten.expand.default", (value, spec.shape), _dense(spec))
        region, region_depth = _region(view, self._aliases)
        for depth in reversed(range(len(view.chain) + 1)):
            if depth == region_depth and view.buffer.input is not None:
                shape = tuple(len(range(*axis)) for axis in region)
                view.buffer.writes.append((region, self._reshaped(value, shape)))
            if depth > 0:
                step = view.chain[depth - 1]
                child, value = value, self._scatter_back(step, values[depth - 1], value)
                if "detach" in self._aliases:
                    self._views[_view_key(step, value)] = child
        view.buffer.value = value

    def _scatter_back(self, step: Node, parent: Ref, child: Ref) -> Ref:
        """The new value of `parent`, after its view `step` has been overwritten with `child`."""
        name, spec = base_name(step.op), _dense(self.spec(parent))
        covers_all = _spec(step).numel == spec.numel and _spec(step).dtype == spec.dtype
        if covers_all and name in (*self._aliases, *_RESHAPES, "expand", "slice", "select"):
            return self._reshaped(child, spec.shape)
        if name in ("slice", "select", "diagonal"):
            arguments = (parent, child, *list(named_arguments(step).values())[1:])
            return self.add(f"aten.{name}_scatter.default", arguments, spec)
        if name in ("t", "transpose"):
            return self.add(step.op, (child, *step.args[1:]), spec)
        if name == "permute":
            order = [axis % len(spec.shape) for axis in step.args[1]]
            return self.add(step.op, (child, tuple(map(order.index, range(len(order))))), spec)
        raise Refusal(f"it writes through the view `{name}`", "Write through a slice of the tensor")

    def results(
        self, outputs: Sequence[Buffer], inputs: Sequence[Buffer]
    ) -> tuple[list[Ref], list[Write]]:
        """The outputs, and the writes that no later write covers. Each gets its own node, not a
        view.
        """
        taken: set[Ref] = set()

        def own(value: Ref, spec: TensorSpec | None) -> Ref:
            node = self.producer(value)
            if (
                node is None
                or value in taken
                or node.op == CONSTANT
                or is_view(node.op)
                or spec not in (None, node.spec)
            ):
                value = self.add("aten.clone.default", (value,), spec or _dense(self.spec(value)))
            taken.add(value)
            return value

        refs = [own(buffer.value, buffer.spec) for buffer in outputs]
        writes = [
            Write(position, region, own(value, None))
            for position, buffer in enumerate(inputs)
            for order, (region, value) in enumerate(buffer.writes)
            if not any(_covers(later, region) for later, _ in buffer.writes[order + 1 :])
        ]
        return refs, writes


def _spec(node: Node) -> TensorSpec:
    assert isinstance(node.spec, TensorSpec)
    return node.spec


def _dense(spec: TensorSpec, **changes: Any) -> TensorSpec:
    return contiguous(dataclasses.replace(spec, **changes))


def _view_key(step: Node, parent: Ref) -> tuple[Any, ...]:
    return (parent, step.op, step.args, tuple(step.kwargs.items()))


def _region(view: View, aliases: Sequence[str]) -> tuple[Region, int]:
    """The box of the buffer that the view's leading slices select, and how many those are."""
    ranges = [range(size) for size in view.buffer.spec.shape]
    axes = list(range(len(ranges)))
    depth = 0
    for step in view.chain:
        name = base_name(step.op)
        if name == "slice":
            _, dim, *bounds = named_arguments(step).values()
            ranges[axes[dim]] = ranges[axes[dim]][slice(*bounds)]
        elif name == "select":
            axis = axes.pop(step.args[1])
            index = ranges[axis][step.args[2]]
            ranges[axis] = range(index, index + 1)
        elif name not in aliases:
            break
        depth += 1
    return tuple((r[0], r[-1] + 1, r.step if len(r) > 1 else 1) for r in ranges), depth


def _covers(outer: Region, inner: Region) -> bool:
    return all(
        big == small or (big[2] == 1 and big[0] <= small[0] and small[1] <= big[1])
        for big, small in zip(outer, inner, strict=True)
    )
