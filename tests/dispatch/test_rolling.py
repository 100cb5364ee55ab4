"""Loops as people write them. Each must be compiled, and leave what eager leaves."""

import collections
import dataclasses
import io
import itertools
import math
import os
import signal
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, field, twin

from autofuse import autofuse
from autofuse._capture import tracer
from autofuse._dispatch import loop_specialization
from autofuse._dispatch.graphs import first_kernel

COMPILED = "the loop is compiled"


def laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def heat(u):
    return u + 0.2 * laplacian(u)


def over_a_range(u, wavelet):
    for _ in range(50):
        u = heat(u)
    return u


def with_swapped_fields_and_traces(u, wavelet):
    old, traces, columns = torch.zeros_like(u), [], torch.arange(0, 20, 3, device=u.device)
    for n in range(len(wavelet)):
        u, old = 2 * u - old + 0.1 * laplacian(u), u
        u[3, 4] += wavelet[n]
        traces.append(u[5, columns])
    return u, old, torch.stack(traces), n


def written_by_index(u, wavelet):
    out = u.new_zeros(u.shape[1], len(wavelet))
    for n, amplitude in enumerate(wavelet):
        u[1:-1, 1:-1] = heat(u)[1:-1, 1:-1] + amplitude * math.sin(0.1 * n)
        u[0] = u[1]
        out[:, n] = u[2]
    return out


def through_a_history(u, wavelet):
    history = u.new_zeros(41, *u.shape)
    history[0] = u
    for n in range(40):
        history[n + 1] = heat(history[n])
    return history


def with_swapped_buffers(u, wavelet):
    new = u.clone()
    for a, b in zip(wavelet.tolist(), range(3, 100, 2), strict=False):
        new[1:-1] = 0.5 * (u[2:] + u[:-2]) + a / b
        u, new = new, u
    return u, new


def with_many_sources(u, wavelet):
    places = torch.arange(10, device=u.device)
    for n in range(50):
        u = heat(u.index_add(0, places, wavelet[n] * wavelet[:20].expand(10, -1)))
    return u


def over_an_array(u, wavelet):
    for t in np.linspace(0, 1, 50):
        u = heat(u) + np.sin(t)
    return u, t


def on_a_clock(u, wavelet):
    t, dt, history = 0.0, 0.03, []
    while t < 1.5:
        history.append((t, u))
        u = heat(u) + dt * math.cos(t)
        t += dt
    return u, t, history


def with_snapshots(u, wavelet):
    snapshots = []
    for n in range(70):
        u = F.pad(heat(u), (1, 1, 1, 1))[1:-1, 1:-1]
        if n % 20 == 0:
            print(n)
            snapshots.append(u.clone())
    return u, snapshots


def until_converged(u, wavelet):
    count, change = 0, u.abs().max()
    while change > 0.004:
        new = heat(u)
        change, u = (new - u).abs().max(), new
        count += 1
    return u, count, change


def with_a_break(u, wavelet):
    residuals = []
    for n in itertools.count():  # noqa: B007
        before = u.clone()
        u += 0.2 * laplacian(u)
        residuals.append((u - before).abs().max().item())
        if residuals[-1] < 0.004:
            break
        u[0, 0] = 0
    return n, residuals


def with_steps_from_the_data(u, wavelet):
    t, steps = 0.0, 0
    while t < 3:
        dt = min(0.1 / (1 + u.abs().max().item()), 3 - t)
        u = u + dt * laplacian(u)
        t, steps = t + dt, steps + 1
    return u, t, steps


def counting_cells(u, wavelet):
    counts = []
    for _ in range(40):
        u = heat(u)
        u[u < -0.1] = 0
        counts.append(int((u > 0.05).sum()))
    return u, counts


def nested(u, wavelet):
    p = torch.zeros_like(u)
    for _ in range(20):
        for _ in range(30):
            p = p + 0.25 * (laplacian(p) - u)
        u = heat(u) - 0.01 * p
    return u, p


@dataclasses.dataclass
class State:
    u: torch.Tensor
    t: float


