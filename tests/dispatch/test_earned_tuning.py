"""The first call serves one kernel, and the race goes on only as the function earns it."""

import dataclasses
import functools
import itertools
import json
import os
import signal
import subprocess
import time

import pytest
import torch
from fakes import FAKES
from helpers import check, field, is_gone, start_script, trial, wait_until

from autofuse import autofuse
from autofuse._backends import REGISTRY, stencil
from autofuse._cli import archives
from autofuse._dispatch.graphs import pending
from autofuse._dispatch.graphs.compiler import GraphCompiler
from autofuse._stencil import compiler
from autofuse._stencil.domain import Domain
from autofuse._stencil.planning import nest
from autofuse._stencil.planning.schedule import SCHEDULES
from autofuse._tuning import contention, process, verify
from autofuse._tuning.background import Background
from autofuse._tuning.worker_client import CandidateRejected, WorkerClient


def heat(u):
    for _ in range(3):
        u = u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) - 2 * u)
    return u


def contents(cache_folder):
    return [
        json.loads(p.read_text())["content"] for p in cache_folder.glob("v1/winners/*/*/*.json")
    ]


def race_of(fused):
    (race,) = fused._dispatcher.latest.races
    return race


@pytest.fixture
def no_worker(monkeypatch):
    monkeypatch.setattr(process.Worker, "__init__", lambda self: pytest.fail("a worker started"))
    process.stop_idle()


@pytest.fixture
def generous(monkeypatch):
    """Each call earns far more than it takes."""
    monkeypatch.setattr(pending, "SHARE", 1e4)
    monkeypatch.setattr(pending, "CHECK_IN_SECONDS", 1e-3)


@pytest.fixture
def marked_schedules(monkeypatch):
    """Each build's code ends in its schedule's name. Otherwise all might come out the same."""
    translate = compiler.translate

    def marked(program, schedule):
        translation = translate(program, schedule)
        return dataclasses.replace(
            translation, kernels=[*translation.kernels, f"// {schedule.name}"]
        )

    monkeypatch.setattr(compiler, "translate", marked)


@pytest.fixture
def favouring(monkeypatch, rigged):
    """Makes the race's later candidates win, as `rigged` does, but in the background too."""

    class InProcess:
        def __init__(self, work, may_start):
            self.is_done, self.error = True, None
            work(None)

    def with_inputs(saved, device, options, earlier, control, save):
        from autofuse._dispatch.graphs import tune

        winner = tune.tune_saved_call(saved, "", device, options, earlier)
        save(dataclasses.replace(winner, is_checked=False))

    monkeypatch.setattr("autofuse._tuning.background.Background", InProcess)
    monkeypatch.setattr("autofuse._dispatch.graphs.tune.race_saved_call", with_inputs)


def test_the_first_call_serves_a_checked_kernel_and_starts_no_worker(no_worker, device):
    fused, u = autofuse(heat), field(32, 32, device=device)
    for _ in range(20):
        assert torch.equal(fused(u), heat(u))
    report = fused.report(wait=False)
    assert (report.winner, report.source, report.finished) == ("stencil", "tuned", False)
    assert report.trials[1].deviation == 0 and report.trials[1].seconds
    assert {trial.status for trial in report.trials[2:]} == {"skipped"} and "unfinished" in str(
        report
    )


def test_a_first_kernel_that_is_wrong_never_serves(no_worker, monkeypatch):
    monkeypatch.setattr(
        stencil.StencilBackend, "load", lambda *_: lambda u: [heat(u).float().double()]
    )
    fused = autofuse(heat)
    assert torch.equal(fused(field(32)), heat(field(32)))
    report = fused.report(wait=False)
    assert (report.winner, report.trials[1].status) == ("eager", "wrong")


def test_a_kernel_that_may_leave_its_tensors_is_not_run_in_the_users_process(
    no_worker, monkeypatch
):
    def padded(u):
        return torch.nn.functional.pad(u, (2, 2)) * 2 + 1

    class Unclamped:
        def __getattr__(self, name):
            return lambda index, *_: index

    read = nest.Nest._read
    monkeypatch.setattr(nest.Nest, "_read", lambda self, *a: read(self, *a[:-1], Unclamped()))
    monkeypatch.setattr(Domain, "decide", lambda *_: None)
    monkeypatch.setattr(stencil.StencilBackend, "load", lambda *_: pytest.fail("it was loaded"))
    fused = autofuse(padded)
    assert torch.equal(fused(field(32)), padded(field(32)))
    assert fused.report(wait=False).winner == "eager"


def test_with_nothing_to_fuse_eager_serves_at_once(no_worker):
    fused = autofuse(lambda u: u.sort()[0])
    fused(field(100))
    assert (fused.report(wait=False).winner, fused.report(wait=False).finished) == ("eager", False)


