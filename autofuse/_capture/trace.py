"""A stretch of a call as data: its guards, its Graph and its effects."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autofuse import _torch
from autofuse._capture import bytecode, library, program
from autofuse._capture.interpreter import Frame
from autofuse._capture.location import Location, locate
from autofuse._capture.program import Step
from autofuse._graph import codec, effects
from autofuse._graph.graph import Graph, Ref, TensorSpec
from autofuse._graph.memory import device_of
from autofuse._graph.operators import place
from autofuse._threads import is_only_thread

#: A call stack, outermost call first. Each entry has the step that gives a code object or a
#: suspended Frame, and a position in its instructions.
Stack = tuple[tuple[Ref, int], ...]


class TensorGuard(NamedTuple):
    ref: Ref
    label: str
    spec: TensorSpec
    requires_grad: bool
    is_inference: bool
    sharding: str = ""

    @staticmethod
    def of(ref: Ref, label: str, tensor: torch.Tensor) -> TensorGuard:
        flags = _torch.needs_gradient(tensor), tensor.is_inference()
        return TensorGuard(ref, label, TensorSpec.of(tensor), *flags, _torch.sharding_of(tensor))


class Pause(NamedTuple):
    """Why a trace ends before the call does."""

    reason: str
    #: Whether Python must run the next instruction, before another trace can begin.
    runs_instruction: bool = True
    shape_varies: bool = False
    is_error: bool = False


@dataclass(frozen=True, eq=False)
class Trace:
    steps: tuple[Step, ...]
    tensors: tuple[TensorGuard, ...]
    #: By label: the values that it takes as constants, those that it does not, and pinned symbols.
    constants: dict[str, str]
    symbols: tuple[tuple[str, Ref], ...]
    pinned: dict[str, str]
    #: The GPU, if any, and whether that is the current one.
    gpu: tuple[int, bool] | None
    #: The call stack at the first operator, and at the end of the trace.
    places: tuple[Stack, Stack]
    pause: Pause | None = None
    #: If set, only the guards count, and a call that passes them runs eagerly for this reason.
    refusal: str | None = None
    #: The Graph as JSON, which a warm start need not decode. Empty if no tensor is computed.
    graph_text: str = ""
    #: The Graph's inputs: tensors, then scalars. After them come random tensors: for each, the
    #: method that fills it and its spec.
    inputs: tuple[Ref, ...] = ()
    draws: tuple[tuple[str, TensorSpec], ...] = ()
    #: The positions of the inputs that it writes to.
    written: tuple[int, ...] = ()
    operators: int = 0
    #: The operand that holds the call's result, or after a pause its frames.
    result: Any = None
    #: The user's containers and objects that it changes.
    changed: tuple[Ref, ...] = ()
    #: Whether it is of one iteration of a loop. If it branches on data, it holds only where the
    #: Graph's last output is true, and as a refusal it says nothing of other iterations.
    is_iteration: bool = False
    has_condition: bool = False

    @property
    def is_error(self) -> bool:
        return bool(self.pause and self.pause.is_error)

    @property
    def has_dtensors(self) -> bool:
        return any(guard.sharding for guard in self.tensors)

    @property
    def is_by_chance(self) -> bool:
        """Whether it is a refusal whose cause no guard shows."""
        return bool(self.refusal) and self.has_condition and not self.graph_text

    @property
    def changing(self) -> set[str]:
        return {label for label, _ in self.symbols}

    @functools.cached_property
    def graph(self) -> Graph:
        return codec.decode_graph(json.loads(self.graph_text))

    @functools.cached_property
    def graph_digest(self) -> str:
        return hashlib.sha256(self.graph_text.encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        tuples: dict[str, Any] = {
            name: tuple(map(tuple, fields[name])) for name in ("steps", "tensors")
        }
        tuples["pause"] = self.pause and tuple(self.pause)
        return {
            name: value if type(value) is dict else codec.encode(value)
            for name, value in (fields | tuples).items()
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Trace:
        fields = {
            name: value if name in ("constants", "pinned") else codec.decode(value)
            for name, value in data.items()
        }
        fields["steps"] = tuple(Step(*each) for each in fields["steps"])
        fields["tensors"] = tuple(TensorGuard(*each) for each in fields["tensors"])
        fields["pause"] = fields["pause"] and Pause(*fields["pause"])
        return Trace(**fields)

    def link(self, roots: Sequence[Any]) -> list[Any] | None:
        """The value of each step in this call, or None if the trace does not hold for it."""
        if (values := program.link(self.steps, roots)) is None:
            return None
        tensors = [values[each.ref.index] for each in self.tensors]
        holds = (
            not any(map(library.unsupported, tensors))
            and len(set(map(id, tensors))) == len(tensors)
            and len({tensor.device for tensor in tensors if tensor.is_cuda}) < 2
            and gpu_of(tensors) == self.gpu
            and all(
                TensorGuard.of(guard.ref, guard.label, tensor) == guard
                for guard, tensor in zip(self.tensors, tensors, strict=True)
            )
        )
        return values if holds else None

    def has_tensors_like(self, other: Trace) -> bool:
        ours = {guard.label: guard[2:] for guard in self.tensors}
        return all(ours.get(guard.label, guard[2:]) == guard[2:] for guard in other.tensors)

    def device(self) -> torch.device:
        return torch.device("cpu") if self.gpu is None else torch.device("cuda", self.gpu[0])

    def graph_inputs(self, values: Sequence[Any]) -> list[Any]:
        """For tuning: without gradients, and with draws from a generator of their own."""
        given = (values[ref.index] for ref in self.inputs)
        detached = (_torch.first_sample(x).detach() if torch.is_tensor(x) else x for x in given)
        return [*detached, *self.private_draws()]

    def private_draws(self) -> list[torch.Tensor]:
        device = self.device()
        generators = {s.device: torch.Generator(place(s.device, device)) for _, s in self.draws}
        return [draw(method, spec, device, generators[spec.device]) for method, spec in self.draws]

    def location(self, values: Sequence[Any], which: int) -> Location | None:
        """The source line of the first operator (`which` is 0) or of the trace's end (-1).

        It is looked up in the running code, since lines may have moved after the trace was stored.
        """
        found = ((values[ref.index], position) for ref, position in self.places[which])
        return locate(
            [(x.code if type(x) is Frame else bytecode.decode(x)).location(at) for x, at in found]
        )


def gpu_of(tensors: Sequence[torch.Tensor]) -> tuple[int, bool] | None:
    device = device_of(tensors)
    return (
        None
        if device.type == "cpu"
        else (device.index, device.index == torch.cuda.current_device())
    )


def rewind(
    draws: Sequence[tuple[str, TensorSpec]], device: torch.device, states: Sequence[torch.Tensor]
) -> None:
    """Takes back the draws since the generators had these states, unless another thread drew too.

    That thread would get its numbers again, and the order of the stream is left to chance anyway.
    """
    for generator, state in zip(effects.generators_on(device), states, strict=True):
        twin, now = torch.Generator(generator.device).set_state(state), generator.get_state()
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            for method, spec in () if is_only_thread() else draws:
                if spec.device == generator.device.type:
                    draw(method, spec, device, twin)
        if is_only_thread() or twin.get_state().equal(now):
            generator.set_state(state)


def draw(
    method: str, spec: TensorSpec, device: torch.device, generator: torch.Generator | None = None
) -> torch.Tensor:
    where = place(spec.device, device)
    empty = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=where)
    return (empty.normal_ if method == "normal_" else empty.uniform_)(generator=generator)
