"""Runs scenarios on several ranks. Each compares with the unsharded function, on every rank.

cd tests; python -m sharding.ranks 2,2 stencils loops
cd tests; python -m sharding.ranks 3 generated:0:100 generated_gradients:0:100
cd tests; python -m sharding.ranks cuda:gloo:2 stencils
"""

import contextlib
import datetime
import functools
import io
import itertools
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
from torch.autograd import profiler
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map

from autofuse import autofuse
from autofuse._dispatch import sharded as sharded_dispatch
from autofuse._sharding import exchange, overlap, runner
from autofuse._sharding import loops as sharded_loops
from kernels import GALLERY, conjugate_gradients, seismic

TIMEOUT_SECONDS = 60
#: For a CUDA mesh over gloo, on which DTensor cannot gather, the same mesh on the CPU.
CPU_TWINS = {}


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
    def whole(x):
        if isinstance(x, DTensor) and x.device_mesh in CPU_TWINS:
            mesh, layout = CPU_TWINS[x.device_mesh], {"shape": x.shape, "stride": x.stride()}
            x = DTensor.from_local(x.to_local().cpu(), mesh, x.placements, **layout)
        x = x.full_tensor() if isinstance(x, DTensor) else x
        return x.cpu() if torch.is_tensor(x) else x

    return tree_map(whole, value)


