"""Several time steps, or a chain of stencils, in one pass through memory."""

import pytest
import torch
from stencil import blocked_programs
from stencil.blocked_programs import assert_identical, blocked_whenever_possible, rolled_sum
from stencil.harness import job_for, noise

from autofuse import autofuse
from autofuse._dispatch.graphs import first_kernel
from autofuse._graph.loops import LoopResult
from autofuse._stencil import blocking, compiler, printing
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.kernel import NotStreamed
from autofuse._stencil.planning.schedule import STREAMED
from autofuse._stencil.runtime.blocked_loop import BlockedLoop
from bench.simulations import SIMULATIONS
from kernels import GALLERY

targets = pytest.mark.parametrize(
    "target", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def device_of(target):
    return "cuda" if target == "cuda" else "cpu"


def steps_a_pass(function, make_arguments, target="cpu"):
    """Asserts that the results are eager's. Returns the steps a pass, or None without blocking."""
    fused = autofuse(function, candidates=["stencil"])
    with blocked_whenever_possible(target) as runs:
        fused(*make_arguments())
        runs.clear()  # so far only verification has run
        assert_identical(function, fused, make_arguments)
    assert fused.report(wait=False).winner == "stencil"
    return max(runs, default=None)


@pytest.mark.parametrize(
    ("target", "seeds"),
    [
        ("cpu", (0, 3, 7, 9, 13)),
        ("emulated", (4, 12, 40)),
        pytest.param("cuda", (0, 1, 2, 4, 7, 10, 12, 13, 24, 40), marks=pytest.mark.gpu),
    ],
)
def test_generated_loops_leave_what_eager_leaves(target, seeds):
    assert min(blocked_programs.check(seed, target) for seed in seeds) > 1


@targets
@pytest.mark.parametrize(("name", "n"), [("seismic", 132), ("maxwell", 131)])
def test_sources_receivers_and_staggered_fields_in_place(target, name, n):
    case = SIMULATIONS[name]
    assert (
        steps_a_pass(case.function, lambda: case.make_inputs(n, 23, device_of(target)), target) > 2
    )


def test_slices_that_later_steps_read_are_written_one_step_at_a_time():
    def filtered(u, levels):
        for n in range(30):
            u = u + 0.1 * rolled_sum(u)
            levels[n + 1] = 0.5 * levels[n] + u[4, 5]
        return u

    def probed(u, levels):
        for n in range(30):
            u = u + 0.1 * rolled_sum(u)
            levels[n] += u[4, 5]
        return u

    assert steps_a_pass(filtered, lambda: (noise(40, 48), noise(31))) is None
    assert steps_a_pass(probed, lambda: (noise(40, 48), noise(31))) == 8


def test_a_bad_index_within_a_pass_leaves_the_steps_before_it():
    def moving(u, places, traces):
        for place in places:
            u += 0.1 * rolled_sum(u)
            traces.append(u[place, place])

    def attempt(function):
        def run(*arguments):
            with pytest.raises(IndexError):
                function(*arguments)

        return run

    def arguments():
        places = torch.arange(32 * 3).view(32, 3) % 40
        places[21, 1] = 40
        return noise(40, 48), places, []

    fused = attempt(autofuse(moving, candidates=["stencil"]))
    with blocked_whenever_possible("cpu") as runs:
        fused(*arguments())
        runs.clear()
        assert_identical(attempt(moving), fused, arguments)
    assert max(runs) == 8


def test_a_pass_without_memory_leaves_its_steps_to_single_ones(monkeypatch):
    def heat(u):
        for _ in range(27):
            u = u + 0.1 * rolled_sum(u)
        return u

    def failing(self, *_):
        failures.append(self)
        return LoopResult(0, error=MemoryError())

    fused, failures = autofuse(heat, candidates=["stencil"]), []
    with blocked_whenever_possible("cpu"):
        fused(noise(40, 48))
        monkeypatch.setattr(BlockedLoop, "_passes", failing)
        assert_identical(heat, fused, lambda: [noise(40, 48)])
    assert (
        failures and "Each pass through memory takes 8 steps" in fused.report(wait=False).details()
    )


def test_a_first_kernel_does_without_blocking_where_that_is_slower(monkeypatch, rigged):
    def slower_if_blocked(job, runner, *_, **__):
        stopwatch = real(job, runner, *_, **__)
        stopwatch.batch = lambda: 1.0 + isinstance(runner, BlockedLoop)
        return stopwatch

    real = first_kernel.timing.stopwatch_for
    monkeypatch.setattr(first_kernel.timing, "stopwatch_for", slower_if_blocked)
    monkeypatch.setitem(blocking.LEAST_BYTES, "cpu", 0)
    case = SIMULATIONS["heat"]
    fused = autofuse(case.function, candidates=["stencil"])
    assert_identical(case.function, fused, lambda: case.make_inputs(48, 20, "cpu"))
    report = fused.report(wait=False)
    assert "step = " in report.code and "Each pass" not in report.details()


def red_black_sweeps(u):
    for i, j in [(1, 1), (2, 2), (1, 2), (2, 1)] * 8:
        above, left = u[i - 1 : -2 : 2, j:-1:2], u[i:-1:2, j - 1 : -2 : 2]
        u[i:-1:2, j:-1:2] = (above + left + u[i + 1 :: 2, j:-1:2] + u[i:-1:2, j + 1 :: 2]) / 4


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (red_black_sweeps, "too much of it would be inlined"),
        (lambda u: rolled_sum(rolled_sum(u).flip(0)), "read far from the point"),
        (lambda u: rolled_sum(u - u.mean()), "reduces, scatters or reshapes"),
        (lambda u: rolled_sum(torch.fft.rfft(u).abs()), "calls ATen"),
        (lambda u: rolled_sum(u.flatten()), "neither two axes nor three"),
    ],
)
def test_what_cannot_be_streamed_says_why(monkeypatch, step, reason):
    monkeypatch.setattr(blocking, "_MOST_ARITHMETIC", 100)
    monkeypatch.setitem(blocking.LEAST_BYTES, "cpu", 0)
    with pytest.raises(NotStreamed, match=reason):
        compiler.translate_streamed(
            job_for(step, noise(64, 64)).graph, Rounding.EAGER, STREAMED["cpu"][0]
        )


@pytest.mark.parametrize("target", STREAMED)
def test_it_is_offered_for_large_grids_and_not_where_arithmetic_bounds(monkeypatch, target):
    def translated(name):
        case = GALLERY[name]
        graph = job_for(case.function, *case.make_inputs(200, case.dtype, "cpu")).graph
        return printing.stages(graph, STREAMED[target][0])

    with pytest.raises(NotStreamed, match="fit in the cache"):
        translated("jacobi")
    monkeypatch.setitem(blocking.LEAST_BYTES, target, 0)
    assert translated("jacobi").count("kernel over") == 1
    with pytest.raises(NotStreamed, match="arithmetic bounds it"):
        translated("burgers")
