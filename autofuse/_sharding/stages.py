"""Cuts a Graph into stages, within which no rank waits for another. All ranks cut it alike.

    a = laplacian(p)               stage 0:  exchange halos of p; a; partial sums of p * a
    x + p / (p * a).sum()    →     stage 1:  x + p / the all-reduced sum

A stage ends at a reduction or a gather along a sharded axis, and before an operator that needs the
whole of such an axis. Any sharding of a value gives the right answer, so it is chosen by shape.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from autofuse._graph.analysis import is_inexact
from autofuse._graph.builder import Builder
from autofuse._graph.cuts import ancestors, producer
from autofuse._graph.graph import GETITEM, Graph, Node, Ref, TensorSpec, map_refs
from autofuse._graph.operators import base_name, is_view
from autofuse._sharding import partials, rules
from autofuse._sharding.boxes import Axes

#: An axis of up to this many elements holds components, and is no axis of the grid.
_SHORT = 4
#: The most that a value's extent may differ from a field's, as a factor, for it to be sharded like
#: that field. The first is for coarse grids, and the second for buffers that the call makes.
_COARSEST, _STAGGERED = 8, 1.125


@dataclass(frozen=True)
class StagedGraph:
    #: A Graph without writes. It gives the original's outputs, then each written input's new value.
    graph: Graph
    #: How each tensor that is held between stages is sharded: the inputs, and all stages' results.
    axes: dict[Ref, Axes]
    #: For each stage, the values that it computes for later stages or for the caller.
    results: list[list[Ref]]
    #: The values that need gradients.
    differentiable: set[Ref]
    #: Each operator that has no local form, with the shape of the operand that it gathers.
    gathered: list[tuple[str, tuple[int, ...]]]

    def are_elementwise(self) -> bool:
        """Whether there is one stage, in which every rank needs only its own elements."""
        graph = self.graph
        if len(self.results) != 1 or not all(rules.is_elementwise(graph, n) for n in graph.nodes):
            return False
        sharded = (ref for ref, axes in self.axes.items() if any(a is not None for a in axes))
        return len({(graph.spec(r).shape, self.axes[r]) for r in (*sharded, *graph.outputs)}) == 1


def sharded_like(
    shape: Sequence[int], fields: Collection[tuple[Sequence[int], Axes]], limit: float = _COARSEST
) -> Axes | None:
    """How to shard a value: like the field whose shape resembles `shape` most, if any does."""

    def matches(other: Sequence[int]) -> dict[int, int]:
        """For each axis of the field, the value's own. Either may have further short axes."""
        if len(other) == len(shape):
            return {n: n for n in range(len(shape))}
        ours, theirs = ([n for n, e in enumerate(s) if e > _SHORT] for s in (shape, other))
        return (
            dict(zip(theirs[::-1], ours[::-1], strict=False))
            if len(ours) > 1 or len(ours) == len(theirs)
            else {}
        )

    options = []
    for other, axes in fields:
        pairs = matches(other)
        ratios = [
            max(shape[b], other[a]) / max(min(shape[b], other[a]), 1)
            for a, b in pairs.items()
            if a in axes
        ]
        if ratios and max(ratios) <= limit:
            found = tuple(None if axis is None else pairs.get(axis) for axis in axes)
            options.append(
                (tuple(shape) != tuple(other), abs(len(shape) - len(other)), max(ratios), found)
            )
    return min(options, key=lambda option: option[:3])[3] if options else None


