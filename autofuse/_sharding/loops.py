"""A loop on sharded fields. With halos k times as deep, it exchanges them only every k steps.

    for 16 steps: exchange 1 row; step    →    exchange 16 rows; 16 steps on a shrinking margin

The first depth is a guess. Once the loop has run for a while, the ranks time each depth.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autofuse import _torch
from autofuse._graph.graph import Graph, Ref
from autofuse._graph.loops import LoopResult, Sliced, carry, repeat_in_python, upstream
from autofuse._graph.unrolled import Unrolled, can_unroll, unrolled
from autofuse._sharding import communication, overlap
from autofuse._sharding.boxes import Axes, Rank, shape_of
from autofuse._sharding.communication import Intent, sharded_along
from autofuse._sharding.local import LocalGraph, local_graph
from autofuse._sharding.runner import Compile, ShardedGraph
from autofuse._stencil import blocking
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.kernel import NotStreamed
from autofuse._stencil.planning.schedule import STREAMED
from autofuse._stencil.runtime.blocked_loop import BlockedLoop

#: The steps for each exchange that are tried, beside 1.
_DEPTHS = (2, 4, 8, 16)
#: The steps that a deeper halo leaves over run at this depth, and then one at a time.
_LEFTOVER_DEPTH = 4
_MOST_NODES = 800
#: Rough times, for an exchange and for one element of a shard in one step.
_EXCHANGE_SECONDS = {"cpu": 2e-3, "cuda": 2e-4}
_ELEMENT_SECONDS = {"cpu": 3e-10, "cuda": 3e-12}
#: As a share of a rank's own elements. Both neighbours compute the steps of a deep halo.
_MOST_RECEIVED = 1 / 8
#: The race builds the other depths, which takes a few times as long as the first chunk did with
#: its builds. It waits until the loop has run this many times as long as that chunk.
RACE_AFTER = 25
_TIMED_ROUNDS = 3
_FAILED = 1 << 62


class PlacementsChange(Exception):
    """An iteration would leave its state sharded in another way than it found it."""


class ShardedLoop:
    """A Runner that can `repeat`, for as many iterations as `agreed_count` gives."""

    def __init__(
        self,
        graph: Graph,
        mesh: Any,
        inputs: Mapping[int, Axes],
        compile_local: Compile,
        may_race: Callable[[], bool],
    ) -> None:
        self._graph, self._mesh, self._may_race = graph, mesh, may_race
        self._single = single = _body(graph, mesh, inputs, compile_local)
        #: By depth: the unrolled steps, and what runs them.
        self._deep = _deeper_bodies(single, compile_local)
        self.stages, self.steps_a_pass = single.stages, max(self._deep, default=1)
        computing = _ELEMENT_SECONDS[mesh.device_type] * _elements(single, _middle_rank(single))
        exchanging = _EXCHANGE_SECONDS[mesh.device_type]
        #: The steps for each exchange that are in use.
        self.depth = self._first_depth(enough=10 * exchanging / max(computing, 1e-9))
        #: For one step. It is an estimate, so that all ranks cut the loop into the same chunks.
        self.seconds = computing + exchanging / self.depth
        self._loop = self._loop_with(self.depth)
        self._first_seconds = self._total_seconds = 0.0
        self._has_raced = self._races_next = False

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return self._single(*inputs)

    def agreed_count(self, count: int) -> int:
        """The iterations that all ranks can run next. All must call it before `repeat`."""
        bodies = [self._single, *(self._deep[n][1] for n in self._depths_used(self.depth))]
        is_due = self._total_seconds > RACE_AFTER * self._first_seconds and not self._has_raced
        decision = communication.vote(
            self._mesh,
            Intent.LOOP,
            f"{self.depth} {self._single.signature}",
            count,
            has_planned=all(body.runners for body in bodies),
            may_race=is_due and self._may_race(),
        )
        for body in bodies if decision.iterations and not decision.all_have_planned else ():
            body.plan()
        self._races_next = decision.all_may_race and decision.iterations >= self.steps_a_pass
        return decision.iterations

    def repeat(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool = True
    ) -> LoopResult:
        if self._races_next:
            self._has_raced = True
            self._race(inputs, sliced)
        start = time.monotonic()
        finished = self._loop.repeat(count, inputs, sliced)
        self._total_seconds += time.monotonic() - start
        self._first_seconds = self._first_seconds or self._total_seconds
        return finished

    def _first_depth(self, enough: float) -> int:
        """The most steps that one kernel can take in a pass through memory.

        If it can take only one: the fewest steps that are `enough` to make the exchange cheap.
        """
        schedule = STREAMED[self._mesh.device_type][0]
        for depth, (_, body) in reversed(self._deep.items()):
            with contextlib.suppress(NotStreamed):
                blocking.plan_streaming(_of_middle_rank(body).graph, Rounding.EAGER, schedule)
                return depth
        return next((depth for depth in self._deep if depth >= enough), self.steps_a_pass)

    def _depths_used(self, depth: int) -> list[int]:
        return [n for n in self._deep if n == depth or n == _LEFTOVER_DEPTH < depth]

    def _loop_with(self, depth: int, deepest: ShardedGraph | None = None) -> Any:
        """Runs `depth` steps for each exchange, with `deepest` in place of the usual body."""
        loop = _repeating(deepest if deepest and depth == 1 else self._single)
        for steps in self._depths_used(depth):
            several, body = self._deep[steps]
            body = deepest if deepest and steps == depth else body
            loop = BlockedLoop(self._graph, loop, several, _repeating(body))
        return loop

    def _race(self, inputs: Sequence[Any], sliced: Sliced) -> None:
        """Times each depth, and then the best one without overlap. All ranks get the same times."""
        for _, body in self._deep.values():
            body.plan()
        trial = _Trial(self._graph, self._mesh, self.steps_a_pass, inputs, sliced)
        depths = sorted([1, *self._deep], key=lambda depth: depth != self.depth)
        times = {depth: trial.nanoseconds(self._loop_with(depth)) for depth in depths}
        best = min(times, key=times.__getitem__)
        if times[self.depth] == _FAILED:
            return
        waiting = (self._deep[best][1] if best > 1 else self._single).without_overlap()
        waiting.plan()
        is_faster = trial.nanoseconds(self._loop_with(best, waiting)) < times[best]
        self.depth, self._loop = best, self._loop_with(best, waiting if is_faster else None)


class _Trial:
    """Runs the next steps of a loop in several ways, on copies of what they change."""

    def __init__(
        self, graph: Graph, mesh: Any, steps: int, inputs: Sequence[Any], sliced: Sliced
    ) -> None:
        assert graph.loop is not None
        self._loop, self._mesh, self._steps = graph.loop, mesh, steps
        #: With the buffers that take turns with a written one.
        self._written = {n for each in graph.written_inputs for n in upstream(graph.loop, each)[0]}
        self._inputs, self._sliced = inputs, sliced
        #: The results of the first way that was run.
        self._expected: list[torch.Tensor] = []

    def nanoseconds(self, loop: Any) -> int:
        """The slowest rank's time. _FAILED if any rank gets other bits than from the first way."""
        fastest = _FAILED
        for _ in range(_TIMED_ROUNDS):  # the first also builds the kernels
            inputs, sliced = self._copies()
            self._wait_for_all()
            start = time.perf_counter_ns()
            finished = loop.repeat(self._steps, inputs, sliced)
            self._wait_for_all()
            fastest = min(fastest, time.perf_counter_ns() - start)
        bits = [] if finished.error else self._bits(finished, inputs, sliced)
        self._expected = self._expected or bits
        is_right = bits and all(map(torch.equal, bits, self._expected))
        return -communication.minimum(self._mesh, [-(fastest if is_right else _FAILED)])[0]

    def _bits(self, finished: LoopResult, inputs: Any, sliced: Sliced) -> list[torch.Tensor]:
        """This rank's bytes of all that the steps have computed."""
        following = carry(self._loop, finished.inputs, finished.outputs)
        found = [following[each.input] for each in self._loop.carried]
        found += [finished.stacked[n] for n in self._loop.stacked]
        found += [sliced.get(n, inputs[n]) for n in sorted(self._written)]
        shards = map(_torch.memory_of, filter(torch.is_tensor, tree_leaves(found)))
        return [each.flatten().contiguous().view(torch.uint8) for each in shards]

    def _copies(self) -> tuple[list[Any], dict[int, list[Any]]]:
        written = self._written
        inputs = [x.clone() if n in written else x for n, x in enumerate(self._inputs)]
        sliced = {
            n: [rows[k].clone() if n in written else rows[k] for k in range(self._steps)]
            for n, rows in self._sliced.items()
        }
        return inputs, sliced

    def _wait_for_all(self) -> None:
        if self._mesh.device_type == "cuda":
            torch.cuda.synchronize()
        communication.minimum(self._mesh, [0])


