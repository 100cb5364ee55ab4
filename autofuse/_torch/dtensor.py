"""DTensors, and the tensors without data that stand for them in a trace."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from autofuse._torch.functorch import first_sample


def dtensor_class() -> Any:
    """None until the user has imported it, which takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: Any) -> bool:
    return type(value) is dtensor_class()


def memory_of(tensor: Any) -> torch.Tensor:
    """A plain tensor on its memory: this rank's shard, or under a transform the first sample."""
    return tensor._local_tensor if is_dtensor(tensor) else first_sample(tensor)


def mesh_of(values: Iterable[Any]) -> Any:
    """That of the first DTensor on the CPU of which this rank holds a part, if any."""
    meshes = (each.device_mesh for each in values if is_dtensor(each) and each.is_cpu)
    return next((mesh for mesh in meshes if mesh.get_coordinate() is not None), None)


def layout_of(dtensor: Any) -> tuple[Any, ...]:
    return dtensor.device_mesh, dtensor.placements, dtensor._local_tensor.stride()


def sharding_of(tensor: Any) -> str:
    """Its layout as text. Empty for a plain tensor."""
    if not is_dtensor(tensor):
        return ""
    mesh, *others = layout_of(tensor)
    return repr((mesh.mesh.tolist(), *others))


def is_sharded(tensor: Any) -> bool:
    return is_dtensor(tensor) and not all(each.is_replicate() for each in tensor.placements)


def fake_mode() -> Any:
    """Under it, operators give tensors that have a shape, strides and a device, but no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)