@contextlib.contextmanager
def counting():
    """The elements that this rank sends as halos, its exchanges, and its gathers by DTensor."""
    counts = types.SimpleNamespace(sent=0, exchanges=0, gathers=0)
    transfer, gather = exchange._Transfer.start, Shard._to_replicate_tensor

    def counted(self, sent):
        counts.sent += sum(tensor.numel() for tensor in sent)
        counts.exchanges += bool(self.bytes)
        return transfer(self, sent)

    def counted_gather(*args, **kwargs):
        counts.gathers += 1
        return gather(*args, **kwargs)

    with (
        mock.patch.object(exchange._Transfer, "start", counted),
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
    halos = 2 * columns + 2 * rows * (mesh.ndim > 1)
    assert (counts.sent, counts.exchanges) == ((halos, 1) if mesh.size() > 1 else (0, 0))
    assert result.placements == sharded(noise(36, 48), mesh).placements
    for name in "shallow_water", "fdtd", "gray_scott":
        case = GALLERY[name]
        check(case.function, lambda case=case: case.make_inputs(17, torch.float64, "cpu"), mesh)
    report, *_ = check(
        lambda u: torch.fft.fft(laplacian(u), dim=0).abs(), lambda: [noise(20, 24)], mesh
    )
    assert "`_fft_r2c` has no local form, and gathers a [20, 24]" in report


def results_are_their_own(mesh):
    """A result that is all halo must not lie in the buffer that the next exchange fills."""
    fused, u = autofuse(lambda u: u.roll(len(u) // mesh.size(0), 0)), noise(12, 30)
    results = [fused(sharded(u * scale, mesh)) for scale in (1, 2)]
    torch.testing.assert_close(gathered(results), [fused.__wrapped__(u * x) for x in (1, 2)])
    assert "each rank computes its own shard" in fused.report(wait=False).notes


def loops(mesh):
    report, _, counts = check(heat, lambda: [noise(900, 1100), 41], mesh)
    assert "16 steps for each exchange" in report
    assert counts.exchanges == (2 + 2 + 1) * (mesh.size() > 1)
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
        traces, u = function(c, scale, prepare(torch.tensor([6, 8, -9])))
        # The loss is linear in what is gathered, since torch 2.11 cannot differentiate that twice.
        loss = gathered(traces.square().sum()) + (gathered(u) * noise(17, 19, seed=1)).sum()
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


def memory(mesh):
    """A call holds its result and the halos, and not even the first holds a whole field."""

    def allocations(call):
        with profiler.profile(profile_memory=True) as profile:
            call()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]

    fused, u = autofuse(laplacian), sharded(noise(600, 500), mesh)
    shard, halos = u.to_local().nbytes, 2 * 500 * 8
    with mock.patch.dict(os.environ, AUTOFUSE_MODE="tune"):
        assert shard <= max(allocations(lambda: fused(u))) <= shard + halos
        peak = max(itertools.accumulate(allocations(lambda: fused(u))))
        assert fused.report(wait=False).winner == "stencil"
    assert shard <= peak <= shard + 2 * halos  # those sent, and those received


@contextlib.contextmanager
def overlapping():
    """On shards of any size. It gives a list of the stages that were split, or None."""
    found, split = [], overlap.split

    def watched(*args):
        found.append(split(*args))
        return found[-1]

    with (
        mock.patch.dict(overlap.FEWEST_ELEMENTS, cpu=1, cuda=1),
        mock.patch.object(overlap, "split", watched),
    ):
        yield found


def overlaps(mesh):
    with overlapping() as splits:
        check(laplacian, lambda: [noise(36, 48)], mesh)
        check(heat, lambda: [noise(700, 600), 21], mesh)
        for name in "shallow_water", "fdtd":
            case = GALLERY[name]
            check(case.function, lambda case=case: case.make_inputs(17, torch.float64, "cpu"), mesh)
        assert len(splits) >= 5 and all(splits)
        check(lambda u: laplacian(u).flip(0) + u, lambda: [noise(36, 48)], mesh)
        check(seismic.shot, lambda: seismic.make_inputs(64, 30, "cpu"), mesh)


def depths(mesh):
    """Each rank's clock favours another depth, and the slowest rank's times decide for all."""

    def probed(u, v, trace, steps):
        for n in range(steps):
            v[1:-1] = (u + 0.1 * laplacian(u))[1:-1]
            trace[n] = v[5, 5]
            u, v = v, u
        return u

    def arguments():
        return [noise(900, 600), noise(900, 600, seed=1), noise(40), 32]

    def clock():
        """Rank 0 is quickest with one step for each exchange, and the others with four."""
        seconds = {1: 1 if dist.get_rank() == 0 else 5, 2: 4, 4: 2, 8: 6, 16: 3}[timed[-1]]
        ticks.append(ticks[-1] + seconds)
        return ticks[-1]

    def nanoseconds(self, loop):
        timed.append(getattr(loop, "steps_a_pass", 1))
        with mock.patch.object(time, "perf_counter_ns", clock):
            results.append(measure(self, loop))
        return results[-1]

    fused, measure = autofuse(probed), sharded_loops._Trial.nanoseconds
    timed, ticks, results = [], [0], []
    with (
        mock.patch.object(sharded_loops._Trial, "nanoseconds", nanoseconds),
        mock.patch.object(sharded_loops, "RACE_AFTER", 0),
        mock.patch.object(sharded_dispatch, "_may_race", lambda given: True),
        overlapping(),
    ):
        assert "16 steps for each exchange" in check(probed, arguments, mesh, fused)[0]
        assert "4 steps for each exchange" in check(probed, arguments, mesh, fused)[0]
        assert check(probed, arguments, mesh, fused)[2].exchanges == 32 // 4
    assert (timed, results) == ([16, 1, 2, 4, 8, 4], [3, 5, 4, 2, 6, 2])


def by_hand(mesh):
    """Plain tensors, with the user's own messages between the fused parts."""

    def solve(u, rank, size):
        for _ in range(3):
            above, below = torch.empty_like(u[:1]), torch.empty_like(u[:1])
            requests = [
                dist.isend(u[:1].clone(), (rank - 1) % size, tag=0),
                dist.isend(u[-1:].clone(), (rank + 1) % size, tag=1),
                dist.irecv(below, (rank + 1) % size, tag=0),
                dist.irecv(above, (rank - 1) % size, tag=1),
            ]
            sideways = u.roll(1, 1) + u.roll(-1, 1) - 4 * u
            for request in requests:
                request.wait()
            padded = torch.cat([above, u, below])
            u = u + 0.1 * (padded[:-2] + padded[2:] + sideways)
            total = u.square().sum()
            dist.all_reduce(total)
            u = u / total.sqrt()
        return u

    rank, size, expected = dist.get_rank(), mesh.size(), noise(600, 500)
    for _ in range(3):
        expected = heat(expected, 1)
        expected = expected / expected.norm()
    with mock.patch.dict(os.environ, AUTOFUSE_MODE="tune"):
        fused = autofuse(solve)
        for _ in range(2):
            u = fused(noise(600, 500).chunk(size)[rank].clone(), rank, size)
            torch.testing.assert_close(u, expected.chunk(size)[rank])
        report = fused.report(wait=False)
    assert [graph.winner for graph in report.graphs].count("stencil") >= 2, report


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
        arguments = functools.partial(blocked_programs.arguments, seed, steps, "cpu")
        try:
            with overlapping() if seed % 2 else contextlib.nullcontext():
                check(namespace["program"], arguments, mesh)
        except Exception as error:
            raise AssertionError(f"seed {seed}, {steps} steps:\n{text}") from error


def generated_gradients(mesh, first, count):
    def run(function, seed, prepare):
        steps = random.Random(seed).choice([3, 18])
        given = [
            x.double().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
            for x in blocked_programs.arguments(seed, steps, "cpu")
        ]
        given = [prepare(each) for each in given]
        leaves = [each for each in given if getattr(each, "requires_grad", False)]
        copies = [each.clone() if torch.is_tensor(each) else each for each in given]
        results = tree_leaves(gathered(function(*copies)))
        loss = sum((x * noise(*x.shape, seed=n)).sum() for n, x in enumerate(results))
        return gathered([results, torch.autograd.grad(loss, leaves, materialize_grads=True)])

    for seed in range(int(first), int(first) + int(count)):
        namespace = dict(vars(blocked_programs))
        exec(text := blocked_programs.source(seed), namespace)
        fused = autofuse(eager := namespace["program"])
        try:
            ours = run(fused, seed, lambda x: sharded(x, mesh))
            torch.testing.assert_close(ours, run(eager, seed, lambda x: x))
            assert "each rank computes its own shard" in str(fused.report(wait=False).notes)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{text}") from error


def _on_rank(rank, device, backend, mesh_shape, folder, scenarios):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{folder}/store", timeout, math.prod(mesh_shape), rank)
    mesh = init_device_mesh(device, mesh_shape)
    if (device, backend) == ("cuda", "gloo"):
        CPU_TWINS[mesh] = init_device_mesh("cpu", mesh_shape)
    for scenario in scenarios:
        name, *arguments = scenario.split(":")
        globals()[name](mesh, *arguments)
    dist.destroy_process_group()


def main(mesh, *scenarios):
    device, backend, shape = mesh.split(":") if ":" in mesh else ("cpu", "gloo", mesh)
    mesh_shape = tuple(map(int, shape.split(",")))
    os.environ.update(_AUTOFUSE_STRICT="1", AUTOFUSE_QUIET="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("AUTOFUSE_CACHE", folder)
        arguments = device, backend, mesh_shape, folder, scenarios
        torch.multiprocessing.start_processes(
            _on_rank, arguments, math.prod(mesh_shape), start_method="fork"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
