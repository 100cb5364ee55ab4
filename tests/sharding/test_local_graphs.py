"""The ranks' Graphs, run side by side in one process, give the unsharded result."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note, settings
from hypothesis import strategies as st
from stencil.harness import job_for, noise, outcome, whole_numbers
from stencil.programs import Program

from autofuse._graph.graph import Ref
from autofuse._graph.replay import replay_tape
from autofuse._sharding.boxes import Rank
from autofuse._sharding.local import local_graph
from autofuse._sharding.partials import PARTIAL
from autofuse._sharding.stages import in_stages
from kernels import GALLERY

pytestmark = pytest.mark.recent_torch
MESHES = [((2,), (0,)), ((3,), (-1,)), ((2, 2), (0, -1)), ((2, 3), (None, 0)), ((2, 2), (0, 0))]


def run_sharded(job, mesh_shape, along):
    """The outputs and then the inputs, the stages, and the elements that each rank receives."""
    graph, device = job.graph, job.device
    largest = max(spec.numel for spec in graph.inputs if spec)
    sharded = {
        n: tuple(None if axis is None else axis % len(spec.shape) for axis in along)
        for n, spec in enumerate(graph.inputs)
        if spec and spec.shape and 4 * spec.numel > largest
    }
    stages = in_stages(graph, sharded, {}, mesh_shape)
    ranks = [Rank(mesh_shape, at) for at in itertools.product(*map(range, mesh_shape))]
    values, received = dict(enumerate(job.inputs)), dict.fromkeys(ranks, 0)

    def shard(index, rank):
        box = rank.shard(values[index].shape, stages.axes[Ref(index)])
        return values[index][tuple(slice(*span) for span in box)]

    def taken(piece, rank):
        if not torch.is_tensor(values[piece.value]):
            return values[piece.value]
        tensor = shard(piece.value, rank._replace(coordinate=piece.owner))[piece.slices]
        received[rank] += tensor.numel() * (piece.owner != rank.coordinate)
        return tensor.contiguous()

    for number, results in enumerate(stages.results):
        specs = [stages.graph.spec(ref) for ref in results]
        values |= {
            r.index: torch.zeros(s.shape, dtype=s.dtype)
            for r, s in zip(results, specs, strict=True)
        }
        for rank in ranks:
            local = local_graph(stages, number, rank)
            found = replay_tape(local.graph, device)(*(taken(p, rank) for p in local.pieces))
            for ref, tensor in zip(results, found, strict=True):
                node = stages.graph.nodes[ref.index - len(graph.inputs)]
                assert tensor.shape == shard(ref.index, rank).shape
                if node.op != PARTIAL:
                    shard(ref.index, rank).copy_(tensor)
                elif all(
                    a is not None or not c
                    for a, c in zip(node.kwargs["axes"], rank.coordinate, strict=True)
                ):
                    values[ref.index] += tensor
    ends = [values[ref.index] for ref in stages.graph.outputs]
    inputs = dict(enumerate(job.inputs)) | dict(
        zip(graph.written_inputs, ends[len(graph.outputs) :], strict=True)
    )
    return (
        [*ends[: len(graph.outputs)], *filter(torch.is_tensor, inputs.values())],
        stages,
        list(received.values()),
    )


def check(function, *args, mesh=MESHES[0]):
    job = job_for(function, *args)
    found, stages, received = run_sharded(job, *mesh)
    torch.testing.assert_close(
        found, outcome(replay_tape(job.graph, job.device), job.inputs), equal_nan=True
    )
    return stages, received


@pytest.mark.parametrize("mesh", MESHES[:3])
@pytest.mark.parametrize(
    "name", [name for name in GALLERY if name not in ("mhd", "euler", "burgers")]
)
def test_the_gallery(name, mesh):
    case = GALLERY[name]
    stages, _ = check(case.function, *case.make_inputs(13, torch.float64, "cpu"), mesh=mesh)
    assert bool(stages.gathered) == (name == "spectral")


def cross(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(2, 1) + u.roll(-2, 1)


def test_a_rank_receives_the_halos_that_are_read_and_no_corners():
    assert check(cross, noise(40, 60))[1] == [2 * 60] * 2
    assert check(cross, noise(40, 60), mesh=MESHES[2])[1] == [2 * 30 + 4 * 20] * 4
    assert check(lambda u: u.roll((1, 1), (0, 1)), noise(40, 60), mesh=MESHES[2])[1] == [49] * 4
    assert check(lambda u: cross(cross(u)), noise(40, 60))[1] == [4 * 60] * 2


def test_walls_need_no_halo_and_a_far_probe_only_its_own_neighbours():
    def walled(u):
        u[1:-1] += u[2:] - u[:-2]
        return u[9, 7] * 1

    assert check(walled, noise(60, 50), mesh=((3,), (0,)))[1] == [50, 2 * 50 + 3, 50 + 3]


def _put(u, rows, columns):
    u[rows, columns] += 2
    u[rows[:2]] = u[3] * 2
    return u[rows, columns], u[:, columns] * 1


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize(
    "function",
    [
        lambda u, *_: (u - u.mean(), u.amax(0), u.sum(1, keepdim=True), u.min(), (u > 8).any()),
        lambda u, *_: (
            u.norm(),
            u.norm(math.inf),
            u.mean(0),
            (u / 9).prod(),
            u.masked_fill(u > 8, math.nan).max(),
        ),
        lambda u, *_: F.conv2d(
            u[None, None], u.new_ones(2, 1, 3, 5), padding=(2, 1), stride=(2, 1)
        ),
        lambda u, *_: [
            F.pad(u[None], (2, 1, 3, 2), m) for m in ("reflect", "replicate", "circular")
        ],
        lambda u, *_: (
            u.T * 2,
            u.flip(0) + 1,
            u[1::3, ::2] * 2,
            torch.stack([u, -u], 1).roll(2, 0),
        ),
        _put,
    ],
)
def test_operators_with_a_local_form_gather_nothing(function, mesh):
    rows, columns = torch.tensor([0, -1, 4, 7]), torch.tensor([10, 3, -11, 5])
    assert not check(function, whole_numbers(9, 11), rows, columns, mesh=mesh)[0].gathered


def test_only_a_transform_along_the_sharded_axis_gathers():
    assert not check(lambda u: torch.fft.rfft(u * 2, dim=1).abs(), noise(12, 16))[0].gathered
    stages, _ = check(lambda u: torch.fft.rfft(u * 2, dim=0).abs(), noise(12, 16))
    assert stages.gathered == [("_fft_r2c", (12, 16))]


@settings(max_examples=40, report_multiple_bugs=False)
@given(st.randoms(use_true_random=False), st.integers(2, 8), st.sampled_from(MESHES))
def test_a_random_program(random, length, mesh):
    program = Program(random, "cpu", length)
    note(program.text)
    check(program.function, *program.arguments, mesh=mesh)


def test_shards_may_be_empty():
    rows = torch.tensor([1, -1])
    check(lambda u, r: (cross(u) - u.amax(), u[r] * 2), noise(5, 20), rows, mesh=((4,), (0,)))
