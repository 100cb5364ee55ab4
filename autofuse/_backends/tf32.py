"""Float32 products on tensor cores, with their factors rounded to TF32.

Torch's TF32 flag would affect the products of every thread, so these call cuBLASLt directly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autofuse import _torch
from autofuse._backends.cublas import Matrix, Product
from autofuse._backends.cudnn import CONVOLUTION, convolution_with
from autofuse._backends.protocol import Job, Unavailable
from autofuse._graph import settings
from autofuse._graph.operators import overload
from autofuse._graph.replay import Substitutes

_Sizes = tuple[int, ...]

#: No cuBLAS kernel gains from addresses that are aligned to more bytes than this.
_BEST_ALIGNMENT = 16
_LARGEST_INT = 2**31 - 1

_PRODUCTS = ("aten.mm.default", "aten.bmm.default", "aten.addmm.default", "aten.baddbmm.default")


def in_tf32(job: Job) -> Substitutes:
    if job.device.type != "cuda" or not torch.version.cuda:
        raise Unavailable("TF32 needs an NVIDIA GPU")
    if torch.cuda.get_device_capability(job.device) < (8, 0):
        raise Unavailable("this GPU is older than TF32")
    users, substitutes = settings.current(), dict[str, Callable[..., Any]]()
    if users["matmul_precision"] == "highest":
        for op in _PRODUCTS:
            substitutes[op] = functools.partial(_product, overload(op))
    if users["cudnn"] and not users["cudnn_tf32"]:
        substitutes[CONVOLUTION] = convolution_with(cudnn_tf32=True)
    specs = (node.spec for node in job.graph.tape.nodes if node.op in substitutes)
    if not any(getattr(spec, "dtype", None) == torch.float32 for spec in specs):
        raise Unavailable("it has no float32 product for which TF32 is off")
    return substitutes


def _product(
    exact: Callable[..., torch.Tensor], *operands: torch.Tensor, alpha: float = 1, beta: float = 1
) -> torch.Tensor:
    """`beta * addend + alpha * left @ right`, with or without the addend and a batch axis."""
    *addend, left, right = operands
    index, plan = left.get_device(), None
    if index >= 0 and left.dtype is torch.float32:
        if index != _torch.current_device_getter()():
            with torch.cuda.device(index):
                return _product(exact, *operands, alpha=alpha, beta=beta)
        addresses = left.data_ptr() | right.data_ptr() | _BEST_ALIGNMENT
        layouts = left.shape, left.stride(), right.shape, right.stride()
        plan = _plan(*layouts, addresses & -addresses, index)
    if plan is None:
        return exact(*operands, alpha=alpha, beta=beta) if addend else exact(*operands)
    product, new_result, new_workspace, copies_left, copies_right = plan
    left = left.contiguous() if copies_left else left
    right = right.contiguous() if copies_right else right
    result = new_result().copy_(addend[0]) if addend else new_result()
    workspace = new_workspace() if product.workspace_bytes else result
    stream = _torch.current_stream_getter()(index)
    pointers = right.data_ptr(), left.data_ptr(), result.data_ptr(), workspace.data_ptr()
    product.launch((alpha, beta if addend else 0, *pointers), stream)
    return result


class _PlannedProduct(NamedTuple):
    product: Product
    new_result: Callable[[], torch.Tensor]
    new_workspace: Callable[[], torch.Tensor]
    copies_left: bool
    copies_right: bool


@functools.cache
def _plan(
    left_shape: _Sizes,
    left_stride: _Sizes,
    right_shape: _Sizes,
    right_stride: _Sizes,
    alignment: int,
    device_index: int,
) -> _PlannedProduct | None:
    """cuBLAS is column-major, so it computes `right.T @ left.T`. None if it has no algorithm."""
    shape = (*left_shape[:-1], right_shape[-1])
    stride = torch.empty(shape, device="meta").stride()
    (left, copies_left), (right, copies_right), (result, _) = map(
        _transpose, (left_shape, right_shape, shape), (left_stride, right_stride, stride)
    )
    if not all(0 < size <= _LARGEST_INT for size in (*left_shape, *shape, left.line, right.line)):
        return None
    product = Product(right, left, result, math.prod(shape[:-2]), alignment)
    if not product.is_possible:
        return None
    device = torch.device("cuda", device_index)
    new_result = _torch.allocator(shape, stride, torch.float32, device)
    new_workspace = _torch.allocator([product.workspace_bytes], [1], torch.uint8, device)
    return _PlannedProduct(product, new_result, new_workspace, copies_left, copies_right)


def _transpose(shape: _Sizes, stride: _Sizes) -> tuple[Matrix, bool]:
    """A tensor's transpose as a cuBLAS Matrix, and whether the tensor must be made contiguous."""
    (rows, columns), (*batch, down, across) = shape[-2:], stride
    if across == 1 and down >= columns:
        return Matrix(columns, rows, down, sum(batch)), False
    if down == 1 and across >= rows:
        return Matrix(rows, columns, across, sum(batch), is_transposed=True), False
    return Matrix(columns, rows, columns, rows * columns), True
