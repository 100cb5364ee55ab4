"""Turns a host plan into one straight-line Python function. `emit/host.py` describes the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._graph.graph import CONSTANT, Graph, Ref, TensorSpec
from autofuse._graph.operators import is_view
from autofuse._graph.replay import call_expression, replay
from autofuse._graph.source import Source, tuple_of
from autofuse._stencil.runtime import cpu, cuda


def load(
    graph: Graph, device: torch.device, payload: bytes, plan: dict[str, Any]
) -> Callable[..., Sequence[torch.Tensor]]:
    """Returns a callable that takes the Graph's inputs and returns its outputs."""
    tables = {name: _table(graph, device, value) for name, value in plan["tables"].items()}
    if plan.get("runs_natively"):
        from autofuse._stencil.runtime.loop import NativeLoop

        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return NativeLoop(graph, device, payload, plan, tables)
    return _HostFunctionWriter(graph, device, payload).function(plan, tables)


def _table(graph: Graph, device: torch.device, value: int) -> torch.Tensor:
    (tensor,) = replay([graph.nodes[value - len(graph.inputs)]], 0, [Ref(0)], device)()
    tensor = tensor.to(device).contiguous()
    if device.type == "cuda":
        tensor.cpu()  # Wait until it is computed, since kernels may read it on any stream.
    return tensor


def _with_layout(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """An ATen call's result, copied if necessary to the layout that the kernels expect."""
    if tensor.shape != spec.shape or tensor.dtype != spec.dtype:
        raise RuntimeError(f"an operator returned {TensorSpec.of(tensor)}, not {spec}")
    if tensor.stride() == spec.stride and not tensor.is_neg():
        return tensor
    return _copy(tensor, spec)


def _copy(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return tensor.new_empty_strided(spec.shape, spec.stride).copy_(tensor)


class _HostFunctionWriter:
    """Generates the function. Each action of a plan is a method's name and its arguments."""

    def __init__(self, graph: Graph, device: torch.device, payload: bytes) -> None:
        self._graph, self._device, self._source = graph, device, Source()
        self._parameters = ", ".join(f"x{value}" for value in range(len(graph.inputs)))
        self._outputs = set(graph.outputs)
        self._launcher = (
            cuda.CudaLauncher(payload, device, self._source, self._parameters)
            if device.type == "cuda"
            else cpu.CpuLauncher(payload, self._source)
        )

    def function(
        self, plan: dict[str, Any], tables: dict[str, torch.Tensor]
    ) -> Callable[..., Sequence[torch.Tensor]]:
        source = self._source
        source.lines += [f"{name} = {source.name(table)}" for name, table in tables.items()]
        for action, *arguments in plan["actions"]:
            getattr(self, action)(*arguments)
        if written := self._graph.written_inputs:
            bump = source.name(_torch.version_bumper())
            source.lines.append(f"{bump}({tuple_of(f'x{value}' for value in written)})")
        source.lines.append(f"return {tuple_of(plan['outputs'])}")
        return source.function(self._parameters)

    def allocate(self, name: str, shape: list[int], stride: list[int], dtype: str) -> None:
        source = self._source
        allocate = source.name(_torch.current_allocator(self._device))
        arguments = f"{tuple(shape)}, {tuple(stride)}, {source.name(getattr(torch, dtype))}"
        source.lines.append(f"{name} = {allocate}({arguments})")

    def launch(
        self, function: int, settings: dict[str, Any], buffers: list[str], scalars: list[int]
    ) -> None:
        inputs = self._graph.inputs
        floats = [value < len(inputs) and inputs[value] is None for value in scalars]
        numbers = [
            f"x{v}" if is_float else f"x{v}.item()"
            for v, is_float in zip(scalars, floats, strict=True)
        ]
        pointers = [f"{name}.data_ptr()" for name in buffers]
        self._launcher.launch(f"kernel{function}", settings, pointers, numbers)

    def call(self, value: int, operands: dict[str, str], stride: list[int] | None) -> None:
        """`stride` is the layout in which kernels read the result, if they do."""
        source, node = self._source, self._graph.nodes[value - len(self._graph.inputs)]
        text = call_expression(source, node, self._device, lambda ref: operands[str(ref.index)])
        spec = node.spec
        if isinstance(spec, TensorSpec) and Ref(value) in self._outputs:
            is_shared = node.op == CONSTANT or is_view(node.op)
            convert = source.name(_copy if is_shared else _with_layout)
            text = f"{convert}({text}, {source.name(spec)})"
        elif isinstance(spec, TensorSpec) and stride is not None:
            expected = TensorSpec(spec.shape, tuple(stride), spec.dtype, spec.device)
            text = f"{source.name(_with_layout)}({text}, {source.name(expected)})"
        source.lines.append(f"x{value} = {text}")

    def free(self, names: list[str]) -> None:
        self._source.lines.append(f"del {', '.join(names)}")

    def write(self, number: int, value: str) -> None:
        write = self._graph.writes[number]
        region = self._source.name(write.slices)
        self._source.lines.append(f"x{write.input}.detach()[{region}].copy_({value})")
