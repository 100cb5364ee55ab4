"""A CPU pass that splits each row into vector loops and edges."""

from __future__ import annotations

import platform
from collections.abc import Sequence

import torch

from autofuse import _torch
from autofuse._stencil.domain import Domain, Interior, Range, middle
from autofuse._stencil.expression import postorder
from autofuse._stencil.loops.ir import (
    Compute,
    EdgeVectors,
    For,
    If,
    Let,
    LoopKernel,
    Points,
    Statement,
    VectorLoop,
    inside,
)
from autofuse._stencil.planning.costs import operation_count
from autofuse._stencil.planning.nest import Assignment

#: A narrower border of a row gets no vector loop of its own.
_NARROWEST_BORDER = 12
#: The most vector loops in one row. The columns that one of them covers are a *strip*.
_MOST_STRIPS = 4
#: Each edge column gets code of its own, without tests, if all of them take at most this many
#: operations.
_MOST_UNROLLED = 500


def vectorise_rows(kernel: LoopKernel) -> LoopKernel:
    """Vectorises the middle of each row, which needs no boundary check, and peels off its edges.

    points of a row      →      vector loop over columns 8 to 1015
                                one vector at column 0, and one at column 1016
    """
    return kernel.with_points(lambda points: _RowSplitter(kernel, points).statements())


def vector_bytes() -> int:
    """The width of this CPU's vectors. Torch does not report 16-byte ones, such as NEON's."""
    capability = _torch.cpu_capability()
    is_narrow = platform.machine() != "x86_64" and capability != "SVE256"
    return 64 if capability == "AVX512" else 16 if is_narrow else 32


class _RowInterior(Interior):
    """An interior without holes, which a vector loop could not step over."""

    decide = Domain.decide


