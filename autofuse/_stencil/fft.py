"""Splits a slow pass out of each inverse FFT, so that a generated kernel can do that pass.

    CUDA    y = irfft2(z)      →      y = irfft2(z, unscaled) * (1 / n)
    MKL     y = irfft2(z)      →      y = irfft(ifft(z, dim=0).contiguous(), dim=1)

A forward complex transform with scaling is split on CUDA too. Eager takes the same steps
internally, so the result has the same bits.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import torch

from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.operators import named_arguments
from autofuse._stencil.complex_pairs import with_nodes

_TO_REAL, _TO_COMPLEX = "aten._fft_c2r.default", "aten._fft_c2c.default"
_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
#: ATen's codes for the `normalization` of a transform. The third divides by n.
_UNSCALED, _BY_ROOT = 0, 1
#: A smaller spectrum stays in the cache, where the order of its elements hardly matters.
_WORTH_TRANSPOSING = 1 << 16

#: Appends a node to the new Graph, and returns its Ref.
_Add = Callable[[Node], Ref]


def split_inverse_ffts(graph: Graph) -> Graph:
    """Returns the same object if no transform is split."""
    nodes: dict[Ref, Node] = {}
    results, count = set(graph.results), len(graph.inputs) + len(graph.nodes)

    def add(node: Node) -> Ref:
        nodes[ref := Ref(count + len(nodes))] = node
        return ref

    for ref, node in graph.numbered_nodes():
        if node.op in (_TO_REAL, _TO_COMPLEX) and (spec := graph.spec(ref)).dtype in _DTYPES:
            if spec.device == "cpu":
                node = _with_explicit_transpose(node, graph.spec(node.args[0]), add)
            elif spec.numel and ref not in results:  # a result has no reader to fuse with
                node = _with_separate_scaling(node, spec, add)
        nodes[ref] = node
    if len(nodes) == len(graph.nodes):
        return graph
    return with_nodes(graph, nodes)


def _with_separate_scaling(node: Node, spec: TensorSpec, add: _Add) -> Node:
    """On a GPU, eager normalises in a kernel of its own. As a product it fuses with its readers."""
    arguments = named_arguments(node)
    kind, points = arguments["normalization"], math.prod(spec.shape[n] for n in arguments["dim"])
    if kind == _UNSCALED or points == 1:
        return node
    unscaled = Node(node.op, tuple((arguments | {"normalization": _UNSCALED}).values()), {}, spec)
    scale = 1 / (math.sqrt(points) if kind == _BY_ROOT else points)
    return Node("aten.mul.Tensor", (add(unscaled), scale), {}, spec)


def _with_explicit_transpose(node: Node, spectrum: TensorSpec, add: _Add) -> Node:
    """MKL's pass over the other axes leaves the last axis strided, which makes its next pass slow.

    The `clone` between the two passes becomes a generated kernel that transposes in blocks.
    """
    arguments, last = named_arguments(node), len(spectrum.shape) - 1
    *others, final = arguments["dim"] or [None]
    is_slow = node.op == _TO_REAL and others and final == last and torch.backends.mkl.is_available()
    if not is_slow or spectrum.numel < _WORTH_TRANSPOSING:
        return node
    kind, axes = arguments["normalization"], range(last + 1)
    turned = _with_axis_order(spectrum, [*(n for n in axes if n not in others), *sorted(others)])
    is_forward = False
    halfway = add(Node(_TO_COMPLEX, (node.args[0], tuple(others), kind, is_forward), {}, turned))
    in_rows = {"memory_format": torch.contiguous_format}
    row_major = _with_axis_order(spectrum, list(axes))
    rows = add(Node("aten.clone.default", (halfway,), in_rows, row_major))
    return Node(_TO_REAL, (rows, (last,), kind, arguments["last_dim_size"]), {}, node.spec)


def _with_axis_order(spec: TensorSpec, slowest_first: list[int]) -> TensorSpec:
    steps = {
        axis: math.prod(spec.shape[faster] for faster in slowest_first[place + 1 :])
        for place, axis in enumerate(slowest_first)
    }
    return dataclasses.replace(spec, stride=tuple(steps[axis] for axis in sorted(steps)))
