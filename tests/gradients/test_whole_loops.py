"""The gradient of a time loop is a compiled loop, in bounded memory."""

import collections
import os
import signal
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from gradients.shots import STEPS, gradients, laplacian, leaves, served_by, shot, step
from helpers import assert_same, field

from autofuse import autofuse
from autofuse._dispatch.autograd import memory_budget, scans
from autofuse._dispatch.graphs import first_kernel
from autofuse._dispatch.loops import chunks
from autofuse._stencil.runtime import loop as native
from bench.measure import peak_bytes

FIELD_BYTES = 6 * 8 * 8


@pytest.fixture
def compiled_backward(monkeypatch):
    """The backward pass may not fall to eager's operators."""
    monkeypatch.setattr(scans.FusedScan, "_by_autograd", None)


def allow(monkeypatch, size):
    monkeypatch.setattr(memory_budget, "_available", lambda _: 4 * size)


def test_one_forward_and_one_backward_build_serve_an_optimisation(
    stencil, races, compiled_backward, device
):
    fused = stencil(shot)
    for steps in STEPS, STEPS, 23, 300:
        inputs = leaves(device, steps)
        assert_same(gradients(fused, *inputs), gradients(shot, *inputs), ulps=256)
    report = served_by(fused, "stencil")
    assert [bool(graph.loop) for graph in races] == [False, True, True]  # the first makes `rows`
    assert not any(graph.aten_calls for graph in report.graphs)
    assert (
        f"holds {298 * FIELD_BYTES // 1000 + 1} kB, and computes nothing twice" in report.details()
    )


def test_a_backward_pass_that_is_never_called_is_never_built(fuse, races):
    fuse(shot)(*leaves())
    fuse(step)(*(field(6, 8, seed=n).requires_grad_() for n in range(3)))
    assert len(races) == 3  # the first makes `rows`


def test_the_first_steps_of_a_loop_in_python_get_no_backward_pass_of_their_own(fuse, races):
    def stepped(advance, c):
        u, old = field(6, 8), field(6, 8, seed=1)
        for _ in range(STEPS):
            u, old = advance(u, old, c), u
        return u

    fused, (c, _) = fuse(step), leaves()
    assert_same(gradients(stepped, fused, c), gradients(stepped, step, c), ulps=256)
    assert len([graph for graph in fused.report().graphs if "backward" in graph._call]) == 1
    assert len(races) <= 3


@pytest.mark.parametrize(("fields", "notes"), [(40, "in 10 checkpoints"), (0, "times more")])
def test_a_history_that_does_not_fit_is_computed_again(
    stencil, monkeypatch, compiled_backward, device, fields, notes
):
    allow(monkeypatch, fields * FIELD_BYTES)
    fused, inputs = stencil(shot), leaves(device, 200)
    assert_same(gradients(fused, *inputs), gradients(shot, *inputs), ulps=1024)
    assert notes in served_by(fused, "stencil").details()


def test_memory_grows_with_the_root_of_the_steps(stencil, monkeypatch):
    def relax(c, steps):
        u = c * 1
        for _ in range(steps):
            u = u + 0.01 * c * c * laplacian(u)
        return u

    fused, c = stencil(relax), field(32, 32).requires_grad_()
    allow(monkeypatch, 300 * 8 * c.numel())
    gradients(fused, c, 400)
    peaks = [peak_bytes(lambda n=n: gradients(fused, c, n), "cpu") for n in (400, 6400)]
    assert peaks[1] < 4.5 * peaks[0] < 4.5 * 60 * 8 * c.numel()


def test_many_short_calls_share_one_budget_and_give_it_back(fuse, monkeypatch):
    monkeypatch.setattr(memory_budget, "_held", collections.Counter())
    allow(monkeypatch, 100 * FIELD_BYTES)
    fused, notes, results = fuse(shot), [], []
    for _ in range(4):
        results.append(fused(*leaves()))
        notes.append("checkpoints" in fused.report().details())
    assert notes == [False, False, True, True]
    for each in results:
        each.sum().backward()
    assert memory_budget.to_keep(torch.device("cpu")) == 100 * FIELD_BYTES


@pytest.mark.parametrize("chunk", [8, 100])
def test_running_out_of_memory_loses_nothing(
    stencil, monkeypatch, compiled_backward, chunk, device
):
    def scarce(count, *others):
        if len(others[0].shape) != 2:
            return new_block(count, *others)
        if count + sum(map(len, alive.values())) > 12:
            raise torch.cuda.OutOfMemoryError
        alive[id(block)] = (block := new_block(count, *others))
        return block

    fused, new_block, alive = stencil(shot), native.new_block, weakref.WeakValueDictionary()
    gradients(fused, *(inputs := leaves(device)))
    fused.report()
    monkeypatch.setattr(native, "new_block", scarce)
    monkeypatch.setattr(chunks.ChunkRunner, "longest", lambda _: chunk)
    assert_same(gradients(fused, *inputs), gradients(shot, *inputs), ulps=256)
    assert "checkpoints" in served_by(fused, "stencil").details()


