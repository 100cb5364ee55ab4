"""Float32 products on tensor cores, with their factors rounded to TF32.

Torch's flags would take precision from every thread's products, so cuBLAS is asked call by call.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_float, c_longlong, c_void_p
from typing import Any, NamedTuple

import torch

from autofuse._backends.cudnn import CONVOLUTION, convolution_with
from autofuse._backends.protocol import Job, Unavailable
from autofuse._graph import settings
from autofuse._graph.operators import overload
from autofuse._graph.replay import Substitutes
from autofuse._stencil.runtime import private

_Sizes = tuple[int, ...]

# From cublas_api.h and library_types.h.
_AS_IT_IS, _TRANSPOSED = 0, 1
_FLOAT32 = 0
_IN_TF32 = 77
_ANY_ALGORITHM = -1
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


@functools.cache
def _gemm() -> Any:
    """From the very library that torch has loaded, since the handle is torch's."""
    library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    return library.cublasGemmStridedBatchedEx


def _product(
    exact: Callable[..., torch.Tensor], *operands: torch.Tensor, alpha: float = 1, beta: float = 1
) -> torch.Tensor:
    """`beta * addend + alpha * left @ right`, with or without the addend and a batch axis."""
    *addend, left, right = operands
    layouts = left.shape, left.stride(), right.shape, right.stride()
    plan = (
        left.is_cuda and left.dtype is torch.float32 and _plan(*layouts, alpha, beta * len(addend))
    )
    if not plan:
        return exact(*operands, alpha=alpha, beta=beta) if addend else exact(*operands)
    if left.get_device() != private.current_device_getter()():
        with torch.cuda.device(left.device):
            return _product(exact, *operands, alpha=alpha, beta=beta)
    left = left.contiguous() if plan.copies_left else left
    right = right.contiguous() if plan.copies_right else right
    result = left.new_empty(plan.shape)
    if addend:
        result.copy_(addend[0])
    status = _gemm()(
        *(c_void_p(torch.cuda.current_blas_handle()), *plan.before_right),
        *(c_void_p(right.data_ptr()), *plan.before_left),
        *(c_void_p(left.data_ptr()), *plan.before_result),
        *(c_void_p(result.data_ptr()), *plan.last),
    )
    if status:
        raise RuntimeError(f"cuBLAS returned the status {status}")
    return result


class _Plan(NamedTuple):
    shape: tuple[int, ...]
    copies_left: bool
    copies_right: bool
    #: The arguments of `cublasGemmStridedBatchedEx` between its pointers.
    before_right: tuple[Any, ...]
    before_left: tuple[Any, ...]
    before_result: tuple[Any, ...]
    last: tuple[Any, ...]


@functools.lru_cache(1024)
def _plan(
    left_shape: _Sizes,
    left_stride: _Sizes,
    right_shape: _Sizes,
    right_stride: _Sizes,
    alpha: float,
    beta: float,
) -> _Plan | None:
    """cuBLAS stores by columns, so it is asked for the transpose: `right.T @ left.T`."""
    (*batch, rows, inner), columns = left_shape, right_shape[-1]
    left, right = _layout(left_shape, left_stride), _layout(right_shape, right_stride)
    if not all(0 < size <= _LARGEST_INT for size in (*left_shape, columns, left.line, right.line)):
        return None
    return _Plan(
        (*batch, rows, columns),
        left.needs_copy,
        right.needs_copy,
        (right.form, left.form, columns, rows, inner, ctypes.pointer(c_float(alpha))),
        (_FLOAT32, right.line, c_longlong(right.matrix)),
        (_FLOAT32, left.line, c_longlong(left.matrix), ctypes.pointer(c_float(beta))),
        (_FLOAT32, columns, c_longlong(rows * columns), *(batch or [1]), _IN_TF32, _ANY_ALGORITHM),
    )


class _Layout(NamedTuple):
    form: int
    #: The steps from one row or column to the next, and from one matrix to the next.
    line: int
    matrix: int
    needs_copy: bool = False


def _layout(shape: _Sizes, stride: _Sizes) -> _Layout:
    (rows, columns), (*batch, down, across) = shape[-2:], stride
    if across == 1 and down >= columns:
        return _Layout(_AS_IT_IS, down, sum(batch))
    if down == 1 and across >= rows:
        return _Layout(_TRANSPOSED, across, sum(batch))
    return _Layout(_AS_IT_IS, columns, rows * columns, needs_copy=True)
