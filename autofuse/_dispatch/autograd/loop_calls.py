"""Runs a loop as a Scan, where it needs gradients or is under a transform.

A Scan is pure, so the loop's writes are made afterwards, with operators that autograd follows.

Autograd sees a whole run as one node, and so cannot give the gradient of one of its results with
respect to another. A loop whose state the user can reach after every step therefore stays in
Python. If the user can reach several results of the last step, only the last iterations do.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import escape_analysis
from autofuse._capture.advice import OUT_OF_PLACE, PASS_IN
from autofuse._capture.recurrence import Recurrence
from autofuse._capture.refusal import Refusal
from autofuse._capture.trace import Trace
from autofuse._dispatch.autograd.lazy_graphs import LazyGraphs
from autofuse._dispatch.autograd.scans import FusedScan, ScanResult
from autofuse._dispatch.autograd.stacking import Rows
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._dispatch.loops import interrupts, packing
from autofuse._errors import raising_as_is, summarise
from autofuse._gradients import adjoint
from autofuse._gradients.dependence import members
from autofuse._gradients.scan import BodyValue, Scan, scan_of
from autofuse._graph import effects, slices
from autofuse._graph.analysis import is_inexact, largest
from autofuse._graph.builder import Builder
from autofuse._graph.cuts import ancestors
from autofuse._graph.graph import Graph, Loop, Ref
from autofuse._graph.loops import LoopResult, Sliced, origin, upstream
from autofuse._graph.replay import replay_tape
from autofuse._report import NOT_RUN, Report, combined, fallback

_CLONE = "Keep a `.clone()` of it instead"
KEEPS_ITS_STATE = (
    "it needs gradients, and keeps a tensor from each step that later steps use. "
    "It is compiled if the list is a local one that goes only to `torch.stack`"
)


class ScannedLoop:
    def __init__(
        self,
        graph: Graph,
        rows: Mapping[Ref, BodyValue],
        are_stacked: bool,
        fuse: Callable[[Scan], Callable[..., ScanResult]],
    ) -> None:
        """`rows` has the trace's steps whose value is kept from every iteration."""
        assert graph.loop is not None
        self._loop, self._written = graph.loop, graph.written_inputs
        values = list(dict.fromkeys(rows.values()))
        self.scan, self.values = scan_of(graph, values, are_stacked)
        self._run, self._output_count = fuse(self.scan), len(graph.outputs)
        #: For each of those steps, its key in `LoopResult.stacked`.
        self.rows = {ref: self.scan.rows[values.index(value)] for ref, value in rows.items()}
        #: The inputs that it takes copies of, as a PackedLoop does.
        self.packed = [n for n in self._loop.sliced if graph.inputs[n]]
        #: A chunk's last iterations to leave to Python: if the loop goes on, and if it ends.
        self.tails = 0, 0
        chains = {n: upstream(self._loop, n) for n in self.scan.state}
        self._changed = [n for n, (way, _) in chains.items() if set(way) & set(self._written)]
        #: The first iterations to leave to Python. They write to tensors that the caller may hold,
        #: and which the loop then replaces.
        passing = (chains[n][0] for n in self._changed if chains[n][1] is not None)
        self.head = max(map(len, passing), default=0)

    def repeat(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, tail: int = 0
    ) -> LoopResult:
        """If it stops before `count`, it leaves out the last `tail` iterations before that."""
        try:
            scanned = self._scanned(count, inputs, sliced)
            if tail and scanned.done < count and not (scanned.error or interrupts.is_pending()):
                count, scanned = scanned.done - tail, ScanResult(0)
                scanned = self._scanned(count, inputs, sliced) if count > 0 else scanned
            if not scanned.done:
                return LoopResult(0, error=scanned.error)
            with raising_as_is():
                return self._written_back(scanned, inputs, sliced)
        except Exception as error:
            return LoopResult(0, error=error)

    def _scanned(self, count: int, inputs: Sequence[Any], sliced: Sliced) -> ScanResult:
        given = list(inputs)
        for position, rows in sliced.items():
            given[position] = slices.packed(rows, 0, count) if position in self.packed else rows
        return self._run(count, given)

    def _written_back(
        self, scanned: ScanResult, inputs: Sequence[Any], sliced: Sliced
    ) -> LoopResult:
        done, outputs, error = scanned
        blocks, kept_rows = self.scan.blocks, sorted(set(self.rows.values()))
        rows = {n: Rows.of(outputs[n]) if n in blocks else outputs[n] for n in kept_rows}
        last = {self.values[output]: values[-1] for output, values in rows.items()}
        last |= {self.values[n]: x for n, x in enumerate(outputs) if n not in self.scan.rows}
        for output in self.scan.rows[len(rows) :]:
            slices.unpack(sliced[self.values[output].position], 0, outputs[output])
        for position in self._changed:
            if (own := self._own(position, done - 1)) is not None:
                inputs[own].copy_(last[BodyValue(position, False)])
        kept: list[Any] = [None] * len(inputs)
        for position in self._loop.kept_inputs:
            own = self._own(position, done - 1)
            kept[position] = last[BodyValue(position, False)] if own is None else inputs[own]
        results = [last.get(BodyValue(n, True)) for n in range(self._output_count)]
        return LoopResult(done, kept, results, rows, error)

    def _own(self, position: int, iteration: int) -> int | None:
        """Which of the caller's tensors an input is in that iteration, if any."""
        source = origin(self._loop, position, iteration)
        return None if source.is_output or source.views else source.position

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        """As a Runner, for a Graph that runs once."""
        finished = self.repeat(1, inputs, {})
        if finished.error:
            raise finished.error
        return finished.outputs


