"""Counts a Graph's operators, memory traffic and arithmetic. The counts are lower bounds."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._graph.graph import CONSTANT, GETITEM, Graph, Node, Ref, TensorSpec
from autofuse._graph.memory import storage_id
from autofuse._graph.operators import base_name, is_uninitialised, is_view, overload

Kind = Literal["plain", "slow", "product", "convolution"]

#: Operators that do no arithmetic.
_MOVES = re.compile(
    r"cat|stack|roll|flip|clone|copy|_to_copy|repeat|gather|take|embedding|fill|zero|full|zeros"
    r"|ones|arange|scalar_tensor|lift_fresh_copy|index.*|new_.*|.*_like|.*scatter|.*_pad.*"
)
#: These read a part of their first operand, or none of it.
_READS_LITTLE = re.compile(r"copy|gather|take|embedding|fill|zero|index.*|new_.*|.*_like|.*scatter")
_SLOW = re.compile(
    r"div|reciprocal|r?sqrt|pow|exp.*|log(1p|2|10)?|a?(sin|cos|tan)h?|atan2|sigmoid|erf.*|gelu|silu"
    r"|remainder|fmod|floor_divide|hypot|softplus|_(log_)?softmax"
)
#: For each matrix product, the position of its left operand.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_REDUCTIONS = re.compile(r"sum|mean|prod|a?(min|max)|any|all|cum(sum|prod)|linalg_vector_norm")
_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


class Arithmetic(NamedTuple):
    """A class of operations that all run at the same rate."""

    kind: Kind
    dtype: torch.dtype


class Work(NamedTuple):
    """The fields are those of `Limits`, but `arithmetic` counts operations and not seconds."""

    operators: int
    unfused_bytes: int
    library_bytes: int
    arithmetic: dict[Arithmetic, float]


class _Operator(NamedTuple):
    node: Node
    operands: list[TensorSpec]
    results: list[TensorSpec]

    @property
    def name(self) -> str:
        return base_name(self.node.op).removesuffix("_")


def work_of(graph: Graph) -> Work:
    arithmetic: dict[Arithmetic, float] = collections.defaultdict(float)
    library_bytes = 0
    for operator in _operators(graph, graph.nodes):
        if _MOVES.fullmatch(operator.name):
            continue
        kind, count = _operations(operator)
        dtype = max(operator.operands + operator.results, key=_precedence).dtype
        if kind in ("product", "convolution") or operator.name.startswith("_fft"):
            library_bytes += _traffic(operator)
        arithmetic[Arithmetic(kind, _timed_as(kind, dtype))] += count * (1 + dtype.is_complex)
    as_eager_ran = list(_operators(graph, graph.tape.nodes))
    unfused_bytes = sum(map(_traffic, as_eager_ran))
    counted = {what: count for what, count in arithmetic.items() if count}
    return Work(len(as_eager_ran), unfused_bytes, library_bytes, counted)


def bytes_moved(job: Job, reads: Callable[[str], bool]) -> int:
    """The bytes that a perfectly fused kernel would write and read.

    A view of an input counts as read if it goes to an operator for which `reads` is true.
    """
    graph = job.graph

    def size_of(ref: Ref) -> int:
        return stored_bytes(graph.spec(ref))

    written = sum(map(size_of, graph.outputs))
    for index in graph.written_inputs:
        written += max(size_of(write.value) for write in graph.writes if write.input == index)
    # Views of one storage share their bytes, so only the largest that is read counts.
    views = {
        Ref(index): (storage_id(job.inputs[index]), stored_bytes(spec))
        for index, spec in enumerate(graph.inputs)
        if spec
    }
    read: dict[int, int] = {}
    for ref, node in graph.numbered_nodes():
        for storage, size in [views[operand] for operand in node.refs() if operand in views]:
            if is_view(node.op):
                views[ref] = (storage, min(size, size_of(ref)))
            elif reads(node.op):
                read[storage] = max(read.get(storage, 0), size)
    return written + sum(read.values())


def reads_its_operands(op: str) -> bool:
    return not (_READS_LITTLE.fullmatch(base_name(op).removesuffix("_")) or is_uninitialised(op))


def is_pointwise(op: str) -> bool:
    return _torch.has_tag(overload(op), "pointwise")


def may_have_products(graph: Graph) -> bool:
    """Many operators have a matrix product or a convolution inside, so any unknown one counts."""
    return not all(
        is_pointwise(operator.node.op)
        or operator.name.startswith(("_fft", "_conj", "complex"))
        or _MOVES.fullmatch(operator.name)
        or _REDUCTIONS.fullmatch(operator.name)
        for operator in _operators(graph, graph.nodes)
    )


def stored_bytes(spec: TensorSpec) -> int:
    """A broadcast view stores fewer bytes than its shape suggests."""
    return min(spec.numel, spec.span) * _torch.itemsize(spec.dtype)


def _operators(graph: Graph, nodes: Sequence[Node]) -> Iterator[_Operator]:
    """The nodes that launch a kernel."""
    specs = [*graph.inputs, *(node.spec for node in nodes)]
    for node in nodes:
        if node.op in (CONSTANT, GETITEM) or is_view(node.op) or is_uninitialised(node.op):
            continue
        operands = [spec for ref in node.refs() if isinstance(spec := specs[ref.index], TensorSpec)]
        outputs = node.spec if isinstance(node.spec, tuple) else (node.spec,)
        results = [spec for spec in outputs if isinstance(spec, TensorSpec)]
        if results and base_name(node.op) != "_unsafe_view":
            yield _Operator(node, operands, results)


def _traffic(operator: _Operator) -> int:
    read = operator.operands if reads_its_operands(operator.node.op) else operator.operands[1:]
    return sum(map(stored_bytes, read + operator.results))


def _operations(operator: _Operator) -> tuple[Kind, float]:
    name, operands, arguments = operator.name, operator.operands, operator.node.args
    results = operator.results[0].numel
    if name in _PRODUCTS:
        return "product", 2 * results * operands[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        is_transposed = arguments[6]
        points = operands[0].numel if is_transposed else results
        return "convolution", 2 * points * math.prod(operands[1].shape[1:])
    if name == "convolution_backward":
        is_transposed, gradients = arguments[7], sum(arguments[10][:2])
        points = operands[1 if is_transposed else 0].numel
        return "convolution", 2 * gradients * points * math.prod(operands[2].shape[1:])
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return "product", 4 * operands[0].numel * operands[1].shape[-2]
    if name in _LAYERS:  # every token is multiplied by every weight
        weights = sum(spec.numel for spec in operands[1:] if len(spec.shape) == 2)
        return "product", 2 * math.prod(operands[0].shape[:-1]) * weights
    elements = max(spec.numel for spec in operands + operator.results)
    if name.startswith("_fft") and elements:
        length = math.prod(operands[0].shape[axis] for axis in arguments[1])
        return "plain", elements * math.log2(length)
    # A compiler can turn these into multiplications.
    is_cheap = (name == "pow" and arguments[1] in (1, 2, 3)) or (
        name == "div" and not isinstance(arguments[1], Ref)
    )
    return "slow" if _SLOW.fullmatch(name) and not is_cheap else "plain", elements


def _precedence(spec: TensorSpec) -> tuple[bool, bool, int]:
    """A sort key that follows type promotion: the largest operand gives the dtype."""
    dtype = spec.dtype
    return dtype.is_floating_point or dtype.is_complex, bool(spec.shape), _torch.itemsize(dtype)


def _timed_as(kind: Kind, dtype: torch.dtype) -> torch.dtype:
    if dtype in (torch.float64, torch.complex128):
        return torch.float64
    # Only products are computed in half precision. All else is widened first.
    is_half = dtype in (torch.float16, torch.bfloat16) and kind in ("product", "convolution")
    return dtype if is_half else torch.float32
