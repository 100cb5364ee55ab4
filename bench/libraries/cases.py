"""What is timed. A network's training step is its forward pass, its loss and its backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.libraries.networks import CLASSES, PatchTransformer, convolutional
from kernels.runner import allowed_deviation

#: Takes the function or the module, and returns what a contender would call in its place.
Wrap = Callable[[Any], Callable[..., Tensor]]


@dataclass(frozen=True)
class Workload:
    step: Callable[[], Tensor]
    #: All that one step from the first state shows.
    outcome: Callable[[], list[Tensor]]


def product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


@dataclass(frozen=True)
class Product:
    size: int
    lossy: bool = False

    def allowed_deviation(self) -> float:
        return 1e-3 if self.lossy else 1e-5

    def workload(self, wrap: Wrap, device: str, batch_share: float) -> Workload:
        torch.manual_seed(0)
        size = round(self.size * batch_share)
        step = partial(wrap(product), *(torch.randn(size, size, device=device) for _ in range(2)))
        return Workload(step, lambda: [step().clone()])


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    batch: tuple[int, ...]
    training: bool = False
    autocast: bool = False
    has_dropout: bool = False
    lossy = False

    def allowed_deviation(self) -> float:
        # cuDNN rounds a convolution's float32 factors to TF32, which has the digits of float16.
        return allowed_deviation(torch.float16)

    def workload(self, wrap: Wrap, device: str, batch_share: float) -> Workload:
        torch.manual_seed(0)
        network = self.build().to(device).train(self.training)
        first = {name: value.clone() for name, value in network.state_dict().items()}
        count = max(2, round(self.batch[0] * batch_share))
        images = torch.randn(count, *self.batch[1:], device=device)
        labels = torch.randint(CLASSES, (count,), device=device)
        forward, parameters = wrap(network), list(network.parameters())

        def step() -> Tensor:
            with (
                torch.set_grad_enabled(self.training),
                torch.autocast(device, enabled=self.autocast),
            ):
                scores = forward(images)
            if self.training:
                for parameter in parameters:
                    parameter.grad = None
                nn.functional.cross_entropy(scores.float(), labels).backward()
            return scores.detach()

        def outcome() -> list[Tensor]:
            network.load_state_dict(first)
            torch.manual_seed(1)
            seen = [
                step().float().clone(),
                *(buffer.clone().float() for buffer in network.buffers()),
            ]
            gradients = [each.grad.flatten() for each in parameters if each.grad is not None]
            next_draw = torch.rand(8, device=device)
            return [*seen, next_draw, *([torch.cat(gradients)] if gradients else [])]

        return Workload(step, outcome)


Case = Product | Network

_TRANSFORMER = Network(partial(PatchTransformer, 32, 128, 8, 8), (128, 3, 32, 32), has_dropout=True)
_NETWORKS = {
    "conv2d": Network(partial(convolutional, 2, (32, 64, 128)), (64, 3, 64, 64)),
    "conv3d": Network(partial(convolutional, 3, (16, 32, 64)), (8, 3, 32, 32, 32)),
    "transformer": _TRANSFORMER,
    "transformer-autocast": replace(_TRANSFORMER, autocast=True),
}
CASES: dict[str, Case] = {
    **{f"matmul-{size}": Product(size) for size in (1000, 4096)},
    **{f"matmul-{size}-lossy": Product(size, lossy=True) for size in (1000, 4096)},
    **{f"{name}-inference": network for name, network in _NETWORKS.items()},
    **{f"{name}-training": replace(network, training=True) for name, network in _NETWORKS.items()},
}