@pytest.mark.usefixtures("rigged")
def test_the_report_finishes_the_race_and_its_winner_serves_from_then_on(cache_folder, monkeypatch):
    calls = []
    REGISTRY["pure"] = REGISTRY.pop("pure")  # so that it comes last, and wins
    fused = autofuse(heat, candidates=["stencil", "pure"])
    fused(field(32))
    report = fused.report()
    assert report.finished and report.winner == "pure" and all(t.seconds for t in report.trials)
    monkeypatch.setattr(FAKES["pure"], "spoil", lambda outputs, _: calls.append(1) or outputs)
    check(fused, field(32), winner="pure")
    assert len(calls) == 1 and not fused._dispatcher.latest.races
    assert [(entry["winner"], entry["unfinished"]) for entry in contents(cache_folder)] == [
        ("pure", [])
    ]


@pytest.mark.usefixtures("rigged")
def test_a_finished_race_times_every_fuser_however_far_ahead_the_leader_is(monkeypatch):
    fused = autofuse(heat)
    for name in [*FAKES, "inductor", "inductor-autotune"]:
        monkeypatch.delitem(REGISTRY, name)
    fused(field(32))
    statuses = {trial.name: trial.status for trial in fused.report().trials}
    assert statuses["jit"] == "ok" and "skipped" not in statuses.values()


@pytest.mark.usefixtures("no_worker")
@pytest.mark.parametrize("mode", ["frozen", "require"])
def test_frozen_and_require_never_tune(cache_folder, monkeypatch, generous, recwarn, capsys, mode):
    with monkeypatch.context() as stingy:
        stingy.setattr(pending, "SHARE", 0)
        autofuse(heat)(field(32))
    before = contents(cache_folder)
    monkeypatch.setenv("AUTOFUSE_MODE", mode)
    fused = autofuse(heat)
    for _ in range(2000):
        fused(field(32))
    report = fused.report()
    assert (report.winner, report.source, report.finished) == ("stencil", "cache", False)
    assert contents(cache_folder) == before
    assert sum("not finished" in str(each.message) for each in recwarn) == (mode == "require")
    archives.export_archive(cache_folder.parent / "all.zip")
    assert "not finished" in capsys.readouterr().out


def test_the_race_goes_on_between_calls_at_low_priority(generous, cache_folder, monkeypatch):
    def lower(worker):
        asked.add(worker.pid)

    asked = set()
    monkeypatch.setattr(process.Worker, "lower_priority", lower)  # or the other tests starve it
    fused, u = autofuse(heat, candidates=["stencil", "jit"]), field(32)
    expected, deadline = fused(u), time.monotonic() + 200
    while not fused.report(wait=False).finished:
        assert torch.equal(fused(u), expected) and time.monotonic() < deadline
    assert trial(fused, "jit").status == "ok" and fused.report().winner == "stencil"
    assert [entry["unfinished"] for entry in contents(cache_folder)] == [[]]
    assert asked and all(map(is_gone, asked))


def test_a_workers_priority_can_be_lowered():
    worker = process.Worker()
    worker.lower_priority()
    priority = os.getpriority(os.PRIO_PROCESS, worker.pid)
    worker.stop()
    assert priority == 19


def test_timed_steps_run_only_while_the_users_thread_waits():
    events = []

    def work(control):
        for name in "build", "time_pair":
            with control.step(name, None):
                events.append(name)

    background = Background(work, lambda *_: True)
    wait_until(lambda: background._wants_turn)
    assert events == ["build"]
    background.give_time(60, to_builds=False)
    assert events == ["build", "time_pair"]


@pytest.mark.usefixtures("favouring", "generous")
@pytest.mark.parametrize("spoil", [lambda x: x, lambda x: x * (1 + 2**-52 * (x > 0.3))])
def test_a_run_switches_by_itself_only_to_the_same_bits(monkeypatch, spoil):
    def step(u):
        return heat(u) + u.roll(1) ** 2

    REGISTRY["pure"] = REGISTRY.pop("pure")
    monkeypatch.setattr(FAKES["pure"], "spoil", lambda outputs, _: list(map(spoil, outputs)))
    monkeypatch.setitem(REGISTRY, "stencil", REGISTRY["stencil"]._replace(contracted=None))
    options, u = {"candidates": ["stencil", "pure"]}, field(64)
    fused, is_same = autofuse(step, **options), torch.equal(spoil(step(u)), step(u))
    first, race = fused(u), race_of(fused)
    race._earned = race._ahead_of_eager = 1e6
    for _ in range(5):
        assert torch.equal(fused(u), first)
    assert race.winner.name == "pure"
    report = fused.report(wait=False)
    assert report.winner == ("pure" if is_same else "stencil")
    assert any("from the next run" in note for note in report.notes) != is_same
    for other in autofuse(step, **options), fused:  # the next run, and this one once it is asked
        other(u), other.report()
        assert torch.equal(other(u), spoil(first)) and other.report().winner == "pure"


