"""`autofuse explain`"""

import importlib.util
import math
from pathlib import Path

import pytest

from autofuse import Report, Trial
from autofuse._backends import REGISTRY
from autofuse._diagnosis import explanation, plot
from autofuse._errors import BadRequest
from autofuse._verdict import Limits

SOLVER = """
import torch
from autofuse import autofuse

print("a solver that talks")

@autofuse(candidates=["pure"])
def step(u, dt):
    u[0] = 0
    return u + dt * u.roll(1)

def make_inputs(n=8, dtype=torch.float64):
    return torch.ones(n, dtype=dtype), 0.1

@autofuse(candidates=["pure"])
def noisy(u, dt):
    return u + torch.poisson(u)

def broken(u, dt):
    raise RuntimeError("expected scalar type Half [bold]")

class Model(torch.nn.Module):
    def forward(self, u, dt):
        return u * dt

    def report(self):
        return "the model's own"

model = autofuse(Model(), candidates=["pure"])
"""
needs_matplotlib = pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="no plots")


@pytest.fixture
def explain(cli, rigged):
    Path("solver.py").write_text(SOLVER)
    return lambda name, *options: cli("explain", f"solver.py:{name}", *options)


def test_it_shows_the_race_and_the_verdict_and_then_reads_them_from_the_cache(explain):
    ran = explain("step", "--sweep", "n=8,64")
    assert ran.code == 0 and ran.output.count("Bound by") == 2
    assert "of limit" in ran.output and "step n=64  pure" in ran.output
    (data,) = explain("step", "--json").data
    assert (data["source"], data["winner"], data["limits"]["points"]) == ("cache", "pure", 8)
    assert data["verdict"].startswith(f"Bound by {data['bound']}")
    assert [set(t) >= {"spread", "deviation"} for t in data["trials"]] == [True, True]


def test_named_candidates_replace_the_decorator_s(explain):
    (data,) = explain("step", "--candidates", "zeros, pure", "--json").data
    assert {t["name"]: t["status"] for t in data["trials"]}["zeros"] == "wrong"


def test_a_win_of_eager_names_the_wrong_candidate_in_the_report_and_the_summary(explain):
    lines = explain("step", "--candidates", "zeros", "--sweep", "n=8,9").output.splitlines()
    naming_eager = [line for line in lines if "eager wins" in line or "  eager  " in line]
    assert len(naming_eager) == 4
    assert all("zeros gave wrong results" in line for line in naming_eager)


def test_a_fallback_gives_its_reason_and_eager_s_time(explain):
    ran = explain("noisy", "--sweep", "n=8,9")
    assert ran.code == 0 and "runs eagerly" in ran.output and "Eager takes 1.0 s" in ran.output


def test_an_error_of_eager_is_not_blamed_on_autofuse(explain):
    ran = explain("broken")
    assert ran.code == 1
    assert "without autofuse too: RuntimeError: expected scalar type Half [bold]" in ran.output


def test_a_module_may_have_its_own_report(explain):
    (data,) = explain("model", "--json").data
    assert data["failure"] is None and data["call"].startswith("forward")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--plot", "a.png"], "needs a sweep over sizes"),
        (["--sweep", "n=8,16", "--plot", "a.txt"], "ends in .png"),
        (["--sweep", "n=8,16", "--plot", "nowhere/a.png"], "no folder nowhere"),
        (["--candidates", "stencl"], "Did you mean 'stencil'"),
        (["--sweep", "m=1"], "takes n, dtype"),
    ],
)
def test_a_bad_request_ends_before_any_race(explain, races, options, words):
    ran = explain("step", *options)
    assert ran.code == 2 and words in ran.errors and not races


def test_a_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BadRequest, match="pip install matplotlib"):
        plot.check_request(Path("a.png"), 2)


def raced(points, **seconds):
    trials = [Trial(name, "ok" if each else "skipped", each) for name, each in seconds.items()]
    limits = Limits(1e-6, points * 1e-9, None, {}, 8 * points, points, 1, 8 * points, 0, None)
    return Report("nnc", "tuned", trials=tuple(trials), _limits=limits)


def test_notes_name_a_cold_start_and_a_poor_default_fuser():
    report = raced(10, eager=1e-4, nnc=1e-5, nvfuser=9e-5)
    cold, fuser = explanation.timing_notes(report, 0.8, 1e-4)
    assert "first call took 800.0 ms, against 100.0 us" in cold
    assert "nvfuser takes 9.0x as long as nnc" in fuser
    assert not list(explanation.timing_notes(raced(10, eager=1e-4, nnc=1e-5), 2e-4, 1e-4))
    noisy = Report("eager", "tuned", trials=(Trial("eager", "ok", 1.0, spread=0.5),))
    assert "varied by 50%" in next(explanation.timing_notes(noisy, 1.0, 1.0))


def test_each_candidate_has_a_colour_of_its_own():
    colours = [plot._style(name)["color"] for name in REGISTRY if "+" not in name]
    assert len(set(colours)) == len(colours)


@needs_matplotlib
def test_the_plot_has_a_panel_a_dtype_and_a_line_a_candidate(tmp_path):
    results = [
        ({"n": n, "scheme": name}, raced(n * n, eager=1e-3, nnc=1e-5, jit=1e-3 if n > 10 else None))
        for n in (100, 10)
        for name in (r"$\no{such$", "b")
    ]
    figure = plot.draw(r"$\nor{this$", results)
    figure.savefig(tmp_path / "a.png")  # mathtext would raise here
    assert [axes.get_title() for axes in figure.axes] == [r"scheme=$\no{such$", "scheme=b"]
    lines = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].get_lines()}
    assert lines["nnc"] == pytest.approx([100, 1]) and math.isnan(lines["jit"][0])
    assert lines["machine's limit"] == pytest.approx([10, 1])
    assert [text.get_text().split()[-1] for text in figure.axes[0].texts] == ["launches", "memory"]


@needs_matplotlib
def test_the_command_writes_the_plot_if_the_sweep_changes_the_size(explain):
    assert explain("step", "--sweep", "n=8,64", "--plot", "a.png").code == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    ran = explain("step", "--sweep", "dtype=f32,f64", "--plot", "b.png")
    assert ran.code == 2 and "fewer than two sizes" in ran.errors and "Bound by" in ran.output
