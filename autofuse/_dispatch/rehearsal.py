"""Run the user's own function on copies, to check a trace and to time eager as it really is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job, Runner
from autofuse._capture.binding import Binding
from autofuse._capture.rebuild import StandIns
from autofuse._capture.refusal import Raised
from autofuse._capture.survey import Survey
from autofuse._errors import summarise
from autofuse._graph import effects
from autofuse._graph.graph import TensorSpec
from autofuse._graph.memory import storage_id
from autofuse._graph.operators import is_uninitialised
from autofuse._graph.replay import replay_tape
from autofuse._graph.source import Source, tuple_of
from autofuse._tuning import probes, timing
from autofuse._tuning.verify import Verifier, Wrong


class Rehearsal:
    def __init__(self, survey: Survey, binding: Binding, job: Job) -> None:
        self._survey, self._binding, self._job = survey, binding, job

    def check_trace(self) -> None:
        """Raise Wrong unless the tape gives what the function gives, on other data too.

        This is what notices a value that was baked into the trace by a route nobody foresaw.
        """
        with _torch.tuning_state():
            verifier = Verifier(self._job, None)
            tape = replay_tape(self._job.graph, self._job.device)
        for probe in (probes.REAL, probes.PERTURBED):
            theirs, ours = self._stand_ins(probe), self._stand_ins(probe)
            try:
                with self._same_random_numbers(), self._zeros_for_empty():
                    expected = self._function(theirs)()
            except Exception as error:
                if probe == probes.REAL:
                    raise Raised(
                        f"it raised {summarise(error)}", scalars=self._binding.scalars
                    ) from None
                continue
            with self._same_random_numbers(), _torch.plain_operators():
                actual = self._through(tape, ours)()
            with _torch.tuning_state():
                _Comparison(verifier, probe).check(
                    [ours.tensors, actual], [theirs.tensors, expected]
                )

    def duel(self, runner: Runner) -> timing.Duel:
        stand_ins = self._stand_ins(probes.REAL)

        def reset() -> None:
            for index in self._job.graph.written_inputs:
                stand_ins.tensors[index].copy_(self._job.inputs[index])

        def challenge() -> float:
            with _torch.plain_operators():
                return challenger.batch()

        with self._same_random_numbers():
            eager = timing.Stopwatch(self._function(stand_ins), self._job.device, reset)
            with _torch.plain_operators():
                timing.settle(call := self._through(runner, stand_ins), self._job.device)
                challenger = timing.Stopwatch(call, self._job.device, reset)
            return timing.duel(eager.batch, challenge)

    def _stand_ins(self, probe: probes.Probe) -> StandIns:
        originals = self._survey.tensors.values
        with _torch.tuning_state():
            tensors = probes.probe_inputs(self._job.graph, self._job.inputs, probe)[
                : len(originals)
            ]
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.requires_grad = original.requires_grad
        return StandIns(tensors, self._survey.numbers.values)

    def _function(self, stand_ins: StandIns) -> Callable[[], Any]:
        function, args, kwargs = self._survey.rebuild(stand_ins)
        return lambda: function(*args, **kwargs)

    def _through(self, runner: Runner, stand_ins: StandIns) -> Callable[[], Any]:
        """The call as a Plan would serve it, without the guards."""
        self._survey.rebuild(stand_ins)  # which makes the lists and dicts that may be returned
        source, binding, device = Source(), self._binding, self._job.device
        objects = enumerate(self._survey.objects.values)
        names = {
            "input": [source.name(tensor) for tensor in stand_ins.tensors],
            "output": [source.variable() for _ in self._job.graph.outputs],
            "value": [source.name(v) for v in binding.scalars.evaluate(stand_ins.numbers) or ()],
            "object": [source.name(stand_ins.containers.get(i, item)) for i, item in objects],
        }
        inputs = binding.emit_inputs(source, device, names["input"], names["value"])
        source.lines.append(
            f"{tuple_of(names['output'])} = {source.name(runner)}({', '.join(inputs)})"
        )
        source.lines.append(f"return {binding.emit_result(source, device, names)}")
        return source.function("")

    def _zeros_for_empty(self) -> contextlib.AbstractContextManager[Any]:
        def run(operator: Any, args: Any, kwargs: Any) -> Any:
            result = operator(*args, **kwargs)
            return result.zero_() if is_uninitialised(str(operator)) else result

        needed = any(is_uninitialised(node.op) for node in self._job.graph.tape.nodes)
        return _torch.dispatch_mode(run) if needed else contextlib.nullcontext()

    def _same_random_numbers(self) -> contextlib.AbstractContextManager[Any]:
        """Afterwards the generators are as they were."""
        draws = self._binding.draws or effects.has_draws(self._job.graph)
        return effects.restoring(effects.generators_on(self._job.device) if draws else [])


class _Comparison:
    """Two results must agree in structure, values, strides and aliasing."""

    def __init__(self, verifier: Verifier, probe: probes.Probe) -> None:
        self._verifier, self._probe = verifier, probe
        self._storages: tuple[list[int], list[int]] = ([], [])

    def check(self, actual: Any, expected: Any) -> None:
        if type(actual) is not type(expected):
            raise Wrong(f"it gives a {type(actual).__name__} for a {type(expected).__name__}")
        if isinstance(expected, torch.Tensor):
            self._check_tensors(actual, expected)
        elif isinstance(expected, dict):
            self.check(list(actual.items()), list(expected.items()))
        elif isinstance(expected, (tuple, list)) and len(actual) == len(expected):
            for pair in zip(actual, expected, strict=True):
                self.check(*pair)
        elif repr(actual) != repr(expected):
            raise Wrong(f"it gives {actual!r} for {expected!r}")

    def _check_tensors(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        if _layout(actual) != _layout(expected):
            raise Wrong(f"it gives {TensorSpec.of(actual)} for {TensorSpec.of(expected)}")
        if not expected.numel():
            return
        for seen, tensor in zip(self._storages, (actual, expected), strict=True):
            seen.append(storage_id(tensor))
        ours, theirs = (seen.index(seen[-1]) for seen in self._storages)
        if ours != theirs:
            raise Wrong("a result shares memory differently")
        if not torch.equal(actual, expected):
            self._verifier.compare(actual, expected, self._probe, None)


def _layout(tensor: torch.Tensor) -> Sequence[Any]:
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, tensor.dtype, tensor.device, strides if tensor.numel() else None
