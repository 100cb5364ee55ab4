"""What could make a benchmark mislead. Nothing here depends on how fast anything runs."""

import dataclasses
import importlib
import json
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from bench import internals, networks, starts
from bench.__main__ import SUITES, main, make_tasks, select_rows
from bench.fresh_process import Reply
from bench.gallery import PEERS, Workload
from bench.job import Job, Options
from bench.measure import Contender, check, peak_bytes, time_interleaved
from bench.results import Outcome, Ratio, Results, Row, Table
from bench.scheduler import Scheduler, Task
from bench.simulations import BY_STEPS, SIMULATIONS

TABLE = Table("µs a call", {"× best peer": Ratio(PEERS)})


def row(name="heat", **microseconds):
    outcomes = {k: Outcome("ok", None, 0.0, [value * 1e-6]) for k, value in microseconds.items()}
    return Row(name, "large", 8, outcomes)


def job_here(**options):
    """A job in this process, whose turn to be timed comes at once."""
    return Job(Row("heat", "small", 8), frozenset(), Options(**options), 0, mock.Mock())


@pytest.fixture
def fake_suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("fake_suite")


@pytest.fixture(autouse=True)
def compile_threads(monkeypatch):
    """A job would otherwise set this for all later tests."""
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


def test_a_time_is_a_median_that_an_outlier_does_not_move():
    outcome = Outcome("ok", samples=[1.0, 2.0, 4.0, 3.0, 1000.0])
    assert Row("heat", "", 8, {"eager": outcome}).seconds("eager") == 3


def test_neither_the_copy_nor_a_wrong_answer_is_the_best_peer():
    measured = row(autofuse=10, copy=1, nnc=2, jax=30, compile=40)
    measured.outcomes["nnc"].status = "wrong"
    assert measured.speed_up(Ratio(PEERS)) == pytest.approx(3)
    measured.outcomes["autofuse"].status = "wrong"
    assert measured.speed_up(Ratio(PEERS)) is None


def test_the_table_gives_the_geometric_mean_and_says_what_it_leaves_out():
    rows = [row(autofuse=1, jax=2), row("wave", autofuse=1, jax=8), row("fdtd", autofuse=1, jax=9)]
    rows[2].outcomes["autofuse"] = Outcome("wrong", "differs from eager", 1.0, [1e-6])
    rows[0].outcomes["jax"].deviation = None
    text = TABLE.markdown(rows)
    assert "4.00 (2 of 3)" in text and "1.00 (wrong)" in text
    assert "- autofuse wrong: differs from eager (fdtd/large)" in text
    assert "- jax has no answer to compare with eager's (heat/large)" in text


def test_a_case_that_ended_in_an_error_erases_no_earlier_result():
    results = Results({}, [], {"heat/large": row(eager=1)})
    results.add(dataclasses.replace(row(), error="the deadline passed"))
    assert results.rows == {"heat/large": row(eager=1)}


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ((np.ones(3, np.float32), 7), "ok"),
        ((torch.ones(3) + 1e-3, 7), "wrong"),
        ((torch.tensor([1, torch.nan, 1]), 7), "wrong"),
        ((torch.ones(1), 7), "wrong"),
        ((torch.ones(3).double(), 7), "wrong"),
        ((torch.ones(3), 8), "wrong"),
        ((torch.ones(3),), "wrong"),
    ],
)
def test_an_answer_needs_eager_s_values_shapes_and_dtypes(answer, status):
    assert check(answer, (torch.ones(3), 7)).status == status


def test_a_kernel_that_skips_its_in_place_writes_is_wrong():
    workload = Workload("fdtd", 4, "cpu")
    for function, status in (workload.function, "ok"), (lambda *_: None, "wrong"):
        answer = workload.contender(function, workload.arguments).answer()
        assert check(answer, workload.expected, workload.tolerance).status == status


def test_a_training_step_that_draws_one_number_too_many_is_wrong():
    case = networks.CASES["conv2d-training"]

    def status(wrap):
        expected, answer = (case.contender(w, 2, "cpu").answer() for w in (lambda x: x, wrap))
        return check(answer, expected, case.tolerance).status

    assert status(lambda network: network) == "ok"
    assert status(lambda network: lambda images: network(images) + 0 * torch.rand(())) == "wrong"


@pytest.mark.parametrize("name", starts.ANSWER_RUNS)
def test_torch_compile_gets_the_same_simulation_as_the_others(name):
    (loop, step), simulation = BY_STEPS[name], SIMULATIONS[name]
    inputs = simulation.make_inputs(32, 100, "cpu")
    assert torch.equal(loop(step, *inputs), simulation.function(*inputs))


def test_the_copy_counts_views_once_and_in_place_fields_twice():
    assert Workload("weno5", 8, "cpu").bytes_moved == 8 * (8 * 12 + 8 * 8)
    assert Workload("fdtd", 2, "cpu").bytes_moved == 4 * 2 * (3 * 2 * 3 * 3 + 3 * 3 * 2 * 2)


