"""Float32 products on tensor cores, with their factors rounded to TF32.

Torch's flags would take precision from every thread's products, so cuBLAS is asked call by call.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_float, c_int, c_longlong, c_void_p
from typing import Any

import torch

from autofuse._backends.cudnn import CONVOLUTION, convolution_with
from autofuse._backends.protocol import Job, Unavailable
from autofuse._graph import settings
from autofuse._graph.operators import overload
from autofuse._graph.replay import Substitutes

# From cublas_api.h and library_types.h.
_AS_IT_IS, _TRANSPOSED = 0, 1
_FLOAT32 = 0
_COMPUTE_IN_TF32 = 77
_ANY_ALGORITHM = -1
_LARGEST_INT = 2**31 - 1
_PRODUCTS = ("aten.mm.default", "aten.bmm.default")
_PRODUCTS_WITH_A_SUM = ("aten.addmm.default", "aten.baddbmm.default")


def in_tf32(job: Job) -> Substitutes:
    if job.device.type != "cuda" or not torch.version.cuda:
        raise Unavailable("TF32 needs an NVIDIA GPU")
    if torch.cuda.get_device_capability(job.device) < (8, 0):
        raise Unavailable("this GPU is older than TF32")
    users, substitutes = settings.current(), dict[str, Callable[..., Any]]()
    if users["matmul_precision"] == "highest":
        for op in (*_PRODUCTS, *_PRODUCTS_WITH_A_SUM):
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
    function, number = library.cublasGemmStridedBatchedEx, ctypes.POINTER(c_float)
    matrix = (c_void_p, c_int, c_int, c_longlong)
    function.argtypes = (
        c_void_p,
        *[c_int] * 5,
        number,
        *matrix,
        *matrix,
        number,
        *matrix,
        *[c_int] * 3,
    )
    return function


def _product(
    exact: Callable[..., torch.Tensor], *operands: torch.Tensor, **factors: float
) -> torch.Tensor:
    """`beta * addend + alpha * left @ right`, with or without the addend and a batch axis."""
    *addend, left, right = operands
    if left.dtype != torch.float32 or not left.is_cuda or not (left.numel() and right.numel()):
        return exact(*operands, **factors)
    if left.get_device() != torch.cuda.current_device():
        with torch.cuda.device(left.device):
            return _product(exact, *operands, **factors)
    (*batch, rows, inner), columns = left.shape, right.shape[-1]
    left, left_form, left_step = _for_cublas(left)
    right, right_form, right_step = _for_cublas(right)
    if max(*batch, rows, inner, columns, left_step, right_step) > _LARGEST_INT:
        return exact(*operands, **factors)
    result = left.new_empty((*batch, rows, columns))
    if addend:
        result.copy_(addend[0])
    # cuBLAS stores by columns, so it is asked for the transpose: right.T @ left.T.
    status = _gemm()(
        *(torch.cuda.current_blas_handle(), right_form, left_form, columns, rows, inner),
        c_float(factors.get("alpha", 1)),
        *(right.data_ptr(), _FLOAT32, right_step, right.stride(0) if batch else 0),
        *(left.data_ptr(), _FLOAT32, left_step, left.stride(0) if batch else 0),
        c_float(factors.get("beta", 1) if addend else 0),
        *(result.data_ptr(), _FLOAT32, columns, rows * columns),
        *(batch[0] if batch else 1, _COMPUTE_IN_TF32, _ANY_ALGORITHM),
    )
    if status:
        raise RuntimeError(f"cuBLAS returned the status {status}")
    return result


def _for_cublas(matrix: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    """The matrix or a copy, whether it is stored transposed, and the step between its lines."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    if across == 1 and down >= columns:
        return matrix, _AS_IT_IS, down
    if down == 1 and across >= rows:
        return matrix, _TRANSPOSED, across
    return matrix.contiguous(), _AS_IT_IS, columns
