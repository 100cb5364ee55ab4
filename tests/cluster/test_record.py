"""Record, tune without the user's code, and require."""

import re

import pytest
import torch
from helpers import assert_same, check, check_fallback, field, trial

from autofuse import autofuse, tune
from autofuse._backends.protocol import Artifact
from autofuse._cache import folders, inventory, keys
from autofuse._cache.entry import RECORDING
from autofuse._capture.tracer import trace_graph
from autofuse._dispatch import trace_check
from autofuse._dispatch.graphs import recording, winners
from autofuse._graph.graph import TensorSpec
from autofuse._tuning.samples import Samples
from autofuse._tuning.worker_client import WorkerClient
from kernels.weno5 import make_inputs, weno5


def step(u, dt=0.1):
    return u + dt * u.roll(1, 0)


@pytest.fixture
def record_and_tune(fuse, mode):
    def run(function, *calls, decorate=fuse):
        mode("record")
        fused = decorate(function)
        for arguments in calls:
            check_fallback(fused, *arguments, because="record")
        reports = tune()
        mode("require")
        return reports

    return run


def test_recording_runs_eagerly_races_nothing_and_keeps_no_large_field(
    fuse, mode, races, cache_folder, device
):
    mode("record")
    inputs = make_inputs(512, device=device)
    for _ in range(2):
        check_fallback(fuse(weno5), *inputs, because="record")
    assert not races and len(list(cache_folder.glob("v1/[rw]*/*/*/*.json"))) == 1
    assert sum(path.stat().st_size for path in cache_folder.rglob("*.*")) < inputs[0].numel()
    assert [(report.winner, report.source) for report in tune()] == [("pure", "tuned")]
    assert [report.source for report in tune()] == ["cache"]
    mode("require")
    check(fuse(weno5), *inputs, winner="pure")
    assert len(races) == 1


def test_a_float_that_changes_is_recorded_as_a_run_time_input(record_and_tune, fuse, races):
    assert len(record_and_tune(step, *((field(8), dt) for dt in (0.1, 0.2, 0.3)))) == 2
    for order in ((0.1, 0.7, 0.9), (0.8, 0.1)):
        fused = fuse(step)
        for dt in order:
            check(fused, field(8), dt, winner="pure")
    assert len(races) == 2


