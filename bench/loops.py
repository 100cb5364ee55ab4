"""Suites that put the decorator round a whole time loop, against JAX's compiled loop and Devito."""

import itertools
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.gallery import copy_contender, import_jax
from bench.job import Job, Sizes, Suite, require
from bench.measure import Contender, synchronize
from bench.results import Ratio, Table
from bench.simulations import SIMULATIONS
from kernels.case import Arguments

SMALL_LOOPS = ("heat", "wave", "seismic", "conjugate_gradients", "cavity", "particle_in_cell")
#: The fields that a step reads plus those that it writes, and the grid on a CPU and on a GPU.
LARGE = {
    "heat": (2, 4096, 8192),
    "wave": (4, 4096, 4096),
    "seismic": (4, 4096, 4096),
    "reaction": (4, 4096, 4096),
    "maxwell": (6, 4096, 4096),
    "heat_3d": (2, 256, 480),
    "wave_3d": (4, 256, 480),
    # These two were written after the compiler was tuned, and have no twins.
    "phase_separation": (2, 4096, 4096),
    "tsunami": (9, 4096, 4096),
}
LARGE_STEPS = 96
#: Eager is slow on a large grid. This is two passes of the deepest blocking, and a remainder.
LARGE_CHECKED_STEPS = 19


def time_first_call(job: Job, call: Callable[[], Any]) -> None:
    """Notes how much longer the first call takes than the second."""
    seconds = []
    for _ in range(2):
        synchronize()
        began = time.perf_counter()
        call()
        synchronize()
        seconds.append(time.perf_counter() - began)
    job.row.figures["first result late by, s"] = seconds[0] - seconds[1]


def jax_contender(
    device: str, twin: str, timed: Arguments, checked: Arguments, steps: int
) -> Contender:
    """The function `twin` of `jax_loops.py`, given the inputs to time and those to check."""
    jax = import_jax(device)
    from bench import jax_loops

    def convert(value: Any) -> Any:
        return jax.numpy.asarray(value.cpu().numpy()) if torch.is_tensor(value) else value

    call, answer = (getattr(jax_loops, twin)(*map(convert, each)) for each in (timed, checked))
    jax.block_until_ready(call())  # compiles now, and not while the other jobs are paused
    return Contender(call, answer, wait=jax.block_until_ready, steps=steps)


