"""The benchmark's arithmetic and bookkeeping. Nothing here depends on how fast anything runs."""

import json
import subprocess
import sys

import psutil
import pytest
import torch

from bench import processes, starts, startup, summary
from bench.contenders import PEERS, contenders_for, prepare
from bench.environment import ROOT
from bench.memory import peak_bytes
from bench.ratios import fastest, mean_speed_up, speed_up
from bench.results import Measurement, Outcome, Results
from bench.targets import verdicts
from bench.timer import Timing
from bench.workload import Workload
from kernels import GALLERY


def row(case="heat", size="large", **microseconds):
    outcomes = {name: Outcome("ok", seconds=value * 1e-6) for name, value in microseconds.items()}
    return Measurement(case, size, 8, "float32", outcomes)


def results_of(*rows, device="cuda"):
    return Results({"device": device}, measurements={row.label: row for row in rows})


def verdict_on(words, results):
    (verdict,) = (verdict for verdict in verdicts(results) if words in verdict.target)
    return verdict


def run_bench(out, *options):
    command = [sys.executable, "-m", "bench", "--device", "cpu", "--out", str(out)]
    command += ["--cases", "heat", "--sizes", "small", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Results.load(out / "results.json").measurements["heat/small"]


def test_timing_is_a_median_that_an_outlier_does_not_move():
    assert Timing.of([1.0, 2.0, 4.0, 3.0, 1000.0]) == Timing(3.0, 2 / 3)


def test_the_mean_is_geometric_and_skips_workloads_without_both_times():
    rows = [row(autofuse=1, compile=2), row("wave", autofuse=1, compile=8), row("fdtd", compile=1)]
    assert mean_speed_up(rows, ["compile"]) == pytest.approx(4)
    assert mean_speed_up(rows, ["jax"]) is None


def test_neither_the_copy_nor_a_wrong_answer_is_the_best_peer():
    measurement = row(autofuse=10, copy=1, nnc=2, jax=30, compile=40)
    measurement.outcomes["nnc"].status = "wrong"
    assert fastest(measurement, PEERS)[1] == "jax"
    assert speed_up(measurement, PEERS) == pytest.approx(3)


@pytest.mark.parametrize(
    ("words", "case", "size", "rival", "passing", "missing"),
    [
        ("at least 2× default", "heat", "large", {"compile": 100}, 49, 51),
        ("at least 3× default", "heat", "small", {"compile": 90}, 29, 31),
        ("1.6× the best peer", "heat", "large", {"compile": 999, "jax": 160}, 99, 101),
        ("best torch option", "heat", "large", {"nnc": 100, "jax": 1}, 104, 106),
        ("2× the best peer", "heat", "small", {"compile": 999, "jax": 200}, 99, 101),
        ("2.5× default", "heat", "large", {"compile": 250}, 99, 101),
        ("time of the copy", "wave", "large", {"copy": 100}, 124, 126),
        ("12 µs", "weno5_step", "medium", {}, 11.9, 12.1),
        ("5 µs of NNC", "weno5", "large", {"nnc": 12}, 16.9, 17.1),
    ],
)
def test_each_target_turns_at_its_threshold(words, case, size, rival, passing, missing):
    assert verdict_on(words, results_of(row(case, size, autofuse=passing, **rival))).met is True
    assert verdict_on(words, results_of(row(case, size, autofuse=missing, **rival))).met is False
    assert verdict_on(words, results_of(row(case, size, **rival))).met is None


@pytest.mark.parametrize(("ours", "met"), [(100, True), (101, False), (None, None)])
def test_the_memory_target_compares_with_torch_compile(ours, met):
    measurement = row(autofuse=1, compile=1)
    measurement.outcomes["autofuse"].peak_bytes = ours
    measurement.outcomes["compile"].peak_bytes = 100
    assert verdict_on("peak memory", results_of(measurement)).met is met


def test_a_verdict_says_what_it_lacks():
    rows = [row(name, autofuse=1, **dict.fromkeys(PEERS, 2)) for name in GALLERY]
    assert str(verdict_on("1.6× the best peer", results_of(*rows))).startswith("pass: ")
    rows[0].outcomes["jax"] = Outcome("timeout")
    partial = str(verdict_on("1.6× the best peer", results_of(*rows[:-1])))
    assert partial.startswith("pass so far: ")
    assert partial.endswith(f"({len(rows) - 1} of {len(rows)} workloads; a rival is missing on 1)")


def test_the_table_gives_times_ratios_and_reasons():
    measurement = row(eager=1234, autofuse=12.34)
    measurement.outcomes["jax"] = Outcome("failed", "out of memory")
    text = summary.as_markdown(results_of(measurement))
    assert all(part in text for part in ["1,234", "12.3", "100.00", "jax failed: out of memory"])


def test_results_survive_a_round_trip(tmp_path):
    results = results_of(row(eager=5, autofuse=1))
    results.save(tmp_path / "results.json", summary.as_data(results))
    assert Results.load(tmp_path / "results.json") == results
    saved = json.loads((tmp_path / "results.json").read_text())["summary"]
    assert saved["geometric_mean"]["large"]["eager"] == pytest.approx(5)


def test_resuming_repeats_only_what_never_had_its_chance():
    measurement = row(eager=1)
    measurement.outcomes.update(nnc=Outcome("failed"), jax=Outcome("abandoned"))
    assert measurement.covers(["eager", "nnc"])
    assert not measurement.covers(["jax"])
    assert not measurement.covers(["compile"])


def test_an_attempt_that_timed_nothing_erases_nothing():
    results, empty = results_of(row(eager=1)), row()
    empty.error = "the deadline passed"
    results.add(empty)
    assert results == results_of(row(eager=1))


def test_cuda_graph_modes_run_only_on_cuda():
    extra = set(contenders_for("cuda", "small")) - set(contenders_for("cpu", "small"))
    assert extra == {"reduce-overhead", "max-autotune"}


def test_bytes_count_views_once_and_in_place_fields_twice():
    assert Workload("weno5", 8, "cpu").bytes_moved == 8 * (8 * 12 + 8 * 8)
    assert Workload("fdtd", 2, "cpu").bytes_moved == 4 * 2 * (3 * 2 * 3 * 3 + 3 * 3 * 2 * 2)


def test_an_in_place_kernel_is_checked_from_its_initial_values():
    workload = Workload("fdtd", 4, "cpu")
    assert workload.deviation_of(prepare("eager", workload, {}).answer()) == 0
    assert workload.deviation_of(workload.answer_of(lambda: None)) > workload.allowed_deviation


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_counts_what_is_alive_at_once(device):
    x = torch.ones(1024, device=device)
    assert peak_bytes(lambda: x.sin().sin().sin().sin(), device) == 2 * x.numel() * x.element_size()


def test_pausing_stops_descendants_and_spares_the_timed_process():
    with subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], stdout=subprocess.PIPE) as job:
        child = psutil.Process(int(job.stdout.readline()))

        def becomes(status):
            return any(child.status() == status for _ in range(100_000))

        try:
            with processes.paused([job.pid], spare=job.pid):
                assert becomes(psutil.STATUS_STOPPED)
                assert psutil.Process(job.pid).status() != psutil.STATUS_STOPPED
            assert becomes(psutil.STATUS_SLEEPING)
        finally:
            processes.kill(processes.family(job.pid))


