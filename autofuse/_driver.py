"""Calls the CUDA driver's C API through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import torch

from autofuse._threads import is_only_thread

_NON_BLOCKING = 1
_THIS_THREAD_ONLY = 1


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"CUDA driver error {status}: {(message.value or b'').decode()}")


@functools.cache
def context(index: int) -> ctypes.c_void_p:
    """The device's primary context, which is the one that torch uses."""
    torch.cuda.init()
    device, primary = ctypes.c_int(), ctypes.c_void_p()
    check(library().cuInit(0))
    check(library().cuDeviceGet(ctypes.byref(device), index))
    check(library().cuDevicePrimaryCtxRetain(ctypes.byref(primary), device))
    return primary


def in_context(index: int, function: Callable[..., int], *args: object) -> None:
    """Call a function of the driver with the context of this GPU current."""
    check(library().cuCtxPushCurrent_v2(context(index)))
    try:
        check(function(*args))
    finally:
        check(library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())))


def captured(launch: Callable[[int], None]) -> Callable[[ctypes.c_void_p], int] | None:
    """Capture what `launch(stream)` enqueues as a CUDA graph, which is never destroyed.

    Returns a function that replays it on a stream and gives the driver's status. Returns None if
    the capture fails, or if another thread runs, since that thread's CUDA calls could then raise.
    """
    api = library()
    stream, graph, executable = (ctypes.c_void_p() for _ in range(3))
    if not is_only_thread() or api.cuStreamCreate(ctypes.byref(stream), _NON_BLOCKING):
        return None
    try:
        check(api.cuStreamBeginCapture_v2(stream, _THIS_THREAD_ONLY))
        try:
            launch(stream.value or 0)
        finally:
            check(api.cuStreamEndCapture(stream, ctypes.byref(graph)))
        check(api.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_uint64()))
    except (RuntimeError, AttributeError):  # a driver before CUDA 11.4 lacks the last function
        return None
    finally:
        api.cuGraphDestroy(graph)
        api.cuStreamDestroy_v2(stream)
    return functools.partial(api.cuGraphLaunch, executable)
