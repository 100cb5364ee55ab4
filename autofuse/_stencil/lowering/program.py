"""Lowers a whole Graph, and decides which values must exist as tensors.

Each node becomes a Field if its rule succeeds, and an AtenCall otherwise. Then the outputs, the
written values and the operands of ATen calls are *materialised*: each gets a field with definite
strides, which planning must store. Planning is free to inline every other field.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from autofuse._graph.graph import CONSTANT, Graph, Node, Ref, TensorSpec, Write
from autofuse._graph.memory import overlaps_itself
from autofuse._graph.operators import base_name, is_view
from autofuse._stencil.expression import (
    DTYPES,
    Expr,
    Field,
    NotLowered,
    cast,
    constant,
    dense_strides,
    read_indirectly,
)
from autofuse._stencil.index import axes
from autofuse._stencil.lowering import (  # noqa: F401  (importing a module registers its rules)
    constant_indexing,
    gather_scatter,
    movement,
    pointwise,
    reduction,
    short_sums,
)
from autofuse._stencil.lowering.context import LoweringState, OpContext, rule_for
from autofuse._stencil.lowering.piecewise import as_wrapped_load
from autofuse._stencil.lowering.rounding import Rounding, uncontracted_values
from autofuse._stencil.lowering.write_merging import (
    SLICE_SCATTER,
    Region,
    bounding_region,
    fills,
    final_state,
    same_field,
    whole_region,
    written_parts,
)


@dataclass(eq=False)
class AtenCall:
    """A node that was not lowered, and that the host runs through ATen between kernels."""

    value: int
    node: Node
    #: The computed fields among its arguments.
    operands: list[Field]
    #: The field through which kernels read its result, if they can.
    result: Field | None
    reason: str


@dataclass
class LoweredProgram:
    """A Graph as fields and ATen calls."""

    graph: Graph
    #: The computed fields and the ATen calls, each after everything that it reads.
    items: list[Field | AtenCall]
    #: The materialised fields, by Graph value.
    tensors: dict[int, Field]
    #: The fields of the inputs and of the results of ATen calls, by Graph value.
    sources: dict[int, Field]
    #: The writes that kernels perform. A merged write's value is numbered after the Graph's values.
    writes: list[Write]
    #: The positions in `graph.writes` of the writes left to ATen, such as those to complex tensors.
    aten_writes: list[int]
    #: The fields that are allowed to round differently from eager.
    contractible: set[Field]
    #: Whether the Graph is a loop body that needs no Python between its kernels.
    runs_natively: bool
    #: In such a loop: the inputs whose writes became one whole new value, and that value.
    replaced: dict[int, Ref]

    @property
    def written(self) -> set[Field]:
        return {self.tensors[write.value.index] for write in self.writes}

    @property
    def condition(self) -> Field | None:
        """The condition of a native loop, if any. No input may change before it is computed."""
        position = self.graph.loop.condition if self.graph.loop and self.runs_natively else None
        return None if position is None else self.tensors[self.graph.outputs[position].index]

    def live_fields(self) -> list[Field]:
        """The computed fields that a materialised field, a check or a scatter needs, in order."""
        fields = [item for item in self.items if isinstance(item, Field)]
        live = {*self.tensors.values(), *(f for f in fields if f.is_check or f.scatters_into)}
        for field in reversed(fields):
            if field in live:
                live.update(source for source, _ in field.reads())
        return [field for field in fields if field in live]

    def rewrite(self, bodies: Mapping[Field, Expr]) -> bool:
        """Gives fields new bodies, which may read new fields. Returns whether anything changed."""
        if not bodies:
            return False
        before, known = set(self.live_fields()), set(self.items)
        items: dict[Field | AtenCall, None] = {}
        for item in self.items:
            if isinstance(item, Field) and item in bodies:
                item.body = bodies[item]
                items |= {new: None for new, _ in item.reads() if new.body and new not in known}
            items[item] = None
        self.items = list(items)
        unread = before.difference(self.live_fields())
        self.items = [item for item in items if item not in unread]
        return True


def is_table(node: Node) -> bool:
    """Whether the node is a constant table, which is computed once when the build is loaded."""
    is_grid = base_name(node.op) in ("arange", "linspace", "logspace", "eye")
    return node.op == CONSTANT or (is_grid and not any(node.refs()))


def lower(graph: Graph, rounding: Rounding, merge_writes: bool = True) -> LoweredProgram:
    lowering = _GraphLowering(graph, rounding)
    for value, spec in enumerate(graph.inputs):
        lowering.add_source(value, spec)
    for ref, node in graph.numbered_nodes():
        lowering.lower(ref, node)
        if merge_writes and node.op == SLICE_SCATTER:
            lowering.widen_write(ref, node)
    return lowering.program(merge_writes)


class _GraphLowering:
    """The state of `lower`, which takes the nodes in order."""

    def __init__(self, graph: Graph, rounding: Rounding) -> None:
        self.graph, self.device, self.rounding = graph, graph.device, rounding
        self.exact = uncontracted_values(graph, rounding)
        self.state = LoweringState(graph)
        self.fields = self.state.fields
        self.sources: dict[int, Field] = {}
        self.computed: list[Field] = []
        #: The values that are left to ATen, each with the reason.
        self.aten_reasons: dict[int, str] = {}
        self.tensors: dict[int, Field] = {}
        self.materialized: set[Field] = set()
        #: The fields that depend on the data of some input.
        self.data_dependent: set[Field] = set()
        self.writes = list(graph.writes)
        #: The own fields of the values that `widen_write` has redirected.
        self._redirected: dict[int, Field] = {}

    def add_source(self, value: int, spec: object) -> None:
        """Gives an input or an ATen call's result a field, if kernels can read it."""
        if not isinstance(spec, TensorSpec) or spec.dtype not in DTYPES:
            return
        if spec.device == self.device:
            stride = spec.stride
            if value >= len(self.graph.inputs) and overlaps_itself(spec):
                stride = dense_strides(spec.shape)  # The host copies the result to this layout.
            field = Field(value, spec.shape, spec.dtype, stride)
            self.fields[value] = self.sources[value] = field
            self.data_dependent.add(field)
        elif spec.numel == 1 and spec.dtype.is_floating_point:
            self.fields[value] = Field(value, spec.shape, spec.dtype, spec.stride, by_value=True)

    def lower(self, ref: Ref, node: Node) -> None:
        try:
            body = self._body(ref, node)
        except NotLowered as reason:
            self.aten_reasons[ref.index] = str(reason)
            self.add_source(ref.index, node.spec)
        else:
            self._define(ref.index, self.graph.spec(ref), body)

    def widen_write(self, ref: Ref, node: Node) -> None:
        """If later nodes read an input that has mostly been written, write the whole of it.

            u[1:-1] += a                u[:] = (u + a inside, u at the ends)
            b = u[2:] - u[:-2]    →     b = u[2:] - u[:-2], as plain loads of u

        Otherwise each of those reads would choose between the written value and the old border.
        """
        if ref.index in self.aten_reasons or node.args[0].index not in self.sources:
            return
        if not (parts := written_parts(self.graph, ref, self.fields)):
            return
        target, whole = node.args[0].index, self.fields[ref.index]
        widened = Write(target, whole_region(whole.shape), ref)
        self.writes = [widened if each.input == target else each for each in self.writes]
        for part, point in parts.items():
            self._redirected.setdefault(part.index, own := self.fields[part.index])
            view = Field(ref.index, own.shape, own.dtype, own.stride, whole.load(point))
            self.fields[part.index] = view
            self.computed.append(view)
            self.data_dependent.add(view)

    def _body(self, ref: Ref, node: Node) -> Expr:
        spec, rule = node.spec, rule_for(node.op)
        if not isinstance(spec, TensorSpec) or spec.dtype not in DTYPES:
            raise NotLowered("it has several results, or a dtype that kernels lack")
        if not spec.numel and (rule or is_table(node)):
            return constant(0, spec.dtype)
        try:
            if rule is None:
                raise NotLowered("there is no rule for it")
            # A value that depends on no data is usually a coordinate, which programs compare with
            # round numbers. So it is never contracted.
            varies = any(
                self.fields.get(source.index) in self.data_dependent for source in node.refs()
            )
            exact = ref.index in self.exact or not varies
            operation = OpContext(self.state, ref, exact)
            body = rule(operation)
            if operation.is_approximate and self.rounding is Rounding.BITWISE:
                raise NotLowered("a kernel would not give eager's bits")
            if operation.helpers and spec.device != self.device:
                raise NotLowered("it runs on the CPU")
            self.computed += operation.helpers
            self.data_dependent.update(operation.helpers)
            self.state.checked |= operation.checked
            if any(helper.scatters_into for helper in operation.helpers):
                self.state.scattered.add(ref)
            return body
        except NotLowered:
            if not is_table(node):
                raise
        elements = node.args[0] if node.op == CONSTANT else None
        table = Field(ref.index, spec.shape, spec.dtype, dense_strides(spec.shape), None, elements)
        return table.load(axes(len(spec.shape)))

    def _define(self, value: int, spec: TensorSpec, body: Expr) -> None:
        body = cast(body, spec.dtype)
        if body.op == "branch":
            body = as_wrapped_load(body, spec.shape)
        if body.op == "load" and body.detail[0].is_identity_read(body.detail[1], spec.shape):
            self.fields[value] = body.detail[0]
            return
        field = Field(value, spec.shape, spec.dtype, dense_strides(spec.shape, spec.stride), body)
        self.fields[value] = field
        self.computed.append(field)
        if any(source in self.data_dependent for source, _ in field.reads()):
            self.data_dependent.add(field)

    def program(self, merge_writes: bool) -> LoweredProgram:
        """Materialises what the outputs, the writes and the ATen calls need."""
        graph = self.graph
        self.fields.update(self._redirected)
        wanted: set[Ref] = set()
        for ref in graph.outputs:
            if ref.index in self.aten_reasons or not self._is_on_device(ref):
                wanted.add(ref)
            else:
                self._materialize(ref, graph.spec(ref).stride, shared=False)
        runs_natively = self._runs_natively()
        replaced = self._replace_inputs() if runs_natively else {}
        writes = self._materialize_writes(merge_writes, replaced)
        by_kernels = {*replaced, *(write.input for write in writes)}
        aten_writes = [n for n, write in enumerate(graph.writes) if write.input not in by_kernels]
        wanted.update(graph.writes[number].value for number in aten_writes)

        calls: list[AtenCall] = []
        for ref, node in reversed(list(graph.numbered_nodes())):
            if (
                ref in wanted
                and ref.index not in self.aten_reasons
                and ref.index not in self.tensors
            ):
                if is_view(node.op) or is_table(node) or not self._is_on_device(ref):
                    self.aten_reasons[ref.index] = "another call to ATen needs it as a tensor"
                else:
                    spec = graph.spec(ref)
                    self._materialize(ref, dense_strides(spec.shape, spec.stride), shared=True)
            if ref.index in self.aten_reasons:
                wanted.update(node.refs())
                field = self.fields.get(ref.index)
                is_result = field and field.body is None and field.value == ref.index
                reason = self.aten_reasons[ref.index]
                calls.append(AtenCall(ref.index, node, [], field if is_result else None, reason))
        for call in calls:
            values = (ref.index for ref in call.node.refs() if ref.index not in self.aten_reasons)
            call.operands = [self.tensors[value] for value in values if value in self.tensors]

        items: list[Field | AtenCall] = [*calls, *self.computed]
        items.sort(key=lambda item: item.value)
        contractible = {
            f for f in self.computed if f in self.data_dependent and f.value not in self.exact
        }
        # Helper fields, and fields that gather or read a total, keep their formulas as they are.
        contractible = {
            f for f in contractible if f.body and not f.helper and not read_indirectly([f.body])
        }
        tensors, sources = self.tensors, self.sources
        return LoweredProgram(
            graph,
            items,
            tensors,
            sources,
            writes,
            aten_writes,
            contractible,
            runs_natively,
            replaced,
        )

    def _runs_natively(self) -> bool:
        graph, loop = self.graph, self.graph.loop
        if loop is None or self.aten_reasons or not all(map(self._is_on_device, graph.results)):
            return False
        changing = (*graph.written_inputs, *loop.sliced, *(each.input for each in loop.carried))
        return all(graph.inputs[n] is None or n in self.sources for n in changing)

    def _replace_inputs(self) -> dict[int, Ref]:
        """Turns writes that cover most of a loop's input into a whole new value for that input.

        For `u[1:-1] = f(u)`, two buffers can then alternate, which saves a copy in each iteration.
        """
        graph, loop, replaced = self.graph, self.graph.loop, {}
        assert loop is not None
        moving = {*loop.sliced, *(each.input for each in loop.carried)}
        moving.update(each.source for each in loop.carried if not each.is_output)
        for target in set(graph.written_inputs) - moving:
            field = self.fields[target]
            writes = [write for write in self.writes if write.input == target]
            region = whole_region(field.shape)
            if field.stride == dense_strides(field.shape, field.stride) and fills(writes, region):
                replaced[target] = self._merged(writes, region).value
                self._materialize(replaced[target], field.stride, shared=False)
        return replaced

    def _materialize_writes(self, merge: bool, replaced: Collection[int]) -> list[Write]:
        materialized = []
        for target in (n for n in self.graph.written_inputs if n not in replaced):
            writes = [write for write in self.writes if write.input == target]
            if target not in self.sources or not all(self._is_on_device(w.value) for w in writes):
                continue
            if merge and (region := bounding_region(writes)):
                writes = [self._merged(writes, region)]
            for write in writes:
                shape = self.fields[write.value.index].shape
                self._materialize(
                    write.value, dense_strides(shape, self.fields[target].stride), shared=False
                )
            materialized += writes
        return materialized

    def _merged(self, writes: list[Write], region: Region) -> Write:
        graph, target = self.graph, self.fields[writes[0].input]
        value = len(graph.inputs) + len(graph.nodes) + target.value
        shape = tuple(stop - start for start, stop, _ in region)
        state = final_state(writes, region, self.fields)
        if field := same_field(graph, writes, state, shape, self.fields):
            self.fields[value] = field
        else:
            self._define(value, TensorSpec(shape, target.stride, target.dtype, self.device), state)
        return Write(target.value, region, Ref(value))

    def _is_on_device(self, ref: Ref) -> bool:
        return ref.index in self.fields and self.graph.spec(ref).device == self.device

    def _materialize(self, ref: Ref, stride: tuple[int, ...], shared: bool) -> None:
        """Gives a value a stored field with these strides.

        If `shared`, it may use a field that is already materialised for another value.
        """
        field = self.fields[ref.index]
        is_taken = field in self.materialized and not (shared and field.stride == stride)
        if field.body is None or is_taken:
            body = field.load(axes(len(field.shape)))
            field = Field(ref.index, field.shape, field.dtype, stride, body)
            self.computed.append(field)
        field.stride = stride
        self.materialized.add(field)
        self.tensors[ref.index] = field
