"""Prints one row of a block for a CPU: vector loops within it, and its edges."""

from __future__ import annotations

import platform
from collections.abc import Sequence

import torch

from autofuse import _torch
from autofuse._stencil.domain import Domain, Interior, Range, middle
from autofuse._stencil.emit.body import block, if_else, only_if, statements
from autofuse._stencil.emit.symbols import Symbols
from autofuse._stencil.expression import postorder
from autofuse._stencil.planning.costs import operation_count
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.runs import Run

#: Narrower borders of a row get no vector loop of their own.
_NARROWEST_BORDER = 12
_MOST_STRIPS = 4
#: Edge columns are written out one by one, with their tests folded, up to this many operations.
_MOST_UNROLLED = 500
#: A vector would compute both arms of a guard. So it only notes a failure, and the row is redone.
_TRUSTING = "const auto trusts = [&](bool test) { doubts[lane] |= !test; return true; };"


def vector_bytes() -> int:
    """Torch names no instruction set for 16-byte vectors, such as Arm's NEON."""
    capability = _torch.cpu_capability()
    is_narrow = platform.machine() != "x86_64" and capability != "SVE256"
    return 64 if capability == "AVX512" else 16 if is_narrow else 32


class _Row(Interior):
    """An interior without holes, which a vector loop could not step over."""

    decide = Domain.decide