@pytest.mark.usefixtures("rigged")
def test_a_winner_that_has_met_only_samples_must_pass_on_the_real_inputs(monkeypatch, cache_folder):
    def blind_spot(outputs, inputs):
        return [outputs[0] + (inputs[0] == 12345).sum()]

    REGISTRY["pure"] = REGISTRY.pop("pure")
    monkeypatch.setattr(FAKES["pure"], "spoil", blind_spot)
    u, options = field(200_000), {"candidates": ["stencil", "pure"]}
    u[0] = 12345
    for _ in range(2):  # in the next run, and then in the same one
        fused = autofuse(heat, **options)
        fused(u)
        assert fused.report().winner == "pure"
        fused = autofuse(heat, **options) if _ == 0 else fused
        assert torch.equal(fused(u), heat(u)) and trial(fused, "pure").status == "wrong"
        assert fused.report().winner == "stencil"
        subprocess.run(["rm", "-r", cache_folder], check=True)


@pytest.mark.usefixtures("rigged", "marked_schedules")
def test_the_best_plain_schedule_replaces_a_contracted_winner_that_fails_on_the_real_inputs(
    monkeypatch,
):
    def moves_the_real_inputs(verifier, *_):  # asked only about builds that differ from eager
        if not verifier._job.is_sampled:
            raise verify.NotAtRest("it moves")

    monkeypatch.setattr(verify.Verifier, "_check_rest", moves_the_real_inputs)
    monkeypatch.setitem(SCHEDULES, "cpu", SCHEDULES["cpu"][::2])
    fused, u = autofuse(heat, candidates=["stencil"]), field(200_000)
    fused(u)
    assert "// tiled-contracted" in fused.report().code
    for each in (fused, autofuse(heat, candidates=["stencil"])):
        assert torch.equal(each(u), heat(u)) and each.report().code.endswith("// stored")
        assert trial(each, "stencil").reason == "another of its builds lost: it moves"


def test_fields_that_are_only_made_before_a_loop_get_no_kernel(no_worker):
    def wave(c):
        u, previous = torch.ones_like(c), c.clone()
        for _ in range(50):
            u, previous = 2 * u - previous + c * (u.roll(1) - u), u
        return u

    fused, c = autofuse(wave), field(1 << 16) / 100
    assert torch.equal(fused(c), wave(c))
    assert [graph.winner for graph in fused.report(wait=False).graphs] == ["stencil"]


@pytest.mark.usefixtures("no_worker")
def test_tuning_waits_until_it_is_earned_and_short_runs_add_up(cache_folder, monkeypatch):
    credits = []
    for _ in range(3):
        fused = autofuse(heat)
        fused(field(32))
        race = race_of(fused)
        # Ten seconds in the function.
        race.calls_left -= round(10 / race._seconds)
        race._checked_in -= 10
        race.check_in()
        race._close()
        credits.append(contents(cache_folder)[0]["earned_seconds"])
    assert credits == pytest.approx([0.8, 1.6, 2.4], rel=0.01)


@pytest.mark.usefixtures("no_worker")
@pytest.mark.parametrize(
    ("credit", "lead", "age", "has_spare_core", "starts"),
    [
        (2, 9, 30, True, True),
        (2, 9, 5, True, False),
        (2, 9, 30, False, False),
        (30, 30, 5, False, True),
        (30, 5, 5, False, False),
    ],
)
def test_a_slow_build_needs_a_long_run_or_the_time_to_wait(
    credit, lead, age, has_spare_core, starts
):
    (fused := autofuse(heat))(field(32))
    race = race_of(fused)
    vars(race).update(_earned=credit, _ahead_of_eager=lead, _has_spare_core=has_spare_core)
    race._started -= age
    assert race._may_start(build_seconds=20, timing_seconds=1) == starts


BACKGROUND = """
    import os, sys, torch
    from autofuse import autofuse
    from autofuse._dispatch.graphs import pending
    pending.SHARE, pending.WORKER_SECONDS = 1e4, 0
    pending.PendingRace._has_spare_core = True

    @autofuse
    def step(u):
        return u + 0.2 * (u.roll(1) + u.roll(-1) - 2 * u) + u * u
    u = torch.rand(32)
    step(u)
    print(step.report(wait=False).source, flush=True)
    (race,) = step._dispatcher.latest.races
    while not getattr(race._background, "_worker", None):
        step(u)
    print(race._background._worker.pid, flush=True)
    if sys.argv[0].endswith("killed.py"):
        os.kill(os.getpid(), 9)
"""