def _deeper_bodies(
    single: ShardedGraph, compile_local: Compile
) -> dict[int, tuple[Unrolled, ShardedGraph]]:
    """For each depth that can pay, that many steps as one Graph."""
    graph, inputs, found = single.graph, single.inputs, dict[int, tuple[Unrolled, ShardedGraph]]()
    assert graph.loop is not None
    # Each rank would judge by its own addresses whether the slices of two steps overlap.
    writes_slices = not set(graph.loop.sliced).isdisjoint(graph.written_inputs)
    has_sharded_slices = any(sharded_along(inputs.get(n, ())) for n in graph.loop.sliced)
    if not can_unroll(graph) or single.stages.gathered or (writes_slices and has_sharded_slices):
        return found
    for steps in (each for each in _DEPTHS if each * len(graph.nodes) <= _MOST_NODES):
        several = unrolled(graph, steps, {})
        further = enumerate(graph.loop.sliced * (steps - 1), len(graph.inputs))
        wider = {**inputs, **{position: inputs[n] for position, n in further if n in inputs}}
        outputs = single.stages.graph.outputs
        stacked = {
            place: single.stages.axes[outputs[n]] if single.is_dtensor[n] else None
            for n, places in several.stacked.items()
            for place in places
        }
        deep = _body(several.graph, single.mesh, wider, compile_local, stacked)
        has_all_reduce_in_each_step = len(deep.stages.results) > len(single.stages.results)
        if has_all_reduce_in_each_step or not _has_thin_halos(deep):
            break
        found[steps] = several, deep
    return found


