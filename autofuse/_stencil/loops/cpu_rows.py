"""A CPU pass that adds the loops over the rows of a block. A row runs along the fastest axis."""

from __future__ import annotations

from collections.abc import Sequence

from autofuse._stencil.domain import Domain, Interior, Range, middle
from autofuse._stencil.expression import postorder
from autofuse._stencil.loops.ir import Bound, For, If, Let, LoopKernel, Points, Statement, inside
from autofuse._stencil.planning.costs import LARGE_BODY, operation_count
from autofuse._stencil.planning.nest import Assignment
from autofuse._stencil.planning.point_groups import PointGroup, work

#: A vector loop runs out of registers if it reads more rows than this at independent addresses.
#: Interior rows avoid that, because the rows that they read are at constant distances.
_MOST_ADDRESSES = 8
#: Rows are computed together only if that cuts their work to this fraction or less.
_WORTH_JOINING = 0.92


def loop_over_rows(kernel: LoopKernel) -> LoopKernel:
    """Adds the outer loops. Interior rows get their own code, several at a time if that is faster.

    points      →      for i0 in the block, step 2:
                           first, last = the block's columns
                           if both rows are interior:  points of 2 rows
                           else:                       for each: points of 1 row
    """
    return kernel.with_points(lambda points: _rows(kernel, points))


def _rows(kernel: LoopKernel, points: Points) -> list[Statement]:
    *outer, inner = range(len(points.box))
    body: list[Statement] = [points]
    group = points.group
    if inner_rows := _interior_rows(kernel, points):
        body, group = [_either(kernel, inner_rows, points)], inner_rows.group
    body = [*map(Let, ("first", "last"), _limits(kernel, points, inner)), *body]
    for n in reversed(outer):
        low, high = _limits(kernel, points, n)
        if n == 0 and kernel.slides:
            own = Let("i0", f"step + {kernel.nest.halos[points.phase][0][1]}")
            body = [If([], [own, If([f"i0 >= {low}", f"i0 <= {high}"], body)])]
        else:
            body = [For(f"i{n}", low, high, body, group.stride(n))]
    return body if outer else [If([], body)]


def _limits(kernel: LoopKernel, points: Points, n: int) -> tuple[Bound, Bound]:
    """The first and last counter of axis n for this phase, within the current block."""
    (first, last), size = points.box[n], kernel.block[n]
    if size >= kernel.nest.kernel.extents[n]:
        return first, last
    high = kernel.nest.halos[points.phase][n][1]
    return f"b{n} + {first}", f"minimum<Index>(b{n} + {size - 1 + high}, {last})"


def _interior_rows(kernel: LoopKernel, points: Points) -> Points | None:
    """The interior rows and how many to compute at once, or None if separate code gains nothing."""
    nest, phase, box = kernel.nest, points.phase, list(points.box)
    *outer, columns = box
    general = nest.body(phase, Domain(box))
    if not outer or operation_count(a.value for a in general) > LARGE_BODY:
        return None
    interior = Interior(box, [*map(middle, outer), middle(columns)])
    body = nest.body(phase, interior)
    inner_rows: list[Range] = [*interior.box[:-1], columns]
    if interior.holes:
        return None
    group = PointGroup(len(inner_rows), 0, 1 if kernel.slides else kernel.schedule.rows)
    if group.rows > 1 and min(kernel.block[0], inner_rows[0][1] - inner_rows[0][0]) >= group.rows:
        joined = group.unroll_and_jam(body, Domain(group.starts_within(interior.box)))
        if work(joined) <= _WORTH_JOINING * group.rows * work(body):
            return Points(phase, inner_rows, group)
    is_worthwhile = inner_rows != box and _wrapped_rows(general) > _MOST_ADDRESSES
    return Points(phase, inner_rows, points.group) if is_worthwhile else None


def _either(kernel: LoopKernel, inner_rows: Points, any_row: Points) -> If:
    """Selects between the code for interior rows and the code for any row."""
    conditions = inside(inner_rows.group.starts_within(inner_rows.box), [], Domain(any_row.box))
    if inner_rows.group.rows == 1:
        return If(conditions, [inner_rows], [any_row])
    reach, high = inner_rows.group.reach(0), _limits(kernel, any_row, 0)[1]
    one_by_one = For("i0", "top", f"minimum<Index>(top + {reach}, {high})", [any_row])
    return If(
        [*conditions, f"i0 + {reach} <= {high}"], [inner_rows], [Let("top", "i0"), one_by_one]
    )


def _wrapped_rows(body: Sequence[Assignment]) -> int:
    """How many of the rows that the body reads have a wrapped, clamped or other nonlinear index."""
    loads = (e.detail for e in postorder(assignment.value for assignment in body) if e.op == "load")
    rows = {(field, point[:-1]) for field, point in loads}
    return sum(any(index.terms and index.axis is None for index in point) for _, point in rows)
