"""A plate with a hot edge, on a grid that is sharded among several ranks.

torchrun --nproc-per-node 2 -m kernels.sharded_heat
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

from autofuse import autofuse


@autofuse
def heat(u: Tensor, steps: int) -> Tensor:
    """Relaxes `u` in place, and returns its mean. Autofuse exchanges the rows between ranks."""
    for _ in range(steps):
        u[0] = 1.0
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u.mean()


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    u = zeros(512, 512, device_mesh=mesh, placements=[Shard(0)], dtype=torch.float32)
    mean = heat(u, 2000).item()
    if dist.get_rank() == 0:
        print(f"mean temperature {mean:.5f}")
        print(*heat.report(wait=False).notes, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
