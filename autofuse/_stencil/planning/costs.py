"""The cost model. Costs are rough, and their unit is one float32 operation on one element."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from autofuse import _torch
from autofuse._stencil.domain import Interior, full_box, middle
from autofuse._stencil.evaluate import reachable
from autofuse._stencil.expression import Expr, Field, postorder
from autofuse._stencil.planning.structure import FieldStructure


@dataclass(frozen=True)
class MachineModel:
    #: The cost of moving one byte to or from main memory, and to or from the last-level cache.
    memory_byte: float
    cached_byte: float
    cache_bytes: int
    launch: float
    #: The cost of writing or reading four bytes of a tile.
    tile_access: float
    #: A smaller loop takes as long as one of this many points, because the hardware is partly idle.
    fewest_points: int
    #: The most bytes for the tiles of one block, and the most points in a block.
    tile_bytes: int
    block_points: int
    #: The initial width of a block along the fastest axis.
    block_width: int
    #: Whether tiles use a sliding window along the slowest axis, and so hold only a few slices.
    slides: bool

    def traffic(self, field: Field) -> float:
        """The cost of reading or writing one element of the field."""
        size = _torch.itemsize(field.dtype)
        # Assume that a kernel uses about four fields of this size at once.
        fits = 4 * field.numel * size <= self.cache_bytes
        return size * (self.cached_byte if fits else self.memory_byte)


MACHINES = {
    "cpu": MachineModel(
        memory_byte=3.0,
        cached_byte=0.5,
        cache_bytes=1 << 20,
        launch=40_000,
        tile_access=1.5,
        fewest_points=1,
        tile_bytes=256 << 10,
        block_points=1 << 14,
        block_width=256,
        slides=True,
    ),
    "cuda": MachineModel(
        memory_byte=9.0,
        cached_byte=4.0,
        cache_bytes=32 << 20,
        launch=80_000_000,
        tile_access=6.0,
        fewest_points=50_000,
        tile_bytes=40 << 10,
        block_points=1 << 11,
        block_width=32,
        slides=False,
    ),
}

#: A loop body with more operations is too slow to compile in several specialised versions.
LARGE_BODY = 300
LOAD = 1.5
_FREE = ("constant", "scalar", "total", "neg", "abs")
_PRICES = {"branch": 0.1, "div": 9.0, "sqrt": 9.0, "min": 2.0, "max": 2.0, "pow": 60.0}
_PRICES |= dict.fromkeys(("load", "tile"), LOAD)
_PRICES |= dict.fromkeys(("fusible_add", "fusible_sub"), 0.6)
_PRICES |= dict.fromkeys(("add", "sub", "mul", "where", "cast", "index", "floor", "ceil"), 1.0)
_PRICES |= dict.fromkeys(("trunc", "rint", "copysign", "and", "or", "xor", "not"), 1.0)
_PRICES |= dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), 1.0)
_PRICES |= dict.fromkeys(("fma", "within", "guarded", "rough_inverse"), 1.0)
_PRICES |= {"reduce": 1.0, "check": 1.0, "copy": 0.0, "gather": 6.0, "scatter": 6.0}
_LIBRARY_FUNCTION = 25.0


def price(expr: Expr) -> float:
    """The cost of one operation without its arguments. Unlisted ones count as library calls."""
    if expr.op in _FREE:
        return 0.0
    return _PRICES.get(expr.op, _LIBRARY_FUNCTION) * (2 if expr.dtype == torch.float64 else 1)


def is_slow(expr: Expr) -> bool:
    """Whether the operation takes many instructions, as a division does."""
    return expr.op not in _FREE and _PRICES.get(expr.op, _LIBRARY_FUNCTION) > 2


def operation_count(roots: Iterable[Expr]) -> int:
    return sum(expr.op not in _FREE for expr in postorder(roots))


@dataclass(frozen=True)
class CostEstimate:
    """The cost of one field, if the fields that it reads without a shift are inlined into it."""

    #: Operations in the field's own body.
    size: int
    #: The cost of one element, counted back to loads of memory or of a stencil's operand.
    work: float
    #: The `work` of those stencil operands. A wider halo repeats some of it.
    operand_work: float
    #: Up to four of the large fields that those loads read.
    streams: frozenset[Field]
    #: The longest chain of stencils between memory and this field.
    depth: int
    #: Every field that its own body reads.
    sources: tuple[Field, ...]


def estimate(structures: Mapping[Field, FieldStructure]) -> dict[Field, CostEstimate]:
    """Estimates every field. The work of a field is divided among its readers, to count it once."""
    bodies = {field: _typical_body(field, its.components) for field, its in structures.items()}
    reads = {field: _reads(field, body) for field, body in bodies.items()}
    demand: dict[Field, float] = defaultdict(float)
    for source, count in (read for field in bodies for read in reads[field]):
        demand[source] += count

    estimates: dict[Field, CostEstimate] = {}
    for field, body in bodies.items():
        work, operand_work = sum(price(expr) for expr in body if expr.op != "load"), 0.0
        streams: set[Field] = set()
        for source, count in reads[field]:
            frequency = count / max(field.numel, 1)
            share = frequency * min(1.0, source.numel / max(demand[source], 1))
            is_large = 2 * source.numel >= field.numel
            known = estimates.get(source)
            if known is None or structures[source].is_stencil_operand:
                work += frequency * price(source.load(()))
                operand_work += share * known.work if known else 0
                streams.update([source] if is_large else [])
            else:
                work += share * known.work
                operand_work += share * known.operand_work
                streams.update(known.streams if is_large else [])
        few = frozenset(sorted(streams, key=lambda stream: stream.value)[-4:])
        sources = tuple(source for source, _ in field.reads())
        depth = max(
            (estimates[s].depth + structures[s].is_stencil_operand for s in sources if s.body),
            default=0,
        )
        estimates[field] = CostEstimate(
            operation_count(body[-1:]), work, operand_work, few, depth, sources
        )
    return estimates


def _typical_body(field: Field, components: Collection[int]) -> list[Expr]:
    """The expressions that a field evaluates away from the boundary, for all of its components."""
    assert field.body is not None
    box = full_box(field.shape)
    core = [span if number in components else middle(span) for number, span in enumerate(box)]
    return reachable([field.body], Interior(box, core))


def _reads(field: Field, body: list[Expr]) -> list[tuple[Field, int]]:
    """The field of each distinct load, and how many times the load runs over the whole field.

    In a piecewise field such as a `cat`, each element of a part is read only once.
    """
    is_piecewise = body[-1].op == "branch"
    distinct = dict.fromkeys(expr.detail for expr in body if expr.op == "load")
    return [
        (source, min(field.numel, source.numel) if is_piecewise else field.numel)
        for source, _ in distinct
    ]
