"""Decides whether each write to an input is stored in place, or goes through a temporary.

u[1:-1] = 2 * u[1:-1]         →      the kernel stores straight into u
u[1:-1] = u[2:] + u[:-2]      →      the kernel stores a temporary, since other points need
                                     the old u, and a last kernel copies that into u
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autofuse._graph.graph import GETITEM, Write
from autofuse._graph.operators import is_view
from autofuse._stencil.domain import Domain, Range
from autofuse._stencil.evaluate import reachable
from autofuse._stencil.expression import Field, loads, read_indirectly
from autofuse._stencil.index import UNBOUNDED, Index, Point, axes
from autofuse._stencil.lowering.program import AtenCall
from autofuse._stencil.planning.buffer_reuse import (
    is_worth_overwriting,
    possible_overwrites,
    scatters_in_place,
)
from autofuse._stencil.planning.kernel import Kernel, KernelPlan
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.stores import stores_of

Step = Nest | AtenCall


@dataclass
class WritePlacement:
    #: The fields that are stored directly into an input, each with its write.
    in_place: dict[Field, Write]
    #: Kernels that run last, and copy the other written values into their inputs.
    copies: list[Nest]
    #: Kernels to drop, because they would only copy an input onto itself.
    redundant: list[Nest]


def place_writes(plan: KernelPlan, steps: Sequence[Step]) -> WritePlacement:
    """Places the program's writes, and then reuses the buffers that `buffer_reuse.py` offers."""
    program = plan.program
    placement = WritePlacement({}, [], [])
    hazards = _WriteHazards(plan, steps)
    copies: list[Kernel] = []
    # For each input, its writes so far, each with the position of its kernel in `copies`, or -1.
    earlier: dict[int, list[tuple[Write, int]]] = defaultdict(list)
    for write in program.writes:
        field = program.tensors[write.value.index]
        overlapped = [
            (other, copy) for other, copy in earlier[write.input] if _overlap(other, write)
        ]
        if all(copy < 0 and hazards.is_done_with(other, field) for other, copy in overlapped) and (
            hazards.is_safe_in_place(write, field)
        ):
            placement.in_place[field] = write
            earlier[write.input].append((write, -1))
            continue

        body = field.load(axes(len(field.shape)))
        copied = Field(field.value, field.shape, field.dtype, field.stride, body)
        placement.in_place[copied] = write
        stores = stores_of(copied)
        first = 1 + max((copy for _, copy in overlapped), default=-1)
        fitting = (n for n in range(first, len(copies)) if copies[n].fits(stores[0].extents))
        if (position := next(fitting, len(copies))) == len(copies):
            copies.append(Kernel(-1, stores[0].extents))
        copies[position].add(stores)
        earlier[write.input].append((write, position))
    scattered = [pair for pair in scatters_in_place(program) if pair[0] in plan.levels]
    overwrites = possible_overwrites(program) if is_worth_overwriting(program, plan.target) else ()
    for field, write in (*scattered, *overwrites):
        is_free = all(other.input != write.input for other in placement.in_place.values())
        if is_free and field not in placement.in_place and hazards.is_safe_in_place(write, field):
            placement.in_place[field] = write
    unchanged = placement.in_place.keys() & dict(scattered)
    nests = (step for step in steps if isinstance(step, Nest))
    placement.redundant = [
        n for n in nests if unchanged.issuperset(s.field for s in n.kernel.stores)
    ]
    placement.copies = [Nest(kernel, plan.levels) for kernel in copies]
    return placement


def _overlap(first: Write, second: Write) -> bool:
    axes_of_both = zip(first.region, second.region, strict=True)
    return all(ours[0] < theirs[1] and theirs[0] < ours[1] for ours, theirs in axes_of_both)


def _is_affine(point: Point) -> bool:
    return all(atom.kind == "axis" for index in point for atom in index.atoms())


def _in_input(write: Write, point: Point) -> Point:
    """Converts a point of a written value to the point of the input that receives it."""
    pairs = zip(point, write.region, strict=True)
    return tuple(index.scaled(step).shifted(start) for index, (start, _, step) in pairs)


