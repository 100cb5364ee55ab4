"""Sources and probes at positions that change, between calls or between a loop's steps."""

import pytest
import torch
from capture.twins import laplacian
from helpers import assert_same, field, twin

from autofuse import autofuse


def check(fused, *args, winner="stencil"):
    """Asserts eager's bits, and returns the notes."""
    twins = twin(args)
    assert_same((fused(*args), args), (fused.__wrapped__(*twins), twins), ulps=0)
    report = fused.report(wait=False)
    assert {graph.winner for graph in report.graphs} == {winner}, report
    return "\n".join(report.notes)


def is_compiled(notes):
    return "the loop is compiled" in notes and "in Python" not in notes


def shot_in_place(u, wavelet, i, j):
    traces = u.new_zeros(len(wavelet), u.shape[1])
    for n in range(len(wavelet)):
        u += 0.1 * laplacian(u)
        u[i, j] += wavelet[n]
        traces[n] = u[i - 1]
    return traces


def shot_with_new_fields(u, wavelet, i, j):
    old, peaks = torch.zeros_like(u), []
    for n in range(len(wavelet)):
        peaks.append(u[i, j] ** 2)
        u, old = 2 * u - old + 0.1 * laplacian(u), u
        u[i, j] = wavelet[n]
    return u, torch.stack(peaks)


@pytest.mark.parametrize("shot", [shot_in_place, shot_with_new_fields])
def test_one_compiled_loop_serves_every_shot(rigged, device, shot):
    fused, codes = autofuse(shot, candidates=["stencil"]), []
    for i, j in (3, 4), (5, 6), (0, 19), (-11, -1), (7, 7), (2, -9), (11, 0):
        notes = check(fused, field(12, 20, device=device), field(60, device=device), i, j)
        assert is_compiled(notes), notes
        codes.append([graph.code for graph in fused.report(wait=False).graphs])
    assert codes[0] != codes[-1] == codes[-2] == codes[-3]  # at first the position is a constant


def laser(u):
    for n in range(60):
        u = u + 0.1 * laplacian(u)
        i = int(0.27 * n)
        u[5, i : i + 4] += 1.0
    return u


def patches(u):
    u, beam = u.reshape(3, 4, 20), u[:2, :3] * 1
    for n in range(200):
        u = u + 0.1 * laplacian(u)
        i, j = n % 2, n // 12
        u[i : i + 2, n % 4, j : j + 3] += beam
        u[1:, 0, j : j + 3] = beam
        u[:, :, j] *= 0.5
    return u


def probe_that_sees_later_writes(u):
    for n in range(60):
        point = u[n % 12, 3]
        u += 0.1 * laplacian(u)
        point *= 0.5
        u[0] = point.clone()
    return u


def source_of_another_dtype(u):
    u, third = u.float(), u[0, 0] / 3
    for n in range(60):
        u += 0.1 * laplacian(u)
        u[n % 12, 3] += third
        u[..., n % 20] = third
    return u


@pytest.mark.parametrize(
    "function", [laser, patches, probe_that_sees_later_writes, source_of_another_dtype]
)
def test_a_position_may_move_in_every_step(rigged, device, function):
    fused = autofuse(function, candidates=["stencil"])
    check(fused, field(12, 20, device=device))
    assert is_compiled(notes := check(fused, field(12, 20, device=device, seed=1))), notes


def keeps_the_view(u):
    rows = []
    for n in range(60):
        u += 0.1 * laplacian(u)
        rows.append(u[n % 12])
    return rows


def writes_to_what_may_be_a_copy(u):
    for n in range(60):
        u += 0.1 * laplacian(u)
        u[:, n % 20].contiguous().zero_()
        u[n % 12].contiguous().mul_(0.5)


@pytest.mark.parametrize("function", [keeps_the_view, writes_to_what_may_be_a_copy])
def test_a_use_that_needs_a_real_view_stays_in_python(fuse, function):
    notes = check(fuse(function), field(12, 20), winner="pure")
    assert "Take a `.clone()` of the view" in notes and "the loop is compiled" not in notes


def test_a_copy_of_one_element_has_eagers_stride(fuse):
    def strides(u):
        found = set()
        for n in range(200):
            u += 0.1 * laplacian(u)
            found.add(u[:1, n % 20].clone().stride())
        return found

    assert fuse(strides)(field(12, 20)) == strides(field(12, 20))


@pytest.mark.parametrize("key", [lambda n: (3, n // 2), lambda n: (3, slice(n // 2, n // 2 + 4))])
def test_a_position_that_leaves_the_grid_does_what_it_does_in_eager(rigged, device, key):
    def run(u):
        try:
            for n in range(60):
                u += 0.1 * laplacian(u)
                u[key(n)] += 1
        except IndexError as error:
            return n, str(error)

    notes = check(autofuse(run, candidates=["stencil"]), field(12, 20, device=device))
    assert "the loop is compiled" in notes


def test_gradients_flow_through_a_moving_source(rigged, device):
    fused = autofuse(shot_with_new_fields, candidates=["stencil"])
    for i in range(6):
        results = []
        for function in fused, shot_with_new_fields:
            inputs = [field(*shape, device=device).requires_grad_() for shape in [(12, 20), (60,)]]
            u, peaks = function(*inputs, i, 2 * i)
            results.append(torch.autograd.grad(u.square().sum() + peaks.sum(), inputs))
        torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
    report = fused.report(wait=False)
    assert is_compiled("\n".join(report.notes)), report
    assert {graph.winner for graph in report.graphs} == {"stencil"}


@pytest.mark.parametrize(
    "take",
    [
        lambda w, i: w[i],
        lambda w, i: w.T[i],
        lambda w, i: w[i][i : i + 2],
        lambda w, i: w.data,
        lambda w, i: w[i].data,
    ],
)
def test_two_equal_views_are_two_tensors(fuse, take):
    def twice(w, i):
        column, row = take(w, i), take(w, i)
        return column, row, column is row, 2 * w

    fused, w = fuse(twice), field(8, 8)
    for i in range(6):
        check(fused, w, i, winner="pure")
        column, row, *_ = fused(w, i)
        column.unsqueeze_(1)
        assert row.shape == take(w, i).shape


def test_a_view_that_is_taken_twice_splits_nothing(fuse):
    @fuse
    def square(w, i, j):
        w[i][j] = w[i][j] * w[i][j]
        w[i][j] += 1

    for i in range(4):
        notes = check(square, field(8, 8, 3), i, 7 - i, winner="pure")
    assert "\n" not in notes, notes


def test_a_loop_that_takes_a_row_twice_is_compiled(rigged, device):
    def run(u, w):
        for n in range(len(w)):
            u = u + 0.1 * laplacian(u) + w[n] * w[n]
        return u

    arguments = field(12, 20, device=device), field(60, 20, device=device)
    assert is_compiled(check(autofuse(run, candidates=["stencil"]), *arguments))
