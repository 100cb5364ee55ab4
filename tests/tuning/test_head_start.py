"""The second worker, which makes the slowest build while the first races the quick candidates."""

import itertools
import os
import signal
import sys
import types

import pytest
import torch
from helpers import field, is_gone, start_script, trial, wait_until

from autofuse import autofuse
from autofuse._backends import REGISTRY, Candidate
from autofuse._tuning import allowances, head_start, process, race

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux says what memory is free"
)
GIB = 1 << 30


class Log:
    """What the fakes `waits` and `slow` did. The first builds only once the second has begun."""

    def __init__(self, path):
        self.path = path

    def rows(self):
        return (
            list(map(str.split, self.path.read_text().splitlines())) if self.path.exists() else []
        )

    def pids(self, *events):
        return list(dict.fromkeys(int(pid) for event, pid in self.rows() if event in events))

    def all_end(self, *events):
        pids = self.pids(*events)
        assert pids
        wait_until(lambda: all(map(is_gone, pids)), 30)


@pytest.fixture
def log(tmp_path, monkeypatch, fake_candidates):
    process.stop_kept()
    monkeypatch.setenv("EVENT_LOG", str(tmp_path / "events"))
    for name in "has_spare_core", "has_memory":
        monkeypatch.setattr(head_start, name, lambda *details: True)
    for name in set(REGISTRY) - {"eager", "pure", "waits", "slow"}:
        del REGISTRY[name]
    REGISTRY["slow"] = Candidate("fakes:slow", slow_to_build=True)
    return Log(tmp_path / "events")


def raced(device="cpu", candidates=("waits", "slow"), budget=600):
    fused = autofuse(lambda u: u * 2, candidates=candidates and list(candidates), budget=budget)
    u = field(3, device=device)
    assert torch.equal(fused(u), u * 2) and fused.report().source == "tuned"
    return fused


def test_the_slow_build_overlaps_the_others_but_no_timing(log, device):
    fused = raced(device)
    assert [each.status for each in fused.report().trials] == ["ok"] * 3
    events = [event for event, _ in log.rows()]
    assert "tick" in events[: events.index("timing")]
    assert {after for event, after in itertools.pairwise(events) if event == "timing"} == {"timed"}
    # The race has moved to the worker that built it, and only that one is kept.
    assert [worker.pid for worker in process._kept] == log.pids("building")
    assert is_gone(log.pids("timing")[0])


def test_a_crash_of_the_second_worker_is_its_candidates(log, monkeypatch):
    monkeypatch.setenv("SLOW_VICE", "exits")
    fused = raced()
    assert (trial(fused, "waits").status, trial(fused, "slow").status) == ("ok", "failed")
    assert "exit code 3" in trial(fused, "slow").reason
    assert [worker.pid for worker in process._kept] == log.pids("timing")


def test_a_crash_while_the_second_worker_is_paused_does_not_hold_it_up(log, monkeypatch):
    monkeypatch.setenv("QUICK_VICE", "exits")
    fused = raced()
    assert (trial(fused, "waits").status, trial(fused, "slow").status) == ("failed", "ok")
    assert len(log.pids("building")) == 1


def test_a_build_that_is_killed_as_for_memory_is_made_again_by_the_first_worker(log, monkeypatch):
    monkeypatch.setenv("SLOW_VICE", "is killed once")
    monkeypatch.setenv("AWAITED", "building")
    assert trial(raced(), "slow").status == "ok"
    assert log.pids("building")[1:] == log.pids("timing")


def test_the_first_worker_builds_where_the_second_cannot_open_the_race(log, monkeypatch):
    start = head_start.HeadStart.__init__

    def without_inputs(self, worker, opening, *build):
        start(self, worker, {**opening, "folder": str(log.path.parent)}, *build)

    monkeypatch.setattr(head_start.HeadStart, "__init__", without_inputs)
    log.path.write_text("tick 0\n")
    assert trial(raced(), "slow").status == "ok"
    assert log.pids("building") == log.pids("timing")