def test_large_indices_and_divisors_stay_valid(record_and_tune, fuse, device):
    def scatter(u, index, divisor):
        u[index // divisor] = u[: len(index)] * 2

    divisor = torch.arange(9000, device=device) % 7 + 1
    arguments = (field(9000, device=device), torch.randperm(9000).to(device) * divisor, divisor)
    assert record_and_tune(scatter, arguments)[0].winner == "pure"
    check(fuse(scatter), *arguments, winner="pure")


def test_inputs_that_samples_cannot_stand_in_for_are_kept_whole(record_and_tune):
    def slope(u, x):
        return u.diff() / x.diff()  # on a coarse grid, neighbours are equal

    arguments = (field(9000), torch.arange(9000.0))
    record_and_tune(slope, arguments)
    (item,) = inventory.items(folders.roots(), [RECORDING])
    assert torch.equal(
        recording.Recording.read(item.entry).samples.inputs(torch.device("cpu"))[1], arguments[1]
    )


def test_a_recording_has_a_size_limit(fuse, mode, monkeypatch, cache_folder):
    mode("record")
    monkeypatch.setattr(recording, "MAX_WHOLE_BYTES", 8)
    with pytest.warns(RuntimeWarning, match="not recorded: its indices"):
        check_fallback(
            fuse(lambda u, i: u[i]), field(4), torch.arange(3), because="not be recorded"
        )
    assert not (cache_folder / "v1" / "recordings").exists()


def test_samples_keep_layouts_overlap_and_what_holds_at_every_point(device):
    density = field(200, 300, device=device).exp()
    state = torch.stack([density, density * 3], -1)
    row = field(5000, device=device)
    inputs = [state[..., 0], state[..., 1], row.expand(3, -1), row.unfold(0, 4, 1), 0.5]
    inputs += [density.t() > 1, density.to(torch.bfloat16), density[:0], density[0, 0] * 1j]
    made = Samples.of(inputs, ()).inputs(torch.device(density.device))
    tensors = [pair for pair in zip(made, inputs, strict=True) if torch.is_tensor(pair[0])]
    assert all(TensorSpec.of(ours) == TensorSpec.of(real) for ours, real in tensors)
    assert made[1].data_ptr() - made[0].data_ptr() == 8 and made[4] == 0.5
    assert made[0].min() > 0 and torch.equal(made[1], made[0] * 3)
    assert made[0].unique().numel() > 1000 and made[-1] == inputs[-1]


def test_a_wrong_trace_is_not_recorded(fuse, mode, monkeypatch, cache_folder):
    mode("record")
    monkeypatch.delenv("_AUTOFUSE_STRICT")
    monkeypatch.setattr(trace_check, "replay_tape", lambda *_: lambda u, *rest: (u * 0,))
    check_fallback(fuse(step), field(4), because="does not reproduce")
    assert not cache_folder.exists()


def test_a_recording_is_tuned_for_the_node_that_tunes_it(fuse, mode, monkeypatch):
    with monkeypatch.context() as login_node:
        login_node.setattr(keys, "_processor", lambda: {"cpu": "a login node"})
        mode("record")
        fuse(step)(field(4))
    mode("require")
    with pytest.raises(RuntimeError, match="is recorded: run `autofuse tune` on this kind of node"):
        fuse(step)(field(4))
    tune()
    check(fuse(step), field(4), winner="pure")


def test_the_race_runs_under_the_recorded_settings(fuse, mode):
    def halve(n):
        return n * 0.1

    mode("record")
    torch.set_default_dtype(torch.float64)
    try:
        fuse(halve)(torch.arange(5))
        torch.set_default_dtype(torch.float32)
        assert tune()[0].winner == "pure" and torch.get_default_dtype() == torch.float32
        torch.set_default_dtype(torch.float64)
        mode("require")
        check(fuse(halve), torch.arange(5), winner="pure")
    finally:
        torch.set_default_dtype(torch.float32)


def test_recordings_of_another_release_are_not_tuned(fuse, mode, monkeypatch):
    mode("record")
    fuse(step)(field(4))
    monkeypatch.setattr(keys, "source_digest", lambda: "the next release")
    with pytest.raises(ValueError, match="apart from 1 recorded with another autofuse"):
        tune()


def test_a_damaged_recording_fails_alone_and_recording_again_repairs_it(
    fuse, mode, cli, cache_folder
):
    mode("record")
    fuse(step)(field(4))
    next(cache_folder.rglob("*.samples")).write_bytes(b"")
    fuse(step)(field(5))
    ran = cli("tune")
    assert ran.code == 1 and "record it again" in ran.errors and "1 tuned" in ran.output
    fuse(step)(field(4))
    assert cli("tune")[:2] == (0, "1 tuned, 1 already tuned.\n")


@pytest.mark.parametrize(
    ("function", "arguments", "patch", "words"),
    [
        (step, (field(4, 5),), None, "shape of `u`: [4, 5] here, [4, 4] in the entry"),
        (step, (field(4, 4).t(),), None, "strides of `u`: [1, 4] here, [4, 1] in the entry"),
        (step, (field(4, 4).float(),), None, "dtype of `u`: float32 here, float64 in"),
        (None, (field(4, 4),), None, "code: the function"),
        (step, (field(4, 4),), (torch, "__version__", "9.0"), "torch: 9.0 "),
        (step, (field(4, 4),), (keys, "_processor", lambda: {"gpu": "B200"}), "GPU: B200 here"),
    ],
)
def test_a_miss_names_the_closest_entry_and_how_it_differs(
    record_and_tune, fuse, monkeypatch, races, function, arguments, patch, words
):
    def edited(u, dt=0.1):
        return u - dt * u.roll(1, 0)

    edited.__name__ = "step"
    record_and_tune(step, (field(4, 4),), (field(3).half(),))
    if patch:
        monkeypatch.setattr(*patch)
    fused = fuse(function or edited)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=re.escape(words)) as error:
            fused(*arguments)
    assert "step(float64[4, 4] on cpu), which differs" in str(error.value) and len(races) == 2


def test_a_miss_names_a_number_a_damaged_entry_or_an_empty_cache(
    record_and_tune, fuse, mode, cache_folder
):
    mode("require")
    with pytest.raises(RuntimeError, match="no entry for this function"):
        fuse(step)(field(4), 0.1)
    assert not cache_folder.exists()
    record_and_tune(step, (field(4), 0.1))
    with pytest.raises(RuntimeError, match=r"number `dt`: 0\.2 here, 0\.1 in the entry"):
        fuse(step)(field(4), 0.2)
    next(cache_folder.rglob("*.artifact")).write_bytes(b"")
    with pytest.raises(RuntimeError, match="artifact does not match its checksum"):
        fuse(step)(field(4), 0.1)
    assert tune()[0].source == "tuned"
    check(fuse(step), field(4), 0.1, winner="pure")


def test_what_could_never_be_tuned_is_not_a_miss(fuse, mode):
    mode("require")
    u = field(6)
    check_fallback(fuse(lambda a, b: a.add_(b.flip(0))), u[1:], u[:-1], because="overlaps")
    with pytest.raises(IndexError):
        fuse(lambda u: u[7])(u)


