"""Loads a module of CUDA kernels, and launches them through the driver."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from autofuse import _driver, _torch
from autofuse._graph.source import Source

#: CUlaunchConfig: grid, block and shared bytes; then the stream; then a list of attributes.
_GEOMETRY = struct.Struct("7I4x")
_STREAM_AND_ATTRIBUTES = "Q16x"
_CONFIG_BYTES = _GEOMETRY.size + struct.calcsize(_STREAM_AND_ATTRIBUTES)
_INVALID_CONTEXT = 201
_DIRECTIONS = (0, 1)


@functools.cache
def kernel_function(cubin: bytes, index: int, name: str) -> ctypes.c_void_p:
    function, module = ctypes.c_void_p(), _module(cubin, index)
    _driver.in_context(
        index, _driver.library().cuModuleGetFunction, ctypes.byref(function), module, name.encode()
    )
    return function


@functools.cache
def _module(cubin: bytes, index: int) -> ctypes.c_void_p:
    """Loads a module for good, since a user's captured CUDA graph may outlive the runner."""
    module = ctypes.c_void_p()
    _driver.in_context(index, _driver.library().cuModuleLoadData, ctypes.byref(module), cubin)
    return module


class _LoadedKernel:
    """A kernel and a pool of argument buffers.

    The driver reads the arguments through pointers, so concurrent launches each need a buffer.
    """

    def __init__(
        self, function: ctypes.c_void_p, index: int, settings: dict[str, Any], count: int
    ) -> None:
        self._function, self._index, self._count = function, index, count
        self._geometry = (settings["blocks"], 1, 1, settings["threads"], 1, 1, 0)
        # cuLaunchKernelEx is a little quicker to call than cuLaunchKernel, but needs CUDA 11.8.
        self._takes_config = hasattr(api := _driver.library(), "cuLaunchKernelEx")
        self.launch = api.cuLaunchKernelEx if self._takes_config else api.cuLaunchKernel
        self.free_buffers = [self.new_buffer()]

    def new_buffer(self) -> tuple[Any, tuple[Any, ...]]:
        """Returns memory for the configuration and the values, and the arguments for `launch`."""
        size = _CONFIG_BYTES + 8 * self._count
        memory = ctypes.create_string_buffer(_GEOMETRY.pack(*self._geometry), size)
        first = ctypes.addressof(memory) + _CONFIG_BYTES
        values = (ctypes.c_void_p * self._count)(*range(first, first + 8 * self._count, 8))
        if self._takes_config:
            return memory, (memory, self._function, values, None)
        stream = ctypes.c_void_p.from_buffer(memory, _GEOMETRY.size)
        return memory, (self._function, *self._geometry, stream, values, None)

    def recover(self, status: int, arguments: tuple[Any, ...]) -> None:
        """Retries a launch that failed because this thread has no CUDA context, or else raises."""
        if status != _INVALID_CONTEXT:
            _driver.check(status)
        _driver.check(_driver.library().cuCtxSetCurrent(_driver.context(self._index)))
        _driver.check(self.launch(*arguments))


class CudaLauncher:
    """Appends the Python that launches a kernel to a generated function."""

    def __init__(
        self, payload: bytes, device: torch.device, source: Source, parameters: str
    ) -> None:
        self._cubin, self._source = payload, source
        # Launches alternate the order of their blocks, so that each starts on the data that the one
        # before left in the cache.
        self._direction = f"{source.name(itertools.cycle(_DIRECTIONS).__next__)}()"
        self._index = torch.cuda.current_device() if device.index is None else device.index
        source.lines += [
            f"if {source.name(_torch.current_device_getter())}() != {self._index}:",
            f"    with {source.name(torch.cuda.device)}({self._index}):",
            f"        return generated({parameters})",
        ]
        source.lines.append(
            f"stream = {source.name(_torch.current_stream_getter())}({self._index})"
        )

    def launch(
        self, name: str, settings: dict[str, Any], pointers: Sequence[str], numbers: Sequence[str]
    ) -> None:
        function, source = kernel_function(self._cubin, self._index, name), self._source
        kernel = _LoadedKernel(function, self._index, settings, 1 + len(pointers) + len(numbers))
        pack = struct.Struct(f"{_STREAM_AND_ATTRIBUTES}q{len(pointers)}Q{len(numbers)}d").pack_into
        free = source.name(kernel.free_buffers)
        values = ", ".join(["stream", self._direction, *pointers, *numbers])
        source.lines += [
            f"try: memory, arguments = borrowed = {free}.pop()",
            f"except IndexError: memory, arguments = borrowed = {source.name(kernel.new_buffer)}()",
            f"{source.name(pack)}(memory, {_GEOMETRY.size}, {values})",
            f"if status := {source.name(kernel.launch)}(*arguments):",
            f"    {source.name(kernel.recover)}(status, arguments)",
            f"{free}.append(borrowed)",
        ]
