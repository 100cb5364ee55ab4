"""Lowers a Graph with and without each algebraic rewrite, since neither is always faster.

schedules tiled, inlined      →      tiled-lossy, tiled-contracted, inlined-lossy, ...,
with Rounding.LOSSY                  tiled-unshared-lossy, tiled-unshared-contracted
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from autofuse._graph.graph import Graph
from autofuse._stencil.algebra.divisions import merge_divisions
from autofuse._stencil.algebra.sharing import share_shifted_fields
from autofuse._stencil.lowering.program import LoweredProgram, lower
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.schedule import Schedule


def variants(
    graph: Graph, rounding: Rounding, schedules: Sequence[Schedule]
) -> Iterator[tuple[LoweredProgram, Schedule]]:
    """Yields each program with each schedule to build it under, the most promising pair first."""

    def programs() -> dict[str, LoweredProgram]:
        """Freshly lowered programs, by the suffix that each adds to the name of a schedule."""
        found = {rounding.suffix: lower(graph, rounding)}
        if rounding is Rounding.LOSSY:
            merged = lower(graph, rounding)
            found = {"-lossy": merged} | found if merge_divisions(merged, target) else found
        return found

    target = schedules[0].target
    shared = programs()
    changed = [suffix for suffix, program in shared.items() if share_shifted_fields(program)]
    for schedule in schedules:
        for suffix, program in shared.items():
            yield program, dataclasses.replace(schedule, name=schedule.name + suffix)
    for suffix, program in programs().items() if changed else ():
        if suffix in changed:
            name = f"{schedules[0].name}-unshared{suffix}"
            yield program, dataclasses.replace(schedules[0], name=name)
