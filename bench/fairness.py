"""How often does the race's timer let a challenger displace a leader that is the same code?"""

import argparse
from functools import partial

import torch

from autofuse._tuning import timing
from bench.options import parser_with_device_and_out
from bench.results import write_json
from kernels import GALLERY

MOST_UPSETS_IN_100 = 2
CASES = ("weno5", "heat", "shallow_water", "gray_scott")


def upsets(options: argparse.Namespace, name: str, size: str) -> int:
    case, device = GALLERY[name], torch.device(options.device)
    arguments = case.make_inputs(case.sizes[device.type][size], case.dtype, device)
    call = partial(case.function, *arguments)
    return sum(
        timing.duel(*(timing.Stopwatch(call, device).batch for _ in range(2))).challenger_wins
        for _ in range(options.races)
    )


def main() -> None:
    parser = parser_with_device_and_out("python -m bench.fairness", __doc__)
    parser.add_argument("--races", type=int, default=100, help="for each kernel (default: 100)")
    parser.add_argument("--cases", nargs="+", choices=list(GALLERY), default=CASES, metavar="NAME")
    parser.add_argument("--size", choices=["small", "large"], default="small")
    options = parser.parse_args()
    counts = {}
    for name in options.cases:
        counts[name] = upsets(options, name, options.size)
        print(f"{name}/{options.size}: {counts[name]} of {options.races} races", flush=True)
    met = 100 * max(counts.values()) <= MOST_UPSETS_IN_100 * options.races
    target = f"an identical candidate displaces the leader in at most {MOST_UPSETS_IN_100} of 100"
    print(f"{'pass' if met else 'MISS'}: {target}")
    summary = {"races": options.races, "size": options.size, "upsets": counts, "met": met}
    write_json(options.out / "fairness.json", summary)


if __name__ == "__main__":
    main()
