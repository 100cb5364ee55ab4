"""The guards on tensors and on torch's global state, and the cache keys that go with them."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._cache import keys
from autofuse._capture import bytecode
from autofuse._graph import codec, settings
from autofuse._graph.graph import TensorSpec
from autofuse._graph.memory import device_of
from autofuse._graph.source import Source
from autofuse._options import Options

_TENSORS_NAMED = 3


def conditions(source: Source, tensors: Sequence[torch.Tensor], texts: Sequence[str]) -> list[str]:
    """Expressions that hold while the tensors' metadata and torch's state are as they are now."""

    def unchanged(read: Any) -> str:
        return f"{source.name(read)}() == {source.name(read())}"

    if not tensors:  # the guard on tensors also watches the thread's dispatch state
        tensors = [torch.empty(0, device="cpu")]
        texts = [source.name(tensors[0])]
    found = [
        f"{source.name(_torch.tensor_guard(tensors))}({', '.join(texts)})",
        f"{source.name(_torch.global_state_guard())}()",
        f"{source.name(_torch.forward_ad)}._current_level < 0",
    ]
    if _torch.function_mode_count():
        found.append(unchanged(_torch.default_devices))
    else:  # the same, but quicker
        found += [f"not {source.name(_torch.function_mode_count)}()"]
        found += [unchanged(_torch.default_tensor_device)]
    if device_of(tensors).type == "cuda" and torch.cuda.device_count() > 1:
        found.append(unchanged(_torch.current_device_getter()))
    if _torch.are_transforms_active():
        needs = f"[*map({source.name(_torch.needs_gradient)}, [{', '.join(texts)}])]"
        found.append(f"{needs} == {source.name([*map(_torch.needs_gradient, tensors)])}")
        found.append(f"not {source.name(_torch.active_transform)}(True)")
    for tensor, text in zip(tensors, texts, strict=True):
        if _torch.is_dtensor(tensor):
            layout = source.name(_torch.layout_of(tensor))
            found.append(f"{source.name(_torch.layout_of)}({text}) == {layout}")
    if torch.is_grad_enabled() and any(map(_torch.needs_gradient, tensors)):
        found.append(unchanged(_torch.saves_through_hooks))
    return found


def code_digest(function: Any) -> str:
    """Names the cache folder of a function's entries. It need not be exact, as they have guards."""
    if isinstance(function, functools.partial):
        return code_digest(function.func)
    if isinstance(function, types.MethodType):
        return code_digest(function.__func__)
    if not isinstance(function, types.FunctionType):
        return keys.digest(getattr(function, "__name__", type(function).__name__))
    inner = vars(function).get("__wrapped__")
    return keys.digest([bytecode.fingerprint(function.__code__), inner and code_digest(inner)])


def source_file(function: Any) -> str | None:
    """The name of the function's file, for `cache list`. A whole path would identify the user."""
    if isinstance(function, functools.partial):
        return source_file(function.func)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return os.path.basename(code.co_filename) if isinstance(code, types.CodeType) else None


def _modes() -> dict[str, Any]:
    autocast = {kind: str(dtype) for kind, dtype in _torch.autocast_dtypes().items()}
    return {"autocast": autocast, **settings.current()}


def trace_key(code: str, roots: Sequence[Any], is_loop: bool) -> keys.Key:
    function, args, _ = roots
    if function is None:
        place = [[bytecode.fingerprint(frame.code.original), frame.position] for frame in args]
    else:
        place = [
            list(each.shape) for each in args if type(each) is torch.Tensor and not each.is_nested
        ]
    signature = {
        "place": [*place, "iteration"] if is_loop else place,
        "grad": torch.is_grad_enabled(),
        "hooks": _torch.saves_through_hooks(),
        "transformed": _torch.are_transforms_active(),
        "inference": torch.is_inference_mode_enabled(),
        "default_device": list(map(str, _torch.default_devices())),
        **_modes(),
    }
    return keys.Key(code, signature, {}, keys.software())


def graph_key(
    code: str, inputs: Sequence[Any], device: torch.device, options: Options, role: str | None
) -> keys.Key:
    """Entries under one key differ in their graphs, as when a number has changed."""
    tensors = [[codec.encode(TensorSpec.of(t))] for t in inputs if isinstance(t, torch.Tensor)]
    signature = {"tensors": tensors, "gradient pass": role, **_modes()}
    chosen = {name: getattr(options, name) for name in ("candidates", "tolerance", "lossy")}
    return keys.Key(code, signature, chosen, keys.environment(device))


def describe_call(name: str, inputs: Sequence[Any]) -> str:
    """Such as "weno5(5 x float64[1024, 1024] on cpu)"."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    kinds = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors]
    parts = [f"{kinds.count(k)} x {k}".removeprefix("1 x ") for k in dict.fromkeys(kinds)]
    shown = ", ".join(parts[:_TENSORS_NAMED] + ["..."] * (len(parts) > _TENSORS_NAMED))
    return f"{name}({shown} on {device_of(tensors).type})" if tensors else f"{name}()"
