"""From a call's tensors and numbers to a Graph's inputs, and from its outputs to the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse._capture.scalars import ScalarProgram
from autofuse._graph import codec
from autofuse._graph.graph import Node, TensorSpec
from autofuse._graph.operators import place
from autofuse._graph.replay import call_expression
from autofuse._graph.source import Source, tuple_of


@dataclass(frozen=True)
class Binding:
    scalars: ScalarProgram
    #: Random tensors to draw before the Graph runs: the method that fills each, and its spec.
    draws: tuple[tuple[str, TensorSpec], ...]
    #: Each returned tensor: "input" or "output", its position there, and the views taken of it.
    tensors: tuple[tuple[str, int, tuple[Node, ...]], ...]
    #: The returned structure, as nested (tag, ...) tuples that `emit_result` reads.
    result: tuple[Any, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "scalars": self.scalars.to_json(),
            "draws": codec.encode(self.draws),
            "tensors": codec.encode(self.tensors),
            "result": codec.encode(self.result),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Binding:
        rest = (codec.decode(data[name]) for name in ("draws", "tensors", "result"))
        return Binding(ScalarProgram.from_json(data["scalars"]), *rest)

    def emit_inputs(
        self, source: Source, device: torch.device, tensors: Sequence[str], values: Sequence[str]
    ) -> list[str]:
        """Expressions for the Graph's inputs. `values` are those of the scalar program."""
        draws = [f"{source.name(_drawer(method, spec, device))}()" for method, spec in self.draws]
        return [*tensors, *(values[index] for index in self.scalars.inputs), *draws]

    def graph_inputs(
        self, device: torch.device, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
    ) -> list[Any]:
        """Inputs for tuning. The draws come from a generator of their own."""
        values = self.scalars.evaluate(numbers)
        assert values is not None, "the binding does not hold for this call"
        draws = [
            _drawer(method, spec, device)(generator=torch.Generator(place(spec.device, device)))
            for method, spec in self.draws
        ]
        return [*tensors, *(values[index] for index in self.scalars.inputs), *draws]

    def emit_result(
        self,
        source: Source,
        device: torch.device,
        sources: dict[str, list[str]],
    ) -> str:
        """The result's expression. `sources` names each "input", "output", "value" and "object"."""
        tensors = []
        for origin, position, views in self.tensors:
            variable = sources[origin][position]
            for view in views:
                parent = {view.args[0]: variable}.__getitem__
                variable = source.assign(call_expression(source, view, device, parent))
            tensors.append(variable)

        def render(template: tuple[Any, ...]) -> str:
            match template:
                case ("tensor", position):
                    return tensors[position]
                case ("value" | "object" as origin, position):
                    return sources[origin][position]
                case ("constant", value):
                    return source.name(value)
                case ("tuple", items):
                    return tuple_of(map(render, items))
                case ("list", items):
                    return f"[{', '.join(map(render, items))}]"
                case ("dict", keys, items):
                    pairs = zip(keys, items, strict=True)
                    return "{" + ", ".join(f"{render(k)}: {render(v)}" for k, v in pairs) + "}"
                case ("namedtuple", position, items):
                    return f"{sources['object'][position]}({', '.join(map(render, items))})"
                case ("torch", name, items):
                    kind = torch.Size if name == "Size" else getattr(torch.return_types, name)
                    return f"{source.name(kind)}({tuple_of(map(render, items))})"
            raise ValueError(f"unknown result template {template!r}")

        return render(self.result)


def _drawer(method: str, spec: TensorSpec, device: torch.device) -> Callable[..., torch.Tensor]:
    fill = {"normal_": torch.Tensor.normal_, "uniform_": torch.Tensor.uniform_}[method]
    where = place(spec.device, device)

    def draw(**generator: torch.Generator) -> torch.Tensor:
        empty = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=where)
        return fill(empty, **generator)  # type: ignore[arg-type]

    return draw
