"""Whether a graph that has run once could raise on other values."""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node

from autofuse import _torch
from autofuse._capture.allowed import words

# Besides pointwise operators. What they check is fixed by shapes and dtypes, which are guarded.
_QUIET = words(
    """
    amax amin and_ cat chunk clone contiguous conv1d conv2d conv3d copy cumsum diff double einsum
    empty empty_like expand expand_as fft fft2 fftn flatten flip float getattr getitem iadd ifft
    ifft2 ifftn imul invert irfft irfft2 irfftn isub item itruediv matmul max mean min movedim
    narrow new_empty new_zeros norm ones ones_like or_ pad permute pos reshape rfft rfft2 rfftn roll
    select set_grad_enabled setitem size split squeeze stack sum to transpose truediv unbind
    unsqueeze view where xor zero zeros zeros_like
    """
)
_SAFE_ON_NUMBERS = words("add item mul neg size sub")
_RAISE_ON_INTEGERS = ("div", "mod", "pow", "remainder")


def may_raise(module: GraphModule) -> bool:
    return any(_may_raise(node) for node in module.graph.nodes if node.op.startswith("call_"))


def _may_raise(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    name = name if name in _QUIET else name.strip("_").removeprefix("fft_")
    result = node.meta.get("example_value")
    if isinstance(result, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return name not in _SAFE_ON_NUMBERS
    if node.target in (operator.getitem, operator.setitem) or name in ("narrow", "select"):
        indices: list[Node] = []
        torch.fx.map_arg(node.args[1:2] if name == "setitem" else node.args[1:], indices.append)
        return bool(indices)
    is_integral = isinstance(result, torch.Tensor) and not result.is_floating_point()
    if is_integral and any(word in name for word in _RAISE_ON_INTEGERS):
        return True
    return name not in _QUIET and not _is_pointwise(name)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, {"clip": "clamp", "square": "pow"}.get(name, name), None)
    overloads = packet.overloads() if packet else ()
    return any(_torch.has_tag(getattr(packet, each), "pointwise") for each in overloads)
