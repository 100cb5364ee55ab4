"""Applies the rewrites in order. None is sure to be faster, so the race also gets to do without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autofuse._graph.graph import Graph
from autofuse._stencil.algebra.sharing import share_shifted_fields
from autofuse._stencil.lowering.program import Program, lower


def simplify(program: Program, target: str, lossy: bool) -> list[str]:
    """For each rewrite that changed the program, the name of the build that does without it."""
    return ["unshared"] * share_shifted_fields(program)


def alternatives(
    graph: Graph, target: str, lossy: bool, names: Sequence[str]
) -> Iterator[tuple[str, Program]]:
    for name in names:
        yield name, lower(graph, lossy)
