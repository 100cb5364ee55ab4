"""The backends for TorchScript: with no fuser, or with NNC, nvFuser, oneDNN or the legacy fuser.

A traced function picks its fuser from process-wide flags during its first calls, and keeps that
plan. Nothing of the plan can be saved, so an artifact is empty and loading traces the Graph again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import UNFUSED, Artifact, Job, Runner, Unavailable
from autofuse._backends.pure_function import PureFunction, require_same_arithmetic
from autofuse._graph.graph import Node, Ref
from autofuse._graph.memory import copy_inputs
from autofuse._graph.operators import base_name, is_view
from autofuse._graph.replay import replay

_C: Any = torch._C
_WARM_UP_CALLS = 3  # the first profiles, the second compiles, and the third runs the final plan
_FLAG_LOCK = threading.RLock()


@dataclasses.dataclass(frozen=True)
class _Switch:
    """A process-wide flag of TorchScript, by the names of its functions in `torch._C`."""

    setter: str
    #: None where the setter returns the previous value.
    getter: str | None = None

    def exists(self) -> bool:
        return all(hasattr(_C, name) for name in (self.setter, self.getter) if name)

    def __call__(self, value: Any) -> Any:
        """Set the flag, and return its previous value."""
        if self.getter is None:
            return getattr(_C, self.setter)(value)
        previous = getattr(_C, self.getter)()
        getattr(_C, self.setter)(value)
        return previous


_FLAGS = {
    "optimise": _Switch("_set_graph_executor_optimize", "_get_graph_executor_optimize"),
    "profiling_executor": _Switch("_jit_set_profiling_executor"),
    "profiling_mode": _Switch("_jit_set_profiling_mode"),
    "profiled_runs": _Switch("_jit_set_num_profiled_runs"),
    "strategy": _Switch("_jit_set_fusion_strategy"),
    "nnc": _Switch("_jit_set_texpr_fuser_enabled", "_jit_texpr_fuser_enabled"),
    "on_cpu": _Switch("_jit_override_can_fuse_on_cpu", "_jit_can_fuse_on_cpu"),
    "on_gpu": _Switch("_jit_override_can_fuse_on_gpu", "_jit_can_fuse_on_gpu"),
    "legacy_on_cpu": _Switch("_jit_override_can_fuse_on_cpu_legacy", "_jit_can_fuse_on_cpu_legacy"),
    "onednn": _Switch("_jit_set_llga_enabled", "_jit_llga_enabled"),
    "nvfuser": _Switch("_jit_set_nvfuser_enabled"),
}
_EXECUTOR = {
    "optimise": True,
    "profiling_executor": True,
    "profiling_mode": True,
    "profiled_runs": 1,
    "strategy": [("STATIC", 2)],
}
_NO_FUSER = {**_EXECUTOR, "nnc": False, "on_cpu": False, "on_gpu": False, "legacy_on_cpu": False}


@contextlib.contextmanager
def _flags(values: dict[str, Any]) -> Iterator[None]:
    with _FLAG_LOCK, contextlib.ExitStack() as restore:
        for name, value in values.items():
            restore.callback(_FLAGS[name], _FLAGS[name](value))
        yield


def _has_onednn() -> bool:
    return _FLAGS["onednn"].exists() and torch.backends.mkldnn.is_available()


def _has_nvfuser() -> bool:
    # Later releases keep its switches, which only print a warning, but not its operators.
    schemas = getattr(_C, "_jit_get_schemas_for_operator", lambda name: ())
    return _FLAGS["nvfuser"].exists() and bool(schemas("prim::CudaFusionGuard"))


def _can_use_nvfuser() -> bool:
    """If not, nvFuser is off, and its setter would raise."""
    return _has_nvfuser() and getattr(_C, "_jit_nvfuser_can_be_enabled", lambda: False)()


@dataclasses.dataclass(frozen=True)
class TorchScript:
    flags: dict[str, Any]
    #: The kind of node that this fuser leaves in the optimised graph.
    group: str | None = None
    #: Given the device type, why this torch cannot run this fuser there.
    why_not: Callable[[str], str | None] = lambda device: None

    def build(self, job: Job) -> Iterator[Artifact]:
        if reason := self._missing() or self.why_not(job.device.type):
            raise Unavailable(reason)
        if self.group is None:
            yield Artifact(b"")
            return
        require_same_arithmetic(job.graph)
        pure = PureFunction(job)
        function, has_group = self._compile(pure, job)
        if not has_group:
            yield Artifact(b"", {UNFUSED: "it found nothing to fuse in this graph"})
        # A fuser can leave its node in the graph and still interpret what is inside.
        elif _operators_run(function, pure) >= _operators_run(JIT._compile(pure, job)[0], pure):
            yield Artifact(b"", {UNFUSED: "it ran this graph without fusing it"})
        else:
            yield Artifact(b"")

    def load(self, job: Job, artifact: Artifact) -> Runner:
        pure = PureFunction(job)
        function, has_group = self._compile(pure, job)
        if self.group and not has_group and UNFUSED not in artifact.details:
            raise Unavailable("it no longer fuses this graph")
        return pure.runner(function, boxed=False)

    def _missing(self) -> str | None:
        if not hasattr(getattr(torch, "jit", None), "trace"):
            return "this torch has no TorchScript"
        if not all(_FLAGS[name].exists() for name in (*_EXECUTOR, *self.flags)) or (
            self.group and not hasattr(_C, "_last_executed_optimized_graph")
        ):
            return "this torch no longer has the TorchScript switches that select it"
        return None

    def _compile(self, pure: PureFunction, job: Job) -> tuple[Callable[..., Any], bool]:
        """The warmed-up function, and whether its optimised graph has this fuser's group node."""
        nodes = [_with_scalar_overload(node) for node in pure.nodes]
        function = replay(nodes, len(pure.parameters), pure.results, job.device)
        arguments = _disposable_arguments(pure)
        flags = {name: value for name, value in _NO_FUSER.items() if _FLAGS[name].exists()}
        flags |= {"onednn": False} if _has_onednn() else {}
        flags |= {"nvfuser": False} if _can_use_nvfuser() else {}
        with warnings.catch_warnings(), _flags(flags | self.flags):
            warnings.simplefilter("ignore")
            traced = torch.jit.trace(function, tuple(arguments), check_trace=False)
            for _ in range(_WARM_UP_CALLS):
                traced(*arguments)
            plan = str(_C._last_executed_optimized_graph()) if self.group else ""
        has_group = self.group is not None and self.group in plan
        if not self.flags.get("legacy_on_cpu"):
            return traced, has_group
        permission = {"legacy_on_cpu" if job.device.type == "cpu" else "on_gpu": True}

        def call(*arguments: torch.Tensor) -> Any:
            with _flags(permission):  # the legacy fuser reads its flag on every call
                return traced(*arguments)

        return call, has_group


