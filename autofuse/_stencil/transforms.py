"""Takes the normalisation out of inverse Fourier transforms, so that the next kernel does it.

On a GPU, eager multiplies the result in a pass of its own, by the very same number.
"""

from __future__ import annotations

import dataclasses
import math

import torch

from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.operators import named_arguments
from autofuse._graph.rewrite import renumbered
from autofuse._stencil.pairs import in_pairs

_TRANSFORMS = ("aten._fft_c2r.default", "aten._fft_c2c.default")
_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_UNSCALED, _BY_ROOT = 0, 1


def rewritten(graph: Graph) -> Graph:
    """With this, and with complex numbers as pairs. The same object, if it has none."""
    return in_pairs(_with_scaling_apart(graph))


def _with_scaling_apart(graph: Graph) -> Graph:
    nodes: dict[Ref, Node] = {}
    results, count = set(graph.results), len(graph.inputs) + len(graph.nodes)
    for ref, node in graph.numbered_nodes():
        if ref not in results and (scale := _scale(node)) != 1:
            arguments = named_arguments(node) | {"normalization": _UNSCALED}
            unscaled = Ref(count + ref.index)
            nodes[unscaled] = Node(node.op, tuple(arguments.values()), {}, node.spec)
            node = Node("aten.mul.Tensor", (unscaled, scale), {}, node.spec)
        nodes[ref] = node
    if len(nodes) == len(graph.nodes):
        return graph
    in_order, number = renumbered(nodes, [Ref(index) for index in range(len(graph.inputs))])
    outputs = tuple(number[ref] for ref in graph.outputs)
    writes = tuple(dataclasses.replace(w, value=number[w.value]) for w in graph.writes)
    return dataclasses.replace(graph, nodes=in_order, outputs=outputs, writes=writes)


def _scale(node: Node) -> float:
    spec = node.spec
    if node.op not in _TRANSFORMS or not isinstance(spec, TensorSpec):
        return 1
    arguments = named_arguments(node)
    if spec.device != "cuda" or spec.dtype not in _DTYPES or not spec.numel:
        return 1
    points, kind = (
        math.prod(spec.shape[dim] for dim in arguments["dim"]),
        arguments["normalization"],
    )
    return 1 if kind == _UNSCALED else 1 / (math.sqrt(points) if kind == _BY_ROOT else points)
