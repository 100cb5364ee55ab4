"""Runs a kernel's time loop under autofuse, checks it against eager and prints the speed-up."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from kernels.case import Arguments, Case, tensors_in

DTYPES = {"float32": torch.float32, "float64": torch.float64}


def simulate(
    case: Case, function: Callable[..., Any], arguments: Arguments, steps: int
) -> Arguments:
    """The arguments after `steps` time steps with `function` as the kernel."""
    for _ in range(steps):
        arguments = case.advance(arguments, function(*arguments))
    return arguments


def deviation(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest error in any field, relative to the field's largest value. NaN if any is NaN."""
    errors = [
        (ours - theirs).abs().max() / theirs.abs().max().clamp(min=torch.finfo(theirs.dtype).tiny)
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def allowed_deviation(dtype: torch.dtype) -> float:
    """Half the digits. Rounding errors grow over many steps, but a wrong stencil errs far more."""
    return float(torch.finfo(dtype).eps ** 0.5)


def main(case: Case) -> None:
    from autofuse import autofuse, timeit  # here, so that importing a kernel needs only torch

    options = _parse_options(case)
    device = torch.device(options.device)
    n = options.n or case.sizes[device.type]["large"]
    fused = autofuse(case.function)

    def start() -> Arguments:
        return case.make_inputs(n, DTYPES[options.dtype], device)

    print(f"{case.function.__name__}: n = {n}, {options.dtype}, {device}, {options.steps} steps")
    final = simulate(case, fused, start(), options.steps)
    print(fused.report())

    expected = simulate(case, case.function, start(), options.steps)
    error = deviation(tensors_in(final), tensors_in(expected))
    print(f"deviation from eager after {options.steps} steps: {error:.1e}")
    if not error <= allowed_deviation(DTYPES[options.dtype]):
        raise SystemExit("the result differs from eager's by more than rounding")

    before = timeit(case.function, *expected).seconds
    after = timeit(fused, *final).seconds
    print(f"a call takes {before * 1e6:,.1f} µs in eager and {after * 1e6:,.1f} µs with autofuse")
    print(f"speed-up over eager: {before / after:.1f}×")


def _parse_options(case: Case) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=case.function.__doc__)
    parser.add_argument("--n", type=_positive, help="points along each axis (default: large)")
    parser.add_argument("--dtype", choices=DTYPES, default=str(case.dtype).removeprefix("torch."))
    parser.add_argument(
        "--device",
        choices=list(case.sizes),
        default="cuda" if torch.cuda.is_available() else "cpu",
    )
    parser.add_argument("--steps", type=_positive, default=20, help="time steps (default: 20)")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this torch sees no CUDA device")
    return options


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
