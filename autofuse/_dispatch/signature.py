"""A call's tensors and torch's state: whether they can be captured, their guard and their key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autofuse import _torch
from autofuse._cache import keys
from autofuse._capture import allowed
from autofuse._capture.refusal import Refusal
from autofuse._capture.survey import Survey
from autofuse._graph import codec, settings
from autofuse._graph.graph import TensorSpec
from autofuse._graph.memory import device_of
from autofuse._options import Options

_TENSORS_NAMED = 3


def guard_signature(survey: Survey) -> None:
    """Extend the survey's guard to the whole signature, or refuse the call."""
    guard, tensors = survey.guard, survey.tensors
    for tensor, variable, label in zip(
        tensors.values, tensors.variables, tensors.labels, strict=True
    ):
        if oddity := allowed.oddity(tensor):
            survey.require(f"{guard.name(allowed.oddity)}({variable}) == {guard.name(oddity)}")
            raise Refusal(f"`{label}` is {oddity}")
    if tensors.values:
        check = guard.name(_torch.tensor_guard(tensors.values))
        survey.require(f"{check}({', '.join(tensors.variables)})")
    else:  # the guard on tensors also watches the thread's dispatch state
        witness = torch.empty(0, device="cpu")
        survey.require(f"{guard.name(_torch.tensor_guard([witness]))}({guard.name(witness)})")
    survey.require(f"{guard.name(_torch.global_state_guard())}()")
    survey.require(f"{guard.name(_torch.forward_ad)}._current_level < 0")
    if _torch.function_mode_count():
        _require_unchanged(survey, _torch.default_devices)
    else:  # the same, but quicker
        survey.require(f"not {guard.name(_torch.function_mode_count)}()")
        _require_unchanged(survey, _torch.default_tensor_device)
    if device_of(tensors.values).type == "cuda" and _named_devices(survey):
        _require_unchanged(survey, torch.cuda.current_device)
    if _attends(survey):
        _require_unchanged(survey, settings.attention_kernels)

    if survey.differentiable:
        _require_unchanged(survey, _torch.saves_through_hooks)
        if _torch.saves_through_hooks():
            raise Refusal("it is called under checkpointing, or other hooks on saved tensors")

    if len({tensor.device for tensor in tensors.values if tensor.is_cuda}) > 1:
        raise Refusal("its tensors are on several GPUs")


def _require_unchanged(survey: Survey, read: Callable[[], Any]) -> None:
    survey.require(f"{survey.guard.name(read)}() == {survey.guard.name(read())}")


def _attends(survey: Survey) -> bool:
    return any(isinstance(item, str) and "attention" in item for item in survey.description)


def _named_devices(survey: Survey) -> list[Any]:
    return [*survey.devices, *_torch.default_devices()]


def _describe_device(named: torch.device | str, device: torch.device) -> str:
    """A GPU as the call's own or another, so that every rank of a job shares one entry."""
    kind, text = type(named).__name__, str(named)
    if device.type == "cuda" and text == str(device):
        return f"{kind} of this GPU"
    if device.type == "cuda" and text == "cuda":
        is_this = torch.cuda.current_device() == device.index
        return f"{kind} of the current GPU, which is {'this one' if is_this else 'another'}"
    return f"{kind} {text}"


def key_of(survey: Survey, options: Options) -> keys.Key:
    tensors = survey.tensors.values
    device = device_of(tensors)
    sees_grad_mode = "torch.is_grad_enabled" in survey.description or any(
        tensor.requires_grad for tensor in tensors
    )
    signature = {
        "tensors": [
            [codec.encode(TensorSpec.of(tensor)), tensor.requires_grad, tensor.is_inference()]
            for tensor in tensors
        ],
        "grad": torch.is_grad_enabled() if sees_grad_mode else None,
        "inference": torch.is_inference_mode_enabled(),
        "autocast": {kind: str(dtype) for kind, dtype in _torch.autocast_dtypes().items()},
        "devices": [_describe_device(named, device) for named in survey.devices],
        "default_device": [_describe_device(named, device) for named in _torch.default_devices()],
        "gpu_index": device.index if survey.reads_index else None,
        **settings.current(),
        **({"attention": settings.attention_kernels()} if _attends(survey) else {}),
    }
    chosen = {name: getattr(options, name) for name in ("candidates", "tolerance", "lossy")}
    return keys.Key(keys.digest(survey.description), signature, chosen, keys.environment(device))


def describe_call(name: str, tensors: list[torch.Tensor]) -> str:
    """Such as "weno5(5 x float64[1024, 1024] on cpu)"."""
    kinds = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors]
    parts = [f"{kinds.count(k)} x {k}".removeprefix("1 x ") for k in dict.fromkeys(kinds)]
    shown = ", ".join(parts[:_TENSORS_NAMED] + ["..."] * (len(parts) > _TENSORS_NAMED))
    return f"{name}({shown} on {device_of(tensors).type})" if tensors else f"{name}()"
