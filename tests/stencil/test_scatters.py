import pytest
import torch
from stencil.emulator import emulate
from stencil.harness import (
    assert_same,
    check,
    first_build,
    job_for,
    outcome,
    whole_numbers,
)

from autofuse._graph.replay import replay_tape
from autofuse._stencil import compiler
from autofuse._stencil.planning.schedule import SCHEDULES


def indices(count, low, high, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, (count,), generator=generator).to(device)


def gathers(u, rows, columns, once):
    w = u.roll(1, 0) * 2
    along = columns.abs()[None].expand(40, -1)
    picked = w[rows, columns], w[rows] + 1, u[:, columns], w[rows[:, None], columns[:9]]
    return *picked, w.gather(1, along), u.index_select(0, once)


def scatters(u, rows, columns, once):
    put, added = u * 2, torch.zeros_like(u[0])
    put[once] = u[: len(once)] - 1
    put[once[:, None], once] += 5
    added.index_add_(0, columns.abs(), u[rows, columns])
    added.index_add_(0, columns.abs() // 2, u[rows, 0], alpha=2)
    spread = u.scatter_add(0, rows.abs()[:30, None].expand(-1, 20), u)
    counts = u.long().index_put((rows, columns), torch.ones_like(rows), accumulate=True)
    u.index_fill_(1, columns[:20], 3)
    return put, added, spread, counts, u.index_copy(0, once, -u[: len(once)])


def point_sources(u, rows, columns, once):
    w = u.roll(1, 0) + u
    w[rows[[0, 1, 0]], columns[[0, 1, 0]]] += 4  # as in eager, a repeated index counts once
    w.index_put_((rows[[2, 2]], columns[[2, 2]]), u[0, :2], accumulate=True)
    w[once[:2]] = u[:2]
    return w


def flattened(u, rows, columns, once):
    flat = (u * 2).view(-1).index_add(0, rows.abs() * 50 + columns.abs(), u[rows, columns])
    return flat.view(u.shape).roll(1, 0) + u


def arguments(device):
    once = torch.randperm(40, generator=torch.Generator().manual_seed(0))[:12].to(device)
    rows, columns = indices(300, -39, 40, device), indices(300, -49, 50, device, seed=1)
    return whole_numbers(40, 50, device=device), rows, columns, once


@pytest.mark.usefixtures("small_machines")
@pytest.mark.parametrize("function", [gathers, scatters, point_sources, flattened])
def test_repeated_and_negative_indices_give_eagers_values(device, function):
    check(function, *arguments(device), ulps=0, schedules=SCHEDULES[device][:1])


@pytest.mark.usefixtures("small_machines")
def test_emulated_cuda_scatters_as_eager_does():
    job = job_for(scatters, *arguments("cpu"))
    expected = outcome(replay_tape(job.graph, job.device), job.inputs)
    translation = next(compiler.translations(job.graph, schedules=SCHEDULES["cuda"]))
    assert_same(outcome(emulate(job, translation), job.inputs), expected, ulps=0)


def test_the_last_of_two_writes_lands_on_a_cpu():
    def put(u, rows, values):
        return u.index_put((rows,), values), u.scatter(0, rows.abs(), values)

    check(put, whole_numbers(20), indices(500, -19, 20), whole_numbers(500), ulps=0)


def test_a_point_source_joins_the_update_before_it():
    def step(u, rows, columns):
        w = u.roll(1, 0) + u.roll(1, 1)
        w[rows, columns] += 1
        return w

    graph = job_for(step, whole_numbers(512, 512), indices(2, 0, 9), indices(2, 0, 9)).graph
    assert next(compiler.translations(graph, schedules=SCHEDULES["cuda"])).launches == 1


@pytest.mark.parametrize("bad", [50, -51, 2**40])
def test_an_index_out_of_range_raises_before_anything_is_written(bad):
    def step(u, total, columns):
        u += 1
        total.index_add_(0, columns.clamp(0, 49), u[0, columns])
        return u[:, columns][:, :2].sum()

    u, total, columns = whole_numbers(40, 50), whole_numbers(50), indices(300, -50, 50)
    runner, details = first_build(step, u, total, columns)
    assert not details["aten_calls"]
    columns[123], before = bad, (u.clone(), total.clone())
    with pytest.raises(IndexError):
        runner(u, total, columns)
    assert_same((u, total), before, ulps=0)


def test_a_negative_index_is_an_error_where_eager_does_not_wrap():
    runner, _ = first_build(lambda u, i: u.gather(0, i) + 1, whole_numbers(9), indices(40, 0, 9))
    with pytest.raises(IndexError):
        runner(whole_numbers(9), indices(40, -1, 9))
