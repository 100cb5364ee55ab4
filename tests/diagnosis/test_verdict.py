"""The work in a Graph, and the verdict that follows from it at given rates."""

import dataclasses

import pytest
import torch
from helpers import field

from autofuse import Report, Trial, autofuse
from autofuse._backends.protocol import Job
from autofuse._capture.tracer import trace_graph
from autofuse._graph.graph import TensorSpec
from autofuse._stencil import compiler
from autofuse._tuning import rates, roofline, timing
from autofuse._tuning.work import work_of
from autofuse._verdict import Limits
from kernels import GALLERY

LIMITS = Limits(
    launch_seconds=5e-6,
    memory_seconds=100e-6,
    arithmetic_seconds=20e-6,
    arithmetic={"float64 divisions and functions": 20e-6},
    bytes=10**8,
    points=10**6,
    operators=30,
    unfused_bytes=4 * 10**9,
    library_bytes=0,
    gpu_threads=None,
)


def job_of(function, *args) -> Job:
    return Job(*trace_graph(function, *args), torch.device("cpu"))


def counts(function, *args):
    work = work_of(job_of(function, *args).graph)
    return {(kind, str(dtype)[6:]): count for (kind, dtype), count in work.arithmetic.items()}


def report_of(winner, seconds, limits=LIMITS, **fields):
    trials = {"eager": Trial("eager", "ok", 1.0), winner: Trial(winner, "ok", seconds)}
    return Report(winner, "tuned", trials=tuple(trials.values()), _limits=limits, **fields)


def said(report):
    return " ".join(str(report).split())


def test_the_table_and_the_verdict_give_a_blocked_loop_the_same_share_of_the_limit():
    text = said(report_of("stencil", 50e-6, _steps_a_pass=4))
    assert "| 50% |" in text and "reaches 50% of the machine's limit" in text


def test_moves_cost_nothing_and_divisions_are_counted_apart():
    def step(u, v):
        return (u.roll(1)[1:] + u[:-1] ** 2) / u[1:] / 3, v.exp()

    assert counts(step, field(101), torch.ones(7)) == {
        ("plain", "float64"): 300,
        ("slow", "float64"): 100,
        ("slow", "float32"): 7,
    }


def test_products_convolutions_and_transforms_are_counted():
    ones, conv = torch.ones, torch.nn.functional
    assert counts(lambda a, b: a @ b, ones(3, 5), ones(5, 7)) == {("product", "float32"): 210}
    image, weight = ones(2, 4, 10, 10), ones(4, 4, 3, 3)
    for convolve, points in ((conv.conv2d, 64), (conv.conv_transpose2d, 100)):
        found = counts(lambda x, w, f: f(x, w), image, weight, convolve)
        assert found == {("convolution", "float32"): 2 * 2 * 4 * points * 36}
    assert counts(lambda u: torch.fft.rfft(u), field(4, 64)) == {("plain", "float64"): 256 * 6 * 2}


@pytest.fixture
def h100(monkeypatch):
    """Its launch and its bandwidth as the benchmarks show them, and its nominal arithmetic."""

    def pointwise(dtype, device, divides):
        return (1.4e12 if divides else 33e12) * (2 if dtype == torch.float32 else 1)

    monkeypatch.setattr(rates, "launch_seconds", lambda device: 7e-6)
    monkeypatch.setattr(rates, "copy_seconds", lambda moved, device: max(5e-6, moved / 2.97e12))
    monkeypatch.setattr(rates, "pointwise_rate", pointwise)
    monkeypatch.setattr(roofline, "_gpu_threads", lambda device: 132 * 2048)

    def limits(name, n):
        """Traced on 16 points an axis, so the machine is made slower by the same factor."""
        case = GALLERY[name]
        arguments = case.make_inputs(16, case.dtype, "cpu")
        scale = (n / 16) ** arguments[0].dim()
        with monkeypatch.context() as scaled:
            copy = rates.copy_seconds
            scaled.setattr(rates, "copy_seconds", lambda moved, on: copy(moved * scale, on))
            scaled.setattr(rates, "pointwise_rate", lambda *a, **k: pointwise(*a, **k) / scale)
            job = dataclasses.replace(
                job_of(case.function, *arguments), device=torch.device("cuda")
            )
            return roofline.limits_of(job, with_arithmetic=True)

    return limits


@pytest.mark.parametrize(
    ("name", "n", "microseconds", "bound"),
    [
        ("weno5", 64, 11, "launches"),
        ("weno5", 4096, 136, "arithmetic"),
        ("heat", 16, 11, "launches"),
        ("heat", 384, 171, "memory"),
        ("wave", 384, 360, "memory"),
    ],
)
def test_the_gallery_at_the_rates_of_an_h100(h100, name, n, microseconds, bound):
    report = report_of("stencil", microseconds * 1e-6, h100(name, n), kernels=1)
    assert report.bound == bound and 0.6 < report.share_of_limit < 1
    assert ("a faster GPU would not help" in said(report)) == (bound == "launches")


