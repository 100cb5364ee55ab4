"""Rewrites operators on complex tensors as operators on their real and imaginary parts.

    w = z.roll(1) * y      →      a, b = z.real.roll(1), z.imag.roll(1)
                                  c, d = y.real, y.imag
                                  w = view_as_complex(stack([a*c - b*d, a*d + b*c], -1))

Later passes then need no complex dtype. The formulas are eager's, with the terms that multiply by
zero kept, so that NaN and infinity spread as they do in eager.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from autofuse import _torch
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec, map_refs
from autofuse._graph.operators import base_name, is_view, named_arguments
from autofuse._graph.rewrite import renumbered

_Pair = tuple[Ref, Ref]
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
#: How many random samples `_eager_product_formula` compares.
_TRIES = 8
_MOVES = {"slice", "select", "permute", "transpose", "reshape", "expand", "squeeze", "unsqueeze"}
_MOVES |= {"clone", "roll", "flip", "cat", "stack", "slice_scatter", "select_scatter"}


def split_complex(graph: Graph, is_bitwise: bool) -> Graph:
    """Returns the same object if the Graph has no complex tensor."""
    specs = (*graph.inputs, *(node.spec for node in graph.nodes))
    if not any(isinstance(spec, TensorSpec) and spec.dtype in _PARTS for spec in specs):
        return graph
    rewriter = _ComplexRewriter(graph, is_bitwise)
    for ref, node in graph.numbered_nodes():
        rewriter.rewrite(ref, node)
    return rewriter.finished()


class _ComplexRewriter:
    """Builds each complex value both as one tensor and as a pair, and drops the unused form."""

    def __init__(self, graph: Graph, is_bitwise: bool) -> None:
        self._graph, self._is_bitwise = graph, is_bitwise
        self._nodes: list[Node] = []
        #: For each value of the old Graph, the same value in the new one, and its two parts.
        self._unsplit = {Ref(index): Ref(index) for index in range(len(graph.inputs))}
        self._pairs: dict[Ref, _Pair] = {}
        self._with_a_zero_part: set[Ref] = set()
        #: Nodes that stay even if unused, since they may raise or draw random numbers.
        self._kept: list[Ref] = []
        #: The spec of each part of the node that is being rewritten.
        self._part_spec = TensorSpec((), (), torch.float32, "cpu")

    def rewrite(self, ref: Ref, node: Node) -> None:
        spec, name = node.spec, base_name(node.op)
        pair = None
        if isinstance(spec, TensorSpec) and self._can_split(node, spec):
            self._part_spec = dataclasses.replace(spec, dtype=_PARTS.get(spec.dtype, spec.dtype))
            if spec.dtype in _PARTS:
                pair = self._moved(node) if name in _MOVES else self._computed(name, node)
            elif name in ("view_as_real", "abs") and self._is_complex(node.args[0]):
                parts = self._parts_of(node.args[0])
                real = ("hypot.default", *parts) if name == "abs" else ("stack.default", parts, -1)
                self._unsplit[ref] = self._add(*real)
                return
        if pair is None or is_view(node.op):
            self._unsplit[ref] = self._append(_mapped(node, self._unsplit.__getitem__))
            self._kept += [self._unsplit[ref]] * (pair is None)
        else:
            both = self._add("stack.default", pair, -1, spec=_interleaved(self._graph.spec(ref)))
            self._unsplit[ref] = self._add("view_as_complex.default", both, spec=spec)
        if pair is not None:
            self._pairs[ref] = pair
            is_product = name in ("mul", "div", "neg", "_to_copy")
            if is_product and all(map(self._has_a_zero_part, node.args)):
                self._with_a_zero_part.add(ref)

    def _can_split(self, node: Node, spec: TensorSpec) -> bool:
        name = base_name(node.op)
        if not node.op.startswith("aten.") or name == "scalar_tensor":
            return False
        if name in ("div", "abs") and _torch.mishandles_huge_complex(name, spec.device):
            return False  # in older torch, overflow depends on an element's position
        # `_exponential` follows only the C library's special cases, and not its last bits.
        if name == "exp" and (self._is_bitwise or not _torch.has_scalar_complex_exp(spec.device)):
            return False
        return spec.numel > 0 and all(
            other.device == spec.device and (other.dtype in _PARTS or not other.dtype.is_complex)
            for other in map(self._graph.spec, node.refs())
        )

    def _is_complex(self, operand: Any) -> bool:
        if isinstance(operand, Ref):
            return self._graph.spec(operand).dtype.is_complex
        return isinstance(operand, complex)

    def _append(self, node: Node) -> Ref:
        self._nodes.append(node)
        return Ref(len(self._graph.inputs) + len(self._nodes) - 1)

    def _add(self, op: str, *args: Any, spec: Any = None, **kwargs: Any) -> Ref:
        return self._append(Node(f"aten.{op}", args, kwargs, spec or self._part_spec))

    def _parts_of(self, ref: Ref) -> _Pair:
        if ref not in self._pairs:
            spec = self._graph.spec(ref)
            resolved = self._add("resolve_conj.default", self._unsplit[ref], spec=spec)
            both = self._add("view_as_real.default", resolved, spec=_interleaved(spec))
            part = dataclasses.replace(spec, dtype=_PARTS[spec.dtype])
            real, imaginary = (self._add("select.int", both, -1, k, spec=part) for k in (0, 1))
            self._pairs[ref] = real, imaginary
        return self._pairs[ref]

    def _moved(self, node: Node) -> _Pair | None:
        """Applies an operator that only moves elements to each part."""
        if not all(map(self._is_complex, node.refs())):
            return None

        def part(k: int) -> Ref:
            moved = _mapped(node, lambda ref: self._parts_of(ref)[k])
            return self._append(dataclasses.replace(moved, spec=self._part_spec))

        return part(0), part(1)

    def _filled(self, number: float) -> Ref:
        part = self._part_spec
        return self._add(
            "full.default", part.shape, number, dtype=part.dtype, device=torch.device(part.device)
        )

    def _promoted(self, operand: Any) -> _Pair:
        """The parts of a tensor or number, with the dtype and shape of the result's parts."""
        if not isinstance(operand, Ref):
            return self._filled(complex(operand).real), self._filled(complex(operand).imag)
        converted = dataclasses.replace(self._graph.spec(operand), dtype=self._part_spec.dtype)

        def widened(part: Ref) -> Ref:
            part = self._add("_to_copy.default", part, dtype=converted.dtype, spec=converted)
            return self._add("expand.default", part, self._part_spec.shape)

        if not self._is_complex(operand):
            return widened(self._unsplit[operand]), self._filled(0.0)
        real, imaginary = self._parts_of(operand)
        return widened(real), widened(imaginary)

    def _computed(self, name: str, node: Node) -> _Pair | None:
        """The parts of an arithmetic operator's result, or None to leave the node as it is."""

        def op(name: str, *args: Any) -> Ref:
            return self._add(f"{name}.{'Tensor' if len(args) == 2 else 'default'}", *args)

        if name == "full":
            return self._promoted(node.args[1])
        if name == "complex":
            return self._promoted(node.args[0])[0], self._promoted(node.args[1])[0]
        if name in ("_to_copy", "_conj", "neg"):
            a, b = self._promoted(node.args[0])
            return op("neg", a) if name == "neg" else a, b if name == "_to_copy" else op("neg", b)
        if name == "exp":
            return self._exponential(op, *self._promoted(node.args[0]))
        if name not in ("add", "sub", "rsub", "mul", "div"):
            return None
        arguments = named_arguments(node)
        if arguments.get("alpha", 1) != 1 or (name == "div" and self._is_complex(node.args[1])):
            return None
        operands = node.args[:2]
        if name == "div" and self._part_spec.device == "cuda" and not isinstance(operands[1], Ref):
            # Eager multiplies by the inverse.
            if not (operands[1] and _torch.inverts_divisors_in_double("cuda")):
                return None
            name, operands = "mul", (operands[0], 1 / complex(operands[1]))
        left, right = map(self._promoted, operands)
        (a, b), (c, d) = (right, left) if name == "rsub" else (left, right)
        if name == "div":
            inverse = op("reciprocal", c)
            ratio, size = op("copysign", d, c), op("abs", inverse)
            by_zero = self._test("eq.Scalar", c, 0)
            sums = op("add", a, op("mul", b, ratio)), op("sub", b, op("mul", a, ratio))
            real, imaginary = (
                self._add("where.self", by_zero, op("mul", part, size), op("mul", total, inverse))
                for part, total in zip((a, b), sums, strict=True)
            )
            return real, imaginary
        if name != "mul":
            # Eager adds the second operand times 1 + 0i, or times -1 + 0i.
            e, f = (c, d) if name == "add" else (op("neg", c), op("neg", d))
            c, d = op("sub", e, op("mul", d, 0.0)), op("add", f, op("mul", c, 0.0))
            return op("add", a, c), op("add", b, d)
        if not any(map(self._has_a_zero_part, operands)):
            specs = [self._graph.spec(x) if isinstance(x, Ref) else x for x in operands]
            if (form := _eager_product_formula(*specs)) is None:
                return None
            return form(op, a, b, c, d)
        return _rounded_product(op, a, b, c, d)

    def _test(self, op: str, *args: Any) -> Ref:
        return self._add(op, *args, spec=dataclasses.replace(self._part_spec, dtype=torch.bool))

    def _exponential(self, op: Callable[..., Ref], a: Ref, b: Ref) -> _Pair:
        """`exp(a) * (cos(b) + i sin(b))`, with the special cases of C's `cexp`."""
        where = functools.partial(self._add, "where.self")
        # `exp(a)` may overflow where its product with a tiny sine does not, so factors go first.
        limit = float(math.floor(math.log(torch.finfo(self._part_spec.dtype).max)))
        rest, turned = a, [op("cos", b), op("sin", b)]
        for _ in range(2):
            is_huge = self._test("gt.Scalar", rest, limit)
            rest = where(is_huge, op("sub", rest, limit), rest)
            turned = [where(is_huge, op("mul", part, math.exp(limit)), part) for part in turned]
        size = op("exp", rest)
        real, imaginary = (op("mul", size, part) for part in turned)
        # If b is inf or NaN, the result is still 0 for an `a` of -inf, and inf + NaN i for +inf.
        has_angle = self._test("lt.Scalar", op("abs", b), math.inf)
        real = where(has_angle, real, where(self._test("isinf.default", a), size, real))
        vanishing = where(self._test("eq.Scalar", a, -math.inf), op("copysign", size, b), imaginary)
        return real, where(self._test("eq.Scalar", b, 0), b, where(has_angle, imaginary, vanishing))

    def _has_a_zero_part(self, operand: Any) -> bool:
        """Whether the operand is purely real or purely imaginary.

        Each part of a product with it has one nonzero term, so fused and unfused formulas agree.
        """
        if not isinstance(operand, Ref):
            return not (complex(operand).real and complex(operand).imag)
        return operand in self._with_a_zero_part or not self._is_complex(operand)

    def finished(self) -> Graph:
        graph, first = self._graph, len(self._graph.inputs)
        used = {*self._kept, *(self._unsplit[ref] for ref in graph.results)}
        numbered = [(Ref(index), node) for index, node in enumerate(self._nodes, first)]
        for ref, node in reversed(numbered):
            used.update(node.refs() if ref in used else ())
        live = {ref: node for ref, node in numbered if ref in used}
        return with_nodes(graph, live, self._unsplit.__getitem__)