def maxwell(grid, traces, wavelets):
    for n in range(wavelets.shape[1]):
        grid.h[:, :-1] += 0.4 * (grid.e[:, 1:] - grid.e[:, :-1])
        grid.e[:, 1:] += 0.4 * (grid.h[:, 1:] - grid.h[:, :-1]) / grid.permittivity[:, 1:]
        grid.e[2:4, 3] += wavelets[:, n]
        traces[:, n] = grid.e[:, 6]
        grid.time += 0.4
    return grid.e


def test_fields_that_are_updated_in_place(stencil, compiled_backward, device):
    def run(function):
        c, wavelet = leaves(device)
        e, h, traces = c.new_zeros(6, 8), c.new_zeros(6, 8), c.new_zeros(6, STEPS)
        grid = types.SimpleNamespace(e=e, h=h, permittivity=c * c, time=0.0)
        assert function(grid, traces, torch.stack([wavelet, -wavelet])) is e is grid.e
        loss = traces.square().sum() + (e * h).sum()
        return e, h, traces, grid.time, torch.autograd.grad(loss, [c, wavelet, e, h])

    assert_same(run(fused := stencil(maxwell)), run(maxwell), ulps=256)
    served_by(fused, "stencil")


def test_a_step_that_updates_in_place(fuse, device):
    def leapfrog(e, h, c):
        h[:, :-1] += 0.4 * (e[:, 1:] - e[:, :-1])
        e[:, 1:] += (h[:, 1:] - h[:, :-1]) * c[:, 1:].sin()

    def run(function):
        (c, _), e, h = leaves(device), field(6, 8, device=device), field(6, 8, device=device)
        for _ in range(4):
            function(e, h, c)
        return e, h, torch.autograd.grad((e * e).sum(), [c, h])

    assert_same(run(fused := fuse(leapfrog)), run(leapfrog), ulps=64)
    served_by(fused, "pure", is_loop=False)


@pytest.mark.parametrize("steps", [1, STEPS])
def test_a_write_to_a_leaf_raises_as_in_eager(fuse, steps):
    def cool(u, c):
        for _ in range(steps):
            u += 0.1 * laplacian(u) * c

    fused, (c, _) = fuse(cool), leaves()
    fused(c * 1, c)
    leaf = field(6, 8).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fused(leaf, c)
    assert leaf.equal(field(6, 8))


def test_a_slice_of_a_leaf_is_written_without_gradients(fuse):
    def smoothed(c):
        with torch.no_grad():
            c[1:-1] -= 0.1 * laplacian(c)[1:-1]
        return (c * c).sum()

    def run(function):
        c, _ = leaves()
        return torch.autograd.grad(function(c), c), c.detach()

    assert_same(run(fused := fuse(smoothed)), run(smoothed), ulps=8)
    served_by(fused, "pure", is_loop=False)


def with_diagnostics(c, wavelet):
    u, tracer, sizes, traces = torch.zeros_like(c), torch.zeros_like(c), [], []
    for amplitude in wavelet:
        sizes.append(u.square().sum().sqrt())
        u = u + 0.1 * c * laplacian(u) + c.detach()
        tracer = 0.9 * tracer + u * amplitude
        traces.append(u[1] * 2)
    return torch.stack(traces), tracer, torch.stack(sizes)


def test_what_no_gradient_comes_from_adds_no_nan_and_leaves_none(fuse, compiled_backward):
    fused = fuse(with_diagnostics)
    ours, theirs = (
        gradients(lambda *x, f=f: f(*x)[0], *leaves()) for f in (fused, with_diagnostics)
    )
    assert_same(ours, theirs, ulps=256)
    assert ours[1][0].isfinite().all() and ours[1][1] is None
    served_by(fused, "pure")


def test_steps_after_the_last_one_that_counts_may_blow_up(fuse):
    def runaway(c, log):
        u = c * 1
        for _ in range(STEPS):
            u = u * u + 0.01 * laplacian(u) + c
            log.append(u.sum())
        return log[2]

    fused = fuse(runaway)
    ours, theirs = (gradients(f, leaves()[0], []) for f in (fused, runaway))
    assert_same(ours, theirs, ulps=64)
    assert ours[1][0].isfinite().all()
    served_by(fused, "pure")


def test_each_part_can_have_a_backward_pass_of_its_own(fuse):
    def both(a, b):
        u, v = a * 1, b * 1
        for _ in range(STEPS):
            u, v = u + 0.1 * laplacian(u).sin(), v + 0.1 * laplacian(v).cos()
        return u, v

    def run(function):
        inputs = [field(6, 8, seed=seed).requires_grad_() for seed in range(2)]
        for result in function(*(each.exp() for each in inputs)):
            result.sum().backward()
        return [each.grad for each in inputs]

    assert_same(run(fused := fuse(both)), run(both), ulps=1024)
    served_by(fused, "pure")


