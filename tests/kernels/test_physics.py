"""The gallery solves the equations it claims to. Plain eager, against theory."""

import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from kernels import (
    GALLERY,
    cahn_hilliard,
    elastic,
    euler,
    gray_scott,
    heat,
    inversion,
    jacobi,
    lattice_boltzmann,
    mhd,
    shallow_water,
    spectral,
    wave,
)
from kernels.case import tensors_in
from kernels.grid import angles
from kernels.runner import simulate
from kernels.stirred_dye import StirredDye
from kernels.weno5_step import weno5_step

F64 = torch.float64


def start(name, n):
    return GALLERY[name].make_inputs(n, F64, "cpu")


def run(name, arguments, steps):
    return simulate(GALLERY[name], GALLERY[name].function, arguments, steps)


def assert_within(actual, expected, tolerance):
    assert_close(actual, expected, rtol=0, atol=tolerance)


def orders(errors):
    """Of convergence, from errors on grids that double."""
    return [math.log2(coarse / fine) for coarse, fine in pairwise(errors)]


@pytest.mark.parametrize("name", GALLERY)
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_inputs_are_deterministic_and_not_zero(name, dtype):
    first, second = (tensors_in(GALLERY[name].make_inputs(n=9, dtype=dtype)) for _ in range(2))
    assert_within(first, second, 0)
    assert all(tensor.dtype == dtype and tensor.any() for tensor in first)


@pytest.mark.parametrize("name", GALLERY)
def test_a_time_loop_stays_bounded_and_keeps_its_layout(name):
    case = GALLERY[name]
    before = tensors_in(case.make_inputs(12, case.dtype))
    after = tensors_in(run(name, case.make_inputs(12, case.dtype), 40))
    for old, new in zip(before, after, strict=True):
        assert (new.shape, new.stride(), new.dtype) == (old.shape, old.stride(), old.dtype)
        assert new.abs().max() < 2 * max(tensor.abs().max() for tensor in before)


def test_weno5_converges_at_fifth_order():
    errors = []
    for n in (32, 64, 128):
        faces = torch.linspace(0, 2 * math.pi, n + 1, dtype=F64)
        averages = -torch.cos(faces).diff() / faces.diff()
        errors.append((weno5_step(averages[None])[0] - torch.sin(faces[1:])).abs().mean())
    assert orders(errors) == pytest.approx([5, 5], abs=0.2)


def test_weno5_does_not_ring_at_a_jump():
    faces = weno5_step((torch.arange(32) < 16).to(F64)[None])
    assert faces.min() > -1e-9
    assert faces.max() < 1 + 1e-9


def test_the_five_views_are_the_padded_step():
    views = start("weno5", 16)
    assert not any(view.is_contiguous() for view in views)
    assert_within(GALLERY["weno5"].function(*views), weno5_step(*start("weno5_step", 16)), 0)


@pytest.mark.parametrize(
    "name", ["weno5_step", "burgers", "euler", "heat", "shallow_water", "mhd", "cahn_hilliard"]
)
def test_the_conserved_quantities_are_conserved(name):
    before, after = start(name, 16)[0], run(name, start(name, 16), 20)[0]
    axes = (-2, -1) if name in ("euler", "mhd") else None
    assert (after - before).abs().max() > 1e-3
    assert_within(after.mean(axes), before.mean(axes), 1e-14)


def test_burgers_follows_its_characteristics():
    u, dt, _ = run("burgers", start("burgers", 64), 8)
    x, y = angles(64, 2, "cpu")
    exact = u
    for _ in range(50):
        exact = 0.25 + 0.5 * torch.sin(x + y - 4 * math.pi * exact * 8 * dt)
    assert_within(u, exact, 5e-4)


def test_euler_carries_a_density_wave_at_constant_pressure():
    n, steps, dt = 32, 10, 0.004
    x, y = angles(n, 2, "cpu")

    def state(t):
        density = 1 + 0.2 * torch.sin(x + y - 2 * math.pi * (1 - 0.5) * t)
        return euler.conserved(density, torch.ones_like(x), torch.full_like(x, -0.5), 1.0)

    assert_within(run("euler", (state(0), dt, 1 / n), steps)[0], state(steps * dt), 2e-5)


def test_euler_sound_travels_at_the_speed_of_sound():
    n, steps, dt, amplitude = 32, 10, 0.01, 1e-5
    x, _ = angles(n, 2, "cpu")
    sound = math.sqrt(euler.GAMMA)

    def state(t):
        ripple = amplitude * torch.sin(x - 2 * math.pi * sound * t)
        return euler.conserved(1 + ripple, sound * ripple, 0 * x, 1 + euler.GAMMA * ripple)

    final = run("euler", (state(0), dt, 1 / n), steps)[0]
    assert_within(final, state(steps * dt), 0.01 * amplitude)


