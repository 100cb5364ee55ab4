"""How one box of each operator's result is computed from boxes of its operands.

    roll(u, 1)[0:50]      →      u[99:149], which wraps round an axis of 100
    pad(u, 1)[0:50]       →      pad(u[0:49], (1, 0))

A *rule* takes a NodeBox, and adds the nodes that compute that box to the local Graph. An operator
without a rule is computed whole, from the whole of its operands.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._graph.builder import Builder
from autofuse._graph.graph import CONSTANT, GETITEM, Graph, Node, Ref, TensorSpec, map_refs
from autofuse._graph.memory import contiguous
from autofuse._graph.operators import base_name, named_arguments, overload
from autofuse._sharding.boxes import Box, Span, shape_of, unwrapped, whole, with_span, wrapped

#: Gives the local value of one box of a value of the whole Graph.
Read = Callable[[Ref, Box], Ref]
REDUCTIONS = ("sum", "mean", "amax", "amin", "any", "all", "prod", "linalg_vector_norm")
_COPIES = ("_to_copy", "clone", "detach", "alias", "masked_fill", "where", "complex", "_conj")
_ALONG_AXES = (*REDUCTIONS, "cumsum", "cumprod", "_fft_r2c", "_fft_c2r", "_fft_c2c")
_RULES: dict[str, Callable[[NodeBox], Ref]] = {}


class NodeBox:
    """What a rule is asked for: one box of the result of one node of the whole Graph."""

    def __init__(self, graph: Graph, node: Node, box: Box, builder: Builder, read: Read) -> None:
        self.graph, self.node, self.box, self.builder, self.read = graph, node, box, builder, read
        self.spec: Any = node.spec
        self.arguments = {} if node.op in (CONSTANT, GETITEM) else named_arguments(node)

    def computed(self) -> Ref:
        """Apply the node's rule. Returns the local value of the box."""
        return (rule_for(self.graph, self.node) or _from_whole_operands)(self)

    def shape(self, name: str = "self") -> tuple[int, ...]:
        """The whole shape of an operand."""
        return self.graph.spec(self.arguments[name]).shape

    def add(self, op: str, args: tuple[Any, ...], shape: Sequence[int], **kwargs: Any) -> Ref:
        """Add a local node. It has the result's dtype, unless the keyword `like` gives one."""
        dtype = kwargs.pop("like", self.spec.dtype)
        spec = contiguous(dataclasses.replace(self.spec, shape=tuple(shape), dtype=dtype))
        return self.builder.add(f"aten.{op}", args, spec, **kwargs)

    def same_operator(self, shape: Sequence[int], /, **changes: Any) -> Ref:
        """Add a local node with the same operator, and with some arguments changed."""
        node, arguments = self.node, self.arguments | changes
        count = max([len(node.args), *(n + 1 for n, k in enumerate(arguments) if k in changes)])
        args = tuple(arguments.values())[:count]
        kwargs = {k: v for k, v in node.kwargs.items() if k not in list(arguments)[:count]}
        return self.add(node.op.removeprefix("aten."), args, shape, **kwargs)

    def broadcast(self, ref: Ref, box: Box | None = None) -> Ref:
        """Read the box of an operand that broadcasts to `box`, by default this one."""
        shape, box = self.graph.spec(ref).shape, self.box if box is None else box
        spans = zip(box[len(box) - len(shape) :], shape[-len(box) :] if box else (), strict=False)
        own = [(0, 1) if extent == 1 else span for span, extent in spans]
        return self.read(ref, (*whole(shape[: len(shape) - len(own)]), *own))

    def cropped(self, value: Ref, held: Box) -> Ref:
        """Cut this box out of a local value that holds the larger box `held`."""
        return cropped(self.builder, value, held, self.box, self.spec.shape)

    def across_the_wrap(self, axes: Collection[int]) -> Ref | None:
        """If the box wraps round one of these axes, compute its two sides and join them."""
        for axis in axes:
            if len(spans := unwrapped(self.box[axis], self.spec.shape[axis])) > 1:
                boxes = (with_span(self.box, axis, span) for span in spans)
                sides = (NodeBox(self.graph, self.node, b, self.builder, self.read) for b in boxes)
                return joined(self.builder, [side.computed() for side in sides], axis)
        return None