@pytest.mark.parametrize("stacks", [False, True])
def test_a_trajectory(fuse, stacks):
    def listed(c):
        states = [c * 1]
        for _ in range(STEPS):
            states.append(states[-1] + 0.1 * c * laplacian(states[-1]))
        return states

    def stacked(c):
        u, states = c * 1, []
        for _ in range(STEPS):
            u = u + 0.1 * c * laplacian(u)
            states.append(u)
        return torch.stack(states)

    def run(function):
        states = function(c := leaves()[0])
        return torch.autograd.grad(states[-1].square().sum(), [c, *([] if stacks else states)])

    assert_same(run(fused := fuse(stacked if stacks else listed)), run(fused.__wrapped__), ulps=256)
    assert stacks != ("goes only to `torch.stack`" in served_by(fused, "pure", stacks).details())


def test_the_gradient_by_a_view_that_a_result_was_computed_from(fuse):
    def cropped(c):
        inner = F.pad(c * c, (1, 1, 1, 1))[1:-1, 1:-1]
        return inner, (inner * c).sin().sum()

    def run(function):
        inner, energy = function(leaves()[0])
        return torch.autograd.grad(energy + inner.sum(), inner)

    assert_same(run(fused := fuse(cropped)), run(cropped))
    assert "Keep a `.clone()`" in fused.report().reason


def test_inputs_may_change_and_the_graph_may_be_kept(stencil, compiled_backward):
    def run(function):
        c, wavelet = leaves()
        loss = function(c, amplitudes := wavelet * 1).square().sum()
        amplitudes.detach().zero_()
        found = [torch.autograd.grad(loss, c, retain_graph=keeps) for keeps in (True, False)]
        with pytest.raises(RuntimeError, match="second time"):
            torch.autograd.grad(loss, c)
        return found

    assert_same(run(stencil(shot)), run(shot), ulps=256)


def test_gradcheck(stencil):
    fused, inputs = stencil(shot), leaves(steps=20)
    assert torch.autograd.gradcheck(fused, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, inputs, fast_mode=True)
    served_by(fused, "stencil")


class Closure(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Conv2d(1, 6, 3, padding=1), torch.nn.GELU(), torch.nn.Conv2d(6, 1, 1)
        self.filter = torch.nn.Sequential(*layers)
        self.reaction = torch.nn.Sequential(
            torch.nn.Linear(1, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
        )

    def forward(self, u):
        for _ in range(STEPS):
            learned = self.filter(u[None, None])[0, 0] + self.reaction(u[..., None])[..., 0]
            u = u + 0.1 * laplacian(u) + 0.05 * learned
        return u


def test_a_network_inside_the_step(stencil, compiled_backward, device):
    torch.manual_seed(0)
    model, u = Closure().to(device, torch.float64), field(6, 8, device=device)
    fused, weights = stencil(model), list(model.parameters())
    ours, theirs = (torch.autograd.grad(f(u).square().sum(), weights) for f in (fused, model))
    assert_same(ours, theirs, ulps=1024)
    served_by(fused, "stencil")


def test_a_loop_that_ends_on_its_residual(stencil, compiled_backward, device):
    def relax(c):
        u, old = torch.zeros_like(c), torch.ones_like(c)
        while (u - old).abs().max() > 1e-4:
            u, old = 0.8 * u + 0.1 * laplacian(u) / (1 + u.abs().max().item()) + c * c, u
        return u - old + u

    fused, (c, _) = stencil(relax), leaves(device)
    assert_same(gradients(fused, c), gradients(relax, c), ulps=1024)
    served_by(fused, "stencil")


def test_ctrl_c_leaves_the_steps_so_far_with_their_gradient(monkeypatch):
    def run(state, c, steps):
        for _ in range(steps):
            state.u = state.u + 1e-3 * c * laplacian(state.u)
            state.steps += 1

    def fresh():
        return types.SimpleNamespace(u=field(6, 8), steps=0)

    def interrupting(self, *args):
        os.kill(os.getpid(), signal.SIGINT)
        return chunk(self, *args)

    fused, (c, _), chunk = autofuse(run), leaves(), chunks.ChunkRunner.run
    fused(fresh(), c, STEPS)
    monkeypatch.setattr(chunks.ChunkRunner, "longest", lambda _: 50)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chunks.ChunkRunner, "run", interrupting)
        fused(ours := fresh(), c, 10_000)
    assert ours.steps == 25
    run(theirs := fresh(), c, 25)
    assert_same(
        *(torch.autograd.grad(each.u.square().sum(), c) for each in (ours, theirs)), ulps=256
    )


def test_a_recording_holds_both_loops(monkeypatch, rigged, one_schedule):
    from autofuse import tune

    monkeypatch.setenv("AUTOFUSE_MODE", "record")
    expected = gradients(autofuse(shot, candidates=["stencil"]), *leaves())
    monkeypatch.delenv("AUTOFUSE_MODE")
    tune()
    monkeypatch.setenv("AUTOFUSE_MODE", "require")
    monkeypatch.setattr(first_kernel, "first_kernel", None)
    fused = autofuse(shot, candidates=["stencil"])
    assert_same(gradients(fused, *leaves()), expected, ulps=256)
    assert len(served_by(fused, "stencil").graphs) == 3
