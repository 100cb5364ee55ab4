"""Generates time loops of stencils, runs them several steps at a time, and compares with eager.

    cd tests; python -m stencil.blocked_programs FIRST COUNT [cpu | cuda | emulated]

They use only arithmetic that a kernel rounds as eager does, so any difference is a bug.
"""

import contextlib
import dataclasses
import math
import random
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from seed_runner import assert_none_rejected, run_seeds
from stencil import emulator

from autofuse import autofuse
from autofuse._backends import stencil
from autofuse._dispatch import back_off, loop_specialization
from autofuse._dispatch.graphs import first_kernel
from autofuse._stencil import blocking, compiler
from autofuse._stencil.planning.schedule import SCHEDULES, STREAMED
from autofuse._stencil.runtime.blocked_loop import BlockedLoop
from autofuse._tuning import timing

ROWS = 40
#: The time steps to choose from. Each works on grids of two axes and of three.
UPDATES = [
    "u = u + 0.1 * rolled_sum(u)",
    "u = u + c * (u.roll(2, 0) - u.roll(-1, -1) + u.roll((1, -1), (-2, -1)))",
    "u, v = 2 * u - v + c * rolled_sum(u), u",
    "u, v = u + 0.1 * padded_sum(u, MODE) - c * v, v + 0.1 * padded_sum(v, MODE) + c * u",
    "u = u + dt * padded_sum(u, MODE)",
    "u[inner] += 0.1 * sliced_sum(u)",
    "v[inner] = u[inner] + 0.1 * sliced_sum(u); u, v = v, u",
    "w[inner] = 2 * u[inner] - v[inner] + c[inner] * sliced_sum(u); v, u, w = u, w, v",
    "v = u.clone(); u[inner] = v[inner] + c[inner] * sliced_sum(v)",
    "x -= 0.3 * (u[1:] - u[:-1]); y -= 0.3 * (u[..., 1:] - u[..., :-1]); "
    "u[1:-1] -= c[1:-1] * (x[1:] - x[:-1]); u[..., 1:-1] -= 0.3 * (y[..., 1:] - y[..., :-1])",
    "x = x - 0.3 * u.diff(dim=0); u = u - c * F.pad(x, (0, 0) * (u.ndim - 1) + (1, 1)).diff(dim=0)",
    "v = u + 0.1 * rolled_sum(u); u = 0.5 * (u + v + 0.1 * rolled_sum(v))",
    "flux = (c + c.roll(-1, 0)) * (u.roll(-1, 0) - u); u = u + flux - flux.roll(1, 0)",
    "q = torch.stack([q[0] + c * rolled_sum(q[1]), q[1] - c * q[0].roll(1, -1), q[0]])",
    "q = q + c * (q.roll(1, 1) - q.roll(1, -1))",
]
EXTRAS = [
    "u[0] = 0; u[..., -1] = 1",
    "u[0] = u[1]; u[-1] = u[-2]; u[..., 0] = u[..., 1]; u[..., -1] = u[..., -2]",
    "u[-1] = 2 * u[-2] - u[-3]",
    "u[0] = u[-2]; u[-1] = u[1]",
    "u[13, ..., 17] += table[n]",
    "u[3, ..., 5:20] = math.sin(n)",
    "u[rows[:3], ..., columns[:3]] += table[n]",
    "u = u * profile",
    "u = torch.where(c > 0.01, u, 0.0)",
    "u = u + 0.01 * forcing[n % 3]",
    "w += u * math.cos(n)",
    "kept.append(u[rows, ..., columns])",
    "kept.append(u[5, ..., ::4].clone())",
    "record[n] = u[7, ..., 9].flatten()[0]",
    "record[n + 1] = 0.5 * record[n] + u[2, ..., 3].flatten()[0]",
    "dt = dt * 0.99",
]
MODES = ["circular", "replicate", "reflect", "constant"]


def rolled_sum(u):
    return sum(u.roll(1, axis) + u.roll(-1, axis) - 2 * u for axis in range(u.ndim))


def sliced_sum(u):
    def moved(axis, by):
        return u[
            tuple(slice(1 + by * (n == axis), size - 1 + by * (n == axis)) for n, size in axes)
        ]

    axes = list(enumerate(u.shape))
    return sum(moved(axis, 1) + moved(axis, -1) - 2 * moved(axis, 0) for axis in range(u.ndim))


def padded_sum(u, mode):
    return sliced_sum(F.pad(u[None, None], (1, 1) * u.ndim, mode)[0, 0])