def joined(builder: Builder, pieces: Sequence[Ref], axis: int) -> Ref:
    if len(pieces) == 1:
        return pieces[0]
    spec, extent = builder.spec(pieces[0]), sum(builder.spec(p).shape[axis] for p in pieces)
    shape = (*spec.shape[:axis], extent, *spec.shape[axis + 1 :])
    spec = contiguous(dataclasses.replace(spec, shape=shape))
    return builder.add("aten.cat.default", (tuple(pieces), axis), spec)


def sliced(builder: Builder, value: Ref, axis: int, start: int, stop: int, step: int = 1) -> Ref:
    spec = builder.spec(value)
    if (start, stop, step) == (0, spec.shape[axis], 1):
        return value
    shape = (*spec.shape[:axis], len(range(start, stop, step)), *spec.shape[axis + 1 :])
    spec = contiguous(dataclasses.replace(spec, shape=shape))
    return builder.add("aten.slice.Tensor", (value, axis, start, stop, step), spec)


def cropped(builder: Builder, value: Ref, held: Box, wanted: Box, shape: Sequence[int]) -> Ref:
    """Cut the box `wanted` out of `value`, which is the box `held` of a tensor of this shape."""
    for axis, ((first, _), (start, stop), extent) in enumerate(
        zip(held, wanted, shape, strict=True)
    ):
        if extent and held[axis] != wanted[axis]:
            spans = unwrapped(wrapped(start - first, stop - first, extent), extent)
            value = joined(builder, [sliced(builder, value, axis, *span) for span in spans], axis)
    return value


def rule_for(graph: Graph, node: Node) -> Callable[[NodeBox], Ref] | None:
    if node.op in (CONSTANT, GETITEM) or not isinstance(node.spec, TensorSpec):
        return None
    name = base_name(node.op)
    tensors = (
        ref for ref in node.refs() if ref.index >= len(graph.inputs) or graph.inputs[ref.index]
    )
    if not all(graph.spec(ref).numel for ref in tensors) or not node.spec.numel:
        return None
    if name in _COPIES or (_torch.has_tag(overload(node.op), "pointwise") and name not in _RULES):
        return _pointwise
    arguments = named_arguments(node)
    is_flat = (name == "roll" and not arguments["dims"]) or node.op == "aten.view.dtype"
    return None if is_flat or arguments.get("transposed") else _RULES.get(name)


def is_elementwise(graph: Graph, node: Node) -> bool:
    is_number = isinstance(node.spec, TensorSpec) and not node.spec.shape and "scalar" in node.op
    return is_number or rule_for(graph, node) in (_pointwise, _full)


def whole_axes(graph: Graph, node: Node) -> dict[Ref, Sequence[int]]:
    """For each operand, the axes that any box of the result needs in full, as a sum does."""
    name, rule = base_name(node.op), rule_for(graph, node)
    if node.op == GETITEM:
        return {}
    if rule is None:
        tensors = (r for r in node.refs() if r.index >= len(graph.inputs) or graph.inputs[r.index])
        return {ref: range(len(graph.spec(ref).shape)) for ref in tensors}
    if name in _ALONG_AXES:
        return {node.args[0]: acts_along(graph, node)}
    if rule is _reshape:
        source = graph.spec(node.args[0]).shape
        kept = _kept_axes(source, node.spec.shape).values()  # type: ignore[union-attr]
        return {node.args[0]: [axis for axis in range(len(source)) if axis not in kept]}
    return {node.args[0]: indexed_axes(node)[0]} if name == "index" else {}


def acts_along(graph: Graph, node: Node) -> list[int]:
    """The axes that a reduction, a scan or an FFT works along."""
    rank, dims = len(graph.spec(node.args[0]).shape), named_arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def indexed_axes(node: Node) -> tuple[list[int], int]:
    """The axes that have an index, and where the axes of the indices go in `self[indices]`."""
    axes = [axis for axis, index in enumerate(node.args[1]) if index is not None]
    return axes, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _rule(*names: str) -> Callable[[Callable[[NodeBox], Ref]], Callable[[NodeBox], Ref]]:
    def register(rule: Callable[[NodeBox], Ref]) -> Callable[[NodeBox], Ref]:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _from_whole_operands(target: NodeBox) -> Ref:
    graph, node = target.graph, target.node

    def read(ref: Ref) -> Ref:
        spec = (
            graph.nodes[ref.index - len(graph.inputs)].spec
            if ref.index >= len(graph.inputs)
            else graph.inputs[ref.index]
        )
        return target.read(ref, whole(spec.shape) if isinstance(spec, TensorSpec) else ())

    args, kwargs = map_refs(node.args, read), map_refs(node.kwargs, read)
    value = target.builder.add(node.op, args, node.spec, **kwargs)
    is_one = isinstance(node.spec, TensorSpec)
    return target.cropped(value, whole(target.spec.shape)) if is_one else value