def test_the_build_is_timed_on_one_graph_of_the_size_asked_for():
    job = job_here()
    job.name, job.n = "pointwise", 2400  # more than the decorator unrolls
    internals.measure_build_time(job)
    assert job.row.figures["nodes"] == 2400


def test_the_first_kernel_is_still_in_use_when_it_is_timed_beside_the_winner(monkeypatch):
    job, fused = job_here(candidates=["stencil"]), []
    fuse = job.fuse
    monkeypatch.setattr(job, "fuse", lambda function: fused.append(fuse(function)) or fused[-1])
    internals.measure_first_kernel(job)
    assert job.row.seconds("first kernel") and job.row.seconds("autofuse")
    assert [each.report(wait=False).finished for each in fused] == [False, True]


def test_peak_memory_counts_what_is_alive_at_once(device):
    x = torch.ones(1024, device=device)
    assert peak_bytes(lambda: x.sin().sin().sin().sin(), device) == 2 * x.numel() * x.element_size()


def test_the_timer_waits_for_the_result_and_divides_by_the_steps(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def wait(seconds):
        clock[0] += seconds

    contenders = {"asynchronous": Contender(lambda: 8.0, wait=wait, steps=4)}
    assert time_interleaved(contenders, batch_seconds=0, rounds=5) == {"asynchronous": [2.0] * 5}


def test_after_the_deadline_what_is_ready_is_timed_and_the_row_is_incomplete(fake_suite):
    job = job_here()
    ready = job.prepare({"eager": fake_suite.right}, lambda: fake_suite.ANSWER)
    job.options = Options(deadline=0)
    ready |= job.prepare({"compile": fake_suite.right}, lambda: fake_suite.ANSWER)
    job.time(ready, batch_seconds=0)
    assert job.row.seconds("eager") and job.row.outcomes["compile"].status == "unfinished"
    assert not job.row.is_complete


def test_one_wrong_warm_start_spoils_the_warm_time_alone(monkeypatch):
    def run_starts(tool, warm_starts):
        values = [1.0] if tool == "eager" else [1.0, 1.0, 2.0, 1.0]
        return [(10.0, Reply(12.0, 15.0, np.array([value]))) for value in values]

    monkeypatch.setattr(starts, "run_starts", run_starts)
    job = job_here()
    starts.compare_starts(job, lambda tool: tool, ("autofuse",), with_imports=True)
    assert (job.row.seconds("autofuse"), job.row.seconds("autofuse warm")) == (5, None)


def test_contenders_that_need_a_process_of_their_own_get_one():
    suite = SUITES["networks"]
    rows = select_rows(suite, "cuda", ["matmul-1000"], None)
    tasks = make_tasks(suite, rows, ["eager", "compile", "autofuse"])
    groups = [set(suite.contenders) - task.skipped for task in tasks]
    assert groups == [{"eager", "compile"}, {"autofuse"}]


def test_a_contender_that_crashes_or_is_wrong_costs_the_others_nothing(fake_suite, tmp_path):
    rows = []
    scheduler = Scheduler(fake_suite.misbehave, Options(), tmp_path / "log", rows.append)
    scheduler.run([Task(Row("case", "", 0))])
    (measured,) = rows
    statuses = {name: outcome.status for name, outcome in measured.outcomes.items()}
    assert statuses == {
        "eager": "ok",
        "wrong": "wrong",
        "crashes": "failed",
        "raises": "failed",
        "autofuse": "ok",
    }
    assert [name for name in statuses if measured.seconds(name)] == ["eager", "autofuse"]


def test_other_workers_are_paused_while_one_is_timed(fake_suite, tmp_path):
    rows, options = [], Options(out=tmp_path, jobs=2)
    scheduler = Scheduler(fake_suite.watch_the_other_worker, options, tmp_path / "log", rows.append)
    scheduler.run([Task(Row(name, "", 0)) for name in ("preparing", "timed")])
    assert [(each.name, each.figures, each.error) for each in rows] == [
        ("timed", {"the other": psutil.STATUS_STOPPED}, None),
        ("preparing", {}, None),
    ]


def test_the_command_checks_times_saves_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    command = ["--device", "cpu", "--out", str(tmp_path), "--cases", "heat", "--sizes", "small"]
    command += ["--contenders", "eager", "autofuse", "--first-kernel"]
    main(command)
    saved = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    measured = Results.load(tmp_path / "kernels.json").rows["heat/small"]
    assert measured.speed_up(Ratio(["eager"])) and measured.figures["winner"] == "stencil"
    assert measured.outcomes["autofuse"].deviation == 0
    capsys.readouterr()

    main([*command, "--resume"])
    assert json.loads((tmp_path / "kernels.json").read_text())["rows"] == saved
    assert capsys.readouterr().out.strip() == (tmp_path / "kernels.md").read_text("utf-8").strip()
