"""Compile a Graph with Inductor."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch._inductor import compile_fx, config, cpu_vec_isa
from torch._inductor.package import package_aoti

from autofuse import _torch
from autofuse._backends.protocol import FORM, LOADS_FASTER, Artifact, Job, Unavailable
from autofuse._backends.pure_function import PureFunction
from autofuse._graph import codec
from autofuse._graph.graph import CONSTANT, Graph, Node, TensorSpec

#: An Artifact's payload and details.
_Built = tuple[bytes, dict[str, Any]]

_EXACT = {
    # This pass folds `0 * x` to 0 and `x + 0` to x, which is wrong for NaN, inf and -0.0.
    "joint_graph_constant_folding": False,
    # Inductor's cache does not notice a damaged file, and autofuse caches the result anyway.
    "fx_graph_cache": False,
    # Dropout must get eager's random numbers.
    "fallback_random": True,
}


def builds(job: Job, autotune: bool, alignment: int) -> Iterator[Artifact]:
    """Each Artifact lists the GPU arguments whose addresses were multiples of `alignment`."""
    on_gpu = job.device.type == "cuda"
    has_compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("c++")
    if not on_gpu and not has_compiler:
        raise Unavailable("no C++ compiler was found: install g++, or set CXX")
    if on_gpu and not torch.utils._triton.has_triton():
        raise Unavailable("Triton is not installed, or does not support this GPU")
    pure = PureFunction(job)
    arguments = pure.example_arguments()
    options = _EXACT | (
        torch._inductor.list_mode_options("max-autotune-no-cudagraphs") if autotune else {}
    )
    if job.graph.saved_outputs:  # each would have to be copied back from channels-last
        options["layout_optimization"] = False
    if on_gpu and not job.lossy and not _has_half_precision(job.graph):
        # The only option that turns off Triton's fused multiply-adds, which disturb steady states.
        options["emulate_precision_casts"] = True
    aligned = [i for i, t in enumerate(arguments) if t.is_cuda and t.data_ptr() % alignment == 0]

    def built(compile_to: Callable[..., _Built]) -> Artifact:
        with torch.no_grad():
            payload, details = compile_to(pure.fx_module(job.device, _reworded), arguments, options)
        return Artifact(payload, {**details, "aligned": aligned})

    # A GPU's package takes several times as long to build as its source. So the source goes first,
    # and the race asks for the package only if the source leads.
    if on_gpu:
        yield built(_source)
    if not on_gpu or (has_compiler and _has_cuda_toolkit()):
        yield built(_package)


def _has_half_precision(graph: Graph) -> bool:
    specs = (node.spec for node in graph.nodes if isinstance(node.spec, TensorSpec))
    return any(spec.dtype in (torch.float16, torch.bfloat16) for spec in specs)


def _has_cuda_toolkit() -> bool:
    from torch.utils.cpp_extension import CUDA_HOME

    return CUDA_HOME is not None and Path(CUDA_HOME, "include", "cuda.h").exists()


def _reworded(node: Node) -> Node:
    """An equivalent node that avoids a known fault of Inductor."""
    spec = node.spec
    if not isinstance(spec, TensorSpec):
        return node
    if node.op == "aten.neg.default" and spec.dtype.is_floating_point:
        # Triton negates by subtracting from zero, which loses the sign of -0.0.
        return Node("aten.mul.Tensor", (*node.args, -1.0), {}, spec)
    if node.op == CONSTANT and not spec.shape:  # Inductor fails to scatter a 0-d constant
        options = {"dtype": spec.dtype, "device": torch.device(spec.device)}
        return Node("aten.full.default", ((), *node.args[0]), options, spec)
    return node


def _package(
    module: torch.fx.GraphModule, arguments: list[torch.Tensor], options: dict[str, Any]
) -> _Built:
    """An AOTInductor package, which loads and runs without Python or a compiler."""
    with tempfile.TemporaryDirectory(prefix="autofuse-") as folder:
        options = options | {"aot_inductor.package": True, "aot_inductor.output_path": folder}
        options |= _quick_build_options()
        files: Any = torch._inductor.aot_compile(module, tuple(arguments), options=options)
        path = Path(folder, "model.pt2")
        package_aoti(str(path), files)
        return path.read_bytes(), {FORM: "package", LOADS_FASTER: True}


def _quick_build_options() -> dict[str, Any]:
    """These shorten a first build, and do not change the generated code."""
    options: dict[str, Any] = {}
    if hasattr(config.aot_inductor, "precompile_headers"):
        options["aot_inductor.precompile_headers"] = False  # they pay only from the fourth build
    # Inductor compiles a test program for each instruction set, though torch knows the answer.
    widest = "AVX512" if "avx512" in cpu_vec_isa.x86_isa_checker() else "AVX2"
    if config.cpp.vec_isa_ok is None and _torch.cpu_capability() == widest:
        options["cpp.vec_isa_ok"] = True
    return options


def _source(
    module: torch.fx.GraphModule, arguments: list[torch.Tensor], options: dict[str, Any]
) -> _Built:
    """Inductor's Python wrapper, which needs no CUDA toolkit but compiles again when loaded."""
    # Make the constants plain attributes, because `compile_fx` turns buffers into inputs.
    vars(module).update(module._buffers)
    module._buffers.clear()
    compiled: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        compiled.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return compiled[-1]

    with config.patch(options), torch._functorch.config.patch(enable_autograd_cache=False):
        compile_fx.compile_fx(module, arguments, inner_compile=keep)
    (graph,) = compiled
    constants = {
        name: codec.encode(Node(CONSTANT, (tuple(t.flatten().tolist()),), {}, TensorSpec.of(t)))
        for name, t in graph.constants.items()
    }
    details = {FORM: "source", "constants": constants}
    return graph.source_code.encode(), details