def _pointwise(target: NodeBox) -> Ref:
    args, kwargs = (
        map_refs(each, target.broadcast) for each in (target.node.args, target.node.kwargs)
    )
    kwargs.pop("memory_format", None)
    return target.add(target.node.op.removeprefix("aten."), args, shape_of(target.box), **kwargs)


@_rule("full")
def _full(target: NodeBox) -> Ref:
    if any(target.node.refs()):
        return _from_whole_operands(target)
    return target.same_operator(shape_of(target.box), size=shape_of(target.box))


@_rule("expand")
def _expand(target: NodeBox) -> Ref:
    shape = shape_of(target.box)
    return target.add("expand.default", (target.broadcast(target.node.args[0]), shape), shape)


def _kept_axes(source: Sequence[int], result: Sequence[int]) -> dict[int, int]:
    """For the axes of a reshape's result that are also its operand's, which those are."""
    places = {(math.prod(source[:n]), extent): n for n, extent in enumerate(source) if extent > 1}
    keys = {n: (math.prod(result[:n]), extent) for n, extent in enumerate(result)}
    return {n: places[key] for n, key in keys.items() if key in places}


@_rule("reshape", "view", "squeeze", "unsqueeze")
def _reshape(target: NodeBox) -> Ref:
    box, held = whole(target.shape()), whole(target.spec.shape)
    for axis, source in _kept_axes(target.shape(), target.spec.shape).items():
        box, held = (
            with_span(box, source, target.box[axis]),
            with_span(held, axis, target.box[axis]),
        )
    value = target.read(target.node.args[0], box)
    return target.cropped(target.builder.reshaped(value, shape_of(held)), held)


@_rule("permute", "transpose", "t")
def _permute(target: NodeBox) -> Ref:
    rank, arguments = len(target.box), target.arguments
    order = [axis % rank for axis in arguments.get("dims", range(rank))]
    if "dims" not in arguments and rank > 1:
        first, second = arguments.get("dim0", 0), arguments.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    value = target.read(target.node.args[0], tuple(target.box[order.index(n)] for n in range(rank)))
    return target.add("permute.default", (value, tuple(order)), shape_of(target.box))


@_rule("roll")
def _roll(target: NodeBox) -> Ref:
    box = target.box
    for shift, dim in zip(target.arguments["shifts"], target.arguments["dims"], strict=True):
        (start, stop), extent = box[dim], target.spec.shape[dim]
        box = with_span(box, dim % len(box), wrapped(start - shift, stop - shift, extent))
    return target.read(target.node.args[0], box)


@_rule("flip")
def _flip(target: NodeBox) -> Ref:
    box = target.box
    for dim in target.arguments["dims"] if box else ():
        box = with_span(
            box, dim % len(box), wrapped(-box[dim][1], -box[dim][0], target.shape()[dim])
        )
    return target.same_operator(shape_of(box), self=target.read(target.node.args[0], box))


def _positions(target: NodeBox, extent: int) -> range:
    arguments = target.arguments
    if "index" in arguments:
        return range(arguments["index"] % extent, arguments["index"] % extent + 1)
    return range(extent)[arguments["start"] : arguments["end"] : arguments["step"]]


@_rule("slice")
def _slice(target: NodeBox) -> Ref:
    axis = target.arguments["dim"] % len(target.box)
    if both := target.across_the_wrap([axis]):
        return both
    taken = _positions(target, target.shape()[axis])[slice(*target.box[axis])]
    value = target.read(target.node.args[0], with_span(target.box, axis, (taken[0], taken[-1] + 1)))
    return sliced(target.builder, value, axis, 0, taken[-1] + 1 - taken[0], taken.step)


@_rule("select")
def _select(target: NodeBox) -> Ref:
    axis = target.arguments["dim"] % len(target.shape())
    (at,) = _positions(target, target.shape()[axis])
    value = target.read(target.node.args[0], (*target.box[:axis], (at, at + 1), *target.box[axis:]))
    return target.same_operator(shape_of(target.box), self=value, index=0)


