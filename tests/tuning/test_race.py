"""The race as users get it: in a worker, with real timing."""

import dataclasses
import os
import pty
import re
import signal
import sys

import pytest
import torch
from fakes import FAKES
from helpers import assert_same, check, field, is_gone, run_script, start_script, trial, wait_until

from autofuse import autofuse
from autofuse._backends import Candidate
from autofuse._backends.protocol import Artifact, Job
from autofuse._capture.tracer import trace_graph
from autofuse._dispatch import call_timing
from autofuse._dispatch.graphs import winners
from autofuse._options import Options
from autofuse._tuning import process, race, rates, roofline, timing
from autofuse._tuning.background import RaceControl
from autofuse._tuning.worker_client import WorkerClient
from kernels.weno5 import make_inputs, weno5

pytestmark = pytest.mark.usefixtures("fake_candidates")


def race_directly(*candidates, budget=60, **arguments):
    job = Job(*trace_graph(lambda u: u * 2, field(3)), torch.device("cpu"))
    return race.race(job, Options(("eager", *candidates), budget=budget), **arguments)


def test_candidates_that_raise_crash_or_lie_lose_and_the_race_goes_on(device):
    faults = {
        "build_raises": ("failed", "RuntimeError: no good"),
        "run_raises": ("failed", "RuntimeError: no good"),
        "segfaults": ("failed", "Segmentation fault"),
        "exits": ("failed", "exit code 3"),
        "zeros": ("wrong", "is off by"),
    }
    fused = autofuse(weno5, candidates=[*faults, "stencil"], budget=300)
    check(fused, *make_inputs(16, device=device), winner="stencil")
    for name, (status, words) in faults.items():
        assert (trial(fused, name).status, trial(fused, name).seconds) == (status, None)
        assert words in trial(fused, name).reason
    assert 0 < trial(fused, "stencil").seconds < trial(fused, "eager").seconds


@pytest.mark.gpu
def test_a_device_side_assertion_stays_in_the_worker():
    fused = autofuse(weno5, candidates=["spoils_gpu", "stencil"])
    check(fused, *make_inputs(16, device="cuda"), winner="stencil")
    assert trial(fused, "spoils_gpu").status == "failed"


def test_a_hang_loses_and_its_process_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("HANG_MARKER", str(tmp_path / "pid"))
    fused = autofuse(lambda u: u * 2, candidates=["hangs"], budget=4)
    check(fused, field(3), winner="eager")
    assert trial(fused, "hangs").status == "failed"
    reason = r"timed out after \d\.\d s while running; a larger budget allows it longer"
    assert re.fullmatch(reason, trial(fused, "hangs").reason)
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_a_killed_worker_and_a_slow_build_that_is_cut_short_are_failures_to_try_again():
    race.REGISTRY["build_hangs"] = Candidate("fakes:build_hangs", slow_to_build=True)
    race.REGISTRY["variant"] = Candidate("fakes:pure", variant_of="is_killed")
    killed = race_directly("is_killed", "variant", "build_raises")
    assert [each.status for each in killed.trials] == ["ok", "failed", "skipped", "failed"]
    assert "was killed" in killed.trials[1].reason
    assert killed.unfinished == ("is_killed", "variant")
    cut = race_directly("build_hangs", "pure", budget=3)
    _, slow, later = cut.trials
    assert slow.status == "failed" and re.match(r"timed out after .* while building", slow.reason)
    assert (later.status, later.reason) == ("skipped", race.OUT_OF_BUDGET)
    assert cut.unfinished == ("build_hangs", "pure")


def test_a_resumed_leader_says_that_the_budget_kept_out_its_other_builds(rigged):
    earlier = dataclasses.replace(race_directly("pure"), unfinished=("pure",))
    _, leader = race_directly("pure", budget=1e-9, earlier=earlier).trials
    assert leader.status == "ok"
    assert leader.reason == "its other builds were not tried: the budget ran out"


def test_a_hang_in_the_background_is_not_blamed_on_the_budget(rigged, monkeypatch):
    def verifying_hangs(self, step, *arguments, seconds, ask=WorkerClient.run_step):
        if step == "verify":
            raise TimeoutError
        return ask(self, step, *arguments, seconds=seconds)

    monkeypatch.setattr(WorkerClient, "run_step", verifying_hangs)
    monkeypatch.setattr(RaceControl, "is_background", True)
    _, hung = race_directly("pure", budget=1e6).trials
    assert hung.status == "failed" and "budget" not in hung.reason
    assert hung.reason.startswith("timed out after 130.0 s while running")