def _body(
    graph: Graph,
    mesh: Any,
    inputs: Mapping[int, Axes],
    compile_local: Compile,
    kinds: Mapping[int, Axes | None] | None = None,
) -> ShardedGraph:
    loop, outputs = graph.loop, dict(kinds or {})
    assert loop is not None
    for each in loop.carried:
        chain, output = upstream(loop, each.input)
        axes = inputs.get(each.input)
        if each.views or any(inputs.get(n) != axes for n in chain):
            raise PlacementsChange
        if output is not None and outputs.setdefault(output, axes) != axes:
            raise PlacementsChange
    return ShardedGraph(graph, mesh, inputs, compile_local, outputs)


def _repeating(body: ShardedGraph) -> Any:
    return types.SimpleNamespace(repeat=functools.partial(repeat_in_python, body.graph, body.run))


def _middle_rank(body: ShardedGraph) -> Rank:
    """Every rank judges by this one, so that all decide alike."""
    return body.rank._replace(coordinate=tuple((size - 1) // 2 for size in body.rank.mesh_shape))


def _of_middle_rank(body: ShardedGraph) -> LocalGraph:
    """The Graph that does most of its work."""
    rank = _middle_rank(body)
    whole = local_graph(body.stages, 0, rank)
    parts = overlap.split(body.stages, 0, rank, whole)
    return parts.interior if parts else whole


def _has_thin_halos(body: ShardedGraph) -> bool:
    pieces = local_graph(body.stages, 0, rank := _middle_rank(body)).pieces
    received = sum(math.prod(shape_of(piece.box)) for piece in pieces if piece.box)
    return received <= _MOST_RECEIVED * _elements(body, rank)


def _elements(body: ShardedGraph, rank: Rank) -> int:
    shards = (rank.shard(body.graph.spec(Ref(n)).shape, axes) for n, axes in body.inputs.items())
    return sum(math.prod(shape_of(box)) for box in shards)