def test_a_short_copy_that_waits_for_a_shared_gpu_does_not_count_as_memory(h100, monkeypatch):
    copy = rates.copy_seconds
    monkeypatch.setattr(
        rates, "copy_seconds", lambda moved, on: copy(moved, on) + 1e-5 * (moved > 0)
    )
    limits = h100("weno5", 64)
    assert limits.memory_seconds < 1e-7
    assert report_of("stencil", 11e-6, limits, kernels=1).bound == "launches"


def test_the_verdict_is_about_the_winner_and_the_limit_about_the_call():
    fused, unfused = report_of("stencil", 125e-6, kernels=1), report_of("jit", 5e-3)
    assert (fused.bound, fused.share_of_limit) == ("memory", pytest.approx(0.8))
    assert (unfused.bound, unfused.share_of_limit) == ("memory", pytest.approx(0.02))
    assert "jit moves at least 4 GB" in said(unfused) and "80%" in fused._repr_html_()
    many = report_of("stencil", 400e-6, kernels=59, aten_calls=("aten.mm.default", "aten.view.x"))
    assert many.bound == "launches" and "60 launches" in said(many)
    assert report_of("stencil+cudagraph", 125e-6, kernels=59).bound == "memory"


def test_a_weak_or_close_verdict_says_so():
    assert "explains only 10% of its time" in said(report_of("inductor", 1e-3))
    unexplained = report_of("inductor", 1.0)
    assert unexplained.bound is None and "do not explain its time" in said(unexplained)
    close = dataclasses.replace(LIMITS, arithmetic_seconds=60e-6)
    assert "with arithmetic close behind" in said(report_of("inductor", 130e-6, close))
    assert report_of("stencil", 90e-6).share_of_limit == 1


def test_a_report_without_limits_has_no_verdict():
    for report in (report_of("jit", 1e-3, None), Report("eager", "fallback", "a reason")):
        assert (report.bound, report.share_of_limit) == (None, None) and "Bound" not in str(report)


@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_probe_is_one_kernel(kind, divides):
    graph, _ = rates._probe(TensorSpec((1 << 22,), (1,), torch.float64, kind), divides)
    first = next(iter(compiler.translations(graph)))
    assert (first.launches, list(first.aten_calls)) == (1, [])


def smooth(u):
    return (u.roll(1) + u.roll(-1)).sqrt() / u


def test_a_cached_report_has_the_verdict_and_times_nothing(device, monkeypatch):
    # On a busy machine a copy can be as slow as eager, and then no arithmetic is measured.
    monkeypatch.setattr("autofuse._tuning.race.NEAR_COPY", 0)
    u, tuned = (
        torch.rand(50_000, dtype=torch.float64, device=device) + 1,
        autofuse(candidates="jit"),
    )
    first, second = tuned(smooth), tuned(smooth)
    first(u)
    monkeypatch.setattr(timing.Stopwatch, "__init__", None)
    second(u)
    limits = second.report()._limits
    assert second.report().source == "cache" and limits == first.report()._limits
    assert (limits.bytes, limits.points, limits.operators) == (800_000, 50_000, 5)
    assert len(limits.arithmetic) == 2 and limits.arithmetic_seconds > 0
    assert second.report().share_of_limit == first.report().share_of_limit
    assert "of the machine's limit" in said(second.report())


def test_arithmetic_is_estimated_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    rates._pointwise_rate.cache_clear()
    monkeypatch.setattr(rates, "product_rate", lambda dtype, device: 1e9)
    limits = roofline.limits_of(job_of(smooth, field(1000)), with_arithmetic=True)
    assert sorted(limits.arithmetic.values()) == pytest.approx([2e-6, 32e-6])


def test_a_race_goes_on_without_its_limits(fuse, monkeypatch):
    monkeypatch.setattr(rates, "launch_seconds", lambda device: 1 / 0)
    fused = fuse(smooth)
    fused(field(8).abs())
    assert (fused.report().winner, fused.report().bound) == ("pure", None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "n", "bound"), [("weno5", 64, "launches"), ("heat", 384, "memory")]
)
def test_verdicts_on_a_gpu(name, n, bound):
    case = GALLERY[name]
    fused = autofuse(case.function, candidates=["stencil"])
    fused(*case.make_inputs(n, case.dtype, "cuda"))
    assert fused.report().bound == bound