def with_nodes(
    graph: Graph, nodes: dict[Ref, Node], new_ref: Callable[[Ref], Ref] = lambda ref: ref
) -> Graph:
    """The Graph with other nodes. `new_ref` gives the key in `nodes` of each of its results."""
    in_order, number = renumbered(nodes, [Ref(index) for index in range(len(graph.inputs))])
    outputs = tuple(number[new_ref(ref)] for ref in graph.outputs)
    writes = tuple(dataclasses.replace(w, value=number[new_ref(w.value)]) for w in graph.writes)
    return dataclasses.replace(graph, nodes=in_order, outputs=outputs, writes=writes)


def _rounded_product(op: Callable[..., Any], a: Any, b: Any, c: Any, d: Any) -> Any:
    return op("sub", op("mul", a, c), op("mul", b, d)), op("add", op("mul", a, d), op("mul", b, c))


def _fused_product(op: Callable[..., Any], a: Any, b: Any, c: Any, d: Any) -> Any:
    return op("addcmul", op("neg", op("mul", b, d)), a, c), op("addcmul", op("mul", b, c), a, d)


def _other_fused_product(op: Callable[..., Any], a: Any, b: Any, c: Any, d: Any) -> Any:
    return _fused_product(op, c, d, a, b)


@functools.cache
def _eager_product_formula(*operands: TensorSpec | complex) -> Callable[..., Any] | None:
    """Finds by experiment the formula that eager uses to multiply such operands.

    The choice matters where two terms overflow: a fused product gives inf, and a rounded one NaN.
    On a CPU, eager rounds in its vector loops and fuses in their remainders, which depend on shapes
    and strides. The result is None if no single formula matches at every element.
    """
    specs = [each for each in operands if isinstance(each, TensorSpec)]
    generator = torch.Generator(specs[0].device).manual_seed(0)

    def op(name: str, *args: torch.Tensor) -> torch.Tensor:
        return getattr(torch, name)(*args)

    def sample(operand: TensorSpec | complex) -> Any:
        if not isinstance(operand, TensorSpec):
            return 0.7123 + 1.317j  # products with the number itself may be exact in any formula
        memory = torch.empty(operand.span, dtype=operand.dtype, device=operand.device)
        return memory.normal_(generator=generator).as_strided(operand.shape, operand.stride)

    forms = [_rounded_product, _fused_product, _other_fused_product]
    for _ in range(_TRIES):  # the formulas agree at an element about half of the time
        x, y = map(sample, operands)
        eager = x * y
        x, y = (torch.as_tensor(z, dtype=eager.dtype, device=eager.device) for z in (x, y))
        forms = [
            f for f in forms if torch.complex(*f(op, x.real, x.imag, y.real, y.imag)).equal(eager)
        ]
    return forms[0] if forms else None


def _mapped(node: Node, replace: Callable[[Ref], Ref]) -> Node:
    return Node(node.op, map_refs(node.args, replace), map_refs(node.kwargs, replace), node.spec)


def _interleaved(spec: TensorSpec) -> TensorSpec:
    stride = (*(2 * max(step, 1) for step in spec.stride), 1)
    return TensorSpec((*spec.shape, 2), stride, _PARTS[spec.dtype], spec.device)
