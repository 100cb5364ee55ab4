"""Measures the microseconds that the decorator adds to a call, with one tensor and with five."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from autofuse import autofuse
from bench.environment import describe, empty_cache
from bench.options import parser_with_device_and_out
from bench.results import write_json
from bench.summary import table
from bench.targets import Verdict
from bench.timer import time_interleaved, torch_loop

# Many short batches: the answer is a small difference, so drift matters more than resolution.
BATCH_SECONDS = 0.005
ROUNDS = 101
TARGET_MICROSECONDS = 3


def one_tensor(a: Tensor) -> Tensor:
    return a + a


def five_tensors(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    return a + b + c + d + e


def measure(function: Callable[..., Tensor], device: str) -> dict[str, float]:
    """Microseconds a call. With eager as the only candidate, the difference is all dispatch."""
    tensors = [torch.rand(8, device=device) for _ in range(function.__code__.co_argcount)]
    decorated = autofuse(function, candidates=["eager"])
    decorated(*tensors)
    if decorated.report().source == "fallback":
        raise SystemExit(f"this would time the fallback path: {decorated.report().reason}")
    loops = {
        "plain": torch_loop(partial(function, *tensors), device),
        "decorated": torch_loop(partial(decorated, *tensors), device),
    }
    timings = time_interleaved(loops, BATCH_SECONDS, ROUNDS)
    plain, with_decorator = (timings[name].seconds * 1e6 for name in loops)
    return {"plain": plain, "decorated": with_decorator, "added": with_decorator - plain}


def main() -> None:
    options = parser_with_device_and_out("python -m bench.dispatch", __doc__).parse_args()
    with empty_cache():
        figures = {
            "one tensor": measure(one_tensor, options.device),
            "five tensors": measure(five_tensors, options.device),
        }
    added = figures["one tensor"]["added"]
    target = f"dispatch adds at most {TARGET_MICROSECONDS} µs with one tensor"
    verdict = Verdict(target, added <= TARGET_MICROSECONDS, f"{added:.2f} µs")
    write_json(
        options.out / "dispatch.json",
        {"environment": describe(options.device), "microseconds": figures, "target": str(verdict)},
    )
    lines = [[name, *(f"{value:.2f}" for value in row.values())] for name, row in figures.items()]
    print(table(["µs a call", "plain", "decorated", "added"], lines), verdict, sep="\n\n")


if __name__ == "__main__":
    main()
