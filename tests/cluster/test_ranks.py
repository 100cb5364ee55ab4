"""Processes that share a cache."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from helpers import check, field, search_path

from autofuse._cache import claim, keys
from autofuse._cache.claim import Claim
from autofuse._dispatch.graphs import tune
from autofuse._tuning import timing

KEY = keys.Key("0" * 64, {}, {}, {})
SECOND = timing.Timing(1.0, 0.0)


def crowd(tmp_path, *arguments):
    command = [sys.executable, Path(__file__).with_name("crowd.py"), *arguments]
    environment = {**os.environ, "PYTHONPATH": search_path(), "TMPDIR": str(tmp_path)}
    return json.loads(subprocess.check_output(command, env=environment, timeout=600))


def double(u):
    return u * 2


def test_sixteen_cold_processes_make_one_race_and_agree(tmp_path):
    ranks = crowd(tmp_path, "together", "16")
    assert sorted(rank["races"] for rank in ranks) == [0] * 15 + [1]
    assert all(rank["outcome"] == ranks[0]["outcome"] for rank in ranks)
    assert ranks[0]["outcome"][0] == "stencil"


def test_fifty_kills_lose_no_entry_and_cause_no_wrong_result(tmp_path, cli):
    calls = crowd(tmp_path, "kill", "50")
    assert all(call["right"] for call in calls["before"] + calls["after"])
    assert {call["served"] for call in calls["after"]} == {"cache"}
    tuned = [call["size"] for call in calls["before"] if call["served"] == "tuned"]
    assert len(tuned) == len(set(tuned))
    ran = cli("cache", "list", "--json")
    assert {entry["winner"] for entry in ran.data} == {"jit"} and cli("cache", "verify").code == 0


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(claim, "_LONGEST_POLL_SECONDS", 0.05)


def leave_claim(cache_folder, text):
    with Claim(KEY, 1) as first:
        first.take_or_wait()
        (path,) = cache_folder.rglob("*.claim")
    path.write_text(text)
    return path


def test_a_waiter_returns_when_the_holder_is_done(quick):
    with Claim(KEY, 60) as waiter:
        with Claim(KEY, 60) as holder:
            holder.take_or_wait()
            thread = threading.Thread(target=waiter.take_or_wait)
            thread.start()
            thread.join(0.3)
            assert holder.our_turn and thread.is_alive()
        thread.join()


@pytest.mark.parametrize("text", ["another-node 1 7\n", ""])
def test_a_silent_claim_expires_and_has_one_successor(quick, cache_folder, monkeypatch, text):
    path = leave_claim(cache_folder, text)
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0.2)
    with Claim(KEY, 60) as successor:
        successor.take_or_wait()
        monkeypatch.setattr(claim, "EXPIRY_SECONDS", 600)
        monkeypatch.setattr(claim, "GRACE_SECONDS", 0.3)
        with Claim(KEY, 0) as impatient:
            impatient.take_or_wait()
            assert successor.our_turn and impatient.our_turn
        assert sorted(p.name for p in path.parent.iterdir()) == ["0.claim", "1.claim"]
    assert not list(path.parent.iterdir())


def test_a_claim_of_a_process_that_died_on_this_node_expires_at_once(cache_folder, monkeypatch):
    (dead := subprocess.Popen(["true"])).wait()
    path = leave_claim(cache_folder, f"{claim._pid_namespace()} {dead.pid} 0\n")
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 600)
    monkeypatch.setattr(claim, "GRACE_SECONDS", 10)
    with Claim(KEY, 0) as successor:
        successor.take_or_wait()
        assert path.with_name("1.claim").exists()


def test_if_two_tune_after_all_both_use_the_first_to_publish(fuse, monkeypatch, cache_folder):
    monkeypatch.setattr(claim, "GRACE_SECONDS", -1e9)
    real, rival, fused = tune.tune, fuse(double), fuse(double)

    def overtaken(*arguments):
        monkeypatch.setattr(tune, "tune", real)
        with monkeypatch.context() as patch:
            patch.setattr(
                timing,
                "time_pair",
                lambda *_, **__: timing.PairedTiming(SECOND, SECOND, 2.0, False),
            )
            check(rival, field(4), winner="eager")
        return real(*arguments)

    monkeypatch.setattr(tune, "tune", overtaken)
    check(fused, field(4), winner="eager")
    assert fused.report().source == "cache" and fused.report().trials == rival.report().trials
    assert len(list(cache_folder.glob("v1/[rw]*/*/*/*.json"))) == 1


def test_a_hit_opens_six_files_and_writes_none(fuse, monkeypatch, cache_folder):
    for size in range(3, 9):
        fuse(double)(field(size))
    opened, real = [], Path.open

    def watched(path, mode="r", *args, **kwargs):
        opened.append(mode)
        return real(path, mode, *args, **kwargs)

    before = {path: path.stat().st_mtime_ns for path in cache_folder.rglob("*")}
    monkeypatch.setattr(Path, "open", watched)
    check(fuse(double), torch.ones(5, dtype=torch.float64), winner="pure")
    assert opened == ["rb"] * 6
    assert {path: path.stat().st_mtime_ns for path in cache_folder.rglob("*")} == before
