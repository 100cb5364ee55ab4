"""Gradients through whole simulations, against eager, `jax.grad` of `lax.scan` and Deepwave.

python -m bench.loop_gradients shot --size 256
python -m bench.loop_gradients shot_3d --size 256 --steps 4000 --alone
"""

import argparse
import os
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autofuse import autofuse
from bench.environment import empty_cache
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.summary import table
from bench.timer import BATCH_SECONDS, Loop, time_interleaved, torch_loop
from kernels import seismic
from kernels.case import Arguments, Device
from kernels.runner import deviation

Step = Callable[[Tensor, Tensor, Tensor], Tensor]
_SECOND_DERIVATIVE = -1 / 12, 4 / 3, -5 / 2, 4 / 3, -1 / 12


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


def rolling_step(u: Tensor, previous: Tensor, c2: Tensor) -> Tensor:
    return 2 * u - previous + c2 * seismic.laplacian(u)


def convolving_step(u: Tensor, previous: Tensor, c2: Tensor, taps: Tensor) -> Tensor:
    along = F.conv2d(u[None, None], taps[None, None, None], padding=(0, 2))
    across = F.conv2d(u[None, None], taps[None, None, :, None], padding=(2, 0))
    return 2 * u - previous + c2 * (along + across)[0, 0]


def stepping(step: Step, c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    u, previous, traces = torch.zeros_like(c2), torch.zeros_like(c2), []
    for t in range(len(wavelet)):
        u, previous = step(u, previous, c2), u
        u[20, 30] += wavelet[t]
        traces.append(u[rows, columns])
    return torch.stack(traces)


def _checkpointed(step: Step, *arguments: Tensor) -> Tensor:
    """A checkpoint for every 50 steps."""
    c2, wavelet, rows, columns = arguments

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


def _with_taps(step: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    taps = arguments[0].new_tensor(_SECOND_DERIVATIVE)
    return stepping(partial(step, taps=taps), *arguments)


class Case(NamedTuple):
    decorated: Callable[..., Tensor]
    #: From that function, or its fused form, and the inputs to the traces.
    run: Callable[..., Tensor] = lambda function, *arguments: function(*arguments)
    make_inputs: Callable[[int, int, Device], Arguments] = seismic.make_inputs


CASES = {
    "shot": Case(seismic.shot),
    "shot_3d": Case(shot_3d, make_inputs=_inputs_3d),
    "step": Case(rolling_step, stepping),
    "checkpointed_step": Case(rolling_step, _checkpointed),
    "convolving_step": Case(convolving_step, _with_taps),
    "convolving_shot": Case(partial(_with_taps, convolving_step)),
}


def _gradient(run: Callable[..., Tensor], c2: Tensor, *others: Tensor) -> Tensor:
    c2 = c2.detach().requires_grad_()
    return torch.autograd.grad(run(c2, *others).square().sum(), c2)[0]


def _xla(arguments: Arguments) -> tuple[Loop, Tensor]:
    import jax

    from bench import jax_loops

    call = jax_loops.seismic_gradient(*(jax.numpy.asarray(a.cpu().numpy()) for a in arguments))
    return Loop(call, jax.block_until_ready), torch.from_numpy(np.array(call()))


def _deepwave(c2: Tensor, wavelet: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The same equation and order. Its edges are walls, and it scales the source by c²."""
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


def _peak_bytes(device: str) -> int:
    """Of the whole process."""
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def measure(name: str, options: argparse.Namespace) -> None:
    case, device = CASES[name], options.device
    arguments = case.make_inputs(options.size, options.steps, device)
    fused = autofuse(case.decorated, **autofuse_options(options))
    ours, eager = (partial(case.run, each) for each in (fused, case.decorated))
    _gradient(torch.mul, arguments[0], arguments[0]).cpu()  # starts autograd's own threads
    start = time.perf_counter()
    found = _gradient(ours, *arguments).cpu()
    first, peak = time.perf_counter() - start, _peak_bytes(device)
    notes = fused.report(wait=not options.first_kernel).notes
    ours(*arguments)
    fused.report(wait=not options.first_kernel)

    calls = {"autofuse": partial(_gradient, ours), "its forward pass alone": ours}
    calls |= {} if options.alone else {"eager": partial(_gradient, eager)}
    calls |= {"Deepwave": partial(_gradient, _deepwave)} if "deepwave" in options.peers else {}
    loops = {label: torch_loop(partial(call, *arguments), device) for label, call in calls.items()}
    others = {} if options.alone else {"eager": loops["eager"].call().cpu()}
    if "xla" in options.peers:
        loops["XLA"], others["XLA"] = _xla(arguments)
    seconds = {k: t.seconds for k, t in time_interleaved(loops, BATCH_SECONDS[device]).items()}
    rows: list[Any] = [
        [
            label,
            f"{each / options.steps * 1e6:,.1f}",
            f"{each / seconds['autofuse']:.2f}",
            f"{deviation([found], [others[label]]):.0e}" if label in others else "",
        ]
        for label, each in seconds.items()
    ]
    print(table([f"{name}, n = {options.size}", "µs a step", "× ours", "from ours"], rows))
    wait = first - seconds["autofuse"]
    print(f"The first gradient took {wait:.1f} s more, and {peak / 1e9:.2f} GB.", *notes, sep="\n")


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = parser_with_device_and_out("python -m bench.loop_gradients", __doc__)
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    parser.add_argument("--size", type=int, default=256, metavar="N")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--peers", nargs="+", choices=["xla", "deepwave"], default=[])
    parser.add_argument("--alone", action="store_true", help="eager would run out of memory")
    parser.add_argument("--first-kernel", action="store_true", help="do not finish the races")
    add_autofuse_options(parser)
    options = parser.parse_args()
    if options.peers and options.cases != ["shot"]:
        parser.error("the peers run only `shot`")
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    for name in options.cases:
        with empty_cache():
            measure(name, options)


if __name__ == "__main__":
    main()
