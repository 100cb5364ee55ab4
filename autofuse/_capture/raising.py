"""Whether operators that have run once could raise on other values.

An error that comes late would escape the user's `except`, so whatever is unknown may raise.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autofuse import _torch
from autofuse._capture.allowed import words
from autofuse._graph.analysis import is_inexact

# Besides pointwise operators. What they check is fixed by shapes and dtypes, which are guarded.
_QUIET_FUNCTIONS = words(
    """
    all amax amin and any arange argmax argmin cat chunk clone contiguous conv1d conv2d conv3d copy
    cumsum diff double einsum empty empty_like expand expand_as fft fft2 fftn fill flatten flip
    float full full_like getattr getitem iadd ifft ifft2 ifftn imul invert irfft irfft2 irfftn isub
    item itruediv matmul max mean min movedim narrow new_empty new_full new_ones new_zeros norm ones
    ones_like or pad permute pos prod repeat reshape rfft rfft2 rfftn roll select set_grad_enabled
    setitem size split squeeze stack std sum to transpose tril triu truediv unbind unsqueeze var
    view where xor zero zeros zeros_like
    """
)
# The ATen operators that those come down to.
_QUIET_OPERATORS = words(
    """
    addmm addmv avg_pool2d avg_pool3d baddbmm bmm c2c c2r constant_pad_nd convolution dot
    empty_strided linalg_cross linalg_vector_norm mm mv new_empty_strided r2c reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    scalar_tensor to_copy unsafe_view
    """
)
_SAFE_ON_NUMBERS = words("add item mul neg size sub")
_RAISE_ON_INTEGERS = ("div", "mod", "pow", "remainder")


def checks_values(name: str, result: Any = None) -> bool:
    """For a torch function or an ATen operator. Its result shows whether it divides integers."""
    name = name.strip("_").removeprefix("fft_")
    is_integral = isinstance(result, torch.Tensor) and not is_inexact(result.dtype)
    if is_integral and any(word in name for word in _RAISE_ON_INTEGERS):
        return True
    return not (name in _QUIET_FUNCTIONS or name in _QUIET_OPERATORS or _is_pointwise(name))


def may_raise(module: GraphModule) -> bool:
    """For one of Dynamo's graphs."""
    return any(_may_raise(node) for node in module.graph.nodes if node.op.startswith("call_"))


def _may_raise(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target)).strip("_")
    result = node.meta.get("example_value")
    if isinstance(result, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return name not in _SAFE_ON_NUMBERS
    if node.target in (operator.getitem, operator.setitem) or name in ("narrow", "select"):
        indices: list[Node] = []
        torch.fx.map_arg(node.args[1:2] if name == "setitem" else node.args[1:], indices.append)
        return bool(indices)
    return checks_values(name, result)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, {"clip": "clamp", "square": "pow"}.get(name, name), None)
    overloads = packet.overloads() if packet else ()
    return any(_torch.has_tag(getattr(packet, each), "pointwise") for each in overloads)
