"""Whole solvers, public ones included, follow an eager twin while their users meddle with them."""

import warnings

import pytest
import torch
from helpers import assert_same

from bench.results import Measurement, Outcome
from bench.solvers import SOLVERS, summary
from bench.solvers.simulation import restored_defaults
from kernels import inversion
from kernels.stirred_dye import StirredDye

STEPS = 100


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    with restored_defaults():
        yield


def meddle_with_fdtd(simulation, count):
    grid = simulation.grid
    if count == 25:
        grid.courant_number *= 0.9
    if count == 50:
        grid.E = 0.5 * grid.E
    if count == 75:
        grid.source.pulse = True


def meddle_with_torch_cfd(simulation, count):
    if count == 25:
        simulation.equation.viscosity *= 10
        simulation.dt /= 2
    if count == 50:
        simulation.velocity[0].data = -simulation.velocity[0].data
    if count == 75:
        simulation.equation.drag = 0.0


def meddle_with_evoxels(simulation, count):
    if count == 25:
        simulation.stepper.dt /= 2
    if count == 50:
        simulation.phase = 1 - simulation.phase
    if count == 75:  # with one argument, which the solver finds out by catching a TypeError
        simulation.stepper.problem.potential_derivative = lambda u: u * (1 - u) * (1 - 2 * u)


def meddle_with_taufactor(simulation, count):
    """It takes its own branch, to test for convergence, on every hundredth sweep."""
    solver = simulation.solver
    if count == 25:  # which swaps the colours
        solver.iter += 1
    if count == 60:
        solver.field = 0.5 * solver.field


MEDDLERS = {
    "fdtd": meddle_with_fdtd,
    "torch_cfd": meddle_with_torch_cfd,
    "evoxels": meddle_with_evoxels,
    "taufactor": meddle_with_taufactor,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_public_solver_follows_its_eager_twin(fuse, device, name, capfd):
    pytest.importorskip(name)
    ours, theirs = (SOLVERS[name](8, device) for _ in range(2))
    fused, winners = fuse(ours.hot), []
    capfd.readouterr()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(STEPS):
            for simulation, function in [(ours, fused), (theirs, theirs.hot)]:
                MEDDLERS[name](simulation, count)
                simulation.step(function)
            assert_same(ours.state(), theirs.state(), ulps=64)
            winners.append(fused.report().winner)
    assert [str(warning.message) for warning in caught] == []
    assert capfd.readouterr() == ("", "")
    assert winners.count("pure") == STEPS, fused.report()


def test_the_stirred_dye_follows_its_eager_twin(fuse, device):
    ours, theirs = StirredDye(8, device), StirredDye(8, device)
    step = fuse(ours.step)
    for count in range(STEPS):
        for solver, function in [(ours, step), (theirs, theirs.step)]:
            if count == 25:
                solver.dt /= 2
            if count == 50:
                solver.dye = 1 - solver.dye
            if count == 75:
                solver.decay_rate = 0.3
            dye = solver.dye
            function()
            assert solver.dye is dye
        assert_same(vars(ours), vars(theirs), ulps=64)
        assert step.report().winner == "pure", (count, step.report())


def test_the_inversion_has_eager_s_recordings_and_gradients(fuse, device):
    survey, eager = inversion.Survey(12, device), inversion.shots.__wrapped__
    survey.steps, fused = STEPS, fuse(eager)
    observed = eager(survey, survey.true_speed)

    def adjoint(function):
        speed = torch.ones_like(survey.true_speed, requires_grad=True)
        traces = function(survey, speed)
        return traces, *torch.autograd.grad((traces - observed).square().sum(), speed)

    flipped = survey.sources.flip(1)
    for changes in [{}, {"dt": survey.dt / 2}, {"sources": flipped}, {"sponge": None}]:
        vars(survey).update(changes)
        assert_same(adjoint(fused), adjoint(eager), ulps=1024)
        assert {graph.winner for graph in fused.report().graphs} == {"pure"}, fused.report()


@pytest.mark.torch_has("set_default_device")
def test_a_solver_s_defaults_do_not_outlive_it():
    with restored_defaults():
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
    probe = torch.ones(1, requires_grad=True) * 2
    assert (probe.dtype, probe.device.type, probe.requires_grad) == (torch.float32, "cpu", True)


def measured(size, **seconds):
    outcomes = {name: Outcome("ok", seconds=value) for name, value in seconds.items()}
    return Measurement("fdtd", size, 8, "float64", outcomes)


@pytest.mark.parametrize(
    ("eager", "compiled", "small_eager", "met"),
    [
        (3.1, 1.6, 0.96, [True, True, True]),
        (2.9, 1.6, 0.96, [False, True, True]),
        (3.1, 1.4, 0.96, [True, False, True]),
        (3.1, 1.6, 0.94, [True, True, False]),
    ],
)
def test_each_speed_target_turns_at_its_threshold(eager, compiled, small_eager, met):
    rows = [
        measured("large", autofuse=1, eager=eager, compile=compiled),
        measured("small", autofuse=1, eager=small_eager),
    ]
    assert [verdict.met for verdict in summary.verdicts(rows)] == met


def test_a_wrong_answer_is_a_miss_however_fast():
    row = measured("large", autofuse=1, eager=100)
    row.outcomes["autofuse"].status = "wrong"
    assert "MISS: at every size, right" in summary.as_markdown([row])
