"""A whole simulation, with the decorator round its time loop."""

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
    function: Callable[..., Any]
    make_inputs: Callable[[int, int, Device], Arguments]
    """(n, steps, device) -> the function's positional arguments."""
    steps: int = 1000


def main(simulation: Simulation) -> None:
    """Runs it in eager and then twice fused, and prints the times and the report."""
    from autofuse import autofuse

    parser = argparse.ArgumentParser(description=simulation.function.__doc__)
    parser.add_argument("-n", type=int, default=256, help="points along each axis (default: 256)")
    parser.add_argument("--steps", type=int, default=simulation.steps)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    fused, results = autofuse(simulation.function), []
    for name, function in ("eager", simulation.function), ("first", fused), ("second", fused):
        arguments = simulation.make_inputs(options.n, options.steps, options.device)
        start = time.perf_counter()
        results.append([each.cpu() for each in tensors_in(function(*arguments))])
        seconds, error = time.perf_counter() - start, deviation(results[-1], results[0])
        print(f"{name:>6} run: {seconds:.3f} s, {error:.0e} from eager")
    print(fused.report(wait=False))
