"""Runs scenarios on several gloo ranks. Each compares with the unsharded function, on every rank.

cd tests; python -m sharding.ranks 2,2 stencils loops
cd tests; python -m sharding.ranks 3 generated:0:100
"""

import contextlib
import datetime
import io
import math
import os
import random
import sys
import tempfile
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from stencil import blocked_programs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map

from autofuse import autofuse
from autofuse._sharding import communication, runner
from kernels import GALLERY, conjugate_gradients, seismic

TIMEOUT_SECONDS = 60


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def sharded(tensor, mesh, least=256):
    """A field along its last axes, and anything smaller replicated."""
    if not torch.is_tensor(tensor):
        return tensor
    is_field = tensor.ndim >= 2 and tensor.numel() >= least
    placements = [Shard(tensor.ndim - 2 + n) if is_field else Replicate() for n in range(mesh.ndim)]
    whole = tensor.detach().clone()
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).requires_grad_(
        tensor.requires_grad
    )


def gathered(value):
    return tree_map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, value)


@contextlib.contextmanager
def counting():
    """The elements that this rank sends as halos, its exchanges, and its gathers by DTensor."""
    counts, transfer = (
        types.SimpleNamespace(sent=0, exchanges=0, gathers=0),
        communication._transfer,
    )
    gather = Shard._to_replicate_tensor

    def counted(sent, received):
        counts.sent += sum(tensor.numel() for tensor, _ in sent)
        counts.exchanges += bool(sent or received)
        transfer(sent, received)

    def counted_gather(*args, **kwargs):
        counts.gathers += 1
        return gather(*args, **kwargs)

    with (
        mock.patch.object(communication, "_transfer", counted),
        mock.patch.object(Shard, "_to_replicate_tensor", counted_gather),
    ):
        yield counts


def check(function, make_arguments, mesh, fused=None, gathers=False):
    """The report as text, the result, and the counts."""
    fused, arguments, plain = fused or autofuse(function), make_arguments(), make_arguments()
    arguments = [sharded(each, mesh) for each in arguments]
    with counting() as counts:
        result = fused(*arguments)
    torch.testing.assert_close(gathered([result, arguments]), [function(*plain), list(plain)])
    report = "\n".join(map(str, [fused.report(wait=False), *fused.report(wait=False).notes]))
    assert bool(counts.gathers) == gathers, report
    assert gathers or "each rank computes its own shard" in report, report
    return report, result, counts


def laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def heat(u, steps):
    for _ in range(steps):
        u = u + 0.1 * laplacian(u)
    return u


def stencils(mesh):
    _, result, counts = check(laplacian, lambda: [noise(36, 48)], mesh)
    rows, columns = result.to_local().shape
    assert counts.sent == 2 * columns + 2 * rows * (mesh.ndim > 1) and counts.exchanges == 1
    assert result.placements == sharded(noise(36, 48), mesh).placements
    for name in "shallow_water", "fdtd", "gray_scott":
        case = GALLERY[name]
        check(case.function, lambda case=case: case.make_inputs(17, torch.float64, "cpu"), mesh)
    report, *_ = check(
        lambda u: torch.fft.fft(laplacian(u), dim=0).abs(), lambda: [noise(20, 24)], mesh
    )
    assert "`_fft_r2c` has no local form, and gathers a [20, 24]" in report


def loops(mesh):
    report, _, counts = check(heat, lambda: [noise(900, 1100), 41], mesh)
    assert "16 steps for each exchange" in report and counts.exchanges == 2 + 2 + 1
    check(seismic.shot, lambda: seismic.make_inputs(64, 30, "cpu"), mesh)
    solve = conjugate_gradients.SIMULATION
    check(solve.function, lambda: solve.make_inputs(24, 20, "cpu"), mesh)


def gradients(mesh):
    def shot(c, scale, rows):
        u, previous, traces = torch.zeros_like(c), torch.zeros_like(c), []
        for _ in range(5):
            u, previous = 2 * u - previous + c * scale * laplacian(u), u
            u[7, 9] += 1.0
            u[0] = u[1]
            traces.append(u[rows, rows])
        return torch.stack(traces), u / u.norm()

    def run(function, prepare, create_graph):
        c, scale, unused = (
            prepare(x.requires_grad_()) for x in (noise(17, 19) / 8, noise(19), noise(3))
        )
        traces, u = gathered(function(c, scale, prepare(torch.tensor([6, 8, -9]))))
        loss = traces.square().sum() + (u * noise(17, 19, seed=1)).sum()
        found = torch.autograd.grad(
            loss, [c, scale, unused], create_graph=create_graph, allow_unused=True
        )
        second = torch.autograd.grad(gathered(found[0]).square().sum(), c) if create_graph else ()
        return gathered([traces, u, *found, *second])

    fused = autofuse(shot)
    for create_graph in False, True:
        ours = run(fused, lambda x: sharded(x, mesh), create_graph)
        torch.testing.assert_close(ours, run(shot, lambda x: x, create_graph))
    assert "each rank computes its own shard" in fused.report(wait=False).notes


def printing(mesh):
    def logged(u, rank):
        for n in range(40):
            u = u + 0.1 * laplacian(u)
            u[0] = 0
            if rank == 0 and n % 15 == 14:
                print(n)
        return u

    def interrupted(u, rank):
        v = laplacian(u) * 2
        if rank == 0:
            print("halfway")
        return laplacian(v) * 2

    for function, gathers in (logged, False), (interrupted, True):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            _, result, _ = check(
                function, lambda: [noise(40, 40), dist.get_rank()], mesh, gathers=gathers
            )
        assert bool(printed.getvalue()) == (dist.get_rank() == 0)
        assert result.placements == sharded(noise(40, 40), mesh).placements


