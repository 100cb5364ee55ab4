"""Shorten the C++ compiler's part of an AOTInductor build, and leave its code as it is."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config, cpu_vec_isa
from torch._inductor.cpp_builder import CppBuilder

from autofuse import _torch

_PATCHING = threading.Lock()


def shortcuts() -> dict[str, Any]:
    options: dict[str, Any] = {}
    if hasattr(config.aot_inductor, "precompile_headers"):
        options["aot_inductor.precompile_headers"] = False  # that pays only from the fourth build
    # Inductor compiles a program for each instruction set, to see that torch's library has it too.
    widest = "AVX512" if "avx512" in cpu_vec_isa.x86_isa_checker() else "AVX2"
    if config.cpp.vec_isa_ok is None and _torch.cpu_capability() == widest:
        options["cpp.vec_isa_ok"] = True
    return options


@contextlib.contextmanager
def side_by_side() -> Iterator[None]:
    """Inductor compiles the wrapper and then the kernels, though neither needs the other."""
    thread = threading.get_ident()
    begun: list[tuple[CppBuilder, subprocess.Popen[bytes]]] = []

    def finish() -> None:
        while begun:
            builder, compiler = begun[-1]
            has_failed = compiler.wait() != 0
            begun.pop()
            if has_failed:
                build(builder)  # for Inductor's own error

    def build_or_begin(builder: CppBuilder) -> None:
        if threading.get_ident() != thread or torch.get_num_threads() == 1:
            return build(builder)
        target = builder.get_target_file_path()
        if target.endswith(".wrapper.o"):
            command, quiet = shlex.split(builder.get_command_line()), subprocess.DEVNULL
            return begun.append((builder, subprocess.Popen(command, stdout=quiet, stderr=quiet)))
        if not target.endswith(".kernel.o"):
            finish()
        build(builder)
        finish()

    with _PATCHING:
        build = CppBuilder.build
        CppBuilder.build = build_or_begin  # type: ignore[assignment]
        try:
            yield
            finish()
        finally:
            CppBuilder.build = build  # type: ignore[method-assign]
            for _, compiler in begun:
                compiler.wait()  # killing it would leave the processes that it started