def test_heat_damps_a_mode_at_the_analytic_rate():
    _, dt, dx = start("heat", 24)
    mode = math.prod(map(torch.sin, angles(24, 3, "cpu")))
    decay = math.exp(-heat.DIFFUSIVITY * 3 * (2 * math.pi) ** 2 * 20 * dt)
    assert_within(run("heat", (mode, dt, dx), 20)[0], decay * mode, 3e-3)


def test_the_wave_laplacian_converges_at_eighth_order():
    errors = []
    for n in (12, 24):
        mode = torch.sin(sum(angles(n, 3, "cpu")))
        errors.append((wave.laplacian(mode, 2 * math.pi / n) + 3 * mode).abs().max())
    assert orders(errors) == pytest.approx([8], abs=0.2)


def test_a_plane_wave_travels_at_the_medium_s_speed():
    n, steps, dt, speed = 16, 30, 0.004, 1.5
    phase = sum(angles(n, 3, "cpu"))
    turn = 2 * math.pi * math.sqrt(3) * speed * dt
    arguments = torch.sin(phase), torch.sin(phase + turn), torch.full_like(phase, speed), dt, 1 / n
    assert_within(run("wave", arguments, steps)[0], torch.sin(phase - steps * turn), 1e-3)


def test_shallow_water_keeps_its_energy_and_its_walls():
    def energy(h, u, v, *_):
        kinetic = h * (shallow_water.mean_x(u**2) + shallow_water.mean_y(v**2))
        return (kinetic + shallow_water.GRAVITY * (h - h.mean()) ** 2).sum().item()

    final = run("shallow_water", start("shallow_water", 32), 200)
    assert energy(*final) == pytest.approx(energy(*start("shallow_water", 32)), rel=0.03)
    assert not final[1][[0, -1]].any()
    assert not final[2][:, [0, -1]].any()


def test_a_seiche_reverses_in_one_crossing_time(monkeypatch):
    monkeypatch.setattr(shallow_water, "CORIOLIS", 0.0)
    _, u, v, _, dx = start("shallow_water", 32)
    tilt = 1e-4 * torch.cos(angles(32, 2, "cpu")[0] / 2)
    dt = 1 / math.sqrt(shallow_water.GRAVITY) / 100
    assert_within(run("shallow_water", (1 + tilt, 0 * u, 0 * v, dt, dx), 100)[0], 1 - tilt, 1e-6)


def test_lattice_boltzmann_conserves_mass_and_has_its_viscosity():
    n, steps = 32, 60
    f, tau = start("lattice_boltzmann", n)
    density, ux, _ = lattice_boltzmann.moments(f)
    later_density, later_ux, _ = lattice_boltzmann.moments(
        run("lattice_boltzmann", (f, tau), steps)[0]
    )
    decay = math.exp(-2 * (tau - 0.5) / 3 * (2 * math.pi / n) ** 2 * steps)
    assert_within(later_density.mean(), density.mean(), 1e-13)
    assert_within(later_ux, decay * ux, 5e-4)


def test_fdtd_rings_at_the_cavity_s_frequency_and_makes_no_monopoles():
    *fields, _, dx = start("fdtd", 16)
    expected = [-field for field in fields]
    half_period = 1 / math.sqrt(3)
    run("fdtd", (*fields, half_period / 20, dx), 20)
    assert_within(fields, expected, 0.02)
    divergence = sum(field.diff(dim=axis) for axis, field in enumerate(fields[3:]))
    assert divergence.abs().max() < 1e-13


def test_jacobi_damps_the_error_at_the_analytic_rate():
    n = 17
    x, y = torch.meshgrid([torch.linspace(0, 1, n, dtype=F64)] * 2, indexing="ij")
    solution, source = x**2 + 2 * y**2, torch.full_like(x, -6)
    error = torch.sin(math.pi * x) * torch.sin(math.pi * y)
    relaxed = jacobi.jacobi_sweeps(solution + error, source, 1 / (n - 1))
    assert_within(relaxed, solution + math.cos(math.pi / (n - 1)) ** 6 * error, 1e-14)


