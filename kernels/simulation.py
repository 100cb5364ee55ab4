"""Runs a whole simulation with the decorator round its time loop, and compares it with eager."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernels.case import Arguments, Device, tensors_in
from kernels.runner import deviation


@dataclass(frozen=True)
class Simulation:
    """A function that contains a time loop, and how to call it."""

    function: Callable[..., Any]
    #: Takes (n, steps, device), and returns the function's positional arguments.
    make_inputs: Callable[[int, int, Device], Arguments]
    steps: int = 1000


def main(simulation: Simulation) -> None:
    """Runs once in eager and twice with autofuse, whose first run includes compiling."""
    from autofuse import autofuse  # here, so that importing a simulation needs only torch

    parser = argparse.ArgumentParser(description=simulation.function.__doc__)
    parser.add_argument("-n", type=int, default=256, help="points along each axis (default: 256)")
    parser.add_argument("--steps", type=int, default=simulation.steps)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    fused, results = autofuse(simulation.function), []
    runs: dict[str, Callable[..., Any]] = {
        "eager": simulation.function,
        "autofuse, first run": fused,
        "autofuse, again": fused,
    }
    for name, function in runs.items():
        arguments = simulation.make_inputs(options.n, options.steps, options.device)
        start = time.perf_counter()
        results.append([each.cpu() for each in tensors_in(function(*arguments))])
        seconds, error = time.perf_counter() - start, deviation(results[-1], results[0])
        print(f"{name}: {seconds:.3f} s, deviation from eager {error:.0e}")
    print(fused.report(wait=False))
