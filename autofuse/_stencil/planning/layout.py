"""The memory layout of each stored field: its tensor, offset and strides."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from autofuse._graph.graph import Write
from autofuse._stencil.domain import Domain
from autofuse._stencil.expression import Expr, Field, dense_strides
from autofuse._stencil.index import Index
from autofuse._stencil.planning.kernel import Kernel, KernelPlan


class Layout(NamedTuple):
    #: The field whose tensor holds the elements: the field itself, or the input that it is written
    #: to.
    owner: Field
    offset: int
    stride: tuple[int, ...]


class Layouts:
    def __init__(self, plan: KernelPlan, in_place: Mapping[Field, Write]) -> None:
        self._special: dict[Field, Layout] = {}
        #: How many partial results each reduction stores. Scheduling its kernel fills this in.
        self.partial_counts: dict[Field, int] = {}
        materialized = set(plan.program.tensors.values())
        for kernel in (step for step in plan.steps if isinstance(step, Kernel)):
            for field, point, _ in kernel.stores:
                if field not in materialized and field not in self._special:
                    # A temporary may have any layout, so make each component contiguous.
                    pairs = zip(point, field.stride, strict=True)
                    order = [step if index.terms else field.numel for index, step in pairs]
                    self._special[field] = Layout(field, 0, dense_strides(field.shape, order))
        for field, write in in_place.items():
            owner = plan.program.sources[write.input]
            spans = list(zip(write.region, owner.stride, strict=True))
            offset = sum(start * stride for (start, _, _), stride in spans)
            steps = tuple(step * stride for (_, _, step), stride in spans)
            self._special[field] = Layout(owner, offset, steps)

    def __getitem__(self, field: Field) -> Layout:
        return self._special.get(field) or Layout(field, 0, field.stride)

    def address(self, load: Expr, domain: Domain) -> tuple[Field, Index]:
        """The field whose tensor holds the loaded element, and the element's offset in it."""
        source, point = load.detail
        owner, offset, strides = self[source]
        return owner, domain.flatten(point, strides).shifted(offset)

    def is_in_place(self, target: Expr) -> bool:
        """Whether an assignment to `target` writes into an input."""
        return target.op == "load" and self[target.detail[0]].owner.body is None

    def has_uneven_addresses(self, expr: Expr, domain: Domain) -> bool:
        """Whether `expr` is a load whose address is not linear along a row, as with a wrap."""
        terms = self.address(expr, domain)[1].terms if expr.op == "load" else ()
        return any(len(domain.box) - 1 in atom.operand.axes() for atom, _ in terms)