def test_another_thread_count_is_served_unless_it_may_be_tuned(
    record_and_tune, fuse, mode, monkeypatch
):
    record_and_tune(step, (field(4),))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 77)
    for name, source in (("require", "cache"), ("frozen", "cache"), ("tune", "tuned")):
        mode(name)
        check(fused := fuse(step), field(4), winner="pure")
        assert fused.report().source == source


def test_the_spare_serves_where_the_winner_has_its_thread_count_built_in(
    record_and_tune, monkeypatch
):
    assert winners.is_for_one_thread_count("inductor", trace_graph(step, field(4))[0])
    monkeypatch.setattr(winners, "is_for_one_thread_count", lambda name, graph: name == "jit")
    both = autofuse(candidates=["pure", "jit"])
    record_and_tune(step, (field(4),), decorate=both)
    check(both(step), field(4), winner="jit")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 77)
    check(both(step), field(4), winner="pure")


def test_the_spare_serves_where_the_winner_cannot_compile(record_and_tune, monkeypatch, cli):
    assert winners.compiles_on_load("inductor", Artifact(b"", {"form": "source"}))
    both = autofuse(candidates=["pure", "legacy"])
    assert record_and_tune(step, (field(4),), decorate=both)[0].winner == "legacy"
    assert "compiles on load (portable fallback: pure)" in cli("cache", "list").output
    # An empty PATH would not do, since this process keeps the kernel that it has compiled.
    load = winners.load
    monkeypatch.setattr(winners, "load", lambda name, *a: load(name.replace("legacy", "?"), *a))
    with pytest.warns(RuntimeWarning, match="pure serves .* legacy compiles when it is loaded"):
        check(both(step), field(4), winner="pure")


def test_a_larger_budget_builds_only_what_was_skipped(record_and_tune, monkeypatch):
    built, ask = [], WorkerClient.run_step

    def with_jit_slow_at_first(self, request, *arguments, seconds):
        if request == "build":
            built.append(arguments[1].rpartition(":")[2])
            if built.count("JIT") == 1 and built[-1] == "JIT":
                raise TimeoutError
        return ask(self, request, *arguments, seconds=seconds)

    monkeypatch.setattr(WorkerClient, "run_step", with_jit_slow_at_first)
    decorate = autofuse(candidates=["pure", "zeros", "jit"], budget=100)
    assert record_and_tune(step, (field(4),), decorate=decorate)[0].winner == "pure"
    assert tune()[0].source == "cache"
    del built[:-1]
    assert [(report.winner, report.source) for report in tune(budget=200)] == [("jit", "tuned")]
    assert set(built) == {"BACKEND", "JIT"}  # eager and jit
    check(fused := decorate(step), field(4), winner="jit")
    assert (trial(fused, "pure").status, trial(fused, "zeros").status) == ("ok", "wrong")
    assert tune(budget=300)[0].source == "cache"


def test_a_race_without_a_compiler_is_finished_where_there_is_one(rigged, monkeypatch):
    decorate = autofuse(candidates=["pure", "stencil"])
    with monkeypatch.context() as bare_node:
        bare_node.setenv("CXX", "absent")
        for source in ("tuned", "cache"):
            check(fused := decorate(step), field(4), winner="pure")
            assert fused.report().source == source
    check(decorate(step), field(4), winner="stencil")


def test_a_forward_and_a_backward_pass_are_recorded(fuse, mode, races):
    def gradient(function):
        u = field(6).requires_grad_()
        return torch.autograd.grad(function(u).sum(), u)

    def energy(u):
        return (u * u.roll(1)).sin()

    mode("record")
    gradient(fuse(energy))
    assert not races and [report.winner for report in tune()] == ["pure", "pure"]
    mode("require")
    assert_same(gradient(fused := fuse(energy)), gradient(energy))
    assert [(graph.winner, graph.source) for graph in fused.report().graphs] == [
        ("pure", "cache")
    ] * 2


class Solver:
    def __init__(self):
        self.u = field(8)

    def advance(self, dt):
        self.u = self.u + dt * (self.u.roll(1) - 2 * self.u + self.u.roll(-1)).tanh()


def test_a_method_is_recorded_with_its_changing_float(fuse, mode):
    mode("record")
    advance = fuse(Solver().advance)
    for dt in (0.1, 0.2, 0.3):
        advance(dt)
    tune()
    mode("require")
    ours, theirs = Solver(), Solver()
    advance = fuse(ours.advance)
    for dt in (0.1, 0.2, 0.3, 0.4):
        advance(dt), theirs.advance(dt)
        assert (advance.report().winner, advance.report().source) == ("pure", "cache")
    assert_same(ours.u, theirs.u)
