"""Sharded heat diffusion, against the same shards with no exchange and against eager DTensor.

torchrun --standalone --nproc-per-node 2 -m bench.sharded
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from autofuse import autofuse
from bench.environment import empty_cache
from bench.loops import heat
from bench.summary import table

_ROUNDS, _EAGER_STEPS = 9, 4


def heat_step(u: Tensor) -> Tensor:
    return heat(u, 1)


def _stepping(step: Callable[[Tensor], Tensor], u: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        u = step(u)
    return u


def _eager(u: Any) -> Any:
    """A user would cut the gathered result up again."""
    result: Any = heat_step(u)
    return result.redistribute(placements=u.placements)


def _seconds(call: Callable[[], Any]) -> float:
    """Until the slowest rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - start


def measure(n: int, steps: int) -> list[list[str]]:
    own = torch.randn(n, n, generator=torch.Generator().manual_seed(dist.get_rank()))
    u = DTensor.from_local(own, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])
    calls = {("eager", True): (partial(_stepping, _eager, u, _EAGER_STEPS), _EAGER_STEPS)}
    for name, function in ("the loop", heat), ("the step", heat_step):
        for field in u, own:
            fused: Any = autofuse(function)
            run = fused if function is heat else partial(_stepping, fused)
            call = partial(run, field, steps)
            call()
            fused.report()
            calls[name, field is u] = call, steps
    rounds = [
        {k: _seconds(call) / count for k, (call, count) in calls.items()} for _ in range(_ROUNDS)
    ]
    each = {key: statistics.median(times[key] for times in rounds) for key in calls}
    rows = []
    for name in "the loop", "the step":
        ours, alone, eager = each[name, True], each[name, False], each["eager", True]
        times = [f"{seconds * 1e6:,.0f}" for seconds in (ours, alone, eager)]
        rows.append([f"round {name}", *times, f"{alone / ours:.2f}", f"{eager / ours:.1f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="of each rank's square")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    with empty_cache():
        rows = measure(options.size, options.steps)
    if dist.get_rank() == 0:
        columns = ["µs a step", "sharded", "no exchange", "eager", "of no exchange", "× eager"]
        print(table(columns, rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
