"""Finds vector accesses: adjacent elements that a CUDA thread loads or stores in one instruction.

u[i], u[i + 1], u[i + 2], u[i + 3], with i a multiple of 4      →      one Pack of 4 at u + i
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from autofuse._stencil.domain import Domain
from autofuse._stencil.expression import Expr, Field
from autofuse._stencil.index import Index, index_sum
from autofuse._stencil.planning.layout import Layouts


class Pack(NamedTuple):
    owner: Field
    #: The offset of the first element. It is a multiple of the number of elements.
    address: Index
    elements: tuple[Expr, ...]


def find_packs(loads: Iterable[Expr], layouts: Layouts, domain: Domain, lanes: int) -> list[Pack]:
    """Groups loads into the longest packs that they fill.

    The counter of the fastest axis must be a multiple of `lanes`.
    """
    found, left = [], {load: layouts.address(load, domain) for load in loads}
    while lanes > 1:
        groups: dict[tuple[Field, Index], dict[int, Expr]] = defaultdict(dict)
        for load, (owner, address) in left.items():
            if place := _start_and_lane(address, domain, lanes):
                groups[owner, place[0]][place[1]] = load
        for (owner, start), members in groups.items():
            if len(members) == lanes:
                found.append(Pack(owner, start, tuple(members[n] for n in range(lanes))))
                for load in members.values():
                    del left[load]
        lanes //= 2
    return found


def _start_and_lane(address: Index, domain: Domain, lanes: int) -> tuple[Index, int] | None:
    """Splits an address into a multiple of `lanes` and a constant remainder, if it can."""
    odd = [term for term in address.terms if term[1] % lanes]
    if len(odd) != 1 or odd[0][1] != 1:
        return None
    along, fastest = Index(tuple(odd), 0), len(domain.box) - 1
    if along.axis == fastest:
        lane = address.offset % lanes
        return address.shifted(-lane), lane
    kind, operand, parameters, _ = odd[0][0]
    if kind != "mod" or operand.axis != fastest or parameters[0] % lanes or address.offset % lanes:
        return None
    # The period is a multiple of the pack's length, so the wrap never falls inside a pack.
    lane = operand.offset % lanes
    start = domain.mod(operand.shifted(-lane), parameters[0])
    return index_sum((address, along.scaled(-1), start)), lane
