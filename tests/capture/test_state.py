"""Methods, modules and other Python that has to run."""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import math
import pickle
import random
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from capture.twins import laplacian
from helpers import assert_same, check, field

from autofuse import autofuse


class Solver:
    def __init__(self, device="cpu", size=6):
        self.q, self.f = (field(size, size, seed=seed, device=device) for seed in range(2))
        self.dt, self.time, self.steps = 0.01, 0.0, 0
        self.nu = np.float64(0.5)
        self.damped = False
        self.log = []

    def step(self):
        self.q += self.dt * (self.nu * laplacian(self.q) + self.f)
        self.f = self.f.roll(1, 0) * math.cos(self.time) + 0.1 * laplacian(self.f)
        if self.damped:
            self.q *= 0.9
        self.time += self.dt
        self.steps += 1

    def logged_step(self):
        self.step()
        if (self.q.abs() > 1e3).any():
            self.q.zero_()
        self.log.append(self.q[0, 0].clone())

    @torch.no_grad()
    def clipped_step(self):
        new = self.q + self.dt * laplacian(self.q)
        torch.where(new > 1, self.f, new, out=self.q)
        self.dt = (self.dt * 1.01 + 1e8) - 1e8


@pytest.mark.parametrize("method", ["step", "logged_step", "clipped_step"])
def test_a_solver_follows_its_eager_twin(fuse, device, method, capfd, monkeypatch):
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    ours, theirs = Solver(device), Solver(device)
    step = fuse(getattr(ours, method))
    changes = {
        20: lambda solver: setattr(solver, "dt", 0.02),
        40: lambda solver: setattr(solver, "q", solver.q * 1e4),
        60: lambda solver: setattr(solver, "damped", True),
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(100):
            for solver in (ours, theirs):
                changes.get(count, id)(solver)
            field_before = ours.q
            step(), getattr(theirs, method)()
            assert ours.q is field_before
            assert_same(vars(ours), vars(theirs), ulps=64)
            assert step.report().winner == "pure", step.report()
    assert not caught and capfd.readouterr() == ("", "")


def test_a_new_dt_on_every_call_costs_two_races(fuse, races):
    def step(self):
        self.q = self.q + self.dt * laplacian(self.q)

    fused, solver = fuse(step), Solver()
    for count in range(300):
        solver.dt = 1e-3 + count * 1e-6
        fused(solver)
    assert len(races) == 2 and fused.report().winner == "pure"


def test_instances_share_a_race_and_none_is_kept_alive(fuse, races):
    class Decorated(Solver):
        @fuse
        def relax(self):
            self.q = self.q + 0.1 * laplacian(self.q)

    solvers = [Decorated() for _ in range(12)]
    for solver in solvers:
        expected = solver.q + 0.1 * laplacian(solver.q)
        solver.relax()
        assert_same(solver.q, expected)
        assert solver.relax.report().winner == "pure"
    watchers = [weakref.ref(item) for solver in solvers for item in (solver, solver.q)]
    del solvers, solver
    gc.collect()
    assert len(races) == 1 and not any(watcher() is not None for watcher in watchers)


def test_dataclass_arguments(fuse):
    @dataclasses.dataclass
    class State:
        u: torch.Tensor
        dx: float

    fused = fuse(lambda state: State(state.u + laplacian(state.u) / state.dx**2, state.dx))
    for dx in (1.0, 2.0, 3.0):
        state = State(field(4, 4), dx)
        assert_same(vars(fused(state)), vars(fused.__wrapped__(state)))
        assert fused.report().winner == "pure"


class Closure(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(field(6, 6, seed=3))
        self.register_buffer("mask", field(6, 6, seed=4))

    def forward(self, u):
        result = u + self.gain * self.mask * torch.sin(laplacian(u))
        return result if self.training else -result


def test_a_module_stays_a_module(fuse):
    plain = Closure()
    fused, twin = fuse(plain), copy.deepcopy(plain)
    parent = torch.nn.Sequential(fused)
    assert isinstance(fused, Closure) and fused.__wrapped__ is plain and fused.gain is plain.gain
    assert list(parent.state_dict()) == ["0.gain", "0.mask"]
    for switch in (torch.nn.Module.train, torch.nn.Module.eval):
        for module in (parent, twin):
            switch(module)(field(6, 6)).square().sum().backward()
        assert plain.training == twin.training and fused.report().winner == "pure"
        assert_same(plain.gain.grad, twin.gain.grad)
    for clone in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
        assert_same(clone(field(6, 6)), twin(field(6, 6)))
        assert clone.gain is not plain.gain and clone.report().winner == "pure"


def test_a_hook_that_is_added_later_runs(fuse):
    inner = Closure().requires_grad_(False)
    fused = fuse(torch.nn.Sequential(inner))
    before = fused(field(6, 6))
    inner.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_same(fused(field(6, 6)), before + 1)
    assert fused.report().winner == "pure"


def test_the_report_names_a_split_that_comes_before_any_operator(fuse):
    def sweep(s):
        started = time.perf_counter()
        while s.steps < 2:
            s.q, s.steps = laplacian(s.q), s.steps + 1
        return started

    fused = fuse(sweep)
    fused(Solver())
    line = f"{__file__}:{sweep.__code__.co_firstlineno + 1}"
    assert any("`time.perf_counter`" in note and line in note for note in fused.report().notes)


def test_nothing_recompiles_for_ever(fuse):
    def step(solver):
        solver.q = solver.q + laplacian(solver.q) / len(solver.log + [0])  # noqa: RUF005
        solver.log.append(None)

    fused, ours, theirs = fuse(step), Solver(), Solver()
    for _ in range(30):
        fused(ours), step(theirs)
    assert_same(vars(ours), vars(theirs), ulps=64)
    assert len(fused._dispatcher._start.specializations) < 8 and fused.report().winner == "pure"
    assert any("keeps changing" in note and "log" in note for note in fused.report().notes)


def only_logs(s):
    s.q = s.q + 0.1 * laplacian(s.q)
    reading = [s.q[0, 0] * 1, s.steps]
    s.log.append(reading)
    s.other.append(s.q[1] * 1)
    reading.append("changed later")
    s.last = reading


def keeps_two(s):
    s.log.append(laplacian(s.q))
    if len(s.log) > 2:
        s.log.pop(0)
    s.q = s.q + 0.1 * sum(s.log)


def swaps_its_log(s):
    s.q = s.q + 0.1 * laplacian(s.q)
    s.log.append(1)
    s.log, s.other = s.other, s.log
    s.log.append(2)


def reads_another_list(s):
    s.log.append(1.0)
    s.q = s.q + 0.1 * laplacian(s.q) * len(s.other)


@pytest.mark.parametrize("step", [only_logs, keeps_two, swaps_its_log, reads_another_list])
def test_a_list_that_grows_costs_no_compilations(fuse, step):
    fused, ours, theirs = fuse(step), Solver(), Solver()
    ours.other, theirs.other = [0], [0]
    for count in range(12):
        if count == 10:  # from now on, both names refer to one list
            assert fused.report().winner == "pure"
            assert step is swaps_its_log or len(fused.report().notes) == 1
            ours.other, theirs.other = ours.log, theirs.log
        fused(ours), step(theirs)
        assert_same(vars(ours), vars(theirs), ulps=64)
    assert step is not only_logs or ours.last is ours.log[-2]


def test_an_except_that_no_operator_can_reach_does_not_split_the_graph(fuse):
    def step(s):
        try:
            rate = s.rate
        except AttributeError:
            rate = 0.1
        s.q = s.q + rate * torch.clip(laplacian(s.q), -1, 1)[:, :] / 2

    fused, ours, theirs = fuse(step), Solver(), Solver()
    fused(ours), step(theirs)
    assert_same(vars(ours), vars(theirs))
    assert len(fused.report().notes) == 1 and "13 of the 13" in fused.report().notes[0]


@pytest.mark.parametrize(
    "risky",
    [
        lambda s: s.f[s.q[0].long()],
        lambda s: s.q.long() // (s.q.long() - 50),
        lambda s: s.f.gather(0, s.q.long()),
        lambda s: s.f * (1 / s.dt),
    ],
)
def test_an_except_that_values_can_reach_still_catches(fuse, risky):
    def step(s):
        try:
            return laplacian(s.f) + risky(s)
        except (IndexError, RuntimeError, ZeroDivisionError):
            s.steps += 1

    fused, solver = fuse(step), Solver()
    for value, solver.dt in [(1.0, 0.1), (2.0, 0.2), (50.0, 0.0)]:
        solver.q = torch.full_like(solver.f, value)
        fused(solver)
    assert solver.steps == 1


def test_the_budget_covers_all_the_graphs(rigged, races):
    def step(u):
        u = u + laplacian(u)
        return laplacian(u * float(u.max())) + 1

    fused = autofuse(step, candidates=["pure"], budget=1e-6)
    check(fused, field(5, 5), winner="eager")
    assert len(races) == 1 and any("budget" in note for note in fused.report().notes)
    check(fused, field(5, 5), winner="eager")
    assert len(races) == 2


@functools.cache
def frozen_noise():
    return torch.rand(5, 5, dtype=torch.float64)


def test_an_error_that_is_suppressed_does_not_escape_a_graph(fuse):
    def step(s):
        with contextlib.suppress(IndexError):
            return laplacian(s.f)[s.q[0].long()]

    fused, solver = fuse(step), Solver()
    for value in (1.0, 50.0):
        solver.q = torch.full_like(solver.f, value)
        assert_same(fused(solver), step(solver))


def formats_a_dict(s):
    s.q = s.q + 0.1 * laplacian(s.q)
    s.steps += 1
    s.totals["steps"] = s.steps
    return f"{s.totals}"


def formats_a_tensor(s):
    text = f"{s.q}"
    s.q += 0.1 * laplacian(s.q)
    return text


@pytest.mark.parametrize("step", [formats_a_dict, formats_a_tensor])
def test_text_shows_an_object_as_it_was_at_that_line(fuse, step):
    fused, ours, theirs = fuse(step), Solver(), Solver()
    ours.totals, theirs.totals = {"steps": 0}, {"steps": 0}
    for _ in range(3):
        assert fused(ours) == step(theirs)


def with_except(solver):
    try:
        return torch.linalg.cholesky(solver.q + laplacian(solver.f) * 0)
    except RuntimeError:
        return solver.f


def test_python_whose_answer_a_trace_must_not_keep(fuse):
    solver, noisy = Solver(size=5), fuse(lambda s: laplacian(s.q) + frozen_noise())
    guarded, offset = fuse(with_except), fuse(lambda s: laplacian(s.q) + s.q.storage_offset())
    for q in (torch.eye(5).double(), -torch.eye(5).double(), field(6, 5)[1:]):
        solver.q = q
        for fused in (noisy, guarded, offset):
            assert_same(fused(solver), fused.__wrapped__(solver))
    assert noisy.report().winner == "pure" and "`torch.linalg`" in guarded.report().details()
    assert "`.storage_offset`" in offset.report().details()


def optimises(s):
    s.optimiser.zero_grad()
    (s.weights + 0.1 * laplacian(s.weights)).square().mean().backward()
    s.optimiser.step()
    s.seen.append(s.weights.detach().clone())


def draws(s):
    s.u = s.u + 0.1 * laplacian(s.u)
    s.seen.append((s.generator.random(), next(s.counter)))


def keeps_a_window(s):
    s.u = s.u + 0.1 * laplacian(s.u)
    s.window.append(s.u[0, 0])
    s.seen.append(len(s.window))


def counts_in_numpy(s):
    s.u = s.u + 0.1 * laplacian(s.u)
    s.time += s.dt
    s.seen.append(s.time)


@pytest.mark.parametrize("step", [optimises, draws, keeps_a_window, counts_in_numpy])
def test_objects_with_state_in_compiled_code(fuse, step):
    def run(function):
        state = types.SimpleNamespace(u=field(6, 6), seen=[], time=0.0, dt=np.float64(0.1))
        state.weights = torch.nn.Parameter(field(6, 6))
        state.optimiser = torch.optim.Adam([state.weights], 0.01)
        state.generator, state.counter = random.Random(3), iter(range(9))
        state.window = collections.deque(maxlen=3)
        for _ in range(6):
            function(state)
        return state.u, state.seen

    fused = fuse(step)
    assert_same(run(fused), run(step), ulps=64)
    assert fused.report().winner == "pure", fused.report()


def test_a_numpy_coefficient_does_not_split_the_graph(fuse):
    def step(s):
        s.q = s.q + s.nu * laplacian(s.q)

    fused, ours, theirs = fuse(step), Solver(), Solver()
    for nu in np.linspace(0.1, 0.2, 5):
        ours.nu = theirs.nu = nu
        fused(ours), step(theirs)
        assert_same(vars(ours), vars(theirs))
    assert len(fused.report().notes) == 1 and "11 of the 11" in fused.report().notes[0]


def test_an_error_in_a_graph_leaves_eagers_state(fuse):
    def step(s, index):
        s.steps += 1
        with torch.no_grad():
            s.q = s.q + laplacian(s.q)[index]

    fused, solver = fuse(step), Solver()
    fused(solver, torch.tensor([1]))
    assert fused.report().winner == "pure"
    with pytest.raises(IndexError):
        fused(solver, torch.tensor([99]))
    assert solver.steps == 2 and torch.is_grad_enabled()


def test_an_operator_that_is_only_asked_for_its_name(fuse):
    def step(s, like):
        return getattr(torch, like.__name__)(laplacian(s.q), s.f)

    fused, solver = fuse(step), Solver()
    for like in (torch.sub, torch.div, torch.Tensor.mul, torch.Tensor.add):
        assert_same(fused(solver, like), step(solver, like))
    assert fused.report().winner == "pure"


def test_two_objects_that_become_one(fuse):
    def step(s):
        s.q = s.q + 0.1 * laplacian(s.q)
        s.first[0] = 2.0
        return s.second[0]

    fused, solver = fuse(step), Solver()
    solver.first, solver.second = [0.0], [1.0]
    assert fused(solver) == 1
    solver.first[0] = solver.second[0] = 0.0
    solver.first = solver.second = [0.0]
    assert fused(solver) == 2 and fused.report().winner == "pure"
    solver.first, solver.second = [0.0], [0.0]
    assert fused(solver) == 0
    solver.second = solver.first = [0.0]
    assert fused(solver) == 2


def gaussian_source(s):
    s.q = s.q + 0.1 * laplacian(s.q)
    s.q[2, 2] += math.exp(-s.time * s.time)
    s.time += s.dt


def source_and_receiver(s):
    s.q = s.q + 0.1 * laplacian(s.q)
    s.q[2, 2] += s.trace[s.steps]
    s.trace[s.steps] = s.q[4, 4]
    s.steps += 1


@pytest.mark.parametrize("step", [gaussian_source, source_and_receiver])
@pytest.mark.torch_has("set_default_device")
def test_sources_that_follow_the_time(fuse, races, device, step):
    fused, ours, theirs = fuse(step), Solver(device), Solver(device)
    ours.trace, theirs.trace = field(20, device=device), field(20, device=device)
    with torch.device(device):
        for _ in range(20):
            fused(ours), step(theirs)
    assert_same(vars(ours), vars(theirs))
    assert fused.report().winner == "pure" and len(races) <= 2


@pytest.mark.torch_has("compile")
def test_the_users_own_compile_is_not_affected(fuse):
    graphs, solver = [], Solver(size=5)
    solver.q = torch.eye(5).double()
    fuse(with_except)(solver)
    torch.compile(with_except, backend=lambda graph, inputs: graphs.append(graph) or graph)(solver)
    assert len(graphs) == 1


def test_an_assertion_stays_one(fuse):
    namespace = {"laplacian": laplacian}
    exec("def step(s):\n    assert s.q.max() < 50, 'blew up'\n    return laplacian(s.q)", namespace)
    fused, solver = fuse(namespace["step"]), Solver()
    fused(solver)
    assert fused.report().winner == "pure"
    solver.q += 100
    with pytest.raises(AssertionError, match="blew up"):
        fused(solver)


@pytest.mark.torch_has("compile")
def test_decorated_compiled_and_scripted_helpers(fuse):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(laplacian)
    for helper in (fuse(laplacian), torch.compile(laplacian, backend="eager"), scripted):
        fused, solver = fuse(lambda s: laplacian(helper(s.q)) * s.dt), Solver()  # noqa: B023
        assert_same(fused(solver), laplacian(laplacian(solver.q)) * solver.dt)
        assert fused.report().winner == "pure"


def test_threads_with_a_solver_each(fuse):
    fused, solvers, twin = fuse(Solver.clipped_step), [Solver() for _ in range(3)], Solver()
    threads = [
        threading.Thread(target=lambda s=solver: [fused(s) for _ in range(10)])
        for solver in solvers
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for _ in range(10):
        twin.clipped_step()
    assert_same([vars(solver) for solver in solvers], [vars(twin)] * 3)
    assert fused.report().winner == "pure"
