"""A TF32 matrix product through cuBLASLt, planned once so that a call only launches it."""

from __future__ import annotations

import ctypes
import functools
from collections import Counter
from collections.abc import Callable
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from autofuse import _driver

# From cublasLt.h, cublas_api.h and library_types.h.
_FLOAT32, _IN_TF32 = 0, 77
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _ALIGNMENT_A, _ALIGNMENT_B = 1, 5, 6
#: The size that NVIDIA recommends for Hopper and later GPUs.
_WORKSPACE_BYTES = 32 << 20
#: With fewer multiplications, cuBLAS takes longer to launch a product than the GPU to compute it.
_LAUNCH_BOUND = 1 << 32
#: Such a product is captured as a CUDA graph once it has run this often with the same addresses.
_REPEATS_BEFORE_CAPTURE = 4
_MOST_CAPTURES = 64
_MOST_COUNTED = 1024


#: Alpha and beta, and the addresses of `a`, `b`, `c` and the workspace.
Arguments = tuple[float, float, int, int, int, int]


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("rest", c_int32 * 6),
    )


class Matrix(NamedTuple):
    """The layout of a column-major matrix."""

    rows: int
    columns: int
    #: The strides from one column to the next, and from one matrix of a batch to the next.
    line: int
    matrix: int
    is_transposed: bool = False


@functools.cache
def _library() -> ctypes.CDLL:
    """This name resolves to the copy that torch has already loaded."""
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS returned the status {status}")


def _created(name: str, *arguments: Any) -> c_void_p:
    """A new cuBLASLt object. It is never destroyed, since each raced shape needs only a few."""
    handle = c_void_p()
    _check(getattr(_library(), f"cublasLt{name}Create")(byref(handle), *arguments))
    return handle


def _set(name: str, handle: c_void_p, attribute: int, value: Any) -> None:
    setter = getattr(_library(), f"cublasLt{name}SetAttribute")
    _check(setter(handle, attribute, byref(value), c_size_t(ctypes.sizeof(value))))


@functools.cache
def _handle(device_index: int) -> c_void_p:
    return _created("")


def _layout(matrix: Matrix, batch: int) -> c_void_p:
    sizes = c_uint64(matrix.rows), c_uint64(matrix.columns), c_int64(matrix.line)
    layout = _created("MatrixLayout", _FLOAT32, *sizes)
    _set("MatrixLayout", layout, _BATCH_COUNT, c_int32(batch))
    _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(matrix.matrix))
    return layout


class Product:
    """`c = alpha * a @ b + beta * c` on the current device, which it is planned for."""

    def __init__(self, a: Matrix, b: Matrix, c: Matrix, batch: int, alignment: int) -> None:
        """The addresses of `a` and `b` must be multiples of `alignment` bytes."""
        self._handle = _handle(torch.cuda.current_device())
        self._operation = _created("MatmulDesc", _IN_TF32, _FLOAT32)
        _set("MatmulDesc", self._operation, _TRANSPOSE_A, c_int32(a.is_transposed))
        _set("MatmulDesc", self._operation, _TRANSPOSE_B, c_int32(b.is_transposed))
        self._a, self._b, self._c = (_layout(matrix, batch) for matrix in (a, b, c))
        preference = _created("MatmulPreference")
        _set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        for attribute in (_ALIGNMENT_A, _ALIGNMENT_B):
            _set("MatmulPreference", preference, attribute, c_uint32(alignment))
        choice, found = _HeuristicResult(), c_int32()
        status = _library().cublasLtMatmulAlgoGetHeuristic(
            *(self._handle, self._operation, self._a, self._b, self._c, self._c),
            *(preference, 1, byref(choice), byref(found)),
        )
        self.is_possible = not status and found.value > 0
        self.workspace_bytes: int = choice.workspace_bytes
        self._algorithm = ctypes.pointer(choice)
        self._workspace_size = c_size_t(choice.workspace_bytes)
        is_small = a.rows * a.columns * c.columns * batch < _LAUNCH_BOUND
        self._captures_left = _MOST_CAPTURES if is_small else 0
        self._seen: Counter[Arguments] = Counter()
        self._replays: dict[Arguments, Callable[[c_void_p], int] | None] = {}

    def launch(self, arguments: Arguments, stream: int) -> None:
        replay = self._replays.get(arguments)
        # A replay cannot be part of the user's capture, and fails on a thread with no CUDA context.
        if replay and not torch.cuda.is_current_stream_capturing() and not replay(c_void_p(stream)):
            return
        self._launch(arguments, stream)
        if self._captures_left > 0 and not torch.cuda.is_current_stream_capturing():
            if len(self._seen) == _MOST_COUNTED:
                self._seen.clear()
            self._seen[arguments] += 1
            if self._seen[arguments] == _REPEATS_BEFORE_CAPTURE:
                self._captures_left -= 1
                self._replays[arguments] = _driver.captured(lambda s: self._launch(arguments, s))

    def _launch(self, arguments: Arguments, stream: int) -> None:
        alpha, beta, a, b, c, workspace = arguments
        result = c_void_p(c)
        status = _library().cublasLtMatmul(
            self._handle,
            self._operation,
            byref(c_float(alpha)),
            c_void_p(a),
            self._a,
            c_void_p(b),
            self._b,
            byref(c_float(beta)),
            result,
            self._c,
            result,
            self._c,
            self._algorithm,
            c_void_p(workspace),
            self._workspace_size,
            c_void_p(stream),
        )
        _check(status)