def test_an_exit_or_a_kill_during_the_race_leaves_no_process_and_loses_nothing(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    for name, source in ("killed", "tuned"), ("exits", "cache"):
        script = start_script(tmp_path / f"{name}.py", BACKGROUND, TMPDIR=str(temporary))
        output, errors = script.communicate(timeout=200)
        assert script.returncode == (-signal.SIGKILL if name == "killed" else 0), errors
        assert output.split()[0] == source and "Traceback" not in errors
        wait_until(functools.partial(is_gone, int(output.split()[1])))
    assert not list(temporary.glob("autofuse-worker-*"))


@pytest.mark.usefixtures("no_worker")
def test_a_broken_compiler_is_named_once_and_tried_again_in_the_next_run(monkeypatch, tmp_path):
    script = tmp_path / "cxx"
    script.write_text('#!/bin/sh\n[ -e "$0.mended" ] && exec g++ "$@"\necho no licence >&2; exit 1')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    for _ in range(2):
        fused = autofuse(heat)
        with pytest.warns(RuntimeWarning, match="no licence") as caught:
            for size in 32, 33:
                assert torch.equal(fused(field(size)), heat(field(size)))
        assert len(caught) == 1 and fused.report(wait=False).winner == "eager"
    (tmp_path / "cxx.mended").touch()
    (fused := autofuse(heat))(field(32))
    assert fused.report(wait=False).winner == "stencil"


@pytest.mark.usefixtures("rigged")
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_race_on_busy_cores_is_run_again_once_that_is_earned(monkeypatch, is_busy):
    busy = itertools.count(0, 1000 * is_busy)
    monkeypatch.setattr(contention, "_SHORTEST_SECONDS", 0)
    monkeypatch.setattr(contention, "_busy_seconds", lambda: next(busy))
    for source in "tuned", "cache":
        fused = autofuse(heat, candidates=["stencil", "jit"])
        fused(field(32))
        assert (fused.report().finished, fused.report().source) == (True, source)
    fused(field(32))
    names = [race.winner.to_race_in_background() for race in fused._dispatcher.latest.races]
    assert names == [("stencil", "jit")] * is_busy


@pytest.mark.usefixtures("rigged", "marked_schedules")
def test_a_new_shape_or_an_edited_constant_starts_from_the_nearest_winners_schedule(monkeypatch):
    def first_schedule(function, size):
        (fused := autofuse(function, candidates=["stencil"]))(field(size, 300))
        return race_of(fused).winner.artifact.details["schedule"], fused

    def edited(u):
        return heat(u) * 1.5

    edited.__name__ = "heat"
    monkeypatch.setitem(REGISTRY, "stencil", REGISTRY["stencil"]._replace(contracted=None))
    schedule, fused = first_schedule(heat, 8)
    assert schedule == "tiled" and "// stored" in fused.report().code
    assert [first_schedule(f, 10)[0] for f in (heat, edited)] == ["stored"] * 2


def test_there_is_no_limit_of_shapes_but_a_mesh_cannot_build_for_ever(fuse, monkeypatch):
    fused = fuse(lambda u: u + u.roll(1))
    for _ in range(2):
        for size in range(2, 140):
            check(fused, field(size), winner="pure")
    monkeypatch.setattr(GraphCompiler, "_is_building_too_much", lambda self: True)
    with pytest.warns(RuntimeWarning, match="used up the budget"):
        check(fused, field(1000), winner="eager")


@pytest.mark.usefixtures("rigged")
def test_gradients_and_split_calls_get_first_kernels_and_finish_together():
    def split(u):
        peak = heat(u).max().item()
        return heat(u) * peak

    for function, u in (split, field(64)), (heat, field(64).requires_grad_()):
        fused = autofuse(function, candidates=["stencil", "jit"])
        result = fused(u)
        if u.requires_grad:
            result.sum().backward()
        assert not fused.report(wait=False).finished
        graphs = fused.report().graphs
        assert len(graphs) == 2 and all(
            graph.finished and graph.winner == "jit" for graph in graphs
        )
        assert torch.allclose(fused(u), function(u)) and fused.report(wait=False).winner == "jit"


def test_a_race_that_cannot_run_is_not_passed_over_in_silence(rigged, monkeypatch):
    def failing(*args, **kwargs):
        raise CandidateRejected("failed", "the worker is broken")

    fused, u = autofuse(lambda u: (u * 2).sin() + u), field(9)
    fused(u)
    monkeypatch.delenv("_AUTOFUSE_STRICT")
    monkeypatch.setattr(WorkerClient, "run_step", failing)
    with pytest.warns(RuntimeWarning, match="keeps its present winner.*the worker is broken"):
        assert not fused.report().finished