@_rule("slice_scatter", "select_scatter")
def _overwrite(target: NodeBox) -> Ref:
    axis, box = target.arguments["dim"] % len(target.box), target.box
    if both := target.across_the_wrap([axis]):
        return both
    (start, stop), written = box[axis], _positions(target, target.spec.shape[axis])
    first, last = (len(range(written.start, min(x, written.stop), written.step)) for x in box[axis])
    if first == last:
        return target.read(target.node.args[0], box)
    source = with_span(box, axis, (first, last))
    if "index" in target.arguments:
        value = target.read(target.node.args[1], (*box[:axis], *box[axis + 1 :]))
        value = target.builder.reshaped(value, shape_of(source))
    else:
        value = target.read(target.node.args[1], source)
    if last - first == stop - start:
        return value
    bounds = written[first] - start, written[last - 1] + 1 - start, written.step
    old = target.read(target.node.args[0], box)
    return target.add("slice_scatter.default", (old, value, axis, *bounds), shape_of(box))


@_rule("cat", "stack")
def _join(target: NodeBox) -> Ref:
    axis, box, pieces, origin = target.arguments["dim"] % len(target.box), target.box, [], 0
    if both := target.across_the_wrap([axis]):
        return both
    for ref in target.arguments["tensors"]:
        is_stacked = base_name(target.node.op) == "stack"
        extent = 1 if is_stacked else target.graph.spec(ref).shape[axis]
        start, stop = max(box[axis][0] - origin, 0), min(box[axis][1] - origin, extent)
        if start < stop:
            own = (*box[:axis], *[(start, stop)] * (not is_stacked), *box[axis + 1 :])
            pieces.append(target.read(ref, own))
        origin += extent
    return target.same_operator(shape_of(box), tensors=tuple(pieces))


def _unpadded(span: Span, extent: int, before: int, after: int) -> tuple[Span, Span]:
    """For a span of a padded axis: that of the operand, and the pads that it then needs."""
    start, stop = span[0] - before, span[1] - before
    pads = (before * (start < 0), after * (stop > extent))
    # A reflection reads as far inside as it pads.
    start = max(min(start, extent - 1 - pads[1]), 0) if not pads[0] else 0
    return (start, extent if pads[1] else min(max(stop, pads[0] + 1), extent)), pads


