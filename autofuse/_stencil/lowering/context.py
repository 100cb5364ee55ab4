"""What a lowering rule sees of its node, and the table of rules."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._graph.cuts import producer
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.operators import base_name, named_arguments
from autofuse._stencil.domain import Domain, full_box
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import (
    HALVES,
    Expr,
    Field,
    NotLowered,
    apply,
    cast,
    constant,
    dense_strides,
)
from autofuse._stencil.index import LARGEST_INDEX, ZERO, Index, Point, axes
from autofuse._stencil.lowering.constant_folding import ConstantFolder

#: Gives the node's element at `operation.point`, in any dtype, or raises NotLowered.
Rule = Callable[["OpContext"], Expr]
#: By overload, as in "sum.dim_IntList", or by name where one rule serves every overload.
RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def rule_for(op: str) -> Rule | None:
    if not op.startswith("aten."):
        return None
    return RULES.get(op.removeprefix("aten.")) or RULES.get(base_name(op))


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else torch.int32 if dtype == torch.bool else dtype


class LoweringState:
    """What the rules for a Graph's nodes share."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants = graph, ConstantFolder(graph)
        self.fields: dict[int, Field] = {}
        self.uses = Counter([*(ref for node in graph.nodes for ref in node.refs()), *graph.results])
        #: The indices that have a check, and the values that a scatter has made.
        self.checked: set[Hashable] = set()
        self.scattered: set[Ref] = set()