def alone(mesh):
    """Rank 0 calls without the others, and then all call what is no stencil."""
    u, w = sharded(noise(30, 30), mesh), sharded(noise(30, 30, seed=1), mesh)
    if dist.get_rank() == 0:
        fused = autofuse(lambda u: (u * 2 + 1).exp())
        torch.testing.assert_close(fused(u).to_local(), (u.to_local() * 2 + 1).exp())
        assert "each rank computes its own shard" in fused.report(wait=False).notes
    fused = autofuse(lambda u, w: (u @ w).relu())
    torch.testing.assert_close(fused(u, w).full_tensor(), noise(30, 30) @ noise(30, 30, seed=1))
    assert "it has no stencil" in fused.report(wait=False).reason


def kernels(mesh):
    """The other scenarios may replay their local graphs."""
    with mock.patch.dict(os.environ, AUTOFUSE_MODE="tune"):
        fused = autofuse(heat)
        check(heat, lambda: [noise(150, 130), 20], mesh, fused)
        assert {graph.winner for graph in fused.report(wait=False).graphs} == {"stencil"}


def failures(mesh):
    def failing(*args):
        if dist.get_rank() == 1:
            raise MemoryError
        return plan(*args)

    plan = runner.local_graph
    with mock.patch.object(runner, "local_graph", failing):
        report, result, _ = check(laplacian, lambda: [noise(30, 30)], mesh, gathers=True)
    assert "rank 1 could not plan its part" in report and not result.placements[0].is_replicate()
    fused = autofuse(lambda u, rows: laplacian(u)[rows, rows])
    with pytest.raises(IndexError):
        fused(*(sharded(each, mesh) for each in (noise(30, 30), torch.tensor([2, 30]))))
    check(fused.__wrapped__, lambda: [noise(30, 30), torch.tensor([2, 29])], mesh, fused)


def lost_writes(mesh):
    def shaken(u):
        u[1:-1] += laplacian(u)[1:-1] + 0 * torch.rand_like(u)[1:-1]

    with pytest.raises(RuntimeError, match="would lose a write"):
        autofuse(shaken)(sharded(noise(30, 30), mesh))


def views(mesh):
    """DTensor's own would be gathered copies, which neither see nor make a write."""

    def across_a_loop(u):
        inner = u[1:-1]
        for _ in range(30):
            u += 0.1 * laplacian(u)
        inner += 1
        return inner * 2

    def across_a_read(u):
        inner = u[1:-1]
        u += laplacian(u) / (2 if u.max().item() > 0 else 3)
        inner -= laplacian(u)[1:-1]

    for function in across_a_loop, across_a_read:
        u, plain = sharded(noise(21, 22), mesh), noise(21, 22)
        result = (fused := autofuse(function))(u)
        torch.testing.assert_close(gathered([result, u]), [function(plain), plain])
        assert "each rank computes its own shard" in str(fused.report(wait=False).notes)


def totals(mesh):
    def eager_sum(u):
        return (u + 0 * torch.rand_like(u)).sum().item()

    total = autofuse(eager_sum)(sharded(noise(21, 22), mesh))
    assert total == pytest.approx(noise(21, 22).sum().item())
    check(lambda u: laplacian(u).abs().mean(), lambda: [noise(21, 22).half()], mesh)
    u = torch.complex(noise(21, 22), noise(21, 22, seed=1))
    torch.testing.assert_close(
        gathered(autofuse(laplacian)(sharded(u, mesh).conj())), laplacian(u.conj())
    )


def recordings(mesh):
    def recorded(u, rows):
        traces = u.new_zeros(30, 22)
        for n in range(30):
            u = u + 0.1 * laplacian(u)
            u[rows[n : n + 1], 5] += 1
            traces[n] = u[3]
        return traces

    def filmed(u, frames):
        for n in range(len(frames)):
            frames[n] = u = u + 0.1 * laplacian(u)

    check(recorded, lambda: [noise(21, 22), torch.arange(30) % 21], mesh)
    check(filmed, lambda: [noise(21, 22), noise(40, 21, 22)], mesh)


def death(mesh):
    fused, u = autofuse(laplacian), sharded(noise(30, 30), mesh)
    fused(u)
    if dist.get_rank() == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        fused(u)
    assert time.monotonic() - start < TIMEOUT_SECONDS + 5
    os._exit(0)


def generated(mesh, first, count):
    for seed in range(int(first), int(first) + int(count)):
        namespace = dict(vars(blocked_programs))
        exec(text := blocked_programs.source(seed), namespace)
        steps = random.Random(seed).choice([3, 21])
        try:
            check(
                namespace["program"],
                lambda s=seed, n=steps: blocked_programs.arguments(s, n, "cpu"),
                mesh,
            )
        except Exception as error:
            raise AssertionError(f"seed {seed}, {steps} steps:\n{text}") from error


def _on_rank(rank, mesh_shape, folder, scenarios):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, math.prod(mesh_shape), rank)
    mesh = init_device_mesh("cpu", mesh_shape)
    for scenario in scenarios:
        name, *arguments = scenario.split(":")
        globals()[name](mesh, *arguments)
    dist.destroy_process_group()


def main(mesh, *scenarios):
    mesh_shape = tuple(map(int, mesh.split(",")))
    os.environ.update(_AUTOFUSE_STRICT="1", AUTOFUSE_QUIET="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("AUTOFUSE_CACHE", folder)
        torch.multiprocessing.start_processes(
            _on_rank, (mesh_shape, folder, scenarios), math.prod(mesh_shape), start_method="fork"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