def in_new_objects(u, wavelet):
    state, pair = State(u, 0.0), (u * 2, u * 3)
    for _ in range(40):
        state = State(heat(state.u) + pair[0] * state.t, state.t + 0.01)
        pair = pair[1] * 0.5, heat(pair[0])
    return state.u, state.t, pair


def under_a_progress_bar(u, wavelet):
    from tqdm import tqdm

    bar = tqdm(range(60), file=io.StringIO())
    for n in bar:
        u = heat(u) + wavelet[n]
    return u, bar.n


LOOPS = [
    *(over_a_range, with_swapped_fields_and_traces, written_by_index, through_a_history),
    *(with_swapped_buffers, on_a_clock, with_snapshots, until_converged, with_a_break),
    *(over_an_array, with_steps_from_the_data, nested, in_new_objects, under_a_progress_bar),
    *(with_many_sources, counting_cells),
]


@pytest.fixture
def iterations(monkeypatch):
    """How many each chunk of a compiled loop has done. They are short, so there are several."""
    counts, run = [], loop_specialization.LoopSpecialization.run

    def counted(self, *args):
        counts.append((finished := run(self, *args)).done)
        return finished

    monkeypatch.setattr(loop_specialization.LoopSpecialization, "run", counted)
    monkeypatch.setattr(loop_specialization.LoopSpecialization, "limit", lambda _: 17)
    return counts


@pytest.fixture
def stencil(rigged):
    return autofuse(candidates=["stencil"])


def check_loop(fused, args, capsys, winner):
    twins = twin(args)
    expected, printed = fused.__wrapped__(*twins), capsys.readouterr().out
    assert_same((fused(*args), args), (expected, twins), ulps=0)
    assert capsys.readouterr().out == printed
    report = fused.report(wait=False)
    assert any(note.startswith(COMPILED) for note in report.notes), "\n".join(report.notes)
    assert {graph.winner for graph in report.graphs} == {winner}, report
    return report


@pytest.mark.parametrize("function", LOOPS)
@pytest.mark.parametrize("candidate", ["pure", "stencil"])
def test_a_loop_is_compiled_and_gives_eagers_bits(
    rigged, iterations, capsys, device, function, candidate
):
    if function is under_a_progress_bar:
        pytest.importorskip("tqdm")
    fused = autofuse(function, candidates=[candidate])
    for seed in range(2):
        args = field(12, 20, device=device, seed=seed), field(60, device=device)
        report = check_loop(fused, args, capsys, candidate)
    assert sum(iterations) >= 2 * 25
    assert not any(graph.aten_calls for graph in report.graphs)


@pytest.mark.parametrize(
    "function", [with_swapped_fields_and_traces, written_by_index, with_a_break]
)
def test_a_large_state_is_overwritten_in_place(
    stencil, iterations, capsys, monkeypatch, device, function
):
    from stencil.conftest import shrink_machines

    shrink_machines(monkeypatch)
    args = field(40, 70, device=device), field(60, device=device)
    check_loop(stencil(function), args, capsys, "stencil")


class Solver:
    def __init__(self, device="cpu"):
        self.u, self.old = field(12, 20, device=device), field(12, 20, device=device, seed=1)
        self.t, self.steps, self.log = 0.0, 0, collections.deque(maxlen=5)
        self.cell = torch.zeros(1, dtype=torch.int64, device=device)

    def step(self):
        self.old.copy_(heat(self.u))
        self.u, self.old = self.old, self.u
        self.t += 0.1
        self.steps += 1
        self.log.append(self.t)

    def run(self, steps, table=None):
        for n in range(steps):
            self.step()
            if table is not None:
                self.u[0, 0] += table[n]

    def walk(self, steps):
        for _ in range(steps):
            self.u = heat(self.u) + self.old.flatten()[self.cell]
            self.cell += 1
            self.steps += 1