def compile_as_scan(
    trace: Trace,
    values: Sequence[Any],
    request: GraphRequest,
    needing: Sequence[int],
    passes: LazyGraphs,
) -> CompiledGraph:
    """For an iteration that needs gradients, and for any Graph under a transform."""
    request.check_trace()
    graph, fused = request.graph(), list[FusedScan]()
    if trace.draws or effects.has_draws(graph) or effects.unversioned_inputs(graph):
        raise Refusal(
            "it draws random numbers or keeps running statistics under a transform", PASS_IN
        )

    def fuse(scan: Scan, first: Sequence[Any], needing: Sequence[int]) -> FusedScan:
        with _torch.without_saved_tensor_hooks(), torch.autograd.set_detect_anomaly(False):
            fused.append(FusedScan(scan, first, needing, passes))
        return fused[-1]

    def outermost(scan: Scan) -> Callable[..., ScanResult]:
        if not _torch.are_transforms_active():
            return fuse(scan, request.inputs, needing)
        from autofuse._dispatch.autograd.transforms import TransformedScan

        with _torch.without_transforms():
            dependence = fuse(scan, request.inputs, needing).dependence
        return TransformedScan(scan, dependence, fuse, request.device)

    if graph.loop:
        recurrence = Recurrence(trace, values, graph)
        are_stacked = escape_analysis.are_only_joined(recurrence, values[1][-1], allows_last=False)
        runner = ScannedLoop(graph, rows := _rows_of(recurrence), are_stacked, outermost)
    else:
        once = Loop((), (), (), tuple(range(len(graph.outputs))), (), None)
        runner = ScannedLoop(dataclasses.replace(graph, loop=once), {}, False, outermost)
    with _torch.without_transforms(), _torch.without_saved_tensor_hooks():
        _check_gradients(graph, runner, fused[0], request)
    if graph.loop:
        _check_escapes(runner, fused[0], graph, recurrence, rows, values)

    def report() -> Report:
        raced = [each for each in passes.reports() if each.trials]
        if not raced:
            return next(iter(passes.reports()), fallback(NOT_RUN, request.call))
        notes = dict.fromkeys(each.note for each in fused if each.note and graph.loop)
        return dataclasses.replace(combined(raced, request.call), notes=tuple(notes))

    return CompiledGraph(
        runner,
        report(),
        graph,
        races=passes.races,
        redescribe=report,
        has_lazy_graphs=True,
        packed_inputs=runner.packed,
        is_scan=True,
    )


def _value_of(recurrence: Recurrence, ref: Any) -> BodyValue | None:
    """The body's value for a step of the trace. None unless it is a tensor that changes."""
    views: tuple[Any, ...] = ()
    ref = recurrence.plain(ref)
    while (step := recurrence.made(ref)) and step.op == "view":
        ref, views = recurrence.plain(step.args[0]), (step.args[1], *views)
    if step and step.op == "output":
        return BodyValue(step.args[0], True, views)
    position = recurrence.positions.get(ref) if type(ref) is Ref else None
    is_carried = any(each.input == position for each in recurrence.loop.carried)
    return BodyValue(position, False, views) if position is not None and is_carried else None


def _rows_of(recurrence: Recurrence) -> dict[Ref, BodyValue]:
    steps = (step for step in recurrence.repeated.values() if step.op != "view")
    operands = (recurrence.plain(arg) for step in steps for arg in step.args if type(arg) is Ref)
    return {ref: value for ref in operands if (value := _value_of(recurrence, ref))}


