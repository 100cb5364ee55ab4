"""Dynamo runs a call's Python, and each graph that it finds is dispatched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from autofuse._capture import cutting, dynamo
from autofuse._dispatch.door import Door
from autofuse._errors import Fatal
from autofuse._options import Options, strict
from autofuse._report import Report

if TYPE_CHECKING:
    from autofuse._dispatch.dispatcher import Dispatcher

#: What entering Dynamo, and each of its graphs, costs a call.
OVERHEAD_SECONDS = 40e-6


class DynamoDoor(Door):
    overhead = "Dynamo's overhead"
    passes_only_changing_numbers = True

    def __init__(
        self, function: Callable[..., Any], options: Options, owner: Dispatcher, most_frames: float
    ) -> None:
        super().__init__(function, options, owner)
        self._tracer = dynamo.Tracer(function, self._compile, most_frames)

    @property
    def is_unfit(self) -> bool:
        return self._tracer.is_shattered

    def _obstacles(self) -> Iterable[str]:
        return self._tracer.obstacles

    def _run(self, refusal: Report, args: Any, kwargs: Any) -> Any:
        self._tally().overhead_seconds += OVERHEAD_SECONDS
        try:
            return self._tracer.run(*args, **kwargs)
        except Exception as error:
            if error is not vars(self._current).pop("harmless_error", None):
                raise
            failure = error
        # Eager gives the side effects that come before the error.
        result = self._owner.run_eagerly(refusal, args, kwargs)
        if strict():
            raise failure
        return result

    def _compile(
        self, module: torch.fx.GraphModule, inputs: list[Any], is_whole: bool
    ) -> Callable[..., Any]:
        written = cutting.dry_run(module, inputs)
        function, operators = cutting.split(module, functools.partial(self._dispatched, is_whole))

        def graph(*values: Any) -> Any:
            tally = self._tally()
            # A part of a call comes with frames around it that Dynamo looks at and passes over.
            tally.overhead_seconds += OVERHEAD_SECONDS * (1 if is_whole else 2)
            tally.operators += operators
            grad_mode, versions = torch.is_grad_enabled(), cutting.versions(values, written)
            try:
                return function(*values)
            except BaseException as error:
                torch.set_grad_enabled(grad_mode)  # the graph has no `with` to restore it
                # Python's side effects follow the graph, so none has happened yet.
                is_users = isinstance(error, Exception) and not isinstance(error, Fatal)
                is_intact = versions is not None and versions == cutting.versions(values, written)
                if is_whole and is_users and is_intact:
                    self._current.harmless_error = error
                raise

        return graph