@_rule(*(f"{mode}_pad{n}d" for mode in ("replication", "reflection") for n in (1, 2, 3)))
@_rule("constant_pad_nd")
def _pad(target: NodeBox) -> Ref:
    name = "pad" if "pad" in target.arguments else "padding"
    given, box, held, pads = target.arguments[name], target.box, target.box, list[int]()
    axes = range(len(box) - 1, len(box) - 1 - len(given) // 2, -1)
    if min(given, default=0) < 0:
        return _from_whole_operands(target)
    if both := target.across_the_wrap(
        [a for a in axes if target.shape()[a] < target.spec.shape[a]]
    ):
        return both
    for axis, before, after in zip(axes, given[::2], given[1::2], strict=True):
        own = 0, 0
        if before or after:
            (start, stop), own = _unpadded(box[axis], target.shape()[axis], before, after)
            box = with_span(box, axis, (start, stop))
            held = with_span(held, axis, (start + before - own[0], stop + before + own[1]))
        pads += own
    value = target.read(target.node.args[0], box)
    if any(pads):
        value = target.same_operator(shape_of(held), self=value, **{name: tuple(pads)})
    return target.cropped(value, held)


@_rule("convolution")
def _convolution(target: NodeBox) -> Ref:
    arguments, shape, taps = target.arguments, target.shape("input"), target.shape("weight")
    if both := target.across_the_wrap(range(2, len(shape))):
        return both
    box, pads = [target.box[0], (0, shape[1])], list[int]()
    for axis in range(2, len(shape)):
        stride, pad, dilation = (
            arguments[k][(axis - 2) % len(arguments[k])] for k in ("stride", "padding", "dilation")
        )
        start = target.box[axis][0] * stride - pad
        stop = (target.box[axis][1] - 1) * stride - pad + (taps[axis] - 1) * dilation + 1
        if stop <= 0 or start >= shape[axis]:
            return _from_whole_operands(target)
        box.append((max(start, 0), min(stop, shape[axis])))
        pads[:0] = box[-1][0] - start, stop - box[-1][1]
    value, extents = target.read(arguments["input"], tuple(box)), list(shape_of(tuple(box)))
    if any(pads):
        for place in range(len(pads)):
            extents[-1 - place // 2] += pads[place]
        value = target.add("constant_pad_nd.default", (value, tuple(pads), 0), extents)
    weight, bias = (
        map_refs(arguments[k], lambda r: read_whole(target, r)) for k in ("weight", "bias")
    )
    held, zeros = with_span(target.box, 1, (0, target.spec.shape[1])), (0,) * (len(shape) - 2)
    value = target.same_operator(
        shape_of(held), input=value, weight=weight, bias=bias, padding=zeros
    )
    return target.cropped(value, held)


def read_whole(target: NodeBox, ref: Ref) -> Ref:
    return target.read(ref, whole(target.graph.spec(ref).shape))


@_rule(*_ALONG_AXES)
def _along_axes(target: NodeBox) -> Ref:
    along, shape = acts_along(target.graph, target.node), target.shape()
    if len(target.box) == len(shape):
        held = tuple(
            (0, n) if a in along else target.box[a] for a, n in enumerate(target.spec.shape)
        )
        others = iter([span for axis, span in enumerate(held) if axis not in along])
    else:
        held, others = target.box, iter(target.box)
    box = tuple((0, extent) if a in along else next(others) for a, extent in enumerate(shape))
    return target.cropped(
        target.same_operator(shape_of(held), self=target.read(target.node.args[0], box)), held
    )


@_rule("index")
def _gather(target: NodeBox) -> Ref:
    (axes, first), shape = indexed_axes(target.node), target.shape()
    last = first + len(target.box) - len(shape) + len(axes)
    others = iter((*target.box[:first], *target.box[last:]))
    box = tuple((0, extent) if axis in axes else next(others) for axis, extent in enumerate(shape))
    # All of each index, so that every rank raises if one is out of range.
    indices = map_refs(target.node.args[1], lambda ref: read_whole(target, ref))
    held = (*target.box[:first], *whole(target.spec.shape[first:last]), *target.box[last:])
    value = target.same_operator(
        shape_of(held), self=target.read(target.node.args[0], box), indices=indices
    )
    return target.cropped(value, held)


def local_indices(target: NodeBox, box: Box) -> list[Ref | None]:
    """The indices, counted within `box`. Any that lies outside points at a spare last element."""
    found: list[Ref | None] = []
    for axis, index in enumerate(target.node.args[1]):
        if index is None:
            found.append(None)
            continue
        extent, (start, stop), shape = (
            target.shape()[axis],
            box[axis],
            target.graph.spec(index).shape,
        )

        def add(op: str, *args: Any, shape: Sequence[int] = (extent,), **kwargs: Any) -> Ref:
            return target.add(op, args, shape, like=torch.int64, **kwargs)

        device = torch.device(target.spec.device)
        every = add("arange.start", -start, extent - start, dtype=torch.int64, device=device)
        table = add("clamp.default", add("remainder.Scalar", every, extent), None, stop - start)
        # Looking it up checks the index and counts a negative one from the end, as eager does.
        found.append(add("index.Tensor", table, (read_whole(target, index),), shape=shape))
    return found


def with_spare_element(target: NodeBox, box: Box) -> Ref:
    """A box of `self`, with one more zero at the end of each indexed axis."""
    axes, extents = indexed_axes(target.node)[0], shape_of(box)
    pads = tuple(side for axis in reversed(range(len(box))) for side in (0, int(axis in axes)))
    shape = [extent + (axis in axes) for axis, extent in enumerate(extents)]
    return target.add(
        "constant_pad_nd.default", (target.read(target.node.args[0], box), pads, 0), shape
    )


@_rule("index_put")
def _scatter(target: NodeBox) -> Ref:
    (axes, first), box = indexed_axes(target.node), target.box
    indices = [target.graph.spec(target.node.args[1][axis]) for axis in axes]
    if any(spec.dtype in (torch.bool, torch.uint8) for spec in indices):
        return _from_whole_operands(target)
    others = [span for axis, span in enumerate(box) if axis not in axes]
    indexed = whole(torch.broadcast_shapes(*(spec.shape for spec in indices)))
    values = target.broadcast(
        target.arguments["values"], (*others[:first], *indexed, *others[first:])
    )
    padded = with_spare_element(target, box)
    shape, places = target.builder.spec(padded).shape, tuple(local_indices(target, box))
    value = target.same_operator(shape, self=padded, indices=places, values=values)
    for axis in axes:
        value = sliced(target.builder, value, axis, 0, shape[axis] - 1)
    return value
