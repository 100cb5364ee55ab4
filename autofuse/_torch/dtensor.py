"""DTensors, and the tensors without data that stand for them in a trace."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from autofuse._torch.functorch import first_sample
from autofuse._torch.tensors import id_of_storage, storage_of


def dtensor_class() -> Any:
    """None until the user has imported it, which takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: Any) -> bool:
    return type(value) is dtensor_class()


def memory_of(tensor: Any) -> torch.Tensor:
    """A plain tensor on its memory: this rank's shard, or under a transform the first sample."""
    return tensor._local_tensor if is_dtensor(tensor) else first_sample(tensor)


def mesh_of(values: Iterable[Any]) -> Any:
    """The mesh of the first DTensor of which this rank holds a shard, if any."""
    meshes = (each.device_mesh for each in values if is_dtensor(each))
    return next((mesh for mesh in meshes if mesh.get_coordinate() is not None), None)


def layout_of(dtensor: Any) -> tuple[Any, ...]:
    is_copy = copied_view(dtensor) is not None
    return dtensor.device_mesh, dtensor.placements, dtensor._local_tensor.stride(), is_copy


def sharding_of(tensor: Any) -> str:
    """Its layout as text. Empty for a plain tensor."""
    if not is_dtensor(tensor):
        return ""
    mesh, *others = layout_of(tensor)
    return repr((mesh.mesh.tolist(), *others))


def gives_true_view(tensor: Any, key: Any = None) -> bool:
    """Whether `tensor[key]`, or with no key any view, is sure to share the tensor's memory."""
    if not is_dtensor(tensor):
        return True
    axes = {each.dim % tensor.ndim for each in tensor.placements if each.is_shard()}
    if key is None or copied_view(tensor):
        return not axes and not copied_view(tensor)
    parts = [part for part in (key if type(key) is tuple else (key,)) if part is not None]
    rest = parts.index(...) if ... in parts else len(parts)
    cut = [
        n if n < rest else n - len(parts) + tensor.ndim
        for n, x in enumerate(parts)
        if x not in (..., slice(None))
    ]
    return axes.isdisjoint(cut)


class CopiedView(NamedTuple):
    """What a view stands for that DTensor has taken from a gathered copy."""

    base: Any
    #: The node that takes it from the base, if that is known.
    step: Any
    version: int

    def is_stale(self) -> bool:
        earlier = copied_view(self.base)
        return _version(self.base) != self.version or bool(earlier and earlier.is_stale())


def copied_view(tensor: Any) -> CopiedView | None:
    return getattr(tensor, "_autofuse_view", None)


def note_view(view: Any, base: Any, step: Any = None) -> None:
    if is_dtensor(view) and (copied_view(base) or _storage(view) != _storage(base)):
        view._autofuse_view = CopiedView(base, step, _version(base))


def _storage(dtensor: Any) -> int:
    local = dtensor._local_tensor
    return id_of_storage(storage_of(getattr(local, "elem", local)))  # a collective wraps its result


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def fake_mode() -> Any:
    """Under it, operators give tensors that have a shape, strides and a device, but no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)
