import sys
import types

import numpy as np
import pytest
import torch
from helpers import ROOT, check, field

from autofuse import autofuse, tune
from autofuse._cluster import parsing, slurm
from autofuse._errors import BadRequest

SOLVER = """
import sys
import torch
from autofuse import autofuse

@autofuse(candidates=["pure"])
def step(u, dt):
    return u + dt * u.roll(1)

def make_inputs(n: int, dtype=torch.float64, dt=0.1, device="cpu"):
    if n == 13:
        sys.exit("unlucky")
    return torch.ones(n, dtype=dtype, device=device), dt
"""


@pytest.fixture
def solver(tmp_path, rigged):
    path = tmp_path / "my solver's $(file).py"
    path.write_text(SOLVER)
    return f"{path.name}:step"


def test_a_sweep_serves_a_later_run_and_a_rerun_does_only_what_is_missing(
    cli, solver, races, mode, device
):
    options = ("--inputs", "make_inputs", "--sweep", "dtype=f32,double", "--device", device)
    ran = cli("tune", solver, "--sweep", "n=4,5", *options)
    assert ran[:2] == (0, "4 tuned.\n")
    assert f"[4/4] step n=5 dtype=float64 device={device}: tuned: pure wins" in ran.errors
    assert (
        cli("tune", solver, "--sweep", "n=5,6e0", *options).output == "2 already tuned, 2 tuned.\n"
    )
    mode("require")
    exec(SOLVER, namespace := {})
    check(namespace["step"], field(6, dtype=torch.float32, device=device), 0.1, winner="pure")
    assert len(races) == 6


def test_a_failed_point_is_reported_and_loses_no_other(cli, solver, monkeypatch):
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    ran = cli("tune", solver, "--sweep", "n=4,13,-1,5")
    assert ran[:2] == (1, "2 tuned, 2 failed.\n")
    assert "n=13: failed: SystemExit: unlucky" in ran.errors and "making its inputs" in ran.errors
    assert len(cli("cache", "list", "--json").data) == 2


def test_a_gallery_kernel_by_file_or_by_module(cli, rigged):
    for name in (f"{ROOT}/kernels/heat.py:heat_step", "kernels.heat:heat_step"):
        ran = cli("tune", name, "--sweep", "n=4", "--budget", "1e-9")
    assert ran[:2] == (0, "1 already tuned.\n")


def test_a_larger_budget_finishes_a_sweep(cli, solver):
    hurried = cli("tune", solver, "--sweep", "n=4", "--budget", "1e-9")
    assert "eager wins, but the budget ran out for pure (a larger --budget" in hurried.errors
    assert "n=4: tuned: pure wins" in cli("tune", solver, "--sweep", "n=4").errors


def test_a_sweep_from_python(fuse, mode):
    def scale(u, factor):
        return u * factor

    def inputs(n, dtype):
        return {"u": torch.ones(n, dtype=dtype), "factor": 2.5}

    mode("record")
    grid = {"n": np.array([3, 4]), "dtype": np.float64}
    reports = tune(fuse(scale), inputs, sweep=grid, device="CPU", threads=1)
    assert [(report.winner, report.source) for report in reports] == [("pure", "tuned")] * 2
    with pytest.raises(RuntimeError, match=r"(?s)1 of 2 tuning tasks failed.*n=-1"):
        tune(fuse(scale), inputs, sweep={"n": [-1, 5], "dtype": "f64"})
    mode("require")
    check(fuse(scale), u=field(5), factor=2.5, winner="pure")


def test_a_point_that_is_not_kept_has_failed(cli, solver, cache_folder):
    cache_folder.mkdir()
    (cache_folder / "v1").write_text("in the way")
    ran = cli("tune", solver, "--sweep", "n=4,5")
    assert ran[:2] == (1, "2 failed.\n") and "cannot write to the cache" in ran.errors


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_sweep_without_a_gpu_says_so(cli, solver):
    ran = cli("tune", solver, "--sweep", "n=4", "--device", "GPU")
    assert ran.code == 1 and "needs a GPU" in ran.errors