def test_a_run_times_and_checks_each_contender(tmp_path):
    contenders = ["eager", "copy", "autofuse"]
    measurement = run_bench(tmp_path, "--contenders", *contenders, "--candidates", "jit")
    assert all(measurement.seconds(name) for name in contenders), measurement
    details = measurement.outcomes["autofuse"].details
    assert details["source"] == "tuned"
    assert {"eager", "jit"} <= {trial["name"] for trial in details["trials"]}
    assert "heat/small" in (tmp_path / "results.md").read_text(encoding="utf-8")


def cold(ours, theirs, source="tuned"):
    start = (
        {"seconds": ours, "source": source, "winner": "stencil"} if ours else {"error": "timeout"}
    )
    return {"autofuse": [start], "compile": [{"seconds": theirs}]}


@pytest.mark.parametrize(
    ("second", "met"),
    [
        (cold(1.5, 10), True),
        (cold(2, 10), False),
        (cold(1, 10, "fallback"), False),
        (cold(None, 10), False),
    ],
)
def test_the_cold_start_is_judged_by_the_geometric_mean_of_tuned_results(second, met):
    results = {"heat/small": cold(4, 16), "heat/large": second}
    verdict = startup.judge_cold(results)
    assert verdict.met == met and f"of {2 * len(GALLERY)} workloads" in verdict.gaps
    assert "4.00×" in startup.as_table(results, ["autofuse", "compile"], "cold")
    assert startup.judge_warm(results).met is None


def test_starts_report_their_time_their_failure_or_their_limit():
    def run(case, **limits):
        starter = starts.Starter(jobs=1, repeats=1, **limits)
        return dict(starter.run([["eager", case, "small", "cpu", "{}"]]))

    assert [list(start) for start in run("heat", limit=300)[0]] == [["seconds"]] * 2
    assert [start["error"] for start in run("no such case", limit=300)[0]] == ["failed"]
    assert run("heat", limit=0.01) == {0: [{"error": "timeout"}]}
    assert run("heat", limit=300, deadline=0.01) == {}
