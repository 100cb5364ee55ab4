"""Choose which values a forward pass saves. The backward pass recomputes the rest.

a = exp(x); b = sin(a); c = b * b      eager saves a and b  →  save x, and recompute both
"""

from __future__ import annotations

from collections.abc import Collection

from autofuse._capture.library import words
from autofuse._graph import effects
from autofuse._graph.analysis import is_inexact
from autofuse._graph.cuts import cheapest_cut, producer
from autofuse._graph.graph import GETITEM, Graph, Node, Ref, TensorSpec
from autofuse._graph.memory import byte_span
from autofuse._graph.operators import base_name, is_view

#: Words in the names of operators that do not fuse, and so are too costly to recompute.
_LIBRARY_WORDS = words(
    """
    addbmm addmm addmv attention baddbmm bmm convolution fft linalg mm mv norm rnn softmax
    """
)


def values_to_save(
    graph: Graph,
    needed: Collection[Ref],
    as_is: Collection[Ref],
    among: Collection[Ref] | None = None,
) -> list[Ref]:
    """The values from which the `needed` ones can be recomputed, at the fewest bytes moved.

    The `as_is` tensors exist anyway and need only be read, while any other must also be written. If
    `among` is given, values outside it are available for free.
    """
    sources = {Ref(index) for index, spec in enumerate(graph.inputs) if spec}
    sources |= {ref for ref, node in graph.numbered_nodes() if _runs_once(node)}
    sources = sources if among is None else sources.intersection(among)

    def cost(ref: Ref) -> int | None:
        node = producer(graph, ref)
        spec = node.spec if node else graph.inputs[ref.index]
        if not isinstance(spec, TensorSpec) or (node and is_view(node.op)):
            return None
        is_source = (
            node is None or ref in sources or (node.op == GETITEM and node.args[0] in sources)
        )
        # A saved mask or index would be an output that rounding can flip, which fails verification.
        if not (is_source or is_inexact(spec.dtype)):
            return None
        return byte_span(spec) * (1 if ref in as_is else 2)

    return cheapest_cut(graph, sources, needed, cost)


def _runs_once(node: Node) -> bool:
    return effects.draws(node) or not _LIBRARY_WORDS.isdisjoint(base_name(node.op).split("_"))
