"""Heat on a grid that is sharded among ranks, on the CPU. Each rank has a square of its own.

torchrun --standalone --nproc-per-node 2 -m bench sharded
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from bench.job import Job, Suite, Unavailable
from bench.measure import Contender
from bench.results import Ratio, Table
from bench.simulations import heat, heat_by_steps, heat_step

STEPS, EAGER_STEPS, CHECKED_STEPS = 1000, 4, 40


def _eager_step(u: Any) -> Any:
    """Eager's `roll` gathers the whole grid on every rank, so a user would shard it again."""
    result: Any = heat_step(u)
    return result.redistribute(placements=u.placements)


def _wait_for_all_ranks(result: object) -> None:
    dist.barrier()


def measure_sharded(job: Job) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    if "RANK" not in os.environ:
        raise Unavailable("run it as: torchrun --standalone --nproc-per-node 2 -m bench sharded")
    dist.init_process_group("gloo")
    loop_steps = job.options.steps or STEPS
    own = torch.randn(job.n, job.n, generator=torch.Generator().manual_seed(dist.get_rank()))
    sharded = DTensor.from_local(own, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])

    def whole(u: Any) -> torch.Tensor:
        return u.full_tensor() if isinstance(u, DTensor) else u

    def eager() -> Contender:
        call = partial(heat_by_steps, _eager_step, sharded, EAGER_STEPS)
        return Contender(call, wait=_wait_for_all_ranks, steps=EAGER_STEPS)

    def autofuse(name: str, function: Callable[..., Any], u: torch.Tensor) -> Contender:
        fused = job.fuse(function)
        run = partial(fused, u) if function is heat else partial(heat_by_steps, fused, u)
        steps = loop_steps if function is heat else -(-loop_steps // 5)  # that takes far longer
        run(steps)
        job.finish_race(fused, f"{name} winner")
        return Contender(
            partial(run, steps),
            answer=lambda: whole(run(CHECKED_STEPS)),
            expected=lambda: heat(whole(u), CHECKED_STEPS),
            wait=_wait_for_all_ranks,
            steps=steps,
        )

    # "Alone" is the same work with no exchange: each rank's square is a periodic grid of its own.
    contenders: dict[str, Callable[[], Contender]] = {"eager": eager}
    for place, function in ("loop", heat), ("step", heat_step):
        for name, u in (place, sharded), (f"{place} alone", own):
            contenders[name] = partial(autofuse, name, function, u)
    job.time(job.prepare(contenders, expected=None), batch_seconds=0)
    dist.destroy_process_group()


SHARDED = Suite(
    "heat on several ranks, with the decorator round the loop or the step (needs torchrun)",
    lambda device: {"heat": {"": 2048}},
    ("eager", "loop", "loop alone", "step", "step alone"),
    measure_sharded,
    Table("µs a step", {f"{x} × alone": Ratio([f"{x} alone"], x) for x in ("loop", "step")}),
)
