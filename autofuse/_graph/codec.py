"""Graphs and the plain values in them, as strict JSON. Decoding runs no code."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from autofuse._graph.graph import Carry, Graph, Loop, Node, Ref, Tape, TensorSpec, Write

TORCH_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)
_NUMPY_SCALARS: dict[str, Any] = {
    np.dtype(kind).name: kind
    for kind in (np.float64, np.float32, np.int64, np.int32, np.complex128, np.complex64, np.bool_)
}


class NotPlain(TypeError):
    """The value has no serialised form."""


def encode(value: Any) -> Any:
    """The value as JSON. A tuple becomes a list, and a type that JSON lacks `{tag: data}`."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is tuple:
        return [encode(item) for item in value]
    if kind is Ref:
        return {"ref": value.index}
    if kind is complex:
        return {"complex": encode((value.real, value.imag))}
    if kind in TORCH_ENUMERATIONS:
        return {"torch": str(value).removeprefix("torch.")}
    if kind is torch.device:
        return {"device": str(value)}
    if kind in (slice, range):
        return {kind.__name__: encode((value.start, value.stop, value.step))}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is torch.Size:
        return {"size": list(value)}
    if value is Ellipsis:
        return {"ellipsis": None}
    if kind in _NUMPY_SCALARS.values():
        return {"numpy": [value.dtype.name, encode(value.item())]}
    if kind is TensorSpec:
        return {"spec": encode((value.shape, value.stride, value.dtype, value.device))}
    if kind is Node:
        kwargs = tuple(value.kwargs.items())
        return {"node": encode((value.op, value.args, kwargs, value.spec))}
    raise NotPlain(kind.__name__)


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode, data))
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    content = decode(content)
    match tag:
        case "ref":
            return Ref(content)
        case "spec":
            return TensorSpec(*content)
        case "node":
            op, args, kwargs, spec = content
            return Node(op, args, dict(kwargs), spec)
        case "torch" if isinstance(vars(torch).get(content), TORCH_ENUMERATIONS):
            return getattr(torch, content)
        case "float":
            return float(content)
        case "complex":
            return complex(*content)
        case "device":
            return torch.device(content)
        case "slice":
            return slice(*content)
        case "range":
            return range(*content)
        case "bytes":
            return bytes.fromhex(content)
        case "size":
            return torch.Size(content)
        case "ellipsis":
            return Ellipsis
        case "numpy":
            return _NUMPY_SCALARS[content[0]](content[1])
    raise ValueError(f"unknown value {data!r}")


def encode_graph(graph: Graph) -> dict[str, Any]:
    return {
        "inputs": encode(graph.inputs),
        "nodes": encode(graph.nodes),
        "outputs": encode(graph.outputs),
        "writes": [encode((write.input, write.region, write.value)) for write in graph.writes],
        "tape": encode((graph.tape.nodes, graph.tape.outputs)),
        **({"saved_outputs": graph.saved_outputs} if graph.saved_outputs else {}),
        **({"loop": _encode_loop(graph.loop)} if graph.loop else {}),
    }


def decode_graph(data: dict[str, Any]) -> Graph:
    return Graph(
        inputs=decode(data["inputs"]),
        nodes=decode(data["nodes"]),
        outputs=decode(data["outputs"]),
        writes=tuple(Write(*write) for write in decode(data["writes"])),
        tape=Tape(*decode(data["tape"])),
        saved_outputs=data.get("saved_outputs", 0),
        loop=_decode_loop(data["loop"]) if "loop" in data else None,
    )


def _encode_loop(loop: Loop) -> dict[str, Any]:
    fields = vars(loop) | {"carried": tuple(map(tuple, loop.carried))}
    return {name: encode(value) for name, value in fields.items()}


def _decode_loop(data: dict[str, Any]) -> Loop:
    fields = {name: decode(value) for name, value in data.items()}
    return Loop(tuple(Carry(*each) for each in fields.pop("carried")), **fields)