def _disposable_arguments(pure: PureFunction) -> list[torch.Tensor]:
    """Copies, because oneDNN in torch 1.13 overwrites the arguments of a pure function."""
    return copy_inputs(pure.example_arguments())


def _with_scalar_overload(node: Node) -> Node:
    """Pass a number as a constant, which fusers inline, and not as a 0-d tensor."""
    name = base_name(node.op)
    if name in ("add", "sub", "mul", "div") and node.op.endswith((".Tensor", ".Tensor_mode")):
        op = node.op.replace(".Tensor", ".Scalar")
        if isinstance(node.args[0], Ref) and not isinstance(node.args[1], Ref):
            return dataclasses.replace(node, op=op)
    return node


def _operators_run(function: Callable[..., Any], pure: PureFunction) -> int:
    """How many computing operators one call sends through torch's dispatcher."""
    names = []

    def count(operator: Any, args: Any, kwargs: Any) -> Any:
        names.append(str(operator))
        return operator(*args, **kwargs)

    arguments = _disposable_arguments(pure)
    with _torch.dispatch_mode(count):
        function(*arguments)
    return sum(not is_view(name) and "empty" not in name for name in names)


def _why_not_nnc(device: str) -> str | None:
    lacks_llvm = device == "cpu" and not getattr(_C, "_llvm_enabled", lambda: False)()
    return "this torch was built without LLVM, which NNC needs on the CPU" if lacks_llvm else None


def _why_not_nvfuser(device: str) -> str | None:
    if not _has_nvfuser():
        return "this torch has no nvFuser (only CUDA builds up to 2.1 have it)"
    if device != "cuda":
        return "nvFuser runs only on GPUs"
    return None if _can_use_nvfuser() else "this torch cannot switch nvFuser on for this GPU"


def _why_not_onednn(device: str) -> str | None:
    if device != "cpu":
        return "oneDNN runs only on the CPU"
    return None if _has_onednn() else "this torch was built without oneDNN"


def default_fuser(device: str) -> str | None:
    """The candidate that torch.jit.script uses on this type of device, as the flags stand."""

    def is_on(getter: str) -> bool:
        return getattr(_C, getter, bool)()

    if device == "cuda" and _has_nvfuser() and is_on("_jit_nvfuser_enabled"):
        return "nvfuser"
    may_fuse = is_on("_jit_can_fuse_on_gpu" if device == "cuda" else "_jit_can_fuse_on_cpu")
    return "nnc" if may_fuse and is_on("_jit_texpr_fuser_enabled") else None


_FUSE = {"on_cpu": True, "on_gpu": True}
JIT = TorchScript({})
NNC = TorchScript({**_FUSE, "nnc": True}, "prim::TensorExprGroup", _why_not_nnc)
LEGACY = TorchScript(
    {**_FUSE, "legacy_on_cpu": True, "profiling_executor": False, "profiling_mode": False},
    "prim::FusionGroup",
)
NVFUSER = TorchScript({"nvfuser": True}, "prim::CudaFusionGroup", _why_not_nvfuser)
ONEDNN = TorchScript({"onednn": True}, "prim::oneDNNFusionGroup", _why_not_onednn)