def test_a_spent_budget_skips_the_rest_and_a_larger_one_races_again(races):
    inputs = make_inputs(16)
    for _ in range(2):
        hurried = autofuse(weno5, candidates=["stencil", "jit"], budget=1e-6)
        assert torch.equal(hurried(*inputs), weno5(*inputs))
        assert (trial(hurried, "jit").status, len(races)) == ("skipped", 1)
    patient = autofuse(weno5, candidates=["stencil", "jit"], budget=300)
    check(patient, *inputs, winner="stencil")
    assert (trial(patient, "jit").status, len(races)) == ("ok", 2)


@pytest.mark.parametrize(("second_copy", "status"), [(1.0, "skipped"), (1e-6, "ok")])
def test_at_the_speed_of_a_copy_every_fuser_is_timed_but_none_is_tuned_further(
    rigged, monkeypatch, second_copy, status
):
    """One copy that was slow must not rule a candidate out."""
    for name in set(race.REGISTRY) - {"eager", "pure"}:
        del race.REGISTRY[name]
    race.REGISTRY["tuned"] = Candidate("fakes:again", refines="pure")
    copies = iter([5.0, second_copy])
    monkeypatch.setattr(roofline, "copy_seconds_of", lambda job: next(copies))
    fused = autofuse(lambda u: u @ u)
    check(fused, field(3, 3), winner="tuned" if status == "ok" else "pure")
    assert (trial(fused, "pure").status, trial(fused, "tuned").status) == ("ok", status)
    assert status == "ok" or "as fast as a copy" in trial(fused, "tuned").reason


@pytest.mark.parametrize(
    ("function", "candidates", "status"),
    [
        (lambda u: torch.fft.rfft(u).abs().sum(0) + u.roll(1, 0).amax(), None, "skipped"),
        (lambda u: u * 2, ["pure", "refined"], "ok"),
        (lambda u: u @ u, None, "ok"),
        (lambda u: torch.linalg.vector_norm(torch.cdist(u, u)), None, "ok"),
    ],
)
def test_on_a_cpu_only_products_are_fine_tuned(rigged, monkeypatch, function, candidates, status):
    monkeypatch.setattr(roofline, "copy_seconds_of", lambda job: 0.0)
    for name in set(race.REGISTRY) - {"eager", "pure"}:
        del race.REGISTRY[name]
    race.REGISTRY["refined"] = Candidate("fakes:again", refines="pure")
    fused = autofuse(function, candidates=candidates)
    fused(field(4, 4))
    assert trial(fused, "refined").status == status
    assert status == "ok" or "the same as pure" in trial(fused, "refined").reason


@pytest.mark.parametrize(
    ("traits", "lead", "last"),
    [
        ({"last_above": 0}, 7, "strong"),
        ({"last_above": 0}, 9, "light"),
        ({"last_above": 1}, 7, "strong"),
        ({"last_above": 1}, 9, "light"),
        ({"last_above": 2}, 9, "strong"),
    ],
)
def test_a_light_fuser_comes_last_once_eager_is_far_behind(rigged, monkeypatch, traits, lead, last):
    for name in set(race.REGISTRY) - {"eager", "pure"}:
        del race.REGISTRY[name]
    race.REGISTRY["light"] = Candidate("fakes:again", **traits)
    race.REGISTRY["strong"] = Candidate("fakes:drops_negative_zero")
    second = timing.Timing(1.0, 0.0)
    pair = timing.PairedTiming(second, second, 1 / lead, True)
    monkeypatch.setattr(timing, "time_pair", lambda *_, **__: pair)
    fused = autofuse(lambda u: u * 2 + 1)
    check(fused, field(4), winner=last)
    assert all(each.status == "ok" for each in fused.report().trials)


@pytest.mark.parametrize(
    ("pairs", "winner"),
    [
        ([(200, 3), (1, 3)], "eager"),
        ([(200, 3), (6, 3)], "pure"),
        ([(200, 0.5)], "pure"),
        ([(1.9, 1.5)], "pure"),
    ],
)
def test_a_leader_that_was_held_up_is_timed_again(rigged, monkeypatch, pairs, winner):
    """Eager took 1 s alone. Each pair is its time in one timing, and the challenger's."""
    left = iter(pairs)

    def pair(*batches):
        old, new = next(left)
        return timing.PairedTiming(
            timing.Timing(old, 0), timing.Timing(new, 0), new / old, new < old
        )

    monkeypatch.setattr(timing, "time_pair", pair)
    monkeypatch.setattr(call_timing, "time_against_eager", lambda *args: None)
    check(autofuse(lambda u: u * 2, candidates=["pure"]), field(3), winner=winner)
    assert next(left, None) is None


