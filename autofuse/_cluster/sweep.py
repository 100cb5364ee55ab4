"""Tasks that tune a function at each point of a sweep, by calling it as a real run would."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from autofuse._cache import store
from autofuse._cluster import parsing
from autofuse._cluster.named import Named
from autofuse._cluster.task import Task, variables
from autofuse._dispatch.decorator import autofuse
from autofuse._dispatch.graphs.compiler import races_at_once
from autofuse._errors import BadRequest, summarise
from autofuse._graph import settings
from autofuse._options import Options
from autofuse._report import Report

MAX_POINTS = 10_000
#: The most times that a task starts over, with a new budget, for the graphs that are still untuned.
_MAX_CALLS = 16
#: A stateful or split function is called this often, since some graphs appear only in later calls.
_STEPS = 5

Function = Callable[..., Any] | Named


@dataclass(frozen=True)
class SweepTask(Task):
    function: Function
    inputs: Function
    point: dict[str, Any]
    #: The default device while `inputs` runs, if that has no `device` keyword.
    default_device: torch.device | None
    #: Whether gradients are enabled, and inference mode.
    autograd: tuple[bool, bool]
    #: The candidates to race, in place of those that the decorator names.
    candidates: tuple[str, ...] | None = None

    def tune(self) -> Report:
        first = latest = self._call()
        # A call that is split into several graphs may spend its budget before the last one.
        for _ in range(_MAX_CALLS - 1):
            if not (latest.source == "tuned" and latest._has_state):
                break
            latest = self._call()
        return first

    def _call(self) -> Report:
        function = loaded(self.function)
        options = dataclasses.replace(_options_of(function), budget=self.budget)
        if self.candidates:
            options = dataclasses.replace(options, candidates=self.candidates)
        fused = autofuse(function, **dataclasses.asdict(options))
        store.warnings.forget()
        with self.in_mode("tune"), warnings.catch_warnings(), contextlib.ExitStack() as restore:
            restore.callback(races_at_once.reset, races_at_once.set(True))
            # A real run can go on without a cache entry, but this task has then failed.
            warnings.filterwarnings("error", "autofuse: (cannot write|.* runs eagerly)")
            arguments = self.arguments()
            report = _step(fused, *arguments)
            for _ in range(_STEPS - 1 if report._has_state or report.source == "fallback" else 0):
                try:
                    later = _step(fused, *arguments)
                except Warning:
                    raise
                except Exception:  # the inputs need only be good for one step
                    break
                report = report if later.source == "fallback" else later
        return report

    @contextlib.contextmanager
    def in_mode(self, mode: str) -> Iterator[None]:
        with (
            torch.inference_mode(self.autograd[1]),
            torch.set_grad_enabled(self.autograd[0]),
            variables(AUTOFUSE_MODE=mode),
        ):
            yield

    def arguments(self) -> tuple[Iterable[Any], Mapping[str, Any]]:
        default_device = self.default_device
        if default_device and not hasattr(default_device, "__enter__"):
            if default_device.type != "cpu":
                raise BadRequest("this torch has no default device: give the inputs a `device`")
            default_device = None
        try:
            with default_device or contextlib.nullcontext():
                made = loaded(self.inputs)(**self.point)
        except Exception as error:
            raise BadRequest(f"making its inputs raised {summarise(error)}") from None
        if isinstance(made, dict):
            return (), made
        return (made if type(made) in (tuple, list) else (made,)), {}


def _step(fused: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Report:
    """Call the function, and run its backward pass if it has one, so that both are tuned."""
    results, _ = tree_flatten(fused(*args, **kwargs))
    if ends := [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]:
        torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])
    # A module may have a `report` of its own.
    owner: Any = fused.forward if isinstance(fused, torch.nn.Module) else fused
    return owner.report()


def sweep_tasks(
    function: Function,
    inputs: Function,
    sweep: Mapping[str, Any],
    device: Any,
    threads: int | None,
    budget: float | None,
) -> list[Task]:
    target, signature = loaded(function), inspect.signature(loaded(inputs))
    if device is not None and "device" in sweep:
        raise BadRequest("give the device either on its own or in the sweep, not both")
    given = {**sweep, **({} if device is None else {"device": device})}
    axes = {name: _axis(name, values, signature) for name, values in given.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise BadRequest(f"the sweep has {count:,} points, and the limit is {MAX_POINTS:,}")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    takes_device = takes_any or "device" in signature.parameters
    name = getattr(target, "__name__", type(target).__name__)
    tasks: list[Task] = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        shown = (f"{key}={str(value).removeprefix('torch.')}" for key, value in point.items())
        label = " ".join([name, *shown])
        where = point.get("device") or _default_device(signature)
        default_device = None if takes_device else point.pop("device", None)
        try:
            signature.bind(**point)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no keywords"
            raise BadRequest(f"the maker of inputs takes {takes}: {error}") from None
        tasks.append(
            SweepTask(
                label=label,
                threads=None if where.type == "cuda" else threads or torch.get_num_threads(),
                budget=budget or _options_of(target).budget,
                settings=settings.current(),
                function=function,
                inputs=inputs,
                point=point,
                default_device=default_device,
                autograd=(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            )
        )
    return tasks


def _axis(name: str, given: Any, signature: inspect.Signature) -> list[Any]:
    """The distinct values of one swept keyword, converted to the type that `inputs` expects."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    values = list(given.tolist() if hasattr(given, "tolist") else given) if is_many else [given]
    if not values:
        raise BadRequest(f"the sweep has no values for {name}")
    parameter = signature.parameters.get(name)
    hints = (parameter.annotation, type(parameter.default)) if parameter else ()
    if name.endswith("dtype") or torch.dtype in hints:
        values = [parsing.dtype(value) for value in values]
    elif name == "device":
        values = [parsing.device(value) for value in values]
    elif float in hints or "float" in hints:  # to the cache, 1 and 1.0 are different calls
        values = [float(value) if type(value) is int else value for value in values]
    elif int in hints or "int" in hints:
        values = [int(v) if type(v) is float and v.is_integer() else v for v in values]
    return list({repr(value): value for value in values}.values())


def _default_device(signature: inspect.Signature) -> torch.device:
    default = getattr(signature.parameters.get("device"), "default", None)
    return torch.device("cuda" if str(default).startswith("cuda") else "cpu")


def loaded(function: Function) -> Callable[..., Any]:
    if isinstance(function, Named):
        return function.load()
    if not callable(function):
        raise BadRequest(f"expected a function, not a {type(function).__name__}")
    return function


def _options_of(function: Callable[..., Any]) -> Options:
    decorated = function.forward if isinstance(function, torch.nn.Module) else function
    return getattr(decorated, "_autofuse_options", Options())
