"""Rough prices, in units of one float32 operation on one element."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from autofuse._stencil.domain import Interior, middle, whole
from autofuse._stencil.evaluate import reachable
from autofuse._stencil.expression import Expr, Field, postorder
from autofuse._stencil.index import Point


@dataclass(frozen=True)
class Machine:
    #: Moving one byte to or from memory, and to or from the last cache.
    memory_byte: float
    cached_byte: float
    cache_bytes: int
    launch: float
    #: A loop of fewer points takes no less time than one of this many.
    fewest_points: int
    #: What the tiles of one block may take up, and the most points that the block may have.
    tile_bytes: int
    block_points: int
    #: The width along the fastest axis from which a block grows.
    block_width: int

    def traffic(self, field: Field) -> float:
        """Reading or writing one element."""
        size = field.dtype.itemsize
        # A kernel goes through a few such fields at once.
        fits = 4 * field.numel * size <= self.cache_bytes
        return size * (self.cached_byte if fits else self.memory_byte)


MACHINES = {
    "cpu": Machine(3.0, 0.5, 1 << 20, 40_000, 1, 256 << 10, 1 << 15, 256),
    "cuda": Machine(9.0, 4.0, 32 << 20, 80_000_000, 50_000, 40 << 10, 1 << 11, 32),
}

LOAD = 1.5
_FREE = ("constant", "scalar", "neg", "abs")
_PRICES = {"branch": 0.1, "div": 9.0, "sqrt": 9.0, "min": 2.0, "max": 2.0, "pow": 60.0}
_PRICES |= dict.fromkeys(("load", "tile"), LOAD)
_PRICES |= dict.fromkeys(("loose_add", "loose_sub"), 0.6)
_PRICES |= dict.fromkeys(("add", "sub", "mul", "where", "cast", "index", "floor", "ceil"), 1.0)
_PRICES |= dict.fromkeys(("trunc", "rint", "copysign", "and", "or", "xor", "not"), 1.0)
_PRICES |= dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), 1.0)
_LIBRARY_FUNCTION = 25.0


def price(expr: Expr) -> float:
    if expr.op in _FREE:
        return 0.0
    return _PRICES.get(expr.op, _LIBRARY_FUNCTION) * (2 if expr.dtype == torch.float64 else 1)


def operation_count(roots: Iterable[Expr]) -> int:
    return sum(expr.op not in _FREE for expr in postorder(roots))


@dataclass(frozen=True)
class Estimate:
    #: Operations in the field's own body.
    size: int
    #: The price of one element, counted back to memory or to the last stencil's operand.
    work: float
    #: The `work` of those operands, which a wider halo makes more of.
    behind: float
    #: A few of the full-sized operands at which the counting stopped.
    streams: frozenset[Field]
    #: Every field that its own body reads.
    sources: tuple[Field, ...]


def estimate(fields: Sequence[Field], components: Collection[int]) -> dict[Field, Estimate]:
    """The work of a field with several readers is shared out among them, so none counts twice."""
    bodies = {field: _typical_body(field, components) for field in fields}
    reads = {field: _reads(field, body) for field, body in bodies.items()}
    everything = {field: postorder(body[-1:]) for field, body in bodies.items()}
    demand: dict[Field, float] = defaultdict(float)
    shifts: dict[Field, set[tuple[int, ...]]] = defaultdict(set)
    for field in fields:
        for source, count in reads[field]:
            demand[source] += count
        for source, point in (expr.detail for expr in everything[field] if expr.op == "load"):
            shifts[source].add(_shift(point))

    estimates: dict[Field, Estimate] = {}
    for field, body in bodies.items():
        work, behind = sum(price(expr) for expr in body if expr.op != "load"), 0.0
        streams: set[Field] = set()
        for source, count in reads[field]:
            frequency = count / max(field.numel, 1)
            share = frequency * min(1.0, source.numel / max(demand[source], 1))
            is_large = 2 * source.numel >= field.numel
            known = estimates.get(source)
            if known is None or len(shifts[source]) > 1:
                work += frequency * price(source.load(()))
                behind += share * known.work if known else 0
                streams.update([source] if is_large else [])
            else:
                work += share * known.work
                behind += share * known.behind
                streams.update(known.streams if is_large else [])
        few = frozenset(sorted(streams, key=lambda stream: stream.value)[-4:])
        sources = tuple(expr.detail[0] for expr in everything[field] if expr.op == "load")
        estimates[field] = Estimate(operation_count(body[-1:]), work, behind, few, sources)
    return estimates


def _typical_body(field: Field, components: Collection[int]) -> list[Expr]:
    """What every component computes away from the boundary."""
    assert field.body is not None
    box = whole(field.shape)
    core = [span if span[1] + 1 in components else middle(span) for span in box]
    return reachable([field.body], Interior(box, core))


def _reads(field: Field, body: list[Expr]) -> list[tuple[Field, int]]:
    """Each distinct load, and how often it happens. The parts of a `cat` are each read once."""
    is_piecewise = body[-1].op == "branch"
    distinct = dict.fromkeys(expr.detail for expr in body if expr.op == "load")
    return [
        (source, min(field.numel, source.numel) if is_piecewise else field.numel)
        for source, _ in distinct
    ]


def _shift(point: Point) -> tuple[int, ...]:
    return tuple(
        index.offset + sum(atom.operand.offset for atom in index.atoms()) if index.terms else 0
        for index in point
    )