def test_state_on_self_keeps_its_identities(stencil, iterations, device):
    ours, theirs, run = Solver(device), Solver(device), stencil(Solver.run)
    u, old = ours.u, ours.old
    run(ours, 45)
    theirs.run(45)
    assert_same(vars(ours), vars(theirs), ulps=0)
    assert (ours.u is old, ours.old is u, sum(iterations)) == (True, True, 45)


@pytest.mark.parametrize(("method", "args"), [("run", (300, field(100))), ("walk", (300,))])
def test_an_error_late_in_a_loop_leaves_the_steps_before_it(stencil, iterations, method, args):
    ours, theirs = Solver(), Solver()
    with pytest.raises(IndexError) as expected:
        getattr(theirs, method)(*args)
    with pytest.raises(IndexError) as raised:
        stencil(getattr(Solver, method))(ours, *args)
    assert str(raised.value) == str(expected.value)
    assert_same(vars(ours), vars(theirs), ulps=0)
    assert sum(iterations) >= 99


@pytest.mark.parametrize("read", [int, lambda tensor: tensor.item()])
@pytest.mark.parametrize("is_limit_a_tensor", [False, True])
def test_integers_from_tensors_are_compared_exactly(fuse, iterations, read, is_limit_a_tensor):
    def until_after(u, clock, limit):
        for n in range(100):  # noqa: B007
            u, clock = heat(u), clock + 1
            if read(clock) > (read(limit) if is_limit_a_tensor else limit):
                break
        return n

    fused = fuse(until_after)
    for start in 0, 5, 2**53 - 60, 2**60:
        limit = torch.tensor(start + 70) if is_limit_a_tensor else start + 70
        assert fused(field(12, 20), torch.tensor(start), limit) == 70
    assert sum(iterations) >= 2 * 50


def test_ctrl_c_leaves_a_whole_number_of_steps(device):
    ours, theirs, run = Solver(device), Solver(device), autofuse(Solver.run)
    run(Solver(device), 20)

    def interrupt():
        while not ours.steps:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        run(ours, 10**9)
    assert ours.t == pytest.approx(0.1 * ours.steps) and ours.log[-1] == ours.t
    run(theirs, ours.steps)
    assert_same(vars(ours), vars(theirs), ulps=0)


def until(u, end):
    t = 0.0
    while t < end:
        u, t = heat(u), t + 0.5
    return u


def into_a_table(u, steps):
    means = torch.empty(steps, dtype=u.dtype)
    for n in range(steps):
        u = heat(u)
        means[n] = u[3, 3]
    return means


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (with_swapped_fields_and_traces, field),
        (into_a_table, int),
        (until, float),
    ],
)
def test_a_new_step_count_needs_no_trace_and_no_build(monkeypatch, function, length):
    fused = autofuse(function)
    fused(field(12, 20), length(100))
    monkeypatch.setattr(tracer, "trace", None)
    monkeypatch.setattr(first_kernel, "first_kernel", None)
    for steps in 37, 1000:
        expected = function(field(12, 20), length(steps))
        assert_same(fused(field(12, 20), length(steps)), expected, ulps=0)


def test_tables_with_time_as_their_last_axis_need_no_build_for_a_new_count(monkeypatch, device):
    def shot(u, wavelets):
        traces = u.new_zeros(2, 20, wavelets.shape[1])
        for n in range(wavelets.shape[1]):
            u = heat(u)
            u[3:6, 4] += wavelets[:, n]
            traces[..., n] += u[1:3]
        return traces

    fused = autofuse(shot)
    for steps in 100, 37, 1000:
        args = field(12, 20, device=device), field(3, steps, device=device)
        assert_same(fused(*args), shot(*args), ulps=0)
        assert any(note.startswith(COMPILED) for note in fused.report(wait=False).notes)
        monkeypatch.setattr(first_kernel, "first_kernel", None)


def refilling_columns(ring, other):
    for n in range(50):
        ring[:, (n + 1) % 7] += other[:, n % 7].roll(1) * 0.5


def marching_along_columns(ring, other):
    for n in range(50):
        ring[:, (n + 1) % 7] += ring[:, n % 7].roll(1) * 0.5