def test_a_race_that_ends_early_stops_the_build(log, monkeypatch):
    monkeypatch.setenv("SLOW_VICE", "hangs")
    take_turn = race._Race._take_turn

    def end_at_its_turn(self, name):
        if name == "slow":
            self._deadline = race.time.monotonic() + 2
        take_turn(self, name)

    monkeypatch.setattr(race._Race, "_take_turn", end_at_its_turn)
    slow = trial(raced(candidates=None), "slow")
    assert slow.status == "skipped" and "the budget ran out" in slow.reason
    log.all_end("building", "tick")


PAUSED_FOR_GOOD = """
    import signal
    import torch
    from autofuse import autofuse
    from autofuse._backends import REGISTRY, Candidate
    from autofuse._tuning import head_start

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    head_start.has_spare_core = head_start.has_memory = lambda *details: True
    REGISTRY["waits"] = Candidate("fakes:waits")
    REGISTRY["slow"] = Candidate("fakes:slow", slow_to_build=True)
    autofuse(lambda u: u * 2, candidates=["waits", "slow"], budget=600)(torch.ones(3))
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_program_leaves_no_paused_process(log, tmp_path, stop):
    (scratch := tmp_path / "scratch").mkdir()
    vices = {"QUICK_VICE": "hangs", "SLOW_VICE": "hangs"}
    program = start_script(tmp_path / "run.py", PAUSED_FOR_GOOD, TMPDIR=str(scratch), **vices)
    wait_until(lambda: log.pids("timing"))
    program.send_signal(stop)
    program.communicate(timeout=60)
    log.all_end("building", "tick", "timing")
    assert not list(scratch.glob("autofuse*"))


def test_terminating_the_program_and_its_workers_leaves_no_paused_process(log, tmp_path):
    vices = {"QUICK_VICE": "hangs", "SLOW_VICE": "hangs", "TMPDIR": str(tmp_path)}
    program = start_script(tmp_path / "run.py", PAUSED_FOR_GOOD, **vices)
    wait_until(lambda: log.pids("timing"))
    program.send_signal(signal.SIGSTOP)  # so that the workers go first
    for pid in {*log.pids("timing"), *log.pids("building")}:
        os.kill(pid, signal.SIGTERM)
    try:
        log.all_end("tick")
    finally:
        program.kill()
        program.communicate(timeout=60)


@pytest.fixture
def started(rigged, monkeypatch):
    """How many workers a call asks for under these conditions."""

    def count(function, size=8, cores=4, threads=2, memory=8 * GIB, candidates=("pure", "zeros")):
        counts = []
        REGISTRY["zeros"] = Candidate("fakes:zeros", slow_to_build=True)
        monkeypatch.setattr(process, "start_early", counts.append)
        monkeypatch.setattr(allowances, "processors", lambda: {"machine": 64, "job": cores})
        monkeypatch.setattr(allowances, "memory", lambda: memory)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        autofuse(function, candidates=list(candidates))(field(size, size))
        return counts

    return count


@pytest.mark.parametrize(
    ("conditions", "workers"),
    [
        ({}, 2),
        ({"cores": 1}, 1),
        ({"memory": 2 * GIB}, 1),
        ({"cores": 2}, 2),
        ({"cores": 2, "size": 256}, 1),
        ({"cores": 3, "size": 256}, 2),
        ({"candidates": ["pure"]}, 1),
        ({"candidates": ["zeros"]}, 1),
    ],
    ids=str,
)
def test_a_second_worker_needs_a_use_a_core_and_memory(started, conditions, workers):
    assert started(lambda u: u.roll(1, 0) * u.sum(), **conditions) == [workers]


def test_a_build_that_may_time_matrix_products_gets_no_head_start(started):
    assert started(lambda u: u @ u) == [1]


def test_a_kept_worker_gets_no_company(log):
    raced(candidates=["pure"])
    (kept,) = process._kept
    process.start_early(2)
    assert process._kept == [kept]


@pytest.mark.parametrize(("limit", "allowed"), [("max", 8 * GIB), (str(3 * GIB), GIB)])
def test_memory_is_the_machines_or_the_jobs(tmp_path, monkeypatch, limit, allowed):
    (tmp_path / "job").mkdir()
    files = {"own": "0::/job/step", "job/memory.max": limit}
    files["job/memory.stat"] = f"anon {2 * GIB}\nfile {GIB}\n"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(allowances, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(allowances, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=8 * GIB))
    assert allowances.memory() == allowed
