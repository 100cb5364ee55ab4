"""The table of lowering rules, and the OpContext through which a rule sees its node."""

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

#: Returns the node's element at `op.point`, or raises NotLowered. The caller casts the result to
#: the node's dtype.
Rule = Callable[["OpContext"], Expr]
#: Keyed by overload, as in "sum.dim_IntList", or by name where one rule serves every overload.
RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Registers the decorated function as the rule for these ATen operators."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def rule_for(op: str) -> Rule | None:
    if not op.startswith("aten."):
        return None
    return RULES.get(op.removeprefix("aten.")) or RULES.get(base_name(op))


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which kernels compute with values of `dtype`."""
    return torch.float32 if dtype in HALVES else torch.int32 if dtype == torch.bool else dtype


class LoweringState:
    """The state that the rules for all nodes of one Graph share."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants = graph, ConstantFolder(graph)
        #: The field of each Graph value so far. Values that kernels cannot read have none.
        self.fields: dict[int, Field] = {}
        self.uses = Counter([*(ref for node in graph.nodes for ref in node.refs()), *graph.results])
        #: The keys of the bounds checks so far.
        self.checked: set[Hashable] = set()
        #: The values that scatters have produced.
        self.scattered: set[Ref] = set()


class OpContext:
    """One ATen node as its lowering rule sees it.

    `op["dim"]` is an argument, by its name in the operator's schema. `shape`, `dtype` and `device`
    describe the result. `point` is the result's index (i0, i1, ...), and `domain` does arithmetic
    on indices. A rule reads tensors with `operand`, for pointwise arithmetic, or with `read`.
    """

    def __init__(self, state: LoweringState, ref: Ref, exact: bool) -> None:
        graph = state.graph
        node, spec = graph.nodes[ref.index - len(graph.inputs)], graph.spec(ref)
        self.name = base_name(node.op)
        self.arguments = named_arguments(node)
        self.shape, self.dtype, self.device = spec.shape, spec.dtype, spec.device
        self.point = axes(len(spec.shape))
        self.domain = Domain(full_box(spec.shape))
        #: Whether the node must round as eager does, so that no product may fuse with a sum.
        self.exact = exact
        #: A rule sets this if its result may differ from eager's in the last bits.
        self.is_approximate = False
        #: A loop runs without Python only if no node is left to ATen, so rules decline less there.
        self.is_in_loop = graph.loop is not None
        #: The helper fields that the rule has made, in order, and the keys of its bounds checks.
        self.helpers: list[Field] = []
        self.checked: set[Hashable] = set()
        self.constants = state.constants
        self._state, self._ref = state, ref
        self._graph, self._fields = graph, state.fields

    @contextlib.contextmanager
    def over(self, shape: Sequence[int]) -> Iterator[None]:
        """Temporarily sets `point` and `domain` to those of a helper field's shape."""
        own = self.point, self.domain
        self.point, self.domain = axes(len(shape)), Domain(full_box(shape))
        try:
            yield
        finally:
            self.point, self.domain = own

    def helper(self, shape: Sequence[int], body: Expr, like: Sequence[int]) -> Field:
        """Adds an intermediate field, whose axes are ordered in memory like the strides `like`."""
        field = Field(self._ref.index, tuple(shape), body.dtype, dense_strides(shape, like), body)
        self.helpers.append(field)
        field.helper = len(self.helpers)
        return field

    def check(self, key: Hashable, spec: TensorSpec, is_bad: Expr) -> None:
        """Makes the call fail if `is_bad` holds anywhere in the shape. Each key is checked once."""
        if key not in self._state.checked | self.checked:
            self.checked.add(key)
            flag = cast(is_bad, torch.int32)
            self.helper(spec.shape, Expr("check", flag.dtype, (flag,)), spec.stride)

    def reusable_scatter_target(self) -> Field | None:
        """The field of `self`, if it is an earlier scatter's result that nothing else reads.

        This scatter may then update that field without copying it.
        """
        ref = self["self"]
        is_free = ref in self._state.scattered and self._state.uses[ref] == 1
        return self.field() if is_free else None

    def producer(self, ref: Ref) -> Node | None:
        return producer(self._graph, ref)

    def unflattened(self, names: Sequence[str]) -> list[Ref]:
        """The named arguments before they were reshaped, if all are reshapes from one shape.

        Otherwise the arguments themselves.
        """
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
        """Normalises a possibly negative axis of an argument."""
        if not (rank := len(self.spec(tensor).shape)):
            raise NotLowered("it names an axis of a tensor that has none")
        return number % rank

    def read(self, tensor: str | Ref, point: Point | list[Index]) -> Expr:
        """The element of an argument at `point`, in the argument's dtype.

        A view is replaced by a load of its base here, so planning never sees views.
        """
        field, point = self.field(tensor), tuple(point)
        if field.body is None or field.body.args:
            return field.load(point)
        seen = Evaluator(self.domain).value(field.body, point)
        if seen.op == "load" and any(index.size > LARGEST_INDEX for index in seen.detail[1]):
            return field.load(point)
        return seen

    def broadcast(self, tensor: str | Ref, point: Point | None = None) -> Expr:
        """The element of an argument that broadcasts to `point`, by default `self.point`."""
        point = self.point if point is None else point
        shape = self.spec(tensor).shape
        trailing = point[len(point) - len(shape) :]
        pairs = zip(trailing, shape, strict=True)
        return self.read(tensor, [ZERO if extent == 1 else index for index, extent in pairs])

    def operand(self, name: str, dtype: torch.dtype | None = None) -> Expr:
        """A tensor or number argument: broadcast, promoted as in eager, and widened if half."""
        dtype = dtype or self.dtype
        return cast(self.converted(name, dtype), arithmetic_dtype(dtype))

    def converted(self, name: str, dtype: torch.dtype) -> Expr:
        """A tensor or number argument: broadcast, and cast to exactly `dtype`."""
        if not isinstance(self[name], Ref):
            return constant(self[name], dtype)
        return cast(self.broadcast(name), dtype)

    def is_uniform(self, name: str) -> bool:
        return not isinstance(self[name], Ref) or self.spec(name).numel == 1

    def is_host_number(self, name: str) -> bool:
        """Whether the argument is a Python number or a CPU tensor."""
        return not isinstance(self[name], Ref) or self.spec(name).device == "cpu"

    def factor(self, name: str) -> Expr:
        """Like `operand`, but a single number is rounded to half precision only if eager's is."""
        direct = self.dtype in HALVES and self.is_uniform(name)
        direct = direct and not _torch.rounds_number_to_half("mul", self.dtype, self.device)
        return self.operand(name, torch.float32 if direct else None)

    def add(self, left: Expr, right: Expr) -> Expr:
        """A sum. Unlike `left + right`, it may fuse with a product in a contracted build."""
        return apply("fusible_add" if self._may_contract(left) else "add", left, right)

    def sub(self, left: Expr, right: Expr) -> Expr:
        return apply("fusible_sub" if self._may_contract(left) else "sub", left, right)

    def multiply_add(self, left: Expr, right: Expr, addend: Expr) -> Expr:
        """`left * right + addend`, fused if eager's own kernels fuse it on this device."""
        if addend.dtype.is_floating_point and _torch.fuses_multiply_adds(self.device):
            return apply("fma", left, right, addend)
        return self.add(addend, left * right)

    def library(self, name: str, *operands: Expr) -> Expr:
        """Calls a function that `emit/scalars.py` lists, and marks the node as approximate.

        Eager uses other implementations than the C library's. Only CUDA's `sqrt` is the same.
        """
        self.is_approximate |= name != "sqrt" or self.device == "cpu"
        return apply(name, *operands)

    def _may_contract(self, operand: Expr) -> bool:
        return operand.dtype.is_floating_point and not self.exact
