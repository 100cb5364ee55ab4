"""Adapts a Graph for compilers that take a pure function of tensors, such as Inductor."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse._backends.protocol import Job, Runner, Unavailable
from autofuse._graph.analysis import rounds_a_float_quotient
from autofuse._graph.graph import CONSTANT, SCALAR, Graph, Node, Ref, TensorSpec, map_refs
from autofuse._graph.memory import restrided
from autofuse._graph.operators import bind, constant_tensor, place
from autofuse._graph.source import Source, tuple_of


def require_same_arithmetic(graph: Graph) -> None:
    """Refuse operators that torch's compilers get wrong at values too rare for a probe to find."""
    if any(map(rounds_a_float_quotient, graph.nodes)):
        raise Unavailable("it computes `//` and `%` of floats differently from eager")


class PureFunction:
    """A Graph without its writes, and with each run-time number passed as a 0-d tensor.

    Compile `nodes` into a function from `parameters` to `results`, and give that to `runner`. A Ref
    in the nodes or results counts the parameters first, and then the nodes.
    """

    def __init__(self, job: Job) -> None:
        graph = job.graph
        self._job = job
        used = {ref for node in graph.nodes if node.op != SCALAR for ref in node.refs()}
        #: For each parameter, the Graph's input that it comes from, and its spec.
        self.parameters: list[tuple[int, TensorSpec]] = [
            (index, spec) for index, spec in enumerate(graph.inputs) if spec and Ref(index) in used
        ]
        number = {Ref(index): Ref(new) for new, (index, _) in enumerate(self.parameters)}
        for ref, node in graph.numbered_nodes():
            if node.op == SCALAR:
                parameter = (node.args[0].index, graph.spec(ref))
                if parameter not in self.parameters:
                    self.parameters.append(parameter)
                number[ref] = Ref(self.parameters.index(parameter))
        self.nodes: list[Node] = []
        for ref, node in graph.numbered_nodes():
            if node.op != SCALAR:
                number[ref] = Ref(len(self.parameters) + len(self.nodes))
                args, kwargs = map_refs((node.args, node.kwargs), number.__getitem__)
                self.nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs))
        #: The Graph's outputs, followed by the value of each write.
        self.results = [number[ref] for ref in graph.results]
        # Clone a result that is a parameter, or the compiled function would return an alias.
        for position, ref in enumerate(self.results):
            if ref.index < len(self.parameters):
                self.results[position] = Ref(len(self.parameters) + len(self.nodes))
                spec = self.parameters[ref.index][1]
                self.nodes.append(Node("aten.clone.default", (ref,), {}, spec))

    def example_arguments(self) -> list[torch.Tensor]:
        """The tensors that the compiled function gets for the job's inputs."""
        source = Source()
        source.lines.append(f"return [{', '.join(self._arguments(source))}]")
        return [tensor.detach() for tensor in self._function(source)(*self._job.inputs)]

    def fx_module(
        self, device: torch.device, rewrite: Callable[[Node], Node] = lambda node: node
    ) -> torch.fx.GraphModule:
        """The function as an FX graph of ATen operators, each passed through `rewrite`."""
        graph, constants = torch.fx.Graph(), {}
        values = [graph.placeholder(f"x{index}") for index in range(len(self.parameters))]
        for node in map(rewrite, self.nodes):
            if node.op == CONSTANT:
                name = f"constant{len(values)}"
                constants[name] = constant_tensor(node, device)
                values.append(graph.get_attr(name))
                continue
            function, args, kwargs = bind(node, device)
            args, kwargs = map_refs((args, kwargs), lambda ref: values[ref.index])
            args = tuple(list(item) if isinstance(item, tuple) else item for item in args)
            values.append(graph.call_function(function, args, kwargs))
        graph.output(tuple(values[ref.index] for ref in self.results))
        return torch.fx.GraphModule(constants, graph)

    def runner(self, compiled: Callable[..., Sequence[torch.Tensor]], boxed: bool) -> Runner:
        """A Runner that calls `compiled`, restores eager's strides and carries out the writes.

        A `boxed` function takes its arguments as one list.
        """
        graph, source = self._job.graph, Source()
        arguments = ", ".join(self._arguments(source))
        results = [source.variable() for _ in graph.results]
        call = f"{source.name(compiled)}({f'[{arguments}]' if boxed else arguments})"
        source.lines.append(f"{tuple_of(results)} = {call}")
        for result, ref in zip(results, graph.outputs, strict=False):
            stride = source.name(graph.spec(ref).stride)
            restride = f"{result} = {source.name(restrided)}({result}, {stride})"
            source.lines.append(f"if {result}.stride() != {stride}: {restride}")
        for result, write in zip(results[len(graph.outputs) :], graph.writes, strict=True):
            source.lines.append(f"x{write.input}[{source.name(write.slices)}] = {result}")
        source.lines.append(f"return {tuple_of(results[: len(graph.outputs)])}")
        return self._function(source)

    def _arguments(self, source: Source) -> list[str]:
        def argument(index: int, spec: TensorSpec) -> str:
            if self._job.graph.inputs[index] is not None:
                return f"x{index}"
            convert = functools.partial(_scalar, spec.dtype, place(spec.device, self._job.device))
            return f"{source.name(convert)}(x{index})"

        return [argument(index, spec) for index, spec in self.parameters]

    def _function(self, source: Source) -> Callable[..., Any]:
        return source.function(", ".join(f"x{i}" for i in range(len(self._job.graph.inputs))))


def _scalar(dtype: torch.dtype, device: torch.device, value: float) -> torch.Tensor:
    try:
        return torch.full((), value, dtype=dtype, device=device)
    except RuntimeError:  # too large for the dtype, where eager's arithmetic gives inf
        return torch.full((), value, dtype=torch.float64, device=device).to(dtype)