@pytest.mark.parametrize("function", [refilling_columns, marching_along_columns])
def test_columns_that_come_round_again_or_feed_the_next_step(stencil, iterations, capsys, function):
    check_loop(stencil(function), (field(5, 7), field(5, 7, seed=1)), capsys, "stencil")
    assert sum(iterations) > 40


def test_a_loop_that_cannot_be_rolled_says_why(fuse):
    def noisy(u, log):
        for n in range(40):
            u = heat(u)
            log.write(str(n))
        return u

    fused = fuse(noisy)
    assert_same(fused(field(12, 20), io.StringIO()), noisy(field(12, 20), io.StringIO()))
    assert fused.report().winner == "pure"
    (note,) = (note for note in fused.report().notes if "stay in Python" in note)
    assert "StringIO" in note and "log.write(str(n))" in note


def test_a_loop_that_changes_the_list_it_goes_through_sees_the_changes(fuse):
    def feeds_itself(u, rates):
        for n, rate in enumerate(rates):
            u = u + rate * laplacian(u)
            rates[(n + 1) % 40] = rate * 0.9
        return u, rates

    assert_same(*(f(field(12, 20), [0.1] * 40) for f in (fuse(feeds_itself), feeds_itself)), ulps=0)


def test_a_loop_that_repeats_wrongly_is_rejected(stencil, monkeypatch):
    from autofuse._stencil.runtime import loop

    repeat = loop.NativeLoop.repeat

    def skips_one(self, count, *args, **kwargs):
        return repeat(self, count - (count > 4), *args, **kwargs)._replace(done=count)

    monkeypatch.setattr(loop.NativeLoop, "repeat", skips_one)
    fused = stencil(over_a_range)
    assert_same(fused(field(12, 20), None), over_a_range(field(12, 20), None), ulps=0)
    (trial,) = fused.report(wait=False).trials[1:]
    assert trial.status == "wrong" and "iterations of its loop differ" in trial.reason


def test_a_recorded_loop_is_tuned_ahead_and_then_required(rigged, monkeypatch):
    from autofuse._cli.app import main

    args = field(12, 20), field(60)
    monkeypatch.setenv("AUTOFUSE_MODE", "record")
    autofuse(with_swapped_fields_and_traces, candidates=["stencil"], tolerance=0)(*args)
    monkeypatch.delenv("AUTOFUSE_MODE")
    with pytest.raises(SystemExit, match="0"):
        main(["tune"])
    monkeypatch.setenv("AUTOFUSE_MODE", "require")
    fused = autofuse(with_swapped_fields_and_traces, candidates=["stencil"], tolerance=0)
    assert_same(fused(*args), with_swapped_fields_and_traces(*args), ulps=0)
    assert (fused.report().winner, fused.report().source) == ("stencil", "cache")


def test_loops_over_layers_and_components_are_still_unrolled(fuse):
    def layers(u, model):
        for n in range(20):
            u = torch.tanh(u * model.weights[n])
        return torch.stack([u[k].roll(k) for k in range(19)])

    fused, model = fuse(layers), types.SimpleNamespace(weights=[field(8) for _ in range(20)])
    assert_same(fused(field(19, 8), model), layers(field(19, 8), model))
    assert len(fused.report().graphs) == 1 and len(fused.report().notes) == 1


def test_short_calls_stay_unrolled_after_one_of_them_has_split_its_loop(fuse, capsys):
    class Solver:
        def __init__(self):
            self.u, self.count = field(30), 0

        def advance(self, limit):
            print("begun")
            while self.count < limit:
                self.u = self.u + 0.1 * (self.u.roll(1) - self.u)
                self.count += 1
                if self.count % 10 == 0:
                    print("checked")
            print("ended")

    for _ in range(2):  # the second starts from the cache
        ours, eager = Solver(), Solver()
        fused = fuse(ours.advance)
        for limit in range(2, 16, 2):
            fused(limit), eager.advance(limit)
            has_loop = any(part.trace.is_iteration for part in fused._dispatcher.latest.counts)
            assert has_loop == (limit == 10) and torch.equal(ours.u, eager.u)