class RowPrinter:
    """For a run of rows in a box. `first` and `last` are the block's columns."""

    def __init__(
        self,
        nest: Nest,
        phase: int,
        shape: Sequence[int],
        symbols: Symbols,
        box: Sequence[Range],
        run: Run,
    ) -> None:
        self._nest, self._phase, self._shape, self._symbols = nest, phase, shape, symbols
        self._box, self._run = list(box), run
        self._spans_row = shape[-1] >= nest.kernel.extents[-1]
        self._i = f"i{len(shape) - 1}"
        #: The stretches of a row that vector loops cover, each with the conditions under which.
        self._strips: list[tuple[Range, list[str]]] = []

    def lines(self) -> list[str]:
        return self._row_of_vectors() or self._row_with_scalar_edges()

    def _body(self, domain: Domain) -> list[Assignment]:
        body = self._nest.body(self._phase, domain)
        if self._run.points == 1:
            return body
        return self._run.together(body, Domain(self._run.firsts(domain.box)))

    def _statements(self, body: Sequence[Assignment], domain: Domain, jumps: bool) -> list[str]:
        starts = domain if self._run.points == 1 else Domain(self._run.firsts(domain.box))
        return statements(body, starts, self._symbols, jumps=jumps)

    def _row_with_scalar_edges(self) -> list[str]:
        lines, uncovered = [], [self._box[-1]]
        while uncovered and len(self._strips) < _MOST_STRIPS:
            # The interior comes first, and then wide borders such as absorbing layers.
            first, last = uncovered.pop(0)
            lines += self._strip(first, last)
            start, stop = self._strips[-1][0]
            sides = (first, start - 1), (stop + 1, last)
            uncovered += [(a, b) for a, b in sides if b - a + 1 >= _NARROWEST_BORDER]
        return lines + self._edges()

    def _row_of_vectors(self) -> list[str]:
        """Whole vectors at the ends too, which also aligns those between. Empty if unsuitable."""
        (first, last), domain = self._box[-1], Domain(self._box)
        general = self._body(domain)
        lanes = self._lanes(general, (first, last))
        if lanes is None or not self._spans_row:
            return []
        if any(a.guards or self._symbols.is_scattered(a.target, domain) for a in general):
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
        lines = []
        if stop - start + 1 >= lanes:
            lines = self._strip(start, stop)
            if self._strips != [((start, stop), [])]:
                self._strips.clear()
                return []
        else:
            starts = list(range(first, last + 1, lanes))
        starts = [min(at, last + 1 - lanes) for at in starts]
        if len(starts) * _size(general) > _MOST_UNROLLED:
            table = f"static const Index starts[] = {{{', '.join(map(str, starts))}}};"
            each = self._edge_vector(general, domain, "starts[edge]", lanes)
            return [
                *lines,
                table,
                *block(f"for (int edge = 0; edge < {len(starts)}; ++edge)", each),
            ]
        for at in starts:
            edge = Domain([*self._box[:-1], (at, at + lanes - 1)])
            body = self._body(edge)
            lines += block("", self._edge_vector(body, edge, str(at), lanes))
        return lines

    def _edge_vector(
        self, assignments: Sequence[Assignment], domain: Domain, at: str, lanes: int
    ) -> list[str]:
        with self._symbols.hoisting() as invariants, self._symbols.gathering() as gathered:
            body = self._statements(assignments, domain, jumps=False)
        each_lane = f"for (Index lane = 0; lane < {lanes}; ++lane)"
        position = f"const Index {self._i} = {at} + lane;"
        gathers = [f"{name}[lane] = {text};" for (_, text), name in gathered.items()]
        return [
            *(f"const Index {name} = {text};" for text, name in invariants.items()),
            *(f"{kind} {name}[{lanes}];" for (kind, _), name in gathered.items()),
            f"#pragma GCC unroll {lanes}",
            *block(each_lane, [position, *gathers]),
            "#pragma omp simd",
            *block(each_lane, [position, *body]),
        ]

    def _row(self, first: int, last: int) -> _Row:
        # The core is off centre, since a domain that is cut at all is often cut in half.
        outer, width = self._box[:-1], last - first + 1
        core = first + width * 5 // 16, first + width * 7 // 16
        return _Row([*outer, (first, last)], [*outer, core])

    def _strip(self, first: int, last: int) -> list[str]:
        outer, row = self._box[:-1], self._row(first, last)
        any_row = self._body(row)
        span = row.box[-1]
        interior = Interior(row.box, [*map(middle, outer), span])
        inner_row = self._body(interior)
        clear, holes = self._run.firsts(interior.box), self._run.widened(interior.holes)
        conditions = self._symbols.inside(clear[:-1], holes, row)

        general, special = _size(any_row), _size(inner_row)
        is_too_general = _is_too_general(any_row, inner_row)
        self._strips.append((span, conditions if is_too_general else []))
        if general == special and not any(assignment.guards for assignment in any_row):
            # Rows at the boundary differ only in addresses, which are worked out once a row.
            return block("", self._vector_loop(any_row, row))
        fast = self._vector_loop(inner_row, interior)
        if not conditions:
            return block("", fast)
        if is_too_general:
            return only_if(conditions, fast)
        return if_else(conditions, fast, self._vector_loop(any_row, row))

    def _vector_loop(self, assignments: Sequence[Assignment], domain: Domain) -> list[str]:
        i, (first, last) = self._i, domain.box[-1]
        with self._symbols.hoisting() as invariants:
            body = self._statements(assignments, domain, jumps=False)
        lines = [
            *(f"const Index {name} = {text};" for text, name in invariants.items()),
            f"const Index start = maximum<Index>(first, {first});",
            f"const Index stop = minimum<Index>(last, {last});",
        ]
        lanes = self._lanes(assignments, (first, last))
        if lanes is None:
            return [
                *lines,
                "#pragma omp simd",
                *block(f"for (Index {i} = start; {i} <= stop; ++{i})", body),
            ]
        # The last vector steps back to end on the last point. That spares a remainder loop, which
        # is slow on short rows, and for which the compiler would copy the body twice more.
        is_guarded = any(e.op == "guarded" for e in postorder(a.value for a in assignments))
        fits = self._spans_row and (last - first + 1) % lanes == 0
        vector = [
            f"const Index at = {'next' if fits else f'minimum<Index>(next, stop - {lanes - 1})'};",
            "#pragma omp simd",
            *block(
                f"for (Index lane = 0; lane < {lanes}; ++lane)",
                [f"const Index {i} = at + lane;", *[_TRUSTING] * is_guarded, *body],
            ),
        ]
        loop = block(f"for (Index next = start; next <= stop; next += {lanes})", vector)
        if not is_guarded:
            return [*lines, *loop]
        again = block(f"for (Index {i} = start; {i} <= stop; ++{i})", body)
        doubted = " | ".join(f"doubts[{lane}]" for lane in range(lanes))
        return [*lines, f"Index doubts[{lanes}] = {{}};", *loop, *only_if([doubted], again)]

    def _lanes(self, assignments: Sequence[Assignment], span: Range) -> int | None:
        """The points of one vector, if a point may be done twice and no block has fewer."""
        targets = [assignment.target for assignment in assignments]
        if any(self._symbols.is_in_place(target) for target in targets):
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

    def _edges(self) -> list[str]:
        """Whatever the strips leave, one point at a time."""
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
        if is_short_row and not is_conditional and count * _size(general) <= _MOST_UNROLLED:
            return [line for gap in gaps for column in gap for line in self._column(column)]
        skips = []
        for (start, stop), conditions in self._strips:
            covered = " && ".join([f"{i} >= {start}", f"{i} <= {stop}", *conditions])
            skips.append(f"if ({covered}) {{ {i} = {stop}; continue; }}")
        body = self._statements(general, domain, jumps=True)
        return block(f"for (Index {i} = first; {i} <= last; ++{i})", skips + body)

    def _column(self, column: int) -> list[str]:
        domain = Domain([*self._box[:-1], (column, column)])
        body = self._statements(self._body(domain), domain, jumps=True)
        header = f"if (first <= {column} && {column} <= last)"
        return block(header, [f"const Index {self._i} = {column};", *body])


def _is_too_general(general: Sequence[Assignment], special: Sequence[Assignment]) -> bool:
    """Whether computing every arm of every branch would cost more than vectors gain."""
    return _size(general) > 4 * _size(special) + 40


def _size(assignments: Sequence[Assignment]) -> int:
    return operation_count(assignment.value for assignment in assignments)
