import math

import pytest
import torch
from stencil.emulator import emulate
from stencil.harness import (
    assert_same,
    check,
    extreme_schedules,
    first_build,
    job_for,
    noise,
    outcome,
    whole_numbers,
)

from autofuse._graph.replay import replay_tape
from autofuse._stencil import compiler, printing
from autofuse._stencil.planning.schedule import SCHEDULES


def laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def over_the_grid(u, v):
    w = laplacian(u)
    sums = (w * v).sum(), torch.dot(w.flatten(), v.flatten()), w.norm(1), (w > 0).sum()
    extremes = w.max(), w[1:, 2:].min(), w.norm(math.inf), (w > 50).any(), (w > -70).all()
    return w - w.amax(), *sums, *extremes


def along_axes(u, v):
    w = laplacian(u) * v
    return w.sum(0), w.amax(1, keepdim=True) - u, (w > 200).any(0), w.norm(1, dim=1)


@pytest.mark.usefixtures("small_machines")
@pytest.mark.parametrize("function", [over_the_grid, along_axes])
def test_reductions_of_whole_numbers_are_exact(device, function):
    u, v = (whole_numbers(70, 611, device=device, seed=seed) for seed in (0, 1))
    check(function, u, v, ulps=0, schedules=extreme_schedules(device)[:2])


@pytest.mark.usefixtures("small_machines")
def test_emulated_cuda_reduces_more_blocks_than_it_has_workers(monkeypatch):
    monkeypatch.setattr(compiler.cuda_passes, "_MOST_WORKERS", 5)
    job = job_for(over_the_grid, whole_numbers(50, 301), whole_numbers(50, 301, seed=1))
    expected = outcome(replay_tape(job.graph, job.device), job.inputs)
    for translation in compiler.translations(job.graph, schedules=extreme_schedules("cuda")[:2]):
        assert_same(outcome(emulate(job, translation), job.inputs), expected, ulps=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_long_sum_is_as_accurate_as_eagers_and_repeats_its_bits(device, dtype):
    def sums(u):
        return (u + 0).sum(), (u + 0).sum(0)

    def error(total, terms):
        return abs(total.item() / math.fsum(terms.flatten().tolist()) - 1)

    u = noise(1000, 1000, device=device, dtype=dtype).abs()
    runner, _ = first_build(sums, u)
    for field in u, torch.full_like(u, 0.1):
        (total, columns), eager = runner(field), sums(field)
        eps = torch.finfo(dtype).eps
        assert error(total, field) <= max(error(eager[0], field), 2 * eps)
        assert error(columns[7], field[:, 7]) <= max(error(eager[1][7], field[:, 7]), 2 * eps)
        assert all(torch.equal(runner(field)[0], total) for _ in range(4))


def test_nan_and_infinity_reach_the_result_as_in_eager(device):
    def reduced(u):
        return (2 * u).sum(), (2 * u).max(), (2 * u).min(), u.mean(), u.norm()

    u = whole_numbers(40, 50, device=device)
    runner, details = first_build(reduced, u)
    assert not details["aten_calls"]
    for values in [math.inf], [math.inf, -math.inf], [math.nan], [-math.inf]:
        field = u.clone()
        field[17, 3 : 3 + len(values)] = field.new_tensor(values)
        assert_same(runner(field), reduced(field), ulps=4)


def test_an_iteration_of_conjugate_gradients_takes_three_passes_over_the_grid():
    def iteration(x, r, p, rr):
        ap = laplacian(p)
        alpha = rr / (p * ap).sum()
        x, r = x + alpha * p, r - alpha * ap
        new = (r * r).sum()
        return x, r, r + new / rr * p, new

    graph = job_for(iteration, *(noise(1024, 1024) for _ in range(3)), noise()).graph
    translation = next(compiler.translations(graph, schedules=SCHEDULES["cuda"]))
    assert (translation.launches, translation.aten_calls) == (3, [])


@pytest.mark.parametrize("target", SCHEDULES)
def test_every_stage_prints_and_says_why_an_operator_stays_with_aten(target):
    graph = job_for(lambda u: laplacian(u).cumsum(0).sum(), noise(300, 300)).graph
    text = printing.stages(graph, SCHEDULES[target][0])
    names = ["lower", "partition", "expand", *(p.__name__ for p in compiler.PASSES[target]), "emit"]
    assert all(f"== {name}\n" in text for name in names)
    assert "aten.cumsum.default, left to ATen: it combines no terms, or over 32" in text
    assert "points of phase" in text.split("== expand")[1].split("==")[0]
    assert "points of phase" not in text.split(f"== {names[-2]}")[1].split("==")[0]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_code_of_a_long_sum_is_short_whatever_its_length(target):
    """Unrolled, the sum along a row of 500 took a C++ compiler over 10 seconds."""

    def size(length):
        job = job_for(lambda u, w: (u * w).sum(1), noise(600, length), noise(length))
        first = next(compiler.translations(job.graph, schedules=SCHEDULES[target]))
        return sum(map(len, first.kernels))

    assert size(500) < 3 * size(512)
