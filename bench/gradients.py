"""Suites that time a forward and a backward pass: of one kernel, and of a whole seismic shot."""

import resource
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bench.gallery import SPEED_UPS, WARM_UP_CALLS
from bench.job import Job, Sizes, Suite, require
from bench.loops import jax_contender, time_first_call
from bench.measure import Contender
from bench.results import Ratio, Table
from bench.simulations import shot_by_steps, wave_step
from kernels import GALLERY, seismic
from kernels.case import Arguments, Device, tensors_in

KERNEL_SIZES = {"shallow_water": {"cpu": 1024, "cuda": 2048}, "wave": {"cpu": 128, "cuda": 384}}


def measure_kernel_gradient(job: Job) -> None:
    case = GALLERY[job.name]
    arguments = case.make_inputs(job.n, case.dtype, job.device)
    inputs = tensors_in(arguments)
    torch.manual_seed(0)
    cotangents = [torch.randn_like(output) for output in tensors_in(case.function(*arguments))]
    # The gradient by the wave speed holds the Laplacian of a smooth field, which is mostly
    # cancellation: without some noise, two right answers in float32 would share few digits.
    for tensor in inputs:
        tensor.add_(torch.rand_like(tensor), alpha=0.01).requires_grad_()

    def forward_and_backward(function: Callable[..., Any]) -> list[Tensor]:
        outputs = tensors_in(function(*arguments))
        gradients = torch.autograd.grad(outputs, inputs, cotangents)
        return [*(output.detach() for output in outputs), *gradients]

    def contender(function: Callable[..., Any]) -> Contender:
        call = partial(forward_and_backward, function)
        return Contender(call, answer=call, reports_memory=True)

    def autofuse() -> Contender:
        fused = job.fuse(case.function)
        for _ in range(WARM_UP_CALLS):
            forward_and_backward(fused)
        job.finish_race(fused)
        return contender(fused)

    contenders: dict[str, Callable[[], Contender]] = {
        "eager": lambda: contender(case.function),
        "autofuse": autofuse,
        "compile": lambda: contender(torch.compile(case.function, dynamic=False)),
    }
    expected = partial(forward_and_backward, case.function)
    job.time(job.prepare(contenders, expected, warm_up_calls=WARM_UP_CALLS))


