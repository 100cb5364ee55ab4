"""Whole solvers, public ones included, follow an eager twin while their users change them."""

import warnings

import pytest
import torch
from helpers import assert_same

from bench.solvers import SOLVERS
from kernels import inversion
from kernels.stirred_dye import StirredDye

STEPS = 100


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Solvers change the default dtype, the default device and grad mode, some on import."""
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    dtype, is_grad_enabled = torch.get_default_dtype(), torch.is_grad_enabled()
    yield
    torch.set_default_dtype(dtype)
    torch.set_grad_enabled(is_grad_enabled)
    if hasattr(torch, "set_default_device"):
        torch.set_default_device(None)


def change_fdtd(simulation, count):
    grid = simulation.grid
    if count == 25:
        grid.courant_number *= 0.9
    if count == 50:
        grid.E = 0.5 * grid.E
    if count == 75:
        grid.source.pulse = True


def change_torch_cfd(simulation, count):
    if count == 25:
        simulation.equation.viscosity *= 10
        simulation.dt /= 2
    if count == 50:
        simulation.velocity[0].data = -simulation.velocity[0].data
    if count == 75:
        simulation.equation.drag = 0.0


def change_evoxels(simulation, count):
    if count == 25:
        simulation.stepper.dt /= 2
    if count == 50:
        simulation.phase = 1 - simulation.phase
    if count == 75:  # with one argument, which the solver finds out by catching a TypeError
        simulation.stepper.problem.potential_derivative = lambda u: u * (1 - u) * (1 - 2 * u)


def change_taufactor(simulation, count):
    """The solver takes its own branch, to test for convergence, on every hundredth sweep."""
    solver = simulation.solver
    if count == 25:  # which swaps the colours
        solver.iter += 1
    if count == 60:
        solver.field = 0.5 * solver.field


CHANGES = {
    "fdtd": change_fdtd,
    "torch_cfd": change_torch_cfd,
    "evoxels": change_evoxels,
    "taufactor": change_taufactor,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_public_solver_follows_its_eager_twin(fuse, device, name, capfd):
    pytest.importorskip(name)
    ours, theirs = (SOLVERS[name](8, device) for _ in range(2))
    fused, winners = fuse(ours.method), []
    capfd.readouterr()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(STEPS):
            for simulation, function in [(ours, fused), (theirs, theirs.method)]:
                CHANGES[name](simulation, count)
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