class _RowSplitter:
    """Generates the code for one group of rows, whose columns run from `first` to `last`."""

    def __init__(self, kernel: LoopKernel, points: Points) -> None:
        self._nest, self._shape, self._layouts = kernel.nest, kernel.block, kernel.layouts
        self._phase, self._box, self._group = points.phase, list(points.box), points.group
        self._spans_row = self._shape[-1] >= self._nest.kernel.extents[-1]
        self._i = f"i{len(self._shape) - 1}"
        #: The columns that each vector loop covers, with the conditions under which that loop runs.
        self._strips: list[tuple[Range, list[str]]] = []

    def statements(self) -> list[Statement]:
        if self._nest.kernel.scatters:
            return self._edges()
        return self._row_of_vectors() or self._row_with_scalar_edges()

    def _body(self, domain: Domain) -> list[Assignment]:
        body = self._nest.body(self._phase, domain)
        if self._group.points == 1:
            return body
        return self._group.unroll_and_jam(body, Domain(self._group.starts_within(domain.box)))

    def _compute(self, body: Sequence[Assignment], domain: Domain, jumps: bool = False) -> Compute:
        starts = (
            domain if self._group.points == 1 else Domain(self._group.starts_within(domain.box))
        )
        return Compute(body, starts, jumps)

    def _row_with_scalar_edges(self) -> list[Statement]:
        lines, uncovered = [], [self._box[-1]]
        while uncovered and len(self._strips) < _MOST_STRIPS:
            # The interior comes first, and then wide borders such as absorbing layers.
            first, last = uncovered.pop(0)
            lines += self._strip(first, last)
            start, stop = self._strips[-1][0]
            sides = (first, start - 1), (stop + 1, last)
            uncovered += [(a, b) for a, b in sides if b - a + 1 >= _NARROWEST_BORDER]
        return lines + self._edges()

    def _row_of_vectors(self) -> list[Statement]:
        """Covers the row's ends with whole vectors too, which aligns the loop between them.

        Returns no statements if the row does not allow that.
        """
        (first, last), domain = self._box[-1], Domain(self._box)
        general = self._body(domain)
        lanes = self._lanes(general, (first, last))
        if lanes is None or not self._spans_row:
            return []
        if any(a.guards or self._layouts.has_uneven_addresses(a.target, domain) for a in general):
            return []
        row = self._row(first, last)
        self._body(row)
        start, stop = row.box[-1]
        if not 0 < max(start - first, last - stop) < _NARROWEST_BORDER:
            return []
        interior = Interior(row.box, [*map(middle, self._box[:-1]), row.box[-1]])
        if _is_too_general(general, self._body(interior)):
            return []
        start, stop = start + -start % lanes, stop - (stop + 1) % lanes
        starts = [*range(first, start, lanes), *range(stop + 1, last + 1, lanes)]
        lines: list[Statement] = []
        if stop - start + 1 >= lanes:
            lines = self._strip(start, stop)
            if self._strips != [((start, stop), [])]:
                self._strips.clear()
                return []
        else:
            starts = list(range(first, last + 1, lanes))
        starts = [min(at, last + 1 - lanes) for at in starts]
        if len(starts) * _size(general) > _MOST_UNROLLED:
            return [*lines, EdgeVectors(self._compute(general, domain), lanes, starts)]
        for at in starts:
            edge = Domain([*self._box[:-1], (at, at + lanes - 1)])
            lines.append(EdgeVectors(self._compute(self._body(edge), edge), lanes, [at]))
        return lines

    def _row(self, first: int, last: int) -> _RowInterior:
        # The core is off centre, because programs often have a discontinuity at the centre.
        outer, width = self._box[:-1], last - first + 1
        core = first + width * 5 // 16, first + width * 7 // 16
        return _RowInterior([*outer, (first, last)], [*outer, core])

    def _strip(self, first: int, last: int) -> list[Statement]:
        """A vector loop over the columns in first..last that need no boundary check."""
        outer, row = self._box[:-1], self._row(first, last)
        any_row = self._body(row)
        span = row.box[-1]
        interior = Interior(row.box, [*map(middle, outer), span])
        inner_row = self._body(interior)
        starts = self._group.starts_within(interior.box)
        conditions = inside(starts[:-1], self._group.starts_touching(interior.holes), row)

        general, special = _size(any_row), _size(inner_row)
        is_too_general = _is_too_general(any_row, inner_row)
        self._strips.append((span, conditions if is_too_general else []))
        if general == special and not any(assignment.guards for assignment in any_row):
            # Rows at the boundary differ only in addresses, which are worked out once a row.
            return [self._vector_loop(any_row, row)]
        fast = self._vector_loop(inner_row, interior)
        if not conditions:
            return [fast]
        return [If(conditions, [fast], [] if is_too_general else [self._vector_loop(any_row, row)])]

    def _vector_loop(self, assignments: Sequence[Assignment], domain: Domain) -> VectorLoop:
        lanes = self._lanes(assignments, domain.box[-1])
        return VectorLoop(self._compute(assignments, domain), lanes)

    def _lanes(self, assignments: Sequence[Assignment], span: Range) -> int | None:
        """The points in one vector, or None if the loop cannot be made of whole vectors.

        The last vector overlaps the one before it. So computing a point twice must be harmless, and
        every block must be at least one vector wide.
        """
        targets = [assignment.target for assignment in assignments]
        if any(self._layouts.is_in_place(target) for target in targets):
            return None
        values = postorder(assignment.value for assignment in assignments)
        stored = [*targets, *(expr for expr in values if expr.op in ("load", "tile"))]
        sizes = [_torch.itemsize(expr.dtype) for expr in stored]
        sizes += [
            _torch.itemsize(expr.dtype) for expr in values if expr.args and expr.dtype != torch.bool
        ]
        (low, high), size = self._nest.halos[self._phase][-1], self._shape[-1]
        widths = (
            min(origin + size - 1 + high, span[1]) - max(origin + low, span[0]) + 1
            for origin in range(0, self._nest.kernel.extents[-1], size)
        )
        narrowest = min((width for width in widths if width > 0), default=0)
        options = (width // min(sizes) for width in (vector_bytes(), min(vector_bytes(), 32), 16))
        return next((lanes for lanes in options if lanes <= narrowest), None)

    def _edges(self) -> list[Statement]:
        """Scalar code for the columns that no strip covers."""
        i, (first, last) = self._i, self._box[-1]
        spans = sorted(span for span, _ in self._strips)
        gaps = [
            range(after + 1, before)
            for (_, after), (before, _) in zip(
                [(0, first - 1), *spans], [*spans, (last + 1, 0)], strict=True
            )
        ]
        count, is_conditional = sum(map(len, gaps)), any(when for _, when in self._strips)
        if not count and not is_conditional:
            return []
        domain = Domain(self._box)
        general = self._body(domain)
        is_short_row = 64 * count > last - first
        is_few = spans and count * _size(general) <= _MOST_UNROLLED
        if is_short_row and not is_conditional and is_few:
            return [self._column(column) for gap in gaps for column in gap]
        body = [self._compute(general, domain, jumps=True)]
        return [For(i, "first", "last", body, skips=self._strips)]

    def _column(self, column: int) -> If:
        domain = Domain([*self._box[:-1], (column, column)])
        compute = self._compute(self._body(domain), domain, jumps=True)
        return If([f"first <= {column}", f"{column} <= last"], [Let(self._i, column), compute])


def _is_too_general(general: Sequence[Assignment], special: Sequence[Assignment]) -> bool:
    """Whether computing every arm of every branch would cost more than vectorising gains."""
    return _size(general) > 4 * _size(special) + 40


def _size(assignments: Sequence[Assignment]) -> int:
    return operation_count(assignment.value for assignment in assignments)
