"""What could make waiting operators go wrong: shared memory, errors, interrupts and long calls."""

import cmath
import contextlib
import functools
import gc
import math
import os
import signal
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, field
from test_deferral import State, diffuse, follow, in_a_thread, laplacian

from autofuse._deferral import learning, probe, reach, segment
from autofuse._dispatch import deferring_door, doors, tune
from autofuse._graph.memory import storage_id

pytestmark = [pytest.mark.dynamo, pytest.mark.usefixtures("deferring")]


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")


# Numbers that change


def stores_its_counter(s):
    diffuse(s)
    s.trace[s.n] = s.n
    s.u[0, 0] = s.n


def turns_a_phase(s):
    s.trace = s.trace * cmath.exp(0.1j * s.n)
    diffuse(s)


def turns_a_phase_from_numpy(s):
    diffuse(s)
    s.trace = s.trace * np.exp(0.1j * s.n)


def moves_a_window(s):
    start = np.int64(s.n)
    s.trace[start : start + 6] += s.u[0]
    diffuse(s)


@pytest.mark.parametrize(
    "step", [stores_its_counter, turns_a_phase, turns_a_phase_from_numpy, moves_a_window]
)
def test_any_kind_of_number_may_follow_the_time(fuse, step):
    follow(fuse, step, calls=14)


class Grid:
    @functools.cached_property
    def opposite(self):
        return np.argsort([3, 4, 5, 0, 1, 2]).astype(np.int32)


def test_numpy_s_small_tables_do_not_split_a_step(fuse):
    def step(s):
        diffuse(s)
        opposite = Grid().opposite
        s.u[opposite[:2], 1:] = s.f[opposite][:2, 1:] * float(np.prod([1, 2]))
        s.f = s.f * torch.from_numpy(opposite).clone()

    assert len(follow(fuse, step).notes) == 1


@pytest.mark.filterwarnings("ignore:.*nested")
def test_an_argument_without_a_shape(fuse):
    def step(s, ragged):
        diffuse(s)
        return (ragged * 2).unbind()

    ragged = torch.nested.nested_tensor([field(2), field(3)])
    assert_same(fuse(step)(State(), ragged), step(State(), ragged))


# Memory that is shared


def updates_a_kept_view(s):
    s.seen += 0.1 * laplacian(s.u)[1:-1, 1:-1]
    diffuse(s)


def moves_its_source(s):
    s.u[s.n % 6] += 1
    diffuse(s)


@pytest.mark.parametrize("step", [updates_a_kept_view, moves_its_source])
def test_a_view_that_overlaps_its_base_does_not_undo_the_fusing(fuse, step):
    ours, theirs = State(), State()
    ours.seen, theirs.seen = ours.u[1:-1, 1:-1], theirs.u[1:-1, 1:-1]
    assert "a view and its base" in str(follow(fuse, step, ours, theirs, calls=7))


def test_a_version_counter_counts_a_write_that_waits(fuse):
    def step(s):
        before = s.u._version
        diffuse(s)
        return s.u._version > before

    follow(fuse, step)


def through_dlpack(s):
    return s.u, torch.from_dlpack(s.u)


def from_one_array(s):
    array = s.u.numpy().copy()
    return torch.from_numpy(array), torch.from_numpy(array[2:])


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("pair", [through_dlpack, from_one_array])
def test_two_storages_on_one_memory(fuse, pair, written):
    def step(s):
        diffuse(s)
        target, other = s.pair[written], s.pair[1 - written]
        target += 1
        first = other[3, 3].item()
        target += 1
        return first, (other[3, 3] * 2).item()

    ours, theirs = State(), State()
    for s in (ours, theirs):
        s.pair, s.u = pair(s), field(6, 6)
    follow(fuse, step, ours, theirs)


def test_an_array_that_is_taken_between_calls(fuse):
    def step(s):
        diffuse(s)
        return [float(array[1, 1]) for array in s.seen]

    fused, ours, theirs = fuse(step), State(), State()
    for count in range(5):
        for s in (ours, theirs):
            s.u.numpy().sum()  # as for a plot
            s.seen += [s.u.numpy()] * (count == 2)
        assert fused(ours) == pytest.approx(step(theirs), rel=1e-12)
    assert fused.report().winner == "pure"


