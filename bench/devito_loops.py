"""Heat and acoustic waves as Devito's users write them. Its edges are walls, and ours periodic."""

import itertools
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import devito
import torch

from kernels.case import Arguments


def tuned(name: str, arguments: Arguments) -> Callable[[], Any]:
    """A call that runs all steps, with the fastest of Devito's options and its own autotuning."""
    first, steps, is_wave = arguments[0], arguments[-1], name.startswith("wave")
    devito.configuration.update("log-level", "ERROR")
    grid = devito.Grid(first.shape, extent=tuple(n - 1 for n in first.shape))
    order = 2 if is_wave else 1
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
        given = {"time_M": steps - (not is_wave), "nthreads": torch.get_num_threads()}
        chosen = operator.arguments(**given, autotune=("aggressive", "preemptive"))
        sizes = {
            key: size for key, size in chosen.items() if key.endswith("_size") and "blk" in key
        }
        calls.append(partial(operator.apply, **given, **sizes))
    return min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=2)))
