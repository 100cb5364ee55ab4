"""Inputs on which some compiler or tracer is known to differ from eager."""

import math

import pytest
import torch
from helpers import assert_same, check, field, marked, trial

from autofuse import autofuse

pytestmark = pytest.mark.usefixtures("rigged", "quick_inductor")
SCALE = torch.tensor(2.0)


@pytest.fixture(params=marked("jit", "stencil", "inductor"))
def name(request):
    return request.param


def only(name):
    return autofuse(candidates=[name], budget=600)


def test_changing_floats(name, device):
    """torch.compile keeps the second `dt`, Dynamo cancels the 1e8, and script rounds to float32."""

    def step(u, dt):
        v = u.clone()
        v[0] = dt
        return (u * dt).clamp(max=dt), u * ((dt + 1e8) - 1e8), v

    u = field(8, device=device)
    for values in [(0.1, 0.2, 0.3), (0.4,)]:  # and again from the cache
        fused = only(name)(step)
        for dt in values:
            check(fused, u, dt, winner=name, ulps=0)


def test_writes_that_read_what_they_overwrite(name, device):
    """Inductor gets the first two wrong in place, and misses an overlap on a later call."""

    @only(name)
    def step(shifted, u, q):
        shifted[1:] = shifted[:-1].clone()
        u[[3, 40]] = q
        u += 0.2 * (torch.roll(u, 1) - 2 * u + torch.roll(u, -1))

    memory, q = field(200, device=device), field(2, device=device, seed=1)
    for _ in range(2):
        check(step, memory[:100], memory[100:], q, winner=name)
    check(step, memory[:100], memory[50:150], q, winner=name)
    assert "overlaps" in step.report().notes[1]


def test_zero_times_nan_and_the_sign_of_zero(name, device):
    fused = only(name)(lambda u: (0 * u, u + 0, -u, u - u, u * 1))
    u = torch.tensor([0.0, -0.0, math.nan, math.inf, -math.inf, -2.0] * 4, device=device)
    results = check(fused, u, winner=name, ulps=0)
    for actual, expected in zip(results, fused.__wrapped__(u), strict=True):
        assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("name", marked("jit", "legacy", "stencil", "inductor"))
def test_floor_division_and_remainder(name, device):
    fused = only(name)(lambda x, y: (x // y, x % y, x // 0.1, x % math.inf))
    winner = name if name in ("jit", "stencil") else "eager"
    check(fused, field(4, device=device), field(4, seed=1, device=device), winner=winner)
    x = torch.tensor([0.5, 3.0, -3.0, 1.0], dtype=torch.float64, device=device)
    y = torch.tensor([0.1, math.inf, math.inf, 0.1], dtype=torch.float64, device=device)
    assert check(fused, x, y, winner=winner, ulps=0)[0][0] == 4
    if winner == "eager":
        assert "differently from eager" in trial(fused, name).reason


def test_values_that_tracers_bake_in():
    def with_try(u):
        try:
            return u if u.sum() > 0 else -u
        except RuntimeError:
            return u

    for function in [
        lambda u: u * (0.5 / u.abs().max().item()),
        lambda u: u * u.numpy().max(),
        lambda u: u * SCALE.item(),
        lambda u: u + u.storage_offset(),
        with_try,
    ]:
        fused = only("jit")(function)
        for offset in range(3):
            u = field(8, seed=offset)[offset : offset + 5]
            SCALE.add_(1)
            assert_same(fused(u), function(u), ulps=0)
            assert fused.report().source == "fallback"


def test_an_attribute_of_a_tensor_is_guarded():
    fused = only("jit")(lambda u: u * getattr(u, "dx", 2.0))
    for dx in (None, 0.1, 0.2, None):
        u = field(5)
        vars(u).update({"dx": dx} if dx else {})
        assert_same(fused(u), u * (dx or 2.0))
        assert fused.report().winner == "jit"


def test_a_ninth_shape_is_still_fused():
    fused = only("jit")(lambda u: u * u + 1)
    for size in range(1, 13):
        check(fused, field(size), winner="jit")


def test_graphs_that_take_other_compilers_minutes(device):
    def differences(u):
        for _ in range(20):
            u = torch.diff(u)
        return u

    def unrolled(u):
        for _ in range(14):
            u = u + 0.1 * (u.roll(1) - 2 * u + u.roll(-1))
        return u

    check(only("stencil")(differences), torch.ones(64, device=device), winner="stencil")
    check(only("stencil")(unrolled), field(64, device=device), winner="stencil")


@pytest.mark.inductor
def test_truncated_libraries_in_inductors_cache_and_in_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    for _ in range(2):
        fused = only("inductor")(lambda u: (u * 1.5).sin())
        check(fused, field(7), winner="inductor")
        assert fused.report().source == "tuned"
        for path in [*tmp_path.rglob("*.so"), *tmp_path.rglob("*.artifact")]:
            # A new file, since cutting short a library that is loaded would crash this process.
            start = path.read_bytes()[:1000]
            path.unlink()
            path.write_bytes(start)


def test_a_second_derivative():
    u = field(4).requires_grad_()
    (slope,) = torch.autograd.grad(autofuse(lambda u: u.sin().sum())(u), u, create_graph=True)
    assert_same(torch.autograd.grad(slope.sum(), u)[0], -u.detach().sin())
