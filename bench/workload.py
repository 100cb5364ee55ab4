"""One gallery kernel at one size: its inputs, eager's answer and the bytes it must move."""

from collections.abc import Callable
from typing import Any

import torch

from kernels import GALLERY
from kernels.case import tensors_in
from kernels.runner import deviation


class Workload:
    def __init__(self, name: str, n: int, device: str) -> None:
        case = GALLERY[name]
        self.name = name
        self.device = device
        self.function = case.function
        self.arguments = case.make_inputs(n, case.dtype, device)
        self.tensors = tensors_in(self.arguments)
        self.scalars = self.arguments[len(self.tensors) :]  # the gallery passes tensors first
        # One step of a smooth field changes little, so a looser bound would pass a no-op.
        self.allowed_deviation: float = torch.finfo(case.dtype).eps ** 0.75

        before = [(tensor._version, tensor.clone()) for tensor in self.tensors]
        result = self.function(*self.arguments)
        self._initial_values = [
            (tensor, values)
            for tensor, (version, values) in zip(self.tensors, before, strict=True)
            if tensor._version != version
        ]
        self.written = [tensor for tensor, _ in self._initial_values]
        self.expected = [tensor.clone() for tensor in tensors_in(result) + self.written]
        following = case.advance(self.arguments, result)
        self.persistent = [old is new for old, new in zip(self.arguments, following, strict=True)]
        """For each argument, whether a time loop passes the same object on every step."""
        self.reset()

    @property
    def bytes_moved(self) -> int:
        """Each input read once, however many views of it there are; each output written once."""
        storages = [
            tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
            for tensor in self.tensors
        ]
        read = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return sum(read.values()) + sum(
            tensor.numel() * tensor.element_size() for tensor in self.expected
        )

    def reset(self) -> None:
        """Undoes the kernel's in-place writes."""
        for tensor, values in self._initial_values:
            tensor.copy_(values)

    def answer_of(self, call: Callable[[], Any]) -> list[torch.Tensor]:
        """What a call returns and writes, starting from the initial values."""
        self.reset()
        return tensors_in(call()) + self.written

    def deviation_of(self, answer: list[torch.Tensor]) -> float:
        def layout(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
            return [(tensor.shape, tensor.dtype) for tensor in tensors]

        if layout(answer) != layout(self.expected):
            raise ValueError(f"gave {layout(answer)} where eager gives {layout(self.expected)}")
        return deviation(answer, self.expected)