def test_without_slurm_it_runs_here(cli, solver, monkeypatch):
    monkeypatch.setattr(slurm, "is_present", lambda: False)
    ran = cli("tune", solver, "--sweep", "n=4", "--partition", "a,b")
    assert ran[:2] == (0, "1 tuned.\n") and "no Slurm here" in ran.errors


def test_without_submitit_it_says_what_to_install(cli, solver, monkeypatch):
    monkeypatch.setattr(slurm, "is_present", lambda: True)
    monkeypatch.setitem(sys.modules, "submitit", None)
    ran = cli("tune", solver, "--sweep", "n=4", "--partition", "a")
    assert ran.code == 2 and "pip install submitit" in ran.errors


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "nothing is recorded"),
        (["--sweep", "n=1"], "need a function"),
        (["step"], "FILE.py:NAME"),
        (["absent.py:step"], "no Python file"),
        (["absent:step"], "No module named"),
        (["FILE:stpe"], "Did you mean 'step'"),
        (["FILE:step"], "missing a required argument: 'n'"),
        (["FILE:step", "--sweep", "n=1", "--sweep", "size=1"], "takes n, dtype, dt, device"),
        (["FILE:step", "--sweep", "n"], "NAME=VALUE"),
        (["FILE:step", "--sweep", "n=1,024"], "commas separate values"),
        (["FILE:step", "--sweep", "n=512 1024"], "put commas between"),
        (["FILE:step", "--sweep", "n=1,dtype=f32"], "its own --sweep"),
        (["FILE:step", "--sweep", "dtype=f46"], "unknown dtype"),
        (["FILE:step", "--device", "tpu"], "unknown device"),
        (["--budget", "0"], "positive number"),
        (["--threads", "0"], "from 1 up"),
        (["--sbatch", "-A x"], "long name"),
        (["--sbatch", "array=1-9"], "sets it itself"),
        (["--partition", "a\ntouch x"], "line break"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(cli, solver, cache_folder, arguments, words):
    ran = cli("tune", *(text.replace("FILE", solver.partition(":")[0]) for text in arguments))
    assert ran.code == 2 and words in ran.errors and not cache_folder.exists()


def test_spellings():
    for name in ("f64", "double", "torch.float64", " FP64 ", "np.float64", np.dtype("f8")):
        assert parsing.dtype(name) is torch.float64
    assert [str(parsing.device(name)) for name in ("GPU", "cuda1", "cpu:0")] == [
        "cuda",
        "cuda:1",
        "cpu",
    ]
    texts = ["n = [8, 1_024]", "n=3;4,", "grid-shape=(2,3),(4,5)", "x=1e-3,−2,true,weno,'5'"]
    assert parsing.sweep(texts) == {
        "n": [8, 1024, 3, 4],
        "grid_shape": [(2, 3), (4, 5)],
        "x": [0.001, -2, True, "weno", "5"],
    }


@pytest.mark.parametrize("text", ["shape=[2,3],[4,5]", "shape=[[2,3], [4,5]]"])
def test_lists_can_be_swept(text):
    assert parsing.sweep([text]) == {"shape": [[2, 3], [4, 5]]}


def test_a_sweep_has_a_size_limit():
    with pytest.raises(BadRequest, match="limit is 10,000"):
        tune(autofuse(torch.sin), lambda a, b: (), sweep={"a": range(200), "b": range(200)})


def test_a_sweep_tunes_every_graph_of_a_split_call(rigged, races):
    @autofuse(candidates=["pure"])
    def step(state):
        for limiter in (torch.sin, torch.cos, torch.tanh, torch.atan, torch.erf, torch.sigmoid):
            u = state.u
            state.u = limiter(u + u.roll(1) - 0.5 * u * u.roll(-1) + u.roll(2) * u)
            state.peaks.append(state.u.max().item())

    def make_inputs():
        return types.SimpleNamespace(u=field(16), peaks=[])

    (report,) = tune(step, make_inputs)
    assert (report.source, len(report.graphs), len(races)) == ("tuned", 6, 6)