class OpContext:
    def __init__(self, state: LoweringState, ref: Ref, exact: bool) -> None:
        graph = state.graph
        node, spec = graph.nodes[ref.index - len(graph.inputs)], graph.spec(ref)
        self.name = base_name(node.op)
        self.arguments = named_arguments(node)
        self.shape, self.dtype, self.device = spec.shape, spec.dtype, spec.device
        self.point = axes(len(spec.shape))
        self.domain = Domain(full_box(spec.shape))
        #: Whether it must not be contracted.
        self.exact = exact
        #: Set by a rule whose result may differ from eager's in its last bits.
        self.is_approximate = False
        #: A loop's body runs without Python only if nothing in it is left to ATen.
        self.is_in_loop = graph.loop is not None
        #: The further fields that the rule has made, in order, and the checks among them.
        self.helpers: list[Field] = []
        self.checked: set[Hashable] = set()
        self.constants = state.constants
        self._state, self._ref = state, ref
        self._graph, self._fields = graph, state.fields

    @contextlib.contextmanager
    def over(self, shape: Sequence[int]) -> Iterator[None]:
        """Meanwhile `point` and `domain` are those of another shape, as for a helper's body."""
        own = self.point, self.domain
        self.point, self.domain = axes(len(shape)), Domain(full_box(shape))
        try:
            yield
        finally:
            self.point, self.domain = own

    def helper(self, shape: Sequence[int], body: Expr, like: Sequence[int]) -> Field:
        """A further field, whose axes lie in the order of the strides `like`."""
        field = Field(self._ref.index, tuple(shape), body.dtype, dense_strides(shape, like), body)
        self.helpers.append(field)
        field.helper = len(self.helpers)
        return field

    def check(self, key: Hashable, spec: TensorSpec, is_bad: Expr) -> None:
        """The call fails if `is_bad` holds anywhere in the shape. Each key is checked once."""
        if key not in self._state.checked | self.checked:
            self.checked.add(key)
            flag = cast(is_bad, torch.int32)
            self.helper(spec.shape, Expr("check", flag.dtype, (flag,)), spec.stride)

    def reusable_scatter_target(self) -> Field | None:
        """`self`, if a scatter has made it and nothing else reads it, so it may change again."""
        ref = self["self"]
        is_free = ref in self._state.scattered and self._state.uses[ref] == 1
        return self.field() if is_free else None

    def producer(self, ref: Ref) -> Node | None:
        return producer(self._graph, ref)

    def unflattened(self, names: Sequence[str]) -> list[Ref]:
        """The arguments, or what they are reshapes of, if that has one shape for all."""
        refs, nodes = [self[name] for name in names], [self.producer(self[name]) for name in names]
        originals = [node.args[0] for node in nodes if node and base_name(node.op) == "reshape"]
        is_alike = len(originals) == len(refs) and len({self.spec(r).shape for r in originals}) == 1
        return originals if is_alike else refs

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def _tensor(self, tensor: str | Ref) -> Ref:
        return self[tensor] if isinstance(tensor, str) else tensor

    def spec(self, tensor: str | Ref = "self") -> TensorSpec:
        return self._graph.spec(self._tensor(tensor))

    def field(self, tensor: str | Ref = "self") -> Field:
        field = self._fields.get(self._tensor(tensor).index)
        if field is None:
            raise NotLowered("an operand has a dtype or a device that kernels cannot read")
        return field

    def dim(self, number: int, tensor: str | Ref = "self") -> int:
        """An axis of an argument, counted from the front."""
        if not (rank := len(self.spec(tensor).shape)):
            raise NotLowered("it names an axis of a tensor that has none")
        return number % rank

    def read(self, tensor: str | Ref, point: Point | list[Index]) -> Expr:
        """An element of an argument. Views dissolve here, so they never become stages."""
        field, point = self.field(tensor), tuple(point)
        if field.body is None or field.body.args:
            return field.load(point)
        seen = Evaluator(self.domain).value(field.body, point)
        if seen.op == "load" and any(index.size > LARGEST_INDEX for index in seen.detail[1]):
            return field.load(point)
        return seen

    def broadcast(self, tensor: str | Ref, point: Point | None = None) -> Expr:
        point = self.point if point is None else point
        shape = self.spec(tensor).shape
        trailing = point[len(point) - len(shape) :]
        pairs = zip(trailing, shape, strict=True)
        return self.read(tensor, [ZERO if extent == 1 else index for index, extent in pairs])

    def operand(self, name: str, dtype: torch.dtype | None = None) -> Expr:
        """A tensor or number, promoted as eager would and then widened for arithmetic."""
        dtype = dtype or self.dtype
        return cast(self.converted(name, dtype), arithmetic_dtype(dtype))

    def converted(self, name: str, dtype: torch.dtype) -> Expr:
        if not isinstance(self[name], Ref):
            return constant(self[name], dtype)
        return cast(self.broadcast(name), dtype)

    def is_uniform(self, name: str) -> bool:
        return not isinstance(self[name], Ref) or self.spec(name).numel == 1

    def is_host_number(self, name: str) -> bool:
        """Whether eager was given a Python number or a CPU tensor."""
        return not isinstance(self[name], Ref) or self.spec(name).device == "cpu"

    def factor(self, name: str) -> Expr:
        """Like `operand`, but a lone number is rounded to half precision only if eager does so."""
        direct = self.dtype in HALVES and self.is_uniform(name)
        direct = direct and not _torch.rounds_number_to_half("mul", self.dtype, self.device)
        return self.operand(name, torch.float32 if direct else None)

    def add(self, left: Expr, right: Expr) -> Expr:
        return apply("fusible_add" if self._may_contract(left) else "add", left, right)

    def sub(self, left: Expr, right: Expr) -> Expr:
        return apply("fusible_sub" if self._may_contract(left) else "sub", left, right)

    def multiply_add(self, left: Expr, right: Expr, addend: Expr) -> Expr:
        """Within one of eager's kernels, where its compiler may have fused the two."""
        if addend.dtype.is_floating_point and _torch.fuses_multiply_adds(self.device):
            return apply("fma", left, right, addend)
        return self.add(addend, left * right)

    def library(self, name: str, *operands: Expr) -> Expr:
        """A function of the C library. Eager has its own, and on a CPU even for `sqrt`."""
        self.is_approximate |= name != "sqrt" or self.device == "cpu"
        return apply(name, *operands)

    def _may_contract(self, operand: Expr) -> bool:
        return operand.dtype.is_floating_point and not self.exact
