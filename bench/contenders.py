"""Sets each contender up for a workload as its own best user would, and warms it up."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from bench.timer import Loop, torch_loop
from bench.workload import Workload
from kernels.case import Arguments, tensors_in

COMPILE_MODES = {
    "compile": "default",
    "max-autotune-no-cudagraphs": "max-autotune-no-cudagraphs",
    "reduce-overhead": "reduce-overhead",
    "max-autotune": "max-autotune",
}
CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
TORCH_OPTIONS = ("eager", "nnc", *COMPILE_MODES)
PEERS = (*TORCH_OPTIONS, "jax")
# In the order of preparation. A deadline cuts the end off, and NNC and XLA compile in C++, where
# they cannot be interrupted: they go early, while there is time to start again without them.
CONTENDERS = ("eager", "copy", "nnc", "jax", "autofuse", *COMPILE_MODES)

# TorchScript and CUDA graphs each take two calls to reach their steady state.
WARM_UP_CALLS = 4


class Unavailable(Exception):
    """The contender cannot run here. The message says why."""


@dataclass(frozen=True)
class Entrant:
    loop: Loop
    answer: Callable[[], list[torch.Tensor]] | None
    """Runs one call from the initial values, to be compared with eager's."""
    memory_is_visible: bool = True
    """False where torch's allocator does not see a call's buffers: CUDA graphs and XLA."""
    details: dict[str, Any] = field(default_factory=dict)


def contenders_for(device: str, size: str) -> list[str]:
    """Those that differ on this device, in the order of preparation."""
    if device != "cuda":  # without CUDA graphs, these modes repeat the other two
        return [name for name in CONTENDERS if name not in CUDA_GRAPH_MODES]
    if size == "small":  # launches are the cost, so CUDA graphs are the peers not to miss
        return sorted(CONTENDERS, key=lambda name: name.startswith("max-autotune"))
    return list(CONTENDERS)


def prepare(name: str, workload: Workload, autofuse_options: dict[str, Any]) -> Entrant:
    if name in COMPILE_MODES:
        return _compile(workload, COMPILE_MODES[name])
    if name == "autofuse":
        return _autofuse(workload, autofuse_options)
    return {"eager": _eager, "copy": _copy, "nnc": _nnc, "jax": _jax}[name](workload)


def _warm_up(loop: Loop) -> None:
    for _ in range(WARM_UP_CALLS):
        loop.wait(loop.call())


def _warmed_up(workload: Workload, function: Callable[..., Any], arguments: Arguments) -> Entrant:
    loop = torch_loop(partial(function, *arguments), workload.device)
    _warm_up(loop)
    return Entrant(loop, partial(workload.answer_of, loop.call))


def _eager(workload: Workload) -> Entrant:
    return _warmed_up(workload, workload.function, workload.arguments)


def _copy(workload: Workload) -> Entrant:
    # A copy reads half of the bytes and writes the other half.
    source = torch.rand(workload.bytes_moved // 8, dtype=torch.float32, device=workload.device)
    call = partial(torch.empty_like(source).copy_, source)
    return Entrant(torch_loop(call, workload.device), answer=None, memory_is_visible=False)


def _autofuse(workload: Workload, options: dict[str, Any]) -> Entrant:
    from autofuse import autofuse

    fused = autofuse(workload.function, **options)
    fused(*workload.arguments)
    report = fused.report()
    columns = ("name", "status", "seconds", "deviation", "reason")
    details = {
        "winner": report.winner,
        "source": report.source,
        "reason": report.reason,
        "trials": [{key: getattr(trial, key) for key in columns} for trial in report.trials],
    }
    entrant = _warmed_up(workload, fused, workload.arguments)
    return replace(entrant, memory_is_visible="cudagraph" not in report.winner, details=details)


def _compile(workload: Workload, mode: str) -> Entrant:
    compiled = torch.compile(workload.function, mode=mode, dynamic=False)
    if mode not in CUDA_GRAPH_MODES:
        return _warmed_up(workload, compiled, workload.arguments)

    # Unless told which tensors stay put, CUDA graphs copy them all and refuse in-place kernels.
    arguments = list(workload.arguments)
    for index, persistent in enumerate(workload.persistent):
        if persistent and isinstance(arguments[index], torch.Tensor):
            arguments[index] = arguments[index].detach()  # the mark must not reach the others
            torch._dynamo.mark_static_address(arguments[index])
    return replace(_warmed_up(workload, compiled, tuple(arguments)), memory_is_visible=False)


def _nnc(workload: Workload) -> Entrant:
    if workload.device == "cpu" and not torch._C._llvm_enabled():
        raise Unavailable("this torch was built without LLVM, which NNC needs on CPU")

    def with_constant_scalars(*tensors: torch.Tensor) -> Any:
        result = workload.function(*tensors, *workload.scalars)
        return tensors[0] if result is None else result  # a trace must return something

    with torch.jit.fuser("fuser1"):
        traced = torch.jit.trace(with_constant_scalars, tuple(workload.tensors), check_trace=False)
        loop = _warmed_up(workload, traced, tuple(workload.tensors)).loop
        groups = str(torch.jit.last_executed_optimized_graph()).count("with prim::TensorExpr")
    if not groups:
        raise Unavailable("NNC fused nothing in this kernel")

    def answer() -> list[torch.Tensor]:
        return workload.answer_of(loop.call)[-len(workload.expected) :]

    return Entrant(loop, answer, details={"fusion_groups": groups})


def _jax(workload: Workload) -> Entrant:
    if find_spec("jax") is None:
        raise Unavailable("JAX is not installed")
    import jax

    from bench.jax_twins import TWINS

    jax.config.update("jax_enable_x64", True)
    try:
        device = jax.devices(workload.device)[0]
    except RuntimeError as error:
        raise Unavailable(f"JAX has no {workload.device} device: {error}") from error

    twin = TWINS[workload.name]
    # JAX has no views, so the twin takes the array behind them and slices it under jit.
    tensors = workload.tensors
    if workload.name == "weno5":
        tensors = tensors_in(tensors[0]._base)
    donated = tuple(range(len(workload.written)))
    jitted = jax.jit(lambda *arrays: twin(*arrays, *workload.scalars), donate_argnums=donated)

    def initial_arrays() -> list[Any]:
        workload.reset()
        return [jax.device_put(tensor.cpu().numpy().copy(), device) for tensor in tensors]

    def answer() -> list[torch.Tensor]:
        outputs = jax.tree_util.tree_leaves(jitted(*initial_arrays()))
        return [torch.from_numpy(np.array(output)).to(workload.device) for output in outputs]

    arrays = initial_arrays()

    def step_in_place() -> list[Any]:
        arrays[: len(donated)] = jitted(*arrays)
        return arrays

    loop = Loop(step_in_place if donated else partial(jitted, *arrays), jax.block_until_ready)
    _warm_up(loop)
    return Entrant(loop, answer, memory_is_visible=False)