class _WriteHazards:
    """Knows which step reads and stores each field, to find write-after-read hazards."""

    def __init__(self, plan: KernelPlan, steps: Sequence[Step]) -> None:
        self._program = plan.program
        calls = (n for n, step in enumerate(steps) if isinstance(step, AtenCall))
        #: The last step that may raise or end the loop. No input may change until it has run.
        self._last_failure = max(calls, default=-1)
        # Maps each input, and each view of an input that an ATen call makes, to that input.
        roots = {value: value for value in range(len(plan.program.graph.inputs))}
        self._read_through_views: set[int] = set()
        for call in (step for step in steps if isinstance(step, AtenCall)):
            base = next(call.node.refs(), None)
            if base and base.index in roots and (call.node.op == GETITEM or is_view(call.node.op)):
                roots[call.value] = roots[base.index]
                self._read_through_views.update([roots[base.index]] if call.result else [])
        self._stored_by: dict[Field, int] = {}
        #: For each field that is gathered from or scattered into, the last step that does so.
        self._last_indirect_use: dict[Field, int] = {}
        self._nests = {n: step for n, step in enumerate(steps) if isinstance(step, Nest)}
        #: For each field in memory, the step, phase and point of every load.
        self._loads: dict[Field, list[tuple[int, int, Point]]] = defaultdict(list)
        for position, nest in self._nests.items():
            self._stored_by.update((store.field, position) for store in nest.kernel.stores)
            may_raise = plan.target == "cpu" and any(f.is_check for f in nest.kernel.reductions)
            if may_raise or any(s.field is plan.program.condition for s in nest.kernel.stores):
                self._last_failure = max(self._last_failure, position)
            for phase, assignments in nest.generic_bodies.items():
                values = [root for assignment in assignments for root in assignment.roots]
                for field, point in loads(values):
                    self._loads[field].append((position, phase, point))
                scatters = (each.target for each in assignments if each.target.op == "scatter")
                indirect = read_indirectly([*values, *scatters])
                self._last_indirect_use |= dict.fromkeys(indirect, position)

    def is_done_with(self, earlier: Write, field: Field) -> bool:
        """Whether an earlier write's value is stored and read before `field` overwrites it."""
        covered = self._program.tensors[earlier.value.index]
        uses = [self._stored_by[covered], *(position for position, _, _ in self._loads[covered])]
        return max(*uses, self._last_indirect_use.get(covered, -1)) < self._stored_by[field]

    def is_safe_in_place(self, write: Write, field: Field) -> bool:
        """Whether storing `field` into the input destroys no value that is still needed."""
        position = self._stored_by[field]
        if position <= self._last_failure:
            return False  # That step may fail, and an ATen call may also read the input.
        if write.input in self._read_through_views:
            return False  # Loads through a view look like loads of another tensor.
        kernel = self._nests[position].kernel
        own = {
            _in_input(write, store.point)
            for store in kernel.stores
            # A wrapped address repeats if the loop is longer than the field.
            if store.field is field and (store.extents == kernel.extents or _is_affine(store.point))
        }
        source = self._program.sources[write.input]
        if self._last_indirect_use.get(source, -1) >= position:
            return False
        for reader, phase, point in self._loads[source]:
            if reader < position:
                continue
            nest = self._nests[reader]
            boxes = [nest.box(phase)]
            if reader == position and phase == 0:
                # A point does all its loads before its stores, so it may read what it replaces.
                options = (_where_different(point, stored, boxes[0]) for stored in own)
                boxes = min(
                    (found for found in options if found is not None), key=len, default=boxes
                )
            body = nest.generic_bodies[phase]
            for domain in (_OverlapDomain(box, point, write) for box in boxes):
                if domain.is_possible and (source, point) in _used(body, domain):
                    return False
        return True


def _where_different(load: Point, store: Point, box: list[Range]) -> list[list[Range]] | None:
    """Boxes that cover every point where the load and the store have different addresses.

    It handles only a load that fixes some axes, and returns None otherwise. For example, `u[k] +=
    s` loads row k, which differs from the store in the rows before and after k.
    """
    boxes = []
    for loaded, stored in zip(load, store, strict=True):
        if loaded == stored:
            continue
        if loaded.terms or (number := stored.axis) is None:
            return None
        (first, last), same = box[number], loaded.offset - stored.offset
        spans = (first, min(same - 1, last)), (max(same + 1, first), last)
        boxes += [[*box[:number], (a, b), *box[number + 1 :]] for a, b in spans if a <= b]
    return boxes


class _OverlapDomain(Domain):
    """The points of a box at which a load falls within the region of a write."""

    def __init__(self, box: Sequence[Range], load: Point, write: Write) -> None:
        super().__init__(box)
        self._facts: dict[Index, Range] = {}
        self.is_possible = True
        for index, (start, stop, step) in zip(load, write.region, strict=True):
            last = range(start, stop, step)[-1]
            misses_step = self.mod(index.shifted(-start), step)
            if self.within(index, -UNBOUNDED, start - 1) or self.within(index, last + 1, UNBOUNDED):
                self.is_possible = False
            if not misses_step.terms and misses_step.offset:
                self.is_possible = False
            self._facts[Index(index.terms, 0)] = start - index.offset, last - index.offset

    def within(self, index: Index, lowest: int, highest: int) -> bool:
        low, high = self._facts.get(Index(index.terms, 0), (-2 * UNBOUNDED, 2 * UNBOUNDED))
        is_implied = lowest <= low + index.offset and high + index.offset <= highest
        return is_implied or super().within(index, lowest, highest)


def _used(assignments: Sequence[Assignment], domain: Domain) -> Iterator[tuple[Field, Point]]:
    """The loads whose value may reach a store."""
    happen = (each for each in assignments if False not in map(domain.decide, each.guards))
    live = (root for each in happen for root in each.roots)
    return (expr.detail for expr in reachable(live, domain) if expr.op == "load")
