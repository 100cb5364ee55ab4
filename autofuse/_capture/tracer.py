"""Run a surveyed call once, on copies, and record it as a Graph.

It runs on real tensors, so shapes, strides and exceptions are exactly eager's.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import allowed, interception
from autofuse._capture.aten import repeat_interleave, tensors_in
from autofuse._capture.binding import Binding
from autofuse._capture.lifting import call_with_proxies
from autofuse._capture.purify import NeedsConstants
from autofuse._capture.rebuild import StandIns
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import Location, Raised, Refusal, about_python
from autofuse._capture.results import ResultReader
from autofuse._capture.scalars import Proxy, ScalarRecorder
from autofuse._capture.survey import Survey
from autofuse._graph.graph import Graph
from autofuse._graph.memory import copy_inputs, device_of


def trace(survey: Survey, changing: Collection[int], device: torch.device) -> tuple[Graph, Binding]:
    """`changing` holds the positions of the numbers that should be run-time inputs if they can."""
    if survey.ready:
        return survey.ready.captured(survey.tensors.values)
    changing = {*changing, *survey.changing}
    try:
        return _Trace(survey, changing, device).run()
    except (Raised, NeedsConstants):
        if not changing:
            raise
    # Something may have choked on a proxy.
    return _Trace(survey, (), device).run()


def trace_graph(
    function: Callable[..., Any], *args: Any, runtime_floats: bool = False
) -> tuple[Graph, list[Any]]:
    """The Graph of one call and its inputs, for working on a backend without the decorator."""
    survey = Survey()
    survey.walk(function, args, {})
    tensors, numbers = survey.tensors.values, survey.numbers.values
    changing = [i for i, number in enumerate(numbers) if runtime_floats and type(number) is float]
    device = device_of(tensors)
    graph, binding = trace(survey, changing, device)
    return graph, binding.graph_inputs(device, tensors, numbers)


def stand_in_tensors(survey: Survey) -> list[torch.Tensor]:
    """Copies of the call's tensors that the function cannot tell from the originals."""
    originals = survey.tensors.values
    with torch.inference_mode(False), torch.no_grad():
        copies = copy_inputs(originals)
    for copy, original in zip(copies, originals, strict=True):
        copy.requires_grad = original.requires_grad
    return copies


class _Trace:
    def __init__(self, survey: Survey, changing: Collection[int], device: torch.device) -> None:
        self._survey = survey
        self._device = device
        self._scalars = ScalarRecorder(survey.numbers.values, changing)
        tensors = stand_in_tensors(survey)
        interception.tensors(tensors)
        self._stand_ins = StandIns(tensors, self._scalars.stand_ins, interception.function)
        self._recorder = Recorder(self._stand_ins.tensors, bool(survey.differentiable))
        self._computed_on: set[int] = set()
        self._recording = True
        # Kept as well as raised, because torch's C++ swallows some exceptions.
        self._refusal: Refusal | None = None

    def run(self) -> tuple[Graph, Binding]:
        try:
            with about_python():
                return self._capture()
        except Refusal as refusal:
            refusal.scalars = self._scalars.program
            raise

    def _capture(self) -> tuple[Graph, Binding]:
        function, args, kwargs = self._survey.rebuild(self._stand_ins)
        grad_enabled = torch.is_grad_enabled()
        try:
            # Inference mode would hide the decompositions that every other call goes through.
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(grad_enabled),
                _torch.function_mode(self._call_function),
                _torch.dispatch_mode(self._call_operator),
            ):
                result = function(*args, **kwargs)
        except Exception as error:
            location = self._user_line(traceback.walk_tb(error.__traceback__), last=True)
            raised = Raised(f"it raised {type(error).__name__}: {error}", location)
            raise self._refusal or raised from None
        if self._refusal:
            raise self._refusal
        for index in self._stand_ins.changed_containers():
            refusal = Refusal(f"it changes `{self._survey.objects.labels[index]}`, a list or dict")
            refusal.changed_container = index
            raise refusal
        if self._recorder.gpus - {self._device}:
            raise Refusal("it uses a GPU other than that of its arguments")
        reader = ResultReader(self._survey, self._stand_ins)
        template = reader.template(result)
        draws = tuple(self._recorder.draws)
        binding = Binding(self._scalars.program, draws, tuple(reader.tensors), template)
        graph = self._recorder.finish(reader.outputs)
        written = [self._survey.tensors.values[index] for index in graph.written_inputs]
        if not torch.is_inference_mode_enabled() and any(t.is_inference() for t in written):
            raise Raised("it writes to an inference tensor outside inference mode")
        return graph, binding

    def _user_line(self, frames: Iterable[tuple[FrameType, int]], last: bool) -> Location | None:
        namespaces = [function.__globals__ for function in self._stand_ins.functions.values()]
        lines = [
            Location(frame.f_code.co_filename, line)
            for frame, line in frames
            if any(frame.f_globals is namespace for namespace in namespaces)
        ]
        return lines[-1 if last else 0] if lines else None

    @contextlib.contextmanager
    def _keeping_refusals(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            location = self._user_line(traceback.walk_stack(sys._getframe()), last=False)
            self._refusal = self._refusal or refusal.at(location)
            raise

    def _call_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._recording:
            return operator(*args, **kwargs)
        with self._keeping_refusals(), _torch.without_function_modes():
            self._computed_on.update(map(id, tensors_in((args, kwargs))))
            result = self._recorder.run(operator, args, kwargs)
            interception.tensors(tensors_in(result))
            return result

    def _call_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A tensor that goes in and reaches no operator had something else read from it."""
        name = getattr(function, "__name__", repr(function))
        if name == "__get__":
            name = getattr(function.__self__, "__name__", name)
        if name == "repeat_interleave" and args and interception.is_needed():
            function = repeat_interleave
        self._computed_on.clear()
        with self._keeping_refusals():
            result = call_with_proxies(function, args, kwargs, self._lift)
            if name in allowed.METADATA:
                return result
            returned = list(tensors_in(result))
            if any(map(self._is_new_leaf, returned)):
                raise Refusal("it makes a tensor that needs gradients")
            accounted_for = self._computed_on | set(map(id, returned))
            read = (
                args[:1] if name in allowed.LIKE_ANOTHER else (args[name == "new_tensor" :], kwargs)
            )
            for tensor in tensors_in(read):
                if id(tensor) not in accounted_for and tensor.numel():
                    raise Refusal(f"`{name}` reads a tensor in a way that cannot be traced")
        return result

    def _is_new_leaf(self, tensor: torch.Tensor) -> bool:
        is_leaf = tensor.requires_grad and tensor.is_leaf
        return is_leaf and self._recorder.view(tensor).buffer.input is None

    def _lift(self, proxy: Proxy, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        position = self._scalars.graph_input(proxy)
        self._recording = False
        try:
            return self._recorder.scalar(position, float(proxy.value), dtype, device)
        finally:
            self._recording = True