def source(seed):
    draw = random.Random(seed)
    update = UPDATES[seed % len(UPDATES)].replace("MODE", repr(draw.choice(MODES)))
    lines = [update, *draw.sample(EXTRAS, k=draw.randint(0, 3))]
    if draw.random() < 0.25:
        draw.shuffle(lines)
    body = "".join(f"        {line}\n" for line in lines)
    return (
        "def program(u, v, w, x, y, q, c, profile, forcing, rows, columns, table, record, steps):\n"
        "    kept, dt, inner = [], 0.1, (slice(1, -1),) * u.ndim\n"
        f"    for n in range(steps):\n{body}"
        "    return u, v, w, x, y, q, kept\n"
    )


def arguments(seed, steps, device):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed + steps)
    dtype = draw.choice([torch.float32, torch.float32, torch.float64])
    shape = draw.choice([(150, 400), (61, 131), (90, 259), (26, 37, 132), (21, 30, 43)])

    def noise(*shape):
        return torch.rand(shape, generator=generator, dtype=dtype).to(device)

    u, v, w, c = (noise(*shape) for _ in range(4))
    if draw.random() < 0.15:  # at an address that no vector is aligned to
        u = noise(math.prod(shape) + 1)[1:].view(shape)
    staggered = noise(shape[0] - 1, *shape[1:]), noise(*shape[:-1], shape[-1] - 1)
    rows = torch.randint(-6, -2, (12,), generator=generator).to(device)
    columns = torch.randperm(shape[-1], generator=generator)[:12].to(device)
    fixed = c / 8, 1 - noise(shape[-1]) / 8, noise(3, *shape), rows, columns, noise(ROWS)
    return u, v, w, *staggered, noise(3, *shape), *fixed, noise(ROWS), steps


@contextlib.contextmanager
def blocked_whenever_possible(target, choice=0):
    """Forces temporal blocking on any grid. Yields a list of the steps a pass of each use."""
    schedules = STREAMED["cpu" if target == "cpu" else "cuda"]
    schedule = schedules[choice % len(schedules)]
    schedule = dataclasses.replace(schedule, tile_bytes=schedule.tile_bytes // (1 + choice % 4))
    runs, passes = [], BlockedLoop._passes

    def translations(self, job, _=None):
        offered = [schedule, SCHEDULES[schedule.target][0]]
        for each in compiler.translations(job.graph, schedules=offered):
            yield emulator.for_cpu(job, each) if target == "emulated" else each

    def counted(self, *args):
        runs.append(self.steps_a_pass)
        return passes(self, *args)

    with (
        mock.patch.dict(blocking.LEAST_BYTES, cpu=0, cuda=0),
        mock.patch.object(stencil.StencilBackend, "translations", translations),
        mock.patch.object(first_kernel, "_faster_loop", lambda job, *blocked: blocked),
        mock.patch.object(timing, "MARGIN", -math.inf),
        mock.patch.object(back_off, "_MOST_LOST_SECONDS", math.inf),
        mock.patch.object(BlockedLoop, "_passes", counted),
    ):
        yield runs


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] * torch.is_tensor(value)


def assert_identical(function, fused, make_arguments, label=""):
    """Compares results and arguments with eager's, and also which of them are the same object."""
    ours, theirs = (_tensors([(args := make_arguments()), f(*args)]) for f in (fused, function))
    assert [[a is b for a in ours] for b in ours] == [[a is b for a in theirs] for b in theirs], (
        label
    )
    for number, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert torch.equal(got, expected), f"tensor {number} differs\n{label}"


def check(seed, target="cpu"):
    """Returns the steps a pass, or 1 without blocking. Raises if a result differs from eager's."""
    namespace, device = dict(globals()), "cuda" if target == "cuda" else "cpu"
    exec(text := source(seed), namespace)
    fused = autofuse(eager := namespace["program"], candidates=["stencil"])
    with (
        blocked_whenever_possible(target, seed // len(UPDATES)) as runs,
        mock.patch.object(
            loop_specialization.LoopSpecialization, "limit", lambda _: 17 + seed % 16
        ),
    ):
        for steps in 37, 24:
            runs.clear()
            assert_identical(eager, fused, lambda n=steps: arguments(seed, n, device), text)
    report = fused.report(wait=False)
    assert_none_rejected(report.graphs or [report], text)
    return max(runs, default=1)


def main(first, count, target="cpu"):
    depths, differing = run_seeds(lambda seed: check(seed, target), first, count)
    print(f"{count} programs, {differing} differ. Steps a pass: {depths}")
    return differing


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