def shot_3d(c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    u, previous, traces = torch.zeros_like(c2), torch.zeros_like(c2), []
    for t in range(len(wavelet)):
        near, far = (sum(u.roll(s, axis) + u.roll(-s, axis) for axis in range(3)) for s in (1, 2))
        u, previous = 2 * u - previous + c2 * (4 / 3 * near - far / 12 - 7.5 * u), u
        u[20, 30, 30] += wavelet[t]
        traces.append(u[rows, columns, columns])
    return torch.stack(traces)


def _inputs_3d(n: int, steps: int, device: Device) -> Arguments:
    c2, *others = seismic.make_inputs(n, steps, device)
    return c2[..., None].repeat(1, 1, n), *others


def convolving_step(u: Tensor, previous: Tensor, c2: Tensor, taps: Tensor) -> Tensor:
    along = F.conv2d(u[None, None], taps[None, None, None], padding=(0, 2))
    across = F.conv2d(u[None, None], taps[None, None, :, None], padding=(2, 0))
    return 2 * u - previous + c2 * (along + across)[0, 0]


def convolving_shot(step: Callable[..., Tensor], c2: Tensor, *others: Tensor) -> Tensor:
    taps = c2.new_tensor((-1 / 12, 4 / 3, -5 / 2, 4 / 3, -1 / 12))
    return shot_by_steps(partial(step, taps=taps), c2, *others)


def checkpointed_shot(
    step: Callable[..., Tensor], c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor
) -> Tensor:
    """The shot with a checkpoint for every 50 steps."""

    def some_steps(u: Tensor, previous: Tensor, amplitudes: Tensor) -> tuple[Tensor, ...]:
        traces = []
        for amplitude in amplitudes:
            u, previous = step(u, previous, c2), u
            u[20, 30] += amplitude
            traces.append(u[rows, columns])
        return u, previous, torch.stack(traces)

    u, previous, parts = torch.zeros_like(c2), torch.zeros_like(c2), []
    for amplitudes in wavelet.split(50):
        u, previous, part = checkpoint(some_steps, u, previous, amplitudes, use_reentrant=False)
        parts.append(part)
    return torch.cat(parts)


class Shot(NamedTuple):
    #: The function that autofuse gets.
    decorated: Callable[..., Tensor]
    #: Takes that function, or its fused form, and the inputs. Returns the receivers' traces.
    run: Callable[..., Tensor] = lambda function, *arguments: function(*arguments)
    make_inputs: Callable[[int, int, Device], Arguments] = seismic.make_inputs
    steps: int = 1000
    #: Eager keeps every step for its backward pass, and has the memory for only so many.
    eager_steps: int = 1000


SHOTS = {
    "shot": Shot(seismic.shot),
    "step": Shot(wave_step, shot_by_steps),
    "checkpointed_step": Shot(wave_step, checkpointed_shot),
    "convolving_step": Shot(convolving_step, convolving_shot),
    "convolving_shot": Shot(partial(convolving_shot, convolving_step)),
    # The histories of these two do not fit in memory, so autofuse keeps checkpoints.
    "long_shot": Shot(seismic.shot, steps=8000, eager_steps=150),
    "shot_3d": Shot(shot_3d, make_inputs=_inputs_3d, steps=4000, eager_steps=150),
}


def _gradient(run: Callable[..., Tensor], c2: Tensor, *others: Tensor) -> Tensor:
    c2 = c2.detach().requires_grad_()
    return torch.autograd.grad(run(c2, *others).square().sum(), c2)[0]


def _deepwave_shot(c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    import deepwave

    warnings.simplefilter("ignore", deepwave.ZeroWidthFaceWarning)
    return deepwave.scalar(
        c2.sqrt(),
        1.0,
        1.0,
        source_amplitudes=wavelet[None, None],
        source_locations=rows.new_tensor([[[20, 30]]]),
        receiver_locations=torch.stack([rows, columns], -1)[None],
        accuracy=4,
        pml_width=0,
        pml_freq=0.02,
        courant_number=0.7,  # or it would take two steps for each of ours
        check_output_finite=False,
    )[-1]


def _deepwave_shot_in_eager(c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Deepwave's edges are walls, it scales the source by -c², and it records before each step."""
    return convolving_shot(convolving_step, c2, -c2[20, 30] * wavelet, rows, columns)[:-1]


def _peak_of_process(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_loop_gradient(job: Job) -> None:
    shot = SHOTS[job.name]
    steps = job.options.steps or shot.steps
    checked_steps = min(steps, shot.eager_steps)
    timed, checked = (shot.make_inputs(job.n, each, job.device) for each in (steps, checked_steps))
    fused = job.fuse(shot.decorated)
    ours, eager = partial(shot.run, fused), partial(shot.run, shot.decorated)

    def autofuse() -> Contender:
        call = partial(_gradient, ours, *timed)
        _gradient(torch.mul, timed[0], timed[0])  # autograd starts its threads on first use
        time_first_call(job, call)
        job.row.figures["peak of the process, GB"] = _peak_of_process(job.device) / 1e9
        job.finish_race(fused)
        return Contender(call, partial(_gradient, ours, *checked), steps=steps)

    def forward() -> Contender:
        call = partial(ours, *timed)
        call()
        job.finish_race(fused, "forward winner")
        return Contender(call, partial(ours, *checked), partial(eager, *checked), steps=steps)

    def jax() -> Contender:
        return jax_contender(job.device, "seismic_gradient", timed, checked, steps)

    def deepwave() -> Contender:
        require("deepwave")
        answer = partial(_gradient, _deepwave_shot, *checked)
        expected = partial(_gradient, _deepwave_shot_in_eager, *checked)
        return Contender(partial(_gradient, _deepwave_shot, *timed), answer, expected, steps=steps)

    # Autofuse goes first, so that the peak of the process is its own.
    contenders: dict[str, Callable[[], Contender]] = {"autofuse": autofuse, "forward": forward}
    if checked_steps == steps:
        contenders["eager"] = lambda: Contender(partial(_gradient, eager, *timed), steps=steps)
    if job.name == "shot":
        contenders |= {"jax": jax, "deepwave": deepwave}
    job.time(job.prepare(contenders, partial(_gradient, eager, *checked)))


def _shot_sizes(device: str) -> Sizes:
    n, long = (512, {"shot_3d": 256}) if device == "cuda" else (256, {"long_shot": 1024})
    usual = {name: n for name, shot in SHOTS.items() if shot.steps == shot.eager_steps}
    return {name: {"": points} for name, points in (usual | long).items()}


KERNEL_GRADIENTS = Suite(
    "the forward and backward pass of a kernel, against eager and torch.compile",
    lambda device: {name: {"": sizes[device]} for name, sizes in KERNEL_SIZES.items()},
    ("eager", "autofuse", "compile"),
    measure_kernel_gradient,
    Table("µs a call", SPEED_UPS),
)
LOOP_GRADIENTS = Suite(
    "the gradient of a seismic shot, against eager, jax.grad and Deepwave",
    _shot_sizes,
    ("autofuse", "forward", "eager", "jax", "deepwave"),
    measure_loop_gradient,
    Table("µs a step", {f"× {peer}": Ratio([peer]) for peer in ("eager", "jax", "deepwave")}),
)