def test_threads_that_are_held_up_do_not_inflate_the_time_of_a_copy(monkeypatch):
    times = iter([8e-3, 50e-6])
    monkeypatch.setattr(rates, "best_seconds", lambda call, device: (call(), next(times))[1])
    assert rates.copy_seconds(800_000, torch.device("cpu")) == 100e-6


def test_a_wrong_build_does_not_end_its_candidate(rigged, monkeypatch):
    names = ["zeros", "again", "drops_nan"]
    monkeypatch.setattr(FAKES["pure"], "build", lambda job: map(Artifact, map(str.encode, names)))
    monkeypatch.setattr(
        FAKES["pure"],
        "load",
        lambda job, built: FAKES[built.payload.decode()].load(job, Artifact(b"fake")),
    )
    fused = autofuse(lambda u: u * 2, candidates=["pure"])
    u = torch.tensor([1, torch.nan])
    assert_same(fused(u), u * 2)
    assert fused.report().winner == "pure"
    assert "another of its builds lost: output 0, on the real" in trial(fused, "pure").reason


@pytest.mark.parametrize(("ratio", "is_checked"), [(1.1, False), (0.5, True)])
def test_a_later_build_is_verified_only_if_it_is_faster(rigged, monkeypatch, ratio, is_checked):
    ratios, second = iter([0.5, ratio]), timing.Timing(1.0, 0.0)
    monkeypatch.setattr(FAKES["pure"], "build", lambda job: map(Artifact, [b"again", b"zeros"]))
    monkeypatch.setattr(
        FAKES["pure"],
        "load",
        lambda job, built: FAKES[built.payload.decode()].load(job, Artifact(b"fake")),
    )
    monkeypatch.setattr(
        timing,
        "time_pair",
        lambda *_: timing.PairedTiming(second, second, r := next(ratios), r < 1),
    )
    result = race_directly("pure")
    assert result.ranking[0] == ("pure", Artifact(b"again"))
    assert ("another of its builds lost" in (result.trials[1].reason or "")) == is_checked


@pytest.mark.parametrize(("ratio", "winner", "builds"), [(1.1, "eager", 1), (0.5, "pure", 2)])
def test_a_slow_backend_gets_a_second_build_only_if_it_leads(
    rigged, monkeypatch, ratio, winner, builds
):
    made, second = [], timing.Timing(1.0, 0.0)

    def build(job):
        for number in range(2):
            made.append(number)
            yield Artifact(b"fake")

    monkeypatch.setattr(FAKES["pure"], "build", build)
    timed = timing.PairedTiming(second, second, ratio, ratio < 1)
    monkeypatch.setattr(timing, "time_pair", lambda *_, **__: timed)
    race.REGISTRY["pure"] = Candidate("fakes:pure", slow_to_build=True)
    check(autofuse(lambda u: u * 2, candidates=["pure"]), field(3), winner=winner)
    assert len(made) == builds


def test_the_worker_is_reused_and_replaced_once_it_has_left():
    def tune(size):
        autofuse(weno5, candidates=["jit"])(*make_inputs(size))
        return process._idle[0].pid

    first = tune(4)
    assert tune(5) == first
    os.kill(first, signal.SIGKILL)
    assert tune(6) != first


def test_writing_to_a_worker_that_has_left_raises_no_signal():
    signals, worker = [], process.Worker()
    worker._process.kill()
    worker._process.wait()
    handler = signal.signal(signal.SIGPIPE, lambda *details: signals.append(details))
    try:
        with pytest.raises(process.WorkerDied):
            worker.send({"step": "close"}, 5)
    finally:
        signal.signal(signal.SIGPIPE, handler)
        worker.stop()
    assert not signals


def test_a_candidate_that_ran_out_of_memory_is_tried_again_with_a_larger_budget(
    rigged, monkeypatch
):
    def exhausted():
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(FAKES["pure"], "on_build", exhausted)
        check(autofuse(weno5, candidates=["pure"]), *make_inputs(4), winner="eager")
    check(autofuse(weno5, candidates=["pure"], budget=61), *make_inputs(4), winner="pure")


def test_without_a_worker_the_race_runs_in_process(monkeypatch):
    process.stop_idle()
    monkeypatch.delenv("_AUTOFUSE_STRICT")
    monkeypatch.setattr(sys, "executable", "/bin/false")
    check(autofuse(weno5, candidates=["stencil"]), *make_inputs(16), winner="stencil")
    assert not process._idle