class TimeLoop:
    """The contenders of one simulation. Each is timed over `steps`, and checked over `checked`."""

    def __init__(self, job: Job, steps: int, checked: int) -> None:
        self.job, self.steps, self.checked = job, steps, min(checked, steps)
        self.function = SIMULATIONS[job.name].function

    def inputs(self, steps: int) -> Arguments:
        return SIMULATIONS[self.job.name].make_inputs(self.job.n, steps, self.job.device)

    def expected(self) -> Any:
        return self.function(*self.inputs(self.checked))

    def eager(self) -> Contender:
        return Contender(partial(self.function, *self.inputs(self.checked)), steps=self.checked)

    def autofuse(self) -> Contender:
        fused = self.job.fuse(self.function)
        call = partial(fused, *self.inputs(self.steps))
        time_first_call(self.job, call)
        self.job.finish_race(fused)
        return Contender(
            call, lambda: fused(*self.inputs(self.checked)), steps=self.steps, reports_memory=True
        )

    def jax(self) -> Contender:
        timed, checked = self.inputs(self.steps), self.inputs(self.checked)
        return jax_contender(self.job.device, self.job.name, timed, checked, self.steps)

    def devito(self) -> Contender:
        """Heat or waves, with the fastest of eight settings, each with Devito's own autotuning."""
        require("devito")
        import devito

        devito.configuration.update("log-level", "ERROR")
        arguments, is_wave = self.inputs(self.steps), self.job.name.startswith("wave")
        first, order = arguments[0], 2 if is_wave else 1
        grid = devito.Grid(first.shape, extent=tuple(n - 1 for n in first.shape))
        u = devito.TimeFunction(name="u", grid=grid, time_order=order, space_order=2 * order)
        u.data[:] = first.numpy()
        if is_wave:
            c2 = devito.Function(name="c2", grid=grid)
            c2.data[:] = arguments[2].numpy()
            update = 2 * u - u.backward + c2 * u.laplace
        else:
            update = u + 0.4 / 2 ** (first.ndim - 1) * u.laplace

        calls = []
        for mode, levels, inner in itertools.product(("advanced", "advanced-fsg"), (1, 2), (0, 1)):
            settings = {"openmp": True, "blocklevels": levels, "blockinner": bool(inner)}
            equation = devito.Eq(u.forward, update)
            operator = devito.Operator(equation, subs=grid.spacing_map, opt=(mode, settings))
            given = {"time_M": self.steps + order - 2, "nthreads": torch.get_num_threads()}
            chosen = operator.arguments(**given, autotune=("aggressive", "preemptive"))
            blocks = {k: size for k, size in chosen.items() if k.endswith("_size") and "blk" in k}
            calls.append(partial(operator.apply, **given, **blocks))
        fastest = min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=2)))

        # Devito's edges are walls and eager's are periodic, so compare where neither has reached.
        steps = 5
        inside = (slice(order * steps, -order * steps),) * first.ndim

        def answer() -> Any:
            u.data[:] = first.numpy()
            fastest(time_M=steps + order - 2)
            return u.data[(steps + order - 1) % (order + 1)][inside]

        def expected() -> Any:
            return self.function(*self.inputs(steps))[inside]

        return Contender(fastest, answer, expected, steps=self.steps)


def measure_loop(job: Job) -> None:
    usual_steps = SIMULATIONS[job.name].steps
    loop = TimeLoop(job, job.options.steps or usual_steps, checked=usual_steps)
    contenders = {"autofuse": loop.autofuse, "eager": loop.eager, "jax": loop.jax}
    job.time(job.prepare(contenders, loop.expected))


def measure_large_loop(job: Job) -> None:
    loop = TimeLoop(job, job.options.steps or LARGE_STEPS, LARGE_CHECKED_STEPS)
    field = loop.inputs(1)[0]
    bytes_a_step = LARGE[job.name][0] * field.numel() * field.element_size()
    contenders: dict[str, Callable[[], Contender]] = {
        "autofuse": loop.autofuse,
        "copy": partial(copy_contender, bytes_a_step, job.device),
    }
    if job.name not in ("phase_separation", "tsunami"):
        contenders["jax"] = loop.jax
    if job.name.startswith(("heat", "wave")) and job.device == "cpu":
        contenders["devito"] = loop.devito
    job.time(job.prepare(contenders, loop.expected))


def _small_sizes(device: str) -> Sizes:
    sizes = (256, 512) if device == "cuda" else (64, 256)
    return {name: {str(n): n for n in sizes} for name in SMALL_LOOPS}


def _large_sizes(device: str) -> Sizes:
    return {name: {"": gpu if device == "cuda" else cpu} for name, (_, cpu, gpu) in LARGE.items()}


LOOPS = Suite(
    "whole simulations, against eager and JAX's scan or while_loop",
    _small_sizes,
    ("autofuse", "eager", "jax"),
    measure_loop,
    Table("µs a step", {"× eager": Ratio(["eager"]), "× jax": Ratio(["jax"])}),
    slowest=("cavity",),
)
LARGE_LOOPS = Suite(
    "time loops on grids far larger than the cache, against a copy, JAX and Devito",
    _large_sizes,
    ("autofuse", "copy", "jax", "devito"),
    measure_large_loop,
    Table("µs a step", {f"× {peer}": Ratio([peer]) for peer in ("copy", "jax", "devito")}),
    slowest=("wave_3d", "heat_3d"),
)
