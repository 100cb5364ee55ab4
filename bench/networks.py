"""Matrix products and neural networks, whose time goes to cuBLAS and cuDNN, and their suite."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.job import Job, Sizes, Suite
from bench.measure import Contender
from bench.results import Ratio, Table
from kernels.runner import allowed_deviation

CLASSES = 10
#: Takes a function or a module, and returns what a contender calls in its place.
Wrap = Callable[[Any], Callable[..., Tensor]]


def convolutional(dimensions: int, widths: tuple[int, ...]) -> nn.Module:
    """A block of convolution, batch normalisation, ReLU and pooling for each width."""
    convolution, norm, pool, average = {
        2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d),
        3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.AdaptiveAvgPool3d),
    }[dimensions]
    layers: list[nn.Module] = []
    for before, after in zip((3, *widths), widths, strict=False):
        layers += [convolution(before, after, 3, padding=1, bias=False), norm(after)]
        layers += [nn.ReLU(), pool(2)]
    return nn.Sequential(*layers, average(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES))


class PatchTransformer(nn.Module):
    """Embeds patches of 4×4 pixels with a convolution, and encodes them."""

    def __init__(self, side: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, 4, stride=4)
        self.position = nn.Parameter(0.02 * torch.randn((side // 4) ** 2, width))
        layer = nn.TransformerEncoderLayer(width, heads, 16 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images).flatten(2).transpose(1, 2) + self.position
        return self.head(self.encoder(patches).mean(1))


def product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


@dataclass(frozen=True)
class Product:
    """A product of two n×n matrices. If it is lossy, every contender may use TF32."""

    n: int
    lossy: bool = False

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.lossy else 1e-5

    def contender(self, wrap: Wrap, n: int, device: str) -> Contender:
        torch.manual_seed(0)
        call = partial(wrap(product), *(torch.randn(n, n, device=device) for _ in range(2)))
        return Contender(call, answer=lambda: call().clone())


@dataclass(frozen=True)
class Network:
    """Classifies a batch of n images. A training step adds the loss and the backward pass."""

    build: Callable[[], nn.Module]
    n: int
    image_shape: tuple[int, ...]
    training: bool = False
    autocast: bool = False
    has_dropout: bool = False
    lossy = False
    # cuDNN rounds a convolution's float32 factors to TF32, which has the digits of float16.
    tolerance = allowed_deviation(torch.float16)

    def contender(self, wrap: Wrap, n: int, device: str) -> Contender:
        torch.manual_seed(0)
        network = self.build().to(device).train(self.training)
        initial_state = {name: value.clone() for name, value in network.state_dict().items()}
        images = torch.randn(n, *self.image_shape, device=device)
        labels = torch.randint(CLASSES, (n,), device=device)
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

        def answer() -> list[Tensor]:
            """The scores, the buffers, the next random numbers and the gradients, after a step."""
            network.load_state_dict(initial_state)
            torch.manual_seed(1)
            results = [each.float().clone() for each in (step(), *network.buffers())]
            gradients = [each.grad.flatten() for each in parameters if each.grad is not None]
            next_draws = torch.rand(8, device=device)
            return [*results, next_draws, *([torch.cat(gradients)] if gradients else [])]

        return Contender(step, answer)


_TRANSFORMER = Network(partial(PatchTransformer, 32, 128, 8, 8), 128, (3, 32, 32), has_dropout=True)
_NETWORKS = {
    "conv2d": Network(partial(convolutional, 2, (32, 64, 128)), 64, (3, 64, 64)),
    "conv3d": Network(partial(convolutional, 3, (16, 32, 64)), 8, (3, 32, 32, 32)),
    "transformer": _TRANSFORMER,
    "transformer-autocast": replace(_TRANSFORMER, autocast=True),
}
CASES: dict[str, Product | Network] = {
    **{f"matmul-{n}": Product(n) for n in (1000, 4096)},
    **{f"matmul-{n}-lossy": Product(n, lossy=True) for n in (1000, 4096)},
    **{f"{name}-inference": network for name, network in _NETWORKS.items()},
    **{f"{name}-training": replace(network, training=True) for name, network in _NETWORKS.items()},
}

COMPILE_OPTIONS: dict[str, dict[str, Any]] = {
    "compile": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
    # `reduce-overhead` with eager's random numbers, which it otherwise replaces with its own.
    "same-draws": {"options": {"triton.cudagraphs": True, "fallback_random": True}},
}
CUDNN_FLAGS = ("cudnn-benchmark", "no-cudnn")
PEERS = ("eager", *COMPILE_OPTIONS, *CUDNN_FLAGS)
#: CUDA graphs, both torch's and autofuse's, are recorded again once the addresses have settled.
WARM_UP_CALLS = 24
#: The processes of a case take turns, so that a slow spell of the host does not fall on one alone.
TURNS, ROUNDS_A_TURN = 3, 5


def _without_cudnn(function: Callable[[], Any]) -> Any:
    torch.backends.cudnn.enabled = False
    try:
        return function()
    finally:
        torch.backends.cudnn.enabled = True


def measure_network(job: Job) -> None:
    case = CASES[job.name]
    draws = isinstance(case, Network) and case.training and case.has_dropout
    set_up = partial(case.contender, n=job.n, device=job.device)

    def eager() -> Contender:
        return set_up(lambda function: function)

    def no_cudnn() -> Contender:
        plain = eager()
        assert plain.answer is not None
        return Contender(partial(_without_cudnn, plain.call), partial(_without_cudnn, plain.answer))

    def compiled(name: str) -> Contender:
        contender = set_up(partial(torch.compile, dynamic=False, **COMPILE_OPTIONS[name]))
        drops_other_elements = draws and name != "same-draws"
        return replace(contender, answer=None) if drops_other_elements else contender

    def autofuse() -> Contender:
        keywords = {"lossy": True, "tolerance": case.tolerance} if case.lossy else {}
        fused = []

        def fuse(function: Any) -> Any:
            fused.append(job.fuse(function, **keywords))
            return fused[0]

        contender = set_up(fuse)
        for _ in range(WARM_UP_CALLS):
            contender.call()
        job.finish_race(fused[0])
        return contender

    contenders: dict[str, Callable[[], Contender]] = {"eager": eager, "autofuse": autofuse}
    contenders |= {name: partial(compiled, name) for name in ("compile", "reduce-overhead")}
    if job.device == "cuda" and isinstance(case, Network):
        contenders |= {"cudnn-benchmark": eager, "no-cudnn": no_cudnn}
        if draws:
            contenders["same-draws"] = partial(compiled, "same-draws")
    if job.skipped.issuperset(contenders):
        return

    # Before the first convolution, since cuDNN keeps the plans that it has chosen.
    torch.backends.cudnn.benchmark = "cudnn-benchmark" not in job.skipped
    reference = eager().answer
    expected = reference and reference()
    if case.lossy and "autofuse" in job.skipped:
        torch.set_float32_matmul_precision("high")
    ready = job.prepare(contenders, lambda: expected, case.tolerance, WARM_UP_CALLS)
    for _ in range(TURNS):
        for name, contender in ready.items():  # alone, or a slower neighbour would let the GPU cool
            job.time({name: contender}, rounds=ROUNDS_A_TURN)


def _sizes(device: str) -> Sizes:
    return {name: {"": case.n} for name, case in CASES.items()}


NETWORKS = Suite(
    "matrix products and networks, against torch.compile and cuDNN's flags",
    _sizes,
    ("autofuse", *PEERS),
    measure_network,
    Table("µs a call", {"× best peer": Ratio(PEERS)}),
    # The flags of cuDNN and of TF32 apply to a whole process.
    isolated=[("autofuse",), CUDNN_FLAGS, ("same-draws",)],
    slowest=("transformer-training", "transformer-autocast-training"),
)