def test_a_snapshot_does_not_end_the_fusing_of_its_field(fuse):
    def run(s):
        for _ in range(3):
            diffuse(s)
            s.seen.append(torch.tensor(np.asarray(s.u)))

    assert follow(fuse, run, calls=2).notes[0].startswith("69 of the 69 operators")


def test_a_view_of_an_array_keeps_its_tensor_shared(fuse):
    def step(s):
        row = np.asarray(s.trace[2:])[1:][::2]
        diffuse(s)
        s.trace += s.f[0, 0]
        return round(float(row[0]), 9)

    follow(fuse, step)


def test_an_array_beyond_the_end_of_the_search(fuse, monkeypatch):
    def step(s):
        diffuse(s)
        return round(float(s.far()[1, 1]), 9)

    def far_from_its_array():
        s = State()
        chain = s.u.numpy()
        for _ in range(200):
            chain = [chain]

        def far():
            link = chain
            while type(link) is list:
                (link,) = link
            return link

        s.far = far
        return s

    monkeypatch.setattr(reach, "MAX_OBJECTS", 150)
    follow(fuse, step, far_from_its_array(), far_from_its_array())


# Errors and interrupts


def suppresses_a_bad_index(s):
    diffuse(s)
    with contextlib.suppress(IndexError):
        s.f = s.f[(s.u[0] * 0 + 3 * s.n).long()]


def catches_a_division_by_zero(s):
    diffuse(s)
    try:
        s.seen = torch.arange(6) // s.trace
    except RuntimeError:
        s.seen = "caught"
    s.trace = torch.full((6,), 3 - s.n)


def catches_an_overlap(s):
    diffuse(s)
    try:
        s.u[1:] += s.u[:-1]
    except RuntimeError:
        s.seen = "caught"


@pytest.mark.parametrize(
    "step", [suppresses_a_bad_index, catches_a_division_by_zero, catches_an_overlap]
)
def test_an_error_that_the_step_handles_is_raised_in_time(fuse, step):
    ours, theirs = State(), State()
    ours.trace = theirs.trace = torch.ones(6, dtype=torch.int64)
    follow(fuse, step, ours, theirs)


@pytest.mark.parametrize(
    "risky",
    [
        lambda x: torch.linalg.svdvals(x.expand(6, 6)),
        lambda x: F.binary_cross_entropy(x, x),
        lambda x: F.nll_loss(x.expand(6, 6), x.nan_to_num(50).long()),
        torch.histc,
    ],
)
def test_an_operator_that_rejects_nan_does_so_within_its_try(fuse, risky):
    def step(s):
        s.trace = s.trace + (0 if s.n < 3 else math.nan)
        diffuse(s)
        try:
            s.seen = risky(s.trace)
        except (RuntimeError, IndexError):
            s.seen = "caught"

    ours, theirs = State(), State()
    ours.trace = theirs.trace = field(6).sigmoid()
    follow(fuse, step, ours, theirs)
    assert ours.seen == "caught"


def test_operators_that_check_no_values_wait_within_a_try(fuse):
    def step(s):
        try:
            diffuse(s)
            wrapped = F.pad(s.u[None], (1, 1), "circular")[0] + F.pad(s.u, (1, 1))
            spectrum = torch.fft.rfft2(torch.stack([s.u @ s.f, wrapped[:, 2:]]).float())
            s.seen = torch.fft.irfft2(spectrum / 2).mean(0).clamp(min=0).flip(0)
            s.u[0] = torch.where(s.u[1] > 0, s.u[1], torch.zeros_like(s.u[1]))
        except RuntimeError:
            s.seen = "caught"

    assert len(follow(fuse, step).notes) == 1


