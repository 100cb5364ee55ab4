"""On the private Slurm that `.ci/slurm` starts. Nothing is ever submitted to a real cluster."""

import os
import re
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, check, search_path, wait_until

from autofuse import autofuse, tune
from autofuse._cluster import slurm
from kernels.weno5 import make_inputs, weno5

pytestmark = pytest.mark.skipif(
    not os.environ.get("_AUTOFUSE_TEST_SLURM"), reason="needs Slurm: run under .ci/slurm"
)

SOLVER = """
import hashlib, os, sys
import torch
from autofuse import autofuse
from kernels.weno5 import advect, five_views, initial_field, pad_periodic, weno5

@autofuse(candidates=["stencil"], budget=300)
def step(q, dt):
    return q + dt * (advect(q, weno5(*five_views(pad_periodic(q)))) - q)

def make_inputs(n):
    if n == 13:
        os.kill(os.getpid(), 9)
    return initial_field(n, torch.float64, "cpu"), 0.5

if __name__ == "__main__":
    events = set()
    sys.addaudithook(lambda name, _: name in ("subprocess.Popen", "os.system") and events.add(name))
    # Too small for threads, whose timings on a busy machine could let eager win.
    q = initial_field(16, torch.float64, "cpu") * (1 + int(os.environ.get("RANK", 0)))
    for count in range(int(sys.argv[2])):
        q = step(q, 1 / (1 + count))
    bits, report = hashlib.sha256(q.numpy().tobytes()).hexdigest(), step.report()
    is_idle = not events and "autofuse._tuning.timing" not in sys.modules
    os.write(1, f"RESULT {report.winner} {report.source} {is_idle} {bits}\\n".encode())
"""


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    folder = tmp_path / "it's a $(run); ü"
    folder.mkdir()
    (folder / "solver.py").write_text(SOLVER)
    monkeypatch.setenv("AUTOFUSE_CACHE", str(folder / "cache"))
    monkeypatch.setenv("PYTHONPATH", search_path())
    monkeypatch.setattr(slurm, "LATE_RESULT_SECONDS", 1)
    return folder


def python(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def is_queued(name):
    return name in subprocess.check_output(["squeue", "--format=%j"], text=True).split()


def results(output):
    return sorted(line.split()[1:] for line in output.splitlines() if line.startswith("RESULT"))


def test_record_tune_export_import_and_two_ranks_without_a_compiler(workplace, tmp_path):
    python(workplace, "solver.py", "--steps", "3", AUTOFUSE_MODE="record", OMP_NUM_THREADS="2")
    (workplace / "solver.py").rename(tmp_path / "solver.py")
    assert python(workplace, "-m", "autofuse", "tune", "--partition", "main") == "2 tuned.\n"
    python(workplace, "-m", "autofuse", "cache", "export", str(tmp_path / "tuned.zip"))
    assert [path.name for path in workplace.iterdir()] == ["cache"]
    assert not list(workplace.rglob("*.pkl"))
    elsewhere = {"AUTOFUSE_CACHE": str(tmp_path / "empty")}
    python(tmp_path, "-m", "autofuse", "cache", "import", "tuned.zip", **elsewhere)
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    job = [*torchrun, "--master_port=0", "solver.py", "--steps", "20"]
    bare = {"AUTOFUSE_MODE": "require", "PATH": "", "OMP_NUM_THREADS": "1", **elsewhere}
    first, second = (results(python(tmp_path, *job, **bare)) for _ in range(2))
    assert [rank[:3] for rank in first] == [["stencil", "cache", "True"]] * 2
    assert first == second and first[0] != first[1]


def test_the_job_script_in_the_manual_works(workplace):
    python(workplace, "solver.py", "--steps", "3", AUTOFUSE_MODE="record")
    python(workplace, "-m", "autofuse", "tune", "--constraint", "fast", "--threads", "1")
    manual = (ROOT / "docs" / "clusters.md").read_text()
    (workplace / "job.sh").write_text(re.search(r"```bash\n(#!/bin/bash.*?)```", manual, re.S)[1])
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    # Not --wait, which looks ever more rarely.
    command = ["sbatch", "--job-name=manual", "--output=job.log", "job.sh"]
    subprocess.run(command, cwd=workplace, env=os.environ | {"PATH": path}, check=True)
    wait_until(lambda: not is_queued("manual"), 300, pause=0.5)
    log = (workplace / "job.log").read_text()
    assert [rank[:3] for rank in results(log)] == [["stencil", "cache", "True"]] * 2, log


def test_a_killed_task_and_a_refused_array_lose_no_other_result(workplace, cli, monkeypatch):
    monkeypatch.chdir(workplace)
    options = ("--sweep", "n=13,16", "--partition", "other,absent", "--sbatch", "comment=a 'b'")
    ran = cli("tune", "solver.py:step", *options)
    assert ran.code == 1 and "3 failed" in ran.output and "1 tuned" in ran.output
    assert re.search(r"n=13 on other: failed: job \d+_0 ended without a result", ran.errors)
    assert re.search("n=16 on absent: failed: .*invalid partition", ran.errors)
    assert [entry["winner"] for entry in cli("cache", "list", "--json").data] == ["stencil"]
    assert list(workplace.glob("autofuse-slurm-*/*.out"))


def test_a_sweep_from_python_on_two_partitions(workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    fused = autofuse(weno5, candidates=["stencil"], budget=300)
    grid = {"sweep": {"size": 16}, "threads": 1, "partition": ["main", "other"]}
    reports = tune(fused, lambda size: make_inputs(size), **grid)
    assert sorted(report.source for report in reports) == ["cache", "tuned"]  # they are one kind
    monkeypatch.setenv("AUTOFUSE_MODE", "require")
    check(fused, *make_inputs(16), winner="stencil")


def test_ctrl_c_cancels_the_jobs(workplace):
    start = "import signal; signal.signal(2, signal.default_int_handler); import autofuse._cli.app"
    command = [sys.executable, "-c", f"{start} as app; app.main()", "tune", "solver.py:step"]
    command += ["--sweep", "n=8,9", "--sbatch", "hold", "--sbatch", "job-name=held"]
    with subprocess.Popen(command, cwd=workplace, stderr=subprocess.PIPE, text=True) as tuning:
        assert "submitted job" in tuning.stderr.readline() and is_queued("held")
        tuning.send_signal(signal.SIGINT)
        assert tuning.wait(60) != 0
    assert not is_queued("held") and not list(workplace.glob("autofuse-slurm-*"))


def test_sbatch_s_variables_do_not_override_the_request(workplace, cli, monkeypatch):
    monkeypatch.chdir(workplace)
    habits = {"SBATCH_PARTITION": "absent", "SBATCH_WAIT": "1", "SBATCH_MEM_PER_NODE": "99T"}
    for name, value in habits.items():
        monkeypatch.setenv(name, value)
    sweep = ("tune", "solver.py:step", "--sweep", "n=8", "--sbatch", "mem=900M")
    assert "invalid partition" in cli(*sweep).errors  # where none is named, it is the default
    assert cli(*sweep, "--partition", "main").output == "1 tuned.\n"
    assert habits.items() <= os.environ.items()
