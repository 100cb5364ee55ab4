"""Runs a NativeLoop's table of arguments on a GPU, as CUDA graphs of many iterations.

Each kernel reads its arguments from a fixed place in device memory, so a graph is built once and
works for any tensors. It is built node by node, because a stream capture would disturb other
threads.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autofuse import _driver, _torch
from autofuse._stencil.runtime.cuda import kernel_function

#: The most launches in one graph. A longer graph amortises its start better, but builds slower.
_MOST_NODES = 256


class _NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS, in its first version."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("geometry", ctypes.c_uint * 7),
        ("arguments", ctypes.c_void_p),
        ("extra", ctypes.c_void_p),
    )


class CudaLoopLauncher:
    def __init__(
        self,
        payload: bytes,
        device: torch.device,
        kernels: Sequence[tuple[str, dict[str, Any]]],
        starts: Sequence[int],
    ) -> None:
        """`starts` holds the offset in a row of each launch's arguments, then the row's length."""
        self._device, self._starts = device, starts
        self._kernels = [
            (kernel_function(payload, device.index, name), settings) for name, settings in kernels
        ]
        self._iterations = max(_MOST_NODES // len(kernels), 1)
        self._lock = threading.Lock()
        #: For each stream, the device memory that its graphs read their arguments from.
        self._rows: dict[int, torch.Tensor] = {}
        #: The graphs, by stream and number of iterations.
        self._graphs: dict[tuple[int, int], ctypes.c_void_p] = {}
        weakref.finalize(self, _destroy, self._graphs).atexit = False

    def __call__(self, table: np.ndarray) -> int:
        api, stream = _driver.library(), _torch.current_stream_getter()(self._device.index)
        handle, size = ctypes.c_void_p(stream), table.strides[0]
        with self._lock:
            _driver.check(api.cuCtxSetCurrent(_driver.context(self._device.index)))
            if stream not in self._rows:
                shape = (self._iterations, table.shape[1])
                self._rows[stream] = torch.empty(shape, dtype=torch.int64, device=self._device)
            rows = ctypes.c_uint64(self._rows[stream].data_ptr())
            for first in range(0, len(table), self._iterations):
                count = min(len(table) - first, self._iterations)
                if (stream, count) not in self._graphs:
                    self._graphs[stream, count] = self._graph(rows.value, count)
                # The table is pageable memory, so the driver has copied it when this call returns.
                source = ctypes.c_void_p(table.ctypes.data + first * size)
                _driver.check(
                    api.cuMemcpyHtoDAsync_v2(rows, source, ctypes.c_size_t(count * size), handle)
                )
                _driver.check(api.cuGraphLaunch(self._graphs[stream, count], handle))
        return len(table)

    def _graph(self, rows: int, count: int) -> ctypes.c_void_p:
        api = _driver.library()
        graph, executable, node, row = (ctypes.c_void_p() for _ in range(4))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(row))
        _driver.check(api.cuGraphCreate(ctypes.byref(graph), 0))
        try:
            for iteration in range(count):
                for (function, settings), start in zip(self._kernels, self._starts, strict=False):
                    row.value = rows + 8 * (iteration * self._starts[-1] + start)
                    geometry = (settings["blocks"], 1, 1, settings["threads"], 1, 1, 0)
                    parameters = _NodeParameters(function, geometry, ctypes.addressof(arguments))
                    before, node = node, ctypes.c_void_p()
                    after = ctypes.byref(before), ctypes.c_size_t(bool(before))
                    _driver.check(
                        api.cuGraphAddKernelNode(
                            ctypes.byref(node), graph, *after, ctypes.byref(parameters)
                        )
                    )
            _driver.check(
                api.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_uint64())
            )
        finally:
            api.cuGraphDestroy(graph)
        return executable


def _destroy(graphs: dict[Any, ctypes.c_void_p]) -> None:
    """Safe at any time, since the driver lets a running graph finish."""
    for graph in graphs.values():
        _driver.library().cuGraphExecDestroy(graph)
