"""Lets a CUDA graph replay float32 attention, which saves an RNG state for its backward pass.

That state is a seed and an offset. Torch keeps them in CPU tensors, except during a capture, when
they must be on the GPU. The classes here convert between the two around each replay.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autofuse._graph.cuts import producer
from autofuse._graph.graph import GETITEM, Graph, Node, Ref, TensorSpec
from autofuse._graph.operators import named_arguments

_FORWARD = "aten._scaled_dot_product_efficient_attention.default"
_BACKWARD = "aten._scaled_dot_product_efficient_attention_backward.default"
#: The seed's position among the forward operator's results. The offset follows it.
_SEED = 2


def has_others_on_cpu(inputs: Sequence[Any], nodes: Sequence[Node], results: Sequence[Ref]) -> bool:
    """Whether the nodes use a CPU tensor other than an RNG state, which rules out a CUDA graph."""
    made_by = dict(enumerate(nodes, len(inputs)))
    specs = [*inputs, *(node.spec for node in nodes)]
    read = {*results, *(ref for node in nodes for ref in node.refs())}
    unread = {Ref(i) for i, node in made_by.items() if node.op == GETITEM} - read
    on_cpu = {Ref(i) for i, spec in enumerate(specs) if _is_on_cpu(spec)} - unread
    given = {ref for ref in on_cpu if ref.index not in made_by}
    drawn = {
        ref
        for ref in on_cpu - given
        if (node := made_by[ref.index]).op == GETITEM and made_by[node.args[0].index].op == _FORWARD
    }
    # Without dropout, the backward operator ignores what it is given.
    unused = {ref for ref in on_cpu - given if made_by[ref.index].op == "aten.full.default"}
    taken: set[Ref] = set()
    for node in nodes:
        if operands := on_cpu.intersection(node.refs()):
            if node.op != _BACKWARD or (operands & unused and named_arguments(node)["dropout_p"]):
                return True
            taken |= operands
    return bool(on_cpu - drawn - (taken & (given | unused)) or (on_cpu - drawn) & set(results))


def _is_on_cpu(spec: Any) -> bool:
    return isinstance(spec, TensorSpec) and spec.device == "cpu"


class InputStates:
    """The RNG states among the inputs of a backward Graph, which `send` copies to the GPU."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._positions = [i for i, spec in enumerate(graph.inputs) if _is_on_cpu(spec)]
        self._all = torch.zeros(len(self._positions), dtype=torch.int64, device=device)
        #: The GPU tensor that the capture gets in place of each of those inputs.
        self.buffers = dict(zip(self._positions, self._all.unbind(), strict=True))

    def send(self, inputs: Sequence[Any]) -> None:
        self._all.copy_(torch.stack([inputs[i] for i in self._positions]), non_blocking=True)


class OutputStates:
    """The RNG states among the outputs of a forward Graph.

    Reading them from the GPU would wait for the replay. They are computed from the generator
    instead, whose offset advances by the same amount in every call.
    """

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._generator = torch.cuda.default_generators[device.index]
        nodes = {i: producer(graph, ref) for i, ref in enumerate(graph.outputs)}
        self.positions = {i: n.args[1] for i, n in nodes.items() if n and _is_on_cpu(n.spec)}
        #: How far the generator's offset moves before each output's draw, and in all.
        self._distances: dict[int, int] = {}
        self._total = 0

    def state(self) -> tuple[int, int]:
        return self._generator.initial_seed(), self._generator.get_offset()

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[list[torch.Tensor]]:
        """Measure those amounts. Make one ordinary call inside, and put its outputs in the list."""
        _, offset = self.state()
        outputs: list[torch.Tensor] = []
        yield outputs
        self._total = self.state()[1] - offset
        self._distances = {
            i: int(outputs[i]) - offset for i, result in self.positions.items() if result != _SEED
        }

    def put_on_cpu(self, outputs: list[torch.Tensor], before: tuple[int, int]) -> None:
        """Replace the states in a replay's `outputs`. `before` is the `state()` before it."""
        seed, offset = before
        # False if another thread has drawn random numbers in the meantime.
        is_predictable = self.state() == (seed, offset + self._total)
        for i in self.positions:
            if is_predictable:
                value = offset + self._distances[i] if i in self._distances else seed
                signed = (value + 2**63) % 2**64 - 2**63
                outputs[i] = torch.full((), signed, dtype=torch.int64, device="cpu")
            else:
                outputs[i] = outputs[i].cpu()