def test_the_winner_is_checked_again_in_the_users_process(rigged, monkeypatch):
    load = winners.load

    def spoilt(name, job, artifact):
        runner = load(name, job, artifact)
        return (lambda *inputs: [runner(*inputs)[0] + 1]) if name == "jit" else runner

    monkeypatch.setattr(winners, "load", spoilt)
    fused = autofuse(lambda u: u * 2, candidates=["pure", "jit"])
    check(fused, field(3), winner="pure")
    assert trial(fused, "jit").status == "wrong"
    assert "in your process" in trial(fused, "jit").reason


def test_a_winner_that_starts_to_raise_gives_way_to_eager(fuse, monkeypatch):
    monkeypatch.delenv("_AUTOFUSE_STRICT")
    fused = fuse(lambda u: u * 2)
    check(fused, field(3), winner="pure")
    monkeypatch.setattr(FAKES["pure"], "spoil", lambda outputs, inputs: 1 / 0)
    with pytest.warns(RuntimeWarning, match="pure raised ZeroDivisionError") as caught:
        for _ in range(3):
            check(fused, field(3), winner="eager")
    assert len(caught) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_internal_error_falls_back_except_in_tests(fuse, monkeypatch, strict):
    monkeypatch.setattr(race._Race, "run", lambda *args: [][0])
    fused = fuse(lambda u: u * 2)
    if strict:
        with pytest.raises(IndexError):
            fused(field(3))
    else:
        monkeypatch.delenv("_AUTOFUSE_STRICT")
        with pytest.warns(RuntimeWarning, match="internal error"):
            check(fused, field(3), winner="eager")
        assert "IndexError" in fused.report().reason


def test_tuning_leaves_the_users_state_alone():
    inputs = make_inputs(16)
    random_state, versions = torch.get_rng_state(), [tensor._version for tensor in inputs]
    fused = autofuse(weno5, candidates=["stencil", "jit"])
    assert_same(fused(*inputs), weno5(*make_inputs(16)))
    assert fused.report().winner == "stencil"
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [tensor._version for tensor in inputs] == versions and torch.is_grad_enabled()


HANGING_SCRIPT = """
    import signal
    import torch
    from autofuse import autofuse
    from autofuse._backends import REGISTRY, Candidate

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    REGISTRY["hangs"] = Candidate("fakes:hangs")
    autofuse(lambda u: u * 2, candidates=["hangs"], budget=600)(torch.ones(3))
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_program_leaves_no_worker_and_no_entry(tmp_path, cache_folder, stop):
    marker, scratch = tmp_path / "pid", tmp_path / "scratch"
    scratch.mkdir()
    program = start_script(
        tmp_path / "run.py", HANGING_SCRIPT, HANG_MARKER=str(marker), TMPDIR=str(scratch)
    )
    wait_until(marker.exists)
    program.send_signal(stop)
    _, errors = program.communicate(timeout=60)
    assert ("KeyboardInterrupt" in errors) == (stop == signal.SIGINT)
    wait_until(lambda: is_gone(int(marker.read_text())))
    assert not list(cache_folder.rglob("*.json")) and not list(scratch.glob("autofuse*"))


def test_a_log_gets_one_line_unless_silenced(fuse, capfd, monkeypatch):
    fused = fuse(lambda u: u * 2)
    fused(field(3)), fused(field(3))
    output, errors = capfd.readouterr()
    assert output == "" and errors.count("\n") == 1
    assert (
        errors.startswith("autofuse: tuned <lambda>(float64[3] on cpu) in")
        and "pure wins" in errors
    )
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    fused(field(4))
    assert capfd.readouterr() == ("", "")


def test_a_terminal_shows_progress(rigged, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, open(screen, "rb", buffering=0) as shown:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            autofuse(lambda u: u * 2, candidates=["jit"])(field(3))
        text = b""
        while b"jit wins" not in text:
            text += shown.read(1 << 16)
    assert b"tuning <lambda>(float64[3] on cpu): jit" in text


def test_a_script_without_a_main_guard_runs_once_and_quietly(tmp_path):
    output, errors = run_script(
        tmp_path / "run.py",
        """
        import warnings
        from autofuse import autofuse
        from kernels.weno5 import make_inputs, weno5

        warnings.simplefilter("error")
        fused = autofuse(weno5, candidates=["jit", "legacy", "nnc", "nvfuser", "onednn"])
        fused(*make_inputs(16))
        print(fused.report().winner)
        """,
        AUTOFUSE_QUIET="1",
    )
    fusers = ["legacy", "nnc"] if torch._C._llvm_enabled() else ["legacy"]
    assert (output, errors) in [(f"{name}\n", "") for name in fusers]