def test_what_an_unfilled_tensor_holds_does_not_decide_whether_an_operator_waits():
    unfilled = torch.full((3, 3), math.nan)
    outcome = probe.probe(torch.linalg.svdvals, "svdvals", (unfilled,), {}, {storage_id(unfilled)})
    assert outcome.effect is probe.Effect.COMPUTES and outcome.checks_values


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_late_error_leaves_no_arbitrary_values(fuse, monkeypatch, good_calls):
    def step(s):
        s.f = s.f + 0.1 * laplacian(s.f)
        s.f[0] = 0
        s.seen = s.f[s.cells]

    monkeypatch.delenv("_AUTOFUSE_STRICT")
    fused, ours, theirs = fuse(step), State(), State()
    for function, s in [(fused, ours), (step, theirs)]:
        s.cells = torch.tensor([1, 2])
        for _ in range(good_calls):
            function(s)
        s.cells[1] = 9
        with pytest.raises(IndexError):
            function(s)
    assert_same(ours.f, theirs.f)
    assert ours.seen.isnan().all() if good_calls else ours.seen == []


@pytest.fixture
def ctrl_c():
    """A job that was started in the background inherits a SIGINT that is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_waits_until_the_results_are_filled(fuse, monkeypatch, ctrl_c):
    def interrupted(door, run):
        os.kill(os.getpid(), signal.SIGINT)
        run_program(door, run)

    fused, ours, theirs = fuse(diffuse), State(), State()
    handler, run_program = (
        signal.getsignal(signal.SIGINT),
        deferring_door.DeferringDoor._run_program,
    )
    fused(ours), diffuse(theirs), diffuse(theirs)
    monkeypatch.setattr(deferring_door.DeferringDoor, "_run_program", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fused(ours)
    assert_same(vars(ours), vars(theirs))
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("owner", "name"), [(deferring_door.DeferringDoor, "_run_program"), (segment.Segment, "take")]
)
def test_a_signal_handler_saves_no_unfilled_tensor(fuse, monkeypatch, owner, name):
    def signalled(*args):
        signal.raise_signal(signal.SIGUSR1)
        return original(*args)

    fused, ours, theirs, saved, original = fuse(diffuse), State(), State(), [], getattr(owner, name)
    fused(ours), diffuse(theirs)
    monkeypatch.setattr(owner, name, signalled)
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(ours.u.clone()))
    try:
        fused(ours), diffuse(theirs)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same((saved[-1], vars(ours)), (theirs.u, vars(theirs)))


def test_ctrl_c_does_not_wait_for_a_race(fuse, monkeypatch, ctrl_c):
    def interrupted(*_):
        os.kill(os.getpid(), signal.SIGINT)
        went_on.append(True)

    monkeypatch.setattr(tune, "race", interrupted)
    ours, theirs, went_on = State(), State(), []
    with pytest.raises(KeyboardInterrupt):
        fuse(diffuse)(ours)
    diffuse(theirs)
    assert_same(vars(ours), vars(theirs))
    assert not went_on


def test_a_probe_leaves_other_threads_warnings_alone():
    def warn():
        with contextlib.suppress(UserWarning):
            warnings.warn("from another thread", stacklevel=1)

    def operator(u):
        thread = threading.Thread(target=warn)
        thread.start(), thread.join()
        return u + 1

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        probe.probe(operator, "operator", (field(2),), {}, ())
        assert len(heard) == 1 and warnings.filters == filters


def test_an_operator_that_warns_does_so_in_every_call(fuse):
    def step(s):
        diffuse(s)
        s.seen = s.u[:1].std(0)

    with pytest.warns(UserWarning, match="degrees of freedom") as heard:
        follow(fuse, step, calls=3)
    assert len(heard) == 6


def test_a_call_that_gives_up_is_no_longer_watched(fuse):
    def step(s):
        diffuse(s)
        s.u.data_ptr()
        return sys.getprofile() is None

    follow(fuse, step, calls=2)


def test_deferring_goes_on_after_a_function_that_the_user_has_compiled(fuse):
    def backend(module, _):
        graphs.append(module)
        return module

    def step(s):
        diffuse(s)
        s.f = 0.1 * compiled(s.f)
        with contextlib.suppress(ValueError):
            failing(s.u)
        diffuse(s)
        return s.u[0, 0].item() > 0, in_a_thread(s.f.clone)

    torch.compiler.reset()
    graphs, counts = [], torch._dynamo.utils.counters["frames"]
    compiled, failing = (
        torch.compile(laplacian, backend=backend),
        torch.compile(fails, backend="eager"),
    )
    step(State())
    frames = counts["total"]
    assert follow(fuse, step, calls=3).notes[0].startswith("46 of the 47 operators")
    assert len(graphs) == 1 and counts["total"] == frames
    torch.compiler.reset()


def fails(u):
    raise ValueError(u.shape)


def test_the_report_names_the_user_s_line_and_not_the_standard_library_s(fuse):
    def step(s):
        diffuse(s)
        in_a_thread(s.f.clone)

    assert "ThreadPoolExecutor(1)" in follow(fuse, step, calls=2).notes[1]


# Long calls and long runs


def test_a_long_call_does_not_keep_what_it_has_handed_to_numpy(fuse):
    def run(s):
        watchers = []
        for _ in range(8):
            diffuse(s)
            s.f.numpy().sum()
            watchers.append(weakref.ref(s.f.untyped_storage()))
        return sum(watcher() is not None for watcher in watchers)

    follow(fuse, run, calls=2)


def test_a_long_loop_over_single_numbers_does_not_keep_them(fuse, monkeypatch):
    def run(s):
        diffuse(s)
        time, watchers = torch.zeros(()), []
        for _ in range(400):
            time = time + 0.1
            watchers.append(weakref.ref(time))
        return sum(watcher() is not None for watcher in watchers) <= 50

    monkeypatch.setattr(learning, "MAX_OPERATORS", 50)
    follow(fuse, run, calls=2)


def test_arguments_whose_shapes_never_repeat_go_back_to_eager(fuse, monkeypatch):
    def step(s, particles):
        s.n += 1
        return particles * 2

    monkeypatch.setattr(doors, "_PROBLEMS_MEASURED_AT_ONCE", 4)
    fused, s, probes = fuse(step), types.SimpleNamespace(n=0), []
    monkeypatch.setattr(learning, "probe", lambda *args: probes.append(0) or probe.probe(*args))
    for size in range(2, 40):
        assert_same(fused(s, field(size)), field(size) * 2)
    assert 4 < len(probes) <= 4 + deferring_door.DeferringDoor.calls_judged


def searches_in_every_call(s):
    diffuse(s)
    s.u = torch.from_numpy(s.u.numpy().copy())


def learns_in_every_call(s):
    diffuse(s)
    s.u.sum().item()
    s.trace = torch.cat([s.trace, s.trace[:1]])


@pytest.mark.parametrize(
    ("step", "rests"),
    [(searches_in_every_call, True), (learns_in_every_call, True), (diffuse, False)],
)
def test_work_that_every_call_repeats_counts_against_deferring(fuse, monkeypatch, step, rests):
    monkeypatch.setattr(deferring_door, "PROBE_SECONDS", 10.0)
    monkeypatch.setattr(deferring_door, "SEARCH_SECONDS", 10.0)
    fused, s = fuse(step), State()
    s.u = field(128, 128)
    for _ in range(20):
        fused(s)
    assert (fused.report().source == "fallback") == rests


@pytest.mark.parametrize("heavy_calls", [1, 9])
def test_watching_much_python_counts_against_deferring(fuse, monkeypatch, heavy_calls):
    def step(s):
        for _ in range(2000 * (s.n < heavy_calls)):
            (lambda: None)()
        diffuse(s)

    monkeypatch.setattr(deferring_door, "WATCHING_SECONDS", 5e-3)
    fused, s = fuse(step), State()
    for _ in range(9):
        fused(s)
    assert (fused.report().source == "fallback") == (heavy_calls > 1)


def test_a_watcher_of_the_garbage_collector_splits_no_graph(fuse):
    def step(s):
        diffuse(s)
        gc.callbacks[-1]("start", {})  # as the collector does, at any moment
        diffuse(s)

    gc.callbacks.append(lambda phase, info: time.perf_counter())
    try:
        assert len(follow(fuse, step).notes) == 1
    finally:
        gc.callbacks.pop()
