"""A traced function as data: pure ATen operators with explicit inputs, outputs and writes.

For `def step(u, dt): u[1:] += dt * u[:-1]`, with 8 elements and a `dt` that changes:

    inputs    %0: float32[8], %1: a run-time scalar
    nodes     %2 = slice(%0, 1:8)    %3 = slice(%0, 0:7)    %4 = scalar_tensor(%1)
              %5 = mul(%3, %4)       %6 = add(%2, %5)
    writes    %0[1:8] = %6
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

#: A tensor written out in the source. Its one argument is the flat tuple of its elements.
CONSTANT = "constant"
#: Selects one result of an operator that has several. Its arguments are that node and a position.
GETITEM = "getitem"
#: The only operator that reads a run-time scalar. It makes a 0-d tensor of the node's dtype.
SCALAR = "aten.scalar_tensor.default"


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    #: "cpu" or "cuda", never with an index: a Graph runs on whichever GPU its inputs are on.
    device: str

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorSpec:
        return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of storage elements from the tensor's first element to its last."""
        if self.numel == 0:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))


@dataclass(frozen=True)
class Ref:
    """The number of a value. The inputs are numbered first, then the nodes."""

    index: int


@dataclass(frozen=True)
class Node:
    #: An overload such as "aten.add.Tensor", or CONSTANT or GETITEM.
    op: str
    #: Refs, Python numbers, None, strings, torch enumerations, and tuples of these.
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(hash=False)
    #: The result's spec. Shape and dtype are binding, but the strides of an intermediate are only a
    #: hint, since no operator in a Graph can observe them. An operator with several results has a
    #: tuple, in which None stands for a result that is not a tensor.
    spec: TensorSpec | tuple[TensorSpec | None, ...]

    def refs(self) -> Iterator[Ref]:
        return refs_in((self.args, tuple(self.kwargs.values())))


@dataclass(frozen=True)
class Write:
    """`inputs[input][region] = value`, where the value has the region's shape and dtype."""

    input: int
    #: (start, stop, step) for every axis: in bounds, not negative, and not empty.
    region: tuple[tuple[int, int, int], ...]
    value: Ref

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*axis) for axis in self.region)


@dataclass(frozen=True)
class Tape:
    """The operators as eager ran them, with their mutations. It is the reference for results and
    time.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]


class Carry(NamedTuple):
    """Where an input of a loop's body comes from, from the second iteration on."""

    input: int
    #: The position of an output of the previous iteration if `is_output`, or else of an input.
    source: int
    is_output: bool
    #: View operators to apply to the source in turn. Each takes the previous result first.
    views: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Loop:
    """How a Graph is repeated, for a count that is given at run time.

    An input that is neither carried nor sliced is the same in every iteration.
    """

    carried: tuple[Carry, ...]
    #: The inputs for which each iteration is given its own value, such as `wavelet[n]` or the time.
    sliced: tuple[int, ...]
    #: The outputs that the caller needs from every iteration.
    stacked: tuple[int, ...]
    #: The outputs that the caller needs from the last iteration.
    kept_outputs: tuple[int, ...]
    #: The carried inputs of the last iteration that the caller needs.
    kept_inputs: tuple[int, ...]
    #: A 0-d bool output. An iteration in which it is false has no effect, and ends the loop.
    condition: int | None
    #: The stacked outputs that no user sees, so that all their steps may share one allocation.
    history: tuple[int, ...] = ()


@dataclass(frozen=True)
class Graph:
    """Every node is computed from the inputs as they were on entry. Then the writes run, in order.

    An input that is written overlaps no other input, nor itself. Inputs that are only read may
    overlap, and any input may start at any storage offset.

    Each output is a new tensor with exactly the strides of its node's spec. Each output and each
    written value is a node of its own that is not a view, so none aliases an input or another.
    """

    #: None stands for a run-time scalar, which is a Python float.
    inputs: tuple[TensorSpec | None, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]
    writes: tuple[Write, ...]
    tape: Tape
    #: This many of the last outputs are saved for a backward pass, and never reach the user.
    saved_outputs: int = 0
    #: If set, the Graph is the body of this loop.
    loop: Loop | None = None

    def spec(self, ref: Ref) -> TensorSpec:
        """The spec of a value that is one tensor."""
        position = ref.index - len(self.inputs)
        spec = self.inputs[ref.index] if position < 0 else self.nodes[position].spec
        assert isinstance(spec, TensorSpec), f"value {ref.index} is not one tensor"
        return spec

    def numbered_nodes(self) -> Iterator[tuple[Ref, Node]]:
        return ((Ref(index), node) for index, node in enumerate(self.nodes, len(self.inputs)))

    @property
    def results(self) -> tuple[Ref, ...]:
        """What a pure function must compute: the outputs, then the written values."""
        return self.outputs + tuple(write.value for write in self.writes)

    @property
    def written_inputs(self) -> tuple[int, ...]:
        return tuple(sorted({write.input for write in self.writes}))

    @property
    def device(self) -> str:
        """Where the work happens. A CUDA Graph may hold CPU tensors too, such as indices."""
        specs = (*self.inputs, *(node.spec for node in self.nodes))
        on_gpu = any(isinstance(spec, TensorSpec) and spec.device == "cuda" for spec in specs)
        return "cuda" if on_gpu else "cpu"


def refs_in(argument: Any) -> Iterator[Ref]:
    if isinstance(argument, Ref):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from refs_in(item)


def map_refs(argument: Any, replace: Callable[[Ref], Any]) -> Any:
    """The argument (or tuple or dict of arguments) with every Ref replaced."""
    if isinstance(argument, Ref):
        return replace(argument)
    if isinstance(argument, tuple):
        return tuple(map_refs(item, replace) for item in argument)
    if isinstance(argument, dict):
        return {name: map_refs(item, replace) for name, item in argument.items()}
    return argument