def _check_escapes(
    runner: ScannedLoop,
    fused: FusedScan,
    graph: Graph,
    recurrence: Recurrence,
    rows: Mapping[Ref, BodyValue],
    values: Sequence[Any],
) -> None:
    """Refuse a loop whose steps the user could tell apart in autograd, and set `runner.tails`."""
    loop, frame, dependence = recurrence.loop, values[1][-1], fused.dependence
    ways = {each.input: upstream(loop, each.input)[0] for each in loop.carried}
    written = {n for position in graph.written_inputs for n in ways.get(position, [position])}
    if any(way[-1] in loop.sliced for way in ways.values()):
        raise Refusal("it needs gradients, and keeps a slice for the next iteration", _CLONE)
    if any(not value.is_output and value.position in written for value in rows.values()):
        raise Refusal("it keeps a tensor that it goes on to change in place", _CLONE)
    tensors = {n: [values[ref.index]] for ref, n in recurrence.positions.items() if graph.inputs[n]}
    if any(packing.is_aliased(n, tensors, written) for n in runner.packed):
        raise Refusal(
            "it needs gradients, and reads slices of a tensor that it also writes to",
            "Keep the state in variables, and append what you record to a list",
        )
    if runner.head and loop.condition is not None:
        raise Refusal(
            "it needs gradients, branches on data, and writes to a field that it replaces",
            OUT_OF_PLACE,
        )

    needing = {runner.values[output] for output in members(dependence.outputs)}
    if not escape_analysis.are_only_joined(recurrence, frame) and any(
        not value.is_output or (value in needing and _is_used_again(graph, value))
        for value in rows.values()
    ):
        raise Refusal(KEEPS_ITS_STATE)

    def tail(has_ended: bool) -> int:
        kept = escape_analysis.kept_operands(recurrence, frame, has_ended)
        shown = {v._replace(views=()) for ref in kept if (v := _value_of(recurrence, ref))}
        shown |= {BodyValue(n, False) for n in graph.written_inputs if n not in loop.sliced}
        others = sum(runner.values[output] in needing for output in runner.scan.rows)
        is_exact = not shown & needing or len(shown & needing) + others == 1
        return 0 if is_exact else max(map(len, ways.values()), default=1)

    runner.tails = tail(has_ended=False), tail(has_ended=True)


def _is_used_again(graph: Graph, value: BodyValue) -> bool:
    """Whether another result, or the next iteration, is computed from this output."""
    assert graph.loop is not None
    if value.views:
        return False
    own = graph.outputs[value.position]
    others = ancestors(graph, (ref for ref in graph.results if ref != own), ())
    is_carried = any(c.is_output and c.source == value.position for c in graph.loop.carried)
    return is_carried or Builder(graph.inputs, graph.nodes).original(own) in others


def _check_gradients(
    graph: Graph, runner: ScannedLoop, fused: FusedScan, request: GraphRequest
) -> None:
    """Compare the gradient of one step with autograd's on eager's own operators."""
    if not (step := fused.step):
        return
    with torch.enable_grad(), _torch.plain_operators(), _torch.backward_on_this_thread():
        leaves = adjoint.leaves(request.inputs, members(fused.dependence.inputs))
        inputs = [x.clone() if n in graph.written_inputs else x for n, x in enumerate(leaves)]
        outputs = replay_tape(graph, request.device)(*inputs)
        ends = [value.among(inputs, outputs) for value in runner.values]
        try:
            expected = adjoint.gradients([*leaves, *ends], len(leaves), step.tangents, step.inputs)
        except RuntimeError as error:
            raise Refusal(f"eager's backward pass would raise {summarise(error)}") from None
        has_more = any(end.requires_grad and n not in step.outputs for n, end in enumerate(ends))
    with _torch.tuning_state():
        actual = step.replay(request.inputs, request.device)
        if has_more or not all(map(_agree, actual, expected)):
            raise Refusal("its traced gradient is not eager's")


def _agree(actual: torch.Tensor, expected: torch.Tensor | None) -> bool:
    """Loosely, as it only looks for a missing term. Kernels are later checked far more closely."""
    if expected is None or not is_inexact(expected.dtype):
        return False
    limit = torch.finfo(expected.dtype).eps ** (1 / 3) * largest(
        torch.view_as_real(expected.resolve_conj()) if expected.is_complex() else expected
    )
    return bool(torch.isclose(actual, expected, rtol=0, atol=limit, equal_nan=True).all())