def in_stages(
    graph: Graph,
    inputs: Mapping[int, Axes],
    outputs: Mapping[int, Axes],
    mesh_shape: Sequence[int],
    differentiable: Collection[int] = (),
) -> StagedGraph:
    """`inputs` and `outputs` say how some are sharded, by position. Other inputs are replicated."""
    replicated: Axes = (None,) * len(mesh_shape)
    fields = [(graph.spec(Ref(n)).shape, axes) for n, axes in inputs.items() if axes != replicated]
    axes = {Ref(n): inputs.get(n, replicated) for n, spec in enumerate(graph.inputs) if spec}
    pure = _without_writes(graph)
    builder, renamed = Builder(graph.inputs), {Ref(n): Ref(n) for n in range(len(graph.inputs))}
    stage = dict.fromkeys(renamed, 0)
    varying = {ref for ref in axes if axes[ref] != replicated}
    needing, gathered, reduced = set(map(Ref, differentiable)), [], set[Ref]()
    cut = set[Ref]()

    def axes_of(ref: Ref) -> Axes:
        # A new buffer, such as one for traces, is no coarse grid.
        limit = _COARSEST if ref in varying else _STAGGERED
        return axes.get(ref) or sharded_like(builder.spec(ref).shape, fields, limit) or replicated

    def append(node: Node, after: Collection[Ref] = ()) -> Ref:
        ref, operands = builder.append(node), set(node.refs())
        stage[ref] = max((stage[each] + (each in after) for each in operands), default=0)
        varying.update([ref] if operands & varying else [])
        specs = node.spec if isinstance(node.spec, tuple) else (node.spec,)
        is_smooth = any(spec and is_inexact(spec.dtype) for spec in specs)
        needing.update(
            [ref] if operands & needing and is_smooth and "detach" not in node.op else []
        )
        return ref

    so_far = dataclasses.replace(pure, nodes=builder.nodes)  # type: ignore[arg-type]
    for old in ancestors(pure, pure.outputs, ()):
        if (node := producer(pure, old)) is None:
            continue
        args, kwargs = (map_refs(each, renamed.__getitem__) for each in (node.args, node.kwargs))
        node = partials.in_usual_form(Node(node.op, args, kwargs, node.spec))
        spread = [
            ref
            for ref, along in rules.whole_axes(so_far, node).items()
            if ref in varying and not set(along).isdisjoint(axes_of(ref))
        ]
        if (
            spread
            and rules.rule_for(so_far, node)
            and partials.has_partial_form(node, spread[0] in needing)
        ):
            total = append(partials.partial_of(so_far, node, axes_of(spread[0]), mesh_shape))
            axes[total] = replicated
            reduced.add(total)
            renamed[old] = append(partials.finishing(node, total), after=[total])
        else:
            gathered += [(base_name(node.op), builder.spec(ref).shape) for ref in spread]
            cut.update(computed := [ref for ref in spread if builder.producer(ref)])
            renamed[old] = append(node, after=computed)

    ends = [renamed[ref] for ref in pure.outputs]
    wanted = {
        **outputs,
        **{len(graph.outputs) + k: axes[Ref(n)] for k, n in enumerate(graph.written_inputs)},
    }
    axes |= {ends[position]: each for position, each in wanted.items()}
    staged = dataclasses.replace(pure, nodes=tuple(builder.nodes), outputs=tuple(ends))
    held = {*ends, *cut, *reduced} | _crossing(staged, stage, varying)
    count = 1 + max((stage[ref] for ref in held), default=-1)
    results: list[list[Ref]] = [[] for _ in range(count)]
    for ref in sorted(held, key=lambda ref: ref.index):
        axes[ref] = axes_of(ref)
        results[stage[ref]].append(ref)
    return StagedGraph(staged, axes, results, needing, list(dict.fromkeys(gathered)))


def _without_writes(graph: Graph) -> Graph:
    builder = Builder(graph.inputs, graph.nodes)
    finals = [
        builder.append(
            Node("aten.clone.default", (builder.after_writes(graph, n),), {}, graph.spec(Ref(n)))
        )
        for n in graph.written_inputs
    ]
    return Graph(graph.inputs, tuple(builder.nodes), (*graph.outputs, *finals), (), graph.tape)


def _crossing(graph: Graph, stage: Mapping[Ref, int], varying: Collection[Ref]) -> set[Ref]:
    """The values that a later stage reads, except views and constants, which it makes again."""
    found = set()
    for ref, node in graph.numbered_nodes():
        for operand in (each for each in node.refs() if stage[each] < stage[ref]):
            while (
                (made := producer(graph, operand))
                and made.op not in (GETITEM, partials.PARTIAL)
                and is_view(made.op)
            ):
                operand = made.args[0]
            if made and operand in varying and isinstance(made.spec, TensorSpec):
                found.add(operand)
    return found
