"""The result of tracing, as plain data that can be cached: guards, a Graph and effects."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autofuse import _torch
from autofuse._capture import bytecode, library
from autofuse._capture.interpreter import Frame
from autofuse._capture.location import Location, locate
from autofuse._capture.refusal import LOOP
from autofuse._capture.steps import Step, link
from autofuse._graph import codec
from autofuse._graph.effects import draw
from autofuse._graph.graph import Graph, Ref, TensorSpec
from autofuse._graph.memory import device_of
from autofuse._graph.operators import place

#: A call stack, outermost call first. Each entry has the step that gives a code object or a
#: suspended Frame, and a position in its instructions.
Stack = tuple[tuple[Ref, int], ...]


class TensorGuard(NamedTuple):
    """The properties that an input tensor must have."""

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


class SplitPoint(NamedTuple):
    """Why a trace ends before the call does. The flags are those of Split."""

    reason: str
    runs_instruction: bool = True
    shape_varies: bool = False
    is_error: bool = False


@dataclass(frozen=True, eq=False)
class Trace:
    """A whole call, or the part of one between two splits, or one iteration of a loop."""

    steps: tuple[Step, ...]
    tensors: tuple[TensorGuard, ...]
    #: By label: the external values that are taken as constants, as text.
    constants: dict[str, str]
    #: The label and the step of each external value that may change.
    symbols: tuple[tuple[str, Ref], ...]
    #: By label: the symbols that some operation needed to be constant, as text.
    pinned: dict[str, str]
    #: The index of the GPU, if any, and whether that is the current device.
    gpu: tuple[int, bool] | None
    #: The call stack at the first operator, and at the end of the trace.
    places: tuple[Stack, Stack]
    split_point: SplitPoint | None = None
    #: If set, a call that passes the guards runs eagerly, for this reason.
    refusal: str | None = None
    #: The Graph as JSON, which a warm start need not decode. Empty if no tensor is computed.
    graph_text: str = ""
    #: The steps that give the Graph's inputs: tensors, then scalars.
    inputs: tuple[Ref, ...] = ()
    #: The Graph's remaining inputs, which are random: the method that fills each, and its spec.
    draws: tuple[tuple[str, TensorSpec], ...] = ()
    #: The positions of the inputs that the Graph writes to.
    written: tuple[int, ...] = ()
    operators: int = 0
    #: The step or constant that gives the call's result, or after a split its suspended frames.
    result: Any = None
    #: The user's containers and objects that the effects change.
    changed: tuple[Ref, ...] = ()
    #: Whether this is the trace of one iteration of a loop.
    is_iteration: bool = False
    #: Whether that iteration branches on data. The Graph's last output then says whether the
    #: branches went as they were traced.
    has_condition: bool = False

    @property
    def is_error(self) -> bool:
        return bool(self.split_point and self.split_point.is_error)

    @property
    def ends_at_loop(self) -> bool:
        """Such a trace holds for any trip count, and so also for calls that another unrolls."""
        return bool(self.split_point and self.split_point.reason.startswith(LOOP))

    @property
    def has_dtensors(self) -> bool:
        return any(guard.sharding for guard in self.tensors)

    @property
    def is_data_dependent_refusal(self) -> bool:
        """Whether it is a refusal after a branch on data. No guard detects that case again."""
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
        # Stored traces have the split point under the key "pause".
        tuples["pause"] = (split_point := fields.pop("split_point")) and tuple(split_point)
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
        fields["split_point"] = (stored := fields.pop("pause")) and SplitPoint(*stored)
        return Trace(**fields)

    def link(self, roots: Sequence[Any]) -> list[Any] | None:
        """The value of each step in this call, or None if a guard fails."""
        if (values := link(self.steps, roots)) is None:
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
        """Whether the tensors that both traces read have the same shapes, dtypes and flags."""
        ours = {guard.label: guard[2:] for guard in self.tensors}
        return all(ours.get(guard.label, guard[2:]) == guard[2:] for guard in other.tensors)

    def device(self) -> torch.device:
        return torch.device("cpu") if self.gpu is None else torch.device("cuda", self.gpu[0])

    def graph_inputs(self, values: Sequence[Any]) -> list[Any]:
        """The Graph's inputs for tuning: detached, and drawn without the default generator."""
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
