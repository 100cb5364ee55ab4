"""Estimates weak scaling on many GPUs, from one rank's measured time and published link speeds.

One process plays a rank of a large mesh, on torch's fake process group. It runs every kernel and
packs and unpacks every halo, but nothing is sent. The time on the wire is added by calculation.
"""

import itertools
import math
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from bench.job import Job, Suite
from bench.measure import Contender
from bench.results import Ratio, Table
from bench.simulations import heat, heat_3d

#: The mesh, the axes of each rank's shard, and its points along each of those on a GPU.
CASES = {
    "2D on 8": ((8,), 2, 16384),
    "2D on 64": ((8, 8), 2, 16384),
    "2D on 512": ((32, 16), 2, 16384),
    "3D on 8": ((8,), 3, 640),
    "3D on 64": ((8, 8), 3, 640),
    "3D on 512": ((8, 8, 8), 3, 640),
}
#: In each direction, for one GPU of a DGX H100: NVLink within a node of 8, else NDR InfiniBand.
NVLINK_BYTES_A_SECOND, INFINIBAND_BYTES_A_SECOND, GPUS_A_NODE = 450e9, 50e9, 8
#: Assumed, for a batch of NCCL's messages.
LATENCY_SECONDS = 30e-6
STEPS = 96


def _plans_of_all_ranks(mesh: Any, own: Any) -> list[Any]:
    """On a periodic grid, every rank needs the same boxes of its neighbours as the first does."""

    def moved(piece: Any, by: tuple[int, ...]) -> Any:
        places = zip(piece.owner, by, mesh.shape, strict=True)
        return piece._replace(owner=tuple((a + b) % size for a, b, size in places))

    return [
        (place, [[moved(piece, place) for piece in stage] for stage in own[1]])
        for place in itertools.product(*map(range, mesh.shape))
    ]


def measure_scaling(job: Job) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from autofuse._sharding import communication

    shape, axes, _ = CASES[job.name]
    dist.init_process_group("fake", rank=0, world_size=math.prod(shape), store=FakeStore())
    own, function = torch.randn([job.n] * axes, device=job.device), heat if axes == 2 else heat_3d
    placements = [Shard(axis) for axis in range(len(shape))]
    sharded = DTensor.from_local(own, init_device_mesh(job.device, shape), placements)
    sent: list[int] = []

    def send_nothing(batch: list[dist.P2POp]) -> list[Any]:
        sent.append(sum(each.tensor.nbytes for each in batch if each.op is dist.isend))
        for each in batch if len(sent) <= STEPS else ():  # the first call's checks read them
            each.tensor.zero_()
        return []

    def contender(u: torch.Tensor) -> Contender:
        fused = job.fuse(function)
        fused(u, STEPS)
        job.finish_race(fused)
        return Contender(partial(fused, u, STEPS), steps=STEPS)

    with (
        mock.patch.object(communication, "from_every_rank", _plans_of_all_ranks),
        mock.patch.object(dist, "batch_isend_irecv", send_nothing),
    ):
        ready = job.prepare(
            {"one GPU": partial(contender, own), "one rank": partial(contender, sharded)}, None
        )
        job.time(ready)
        if len(ready) < 2:
            return
        sent.clear()
        ready["one rank"].call()
    is_one_node = math.prod(shape) <= GPUS_A_NODE
    speed = NVLINK_BYTES_A_SECOND if is_one_node else INFINIBAND_BYTES_A_SECOND
    wire = sum(LATENCY_SECONDS + size / speed for size in sent) / STEPS
    alone, rank = job.row.seconds("one GPU"), job.row.seconds("one rank")
    assert alone and rank
    job.row.figures |= {
        "steps an exchange": STEPS // len(sent),
        "µs on the wire": wire * 1e6,
        "estimated efficiency": alone / (rank + wire),
    }


SCALING = Suite(
    "an estimate of heat's weak scaling on 8 to 512 GPUs, from one rank without its messages",
    lambda device: {
        name: {"": n if device == "cuda" else n // 8} for name, (_, _, n) in CASES.items()
    },
    ("one GPU", "one rank"),
    measure_scaling,
    Table("µs a step", {"× one GPU": Ratio(["one GPU"], "one rank")}),
)