def test_gray_scott_rests_at_its_reacting_steady_state(monkeypatch):
    feed, kill = 0.04, 0.05
    monkeypatch.setattr(gray_scott, "FEED", feed)
    monkeypatch.setattr(gray_scott, "KILL", kill)
    u = torch.full((4, 4), (1 - math.sqrt(1 - 4 * (feed + kill) ** 2 / feed)) / 2, dtype=F64)
    v = (feed + kill) / u
    assert_within(gray_scott.gray_scott_step(u, v, 1.0), (u, v), 1e-14)


def test_gray_scott_diffuses_across_its_periodic_edges():
    x, y = angles(16, 2, "cpu")
    ripple = 0.1 * torch.sin(x + y + 1)
    rate = gray_scott.FEED + gray_scott.DIFFUSION_U * 8 * math.sin(math.pi / 16) ** 2
    u, _ = gray_scott.gray_scott_step(1 + ripple, 0 * ripple, 1.0)
    assert_within(u, 1 + (1 - rate) * ripple, 1e-14)


def test_the_spectral_step_has_the_analytic_tendency():
    _, kx, ky, _ = start("spectral", 16)
    x, y = angles(16, 2, "cpu")
    w, dt = torch.sin(x) + torch.sin(2 * y), 1e-6
    advection = 1.5 * torch.cos(x) * torch.cos(2 * y)
    diffusion = -spectral.VISCOSITY * (torch.sin(x) + 4 * torch.sin(2 * y))
    tendency = (spectral.spectral_step(w, kx, ky, dt) - w) / dt
    assert_within(tendency, advection + diffusion, 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("wind", [0.0, 3.0, -3.0])  # supersonic, to reach HLL's upwind branches
def test_mhd_carries_a_circular_alfven_wave_at_the_alfven_speed(axis, wind):
    def state(n, t):
        phase = angles(n, 1, "cpu")[0].unsqueeze(1 - axis) - 2 * math.pi * (wind + 0.5) * t
        w = torch.zeros(8, *phase.shape, dtype=F64)
        w[0], w[4], w[1 + axis], w[5 + axis] = 4.0, 1.0, wind, 1.0  # B / √density is 0.5
        w[6 - axis], w[7] = 0.1 * torch.sin(phase), 0.1 * torch.cos(phase)
        w[2 - axis], w[3] = -0.5 * w[6 - axis], -0.5 * w[7]
        return mhd.conserved(w)

    errors = []
    for n in (64, 128):
        final = run("mhd", (state(n, 0), 0.1 / n, 1 / n), n // 2)[0]
        errors.append((final - state(n, 0.05)).abs().mean())
    assert orders(errors) == pytest.approx([2], abs=0.25)


def test_mhd_compression_across_the_field_travels_at_the_fast_speed():
    n, steps, dt, amplitude = 64, 40, 0.002, 1e-5
    x = angles(n, 1, "cpu")[0][:, None]
    fast = math.sqrt(mhd.GAMMA + 1)

    def state(t):
        ripple = amplitude * torch.sin(x - 2 * math.pi * fast * t)
        w = torch.zeros(8, n, 1, dtype=F64)
        w[0], w[1], w[4], w[6] = 1 + ripple, fast * ripple, 1 + mhd.GAMMA * ripple, 1 + ripple
        return w

    final = run("mhd", (mhd.conserved(state(0)), dt, 1 / n), steps)[0]
    assert_within(mhd.primitive(final), state(steps * dt), 0.04 * amplitude)
    assert_within(mhd.fast_speed(state(0), 0), torch.full_like(x, fast), 2 * amplitude)


@pytest.mark.parametrize("waves", [3, 6])  # one grows, and one is too short to
def test_cahn_hilliard_follows_the_spinodal_dispersion_relation(waves):
    n, dx = 128, 0.2
    x, y = angles(n, 2, "cpu")
    ripple, dt = 1e-6 * torch.sin(waves * (x + y)), 1e-5
    k_squared = 2 * (2 * math.pi * waves / (n * dx)) ** 2
    rate = cahn_hilliard.MOBILITY * k_squared * (1 - cahn_hilliard.KAPPA * k_squared)
    tendency = (cahn_hilliard.cahn_hilliard_step(ripple, dt, dx) - ripple) / dt
    assert_within(tendency, rate * ripple, 0.05e-6 * abs(rate))


def test_cahn_hilliard_rests_at_the_tanh_profile_of_an_interface():
    n, dx, dt = 512, 0.0625, 1e-5
    x = angles(n, 2, "cpu")[0] * n * dx / (2 * math.pi)
    distance = (x - 16).abs() - 8
    profile = torch.tanh(distance / math.sqrt(2 * cahn_hilliard.KAPPA))
    assert_within(cahn_hilliard.cahn_hilliard_step(profile, dt, dx), profile, 0.03 * dt)


@pytest.mark.parametrize("kind", ["pressure", "shear"])
def test_elastic_plane_waves_travel_at_their_speeds(kind):
    n, steps, dt, density, lam, mu = 32, 3, 0.005, 2.0, 3.0, 1.5
    direction = torch.tensor([1, 2, -2], dtype=F64) / 3
    motion = direction if kind == "pressure" else torch.tensor([2, 1, 2], dtype=F64) / 3
    speed = math.sqrt((lam + 2 * mu if kind == "pressure" else mu) / density)
    strain = torch.outer(direction, motion)
    stress = -(lam * strain.trace() * torch.eye(3) + mu * (strain + strain.T)) / speed
    phase = sum(k * angle for k, angle in zip(direction, angles(n, 3, "cpu"), strict=True))

    def sample(staggered_axes, t):
        offset = sum(direction[axis] for axis in staggered_axes) / (2 * n)
        return torch.sin(phase + 2 * math.pi * (offset - speed * t))

    def state(t):
        pairs = [(0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2)]
        velocities = [motion[i] * sample([i], t - dt / 2) for i in range(3)]
        return velocities + [stress[i, j] * sample({i} ^ {j}, t) for i, j in pairs]

    medium = [torch.full_like(phase, value) for value in (density, lam, mu)]
    final = run("elastic", (*state(0), *medium, dt, 1 / n), steps)[:9]
    beyond_the_walls_reach = (slice(None), *[slice(12, -12)] * 3)
    error = torch.stack(final) - torch.stack(state(steps * dt))
    assert error[beyond_the_walls_reach].abs().max() < 1e-4


def test_elastic_waves_keep_their_energy_in_a_layered_medium():
    def energy(arguments):
        """Leapfrog conserves it exactly, with the product of two successive velocities."""
        v, (density, lam, mu) = torch.stack(arguments[:3]), arguments[9:12]
        normal, shear = torch.stack(arguments[3:6]), torch.stack(arguments[6:9])
        bulk = lam / (3 * lam + 2 * mu) * normal.sum(0) ** 2
        strain = ((normal**2).sum(0) + 2 * (shear**2).sum(0) - bulk) / (2 * mu)
        elastic.elastic_step(*arguments)
        return (density * (v * torch.stack(arguments[:3])).sum(0) + strain).sum().item()

    arguments = start("elastic", 16)
    before = energy(arguments)
    assert energy(run("elastic", arguments, 50)) == pytest.approx(before, rel=1e-12)


def test_stirred_dye_is_conserved_while_it_moves():
    solver = StirredDye(16)
    before = solver.dye.clone()
    for _ in range(40):
        solver.step()
    assert (solver.dye - before).abs().max() > 0.1
    assert_within(solver.dye.mean(), before.mean(), 1e-15)


def test_stirred_dye_drifts_spreads_and_decays_at_the_analytic_rates():
    solver = StirredDye(64)
    x, y = angles(64, 2, "cpu")
    solver.dye, solver.decay_rate = torch.sin(x + y), 0.3
    solver.shear_x = solver.shear_y = torch.ones_like(x)
    for _ in range(100):
        solver.step()
    t = solver.time
    drift = math.sin(t) + 1 - math.cos(t)
    decay = math.exp(-(2 * solver.diffusivity + solver.decay_rate) * t)
    assert_within(solver.dye, decay * torch.sin(x + y - drift), 2e-3)


def test_the_adjoint_gradient_is_the_slope_of_the_misfit():
    survey, shots = inversion.Survey(16), inversion.shots.__wrapped__
    observed = shots(survey, survey.true_speed)

    def misfit(speed):
        return inversion.misfit(shots(survey, speed), observed)

    guess = torch.ones_like(survey.true_speed, requires_grad=True)
    (gradient,) = torch.autograd.grad(misfit(guess), guess)
    nudge = 1e-5 * (survey.true_speed - 1)
    rise = misfit(guess + nudge) - misfit(guess - nudge)
    assert rise < 0
    assert (gradient * nudge).sum().item() == pytest.approx(rise.item() / 2, rel=1e-6)


def test_inversion_fits_the_recordings_and_finds_the_anomaly(tmp_path):
    survey = inversion.Survey(24)
    speed, misfits = inversion.invert(survey, 15)
    assert misfits[-1] < 0.2 * misfits[0]
    assert speed[survey.true_speed > 1.05].mean() > 1.015
    assert any("the loop is compiled" in note for note in inversion.shots.report(wait=False).notes)
    inversion.draw(survey, speed, misfits, tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
