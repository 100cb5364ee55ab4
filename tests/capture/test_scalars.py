"""Python numbers that change from call to call."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, check_fallback, field

VALUES = (0.1, 0.2, 0.35, 1.7, 0.1)

RUN_TIME = [
    "u * dt",
    "dt * u - dt + (dt - u) + dt / (u * u + 1) + u / dt",
    "u * (dt**2 / 3 - 1 / dt + -dt + abs(dt) + dt // 0.03 + dt % 0.03 + 2**dt)",
    "u * math.sin(2 * math.pi * dt) + math.exp(-dt) + math.floor(dt * 10)",
    "(u * dt).clamp(max=dt) + u.clamp(-1, dt) + u.clamp_min(dt) + torch.clip(u, min=dt)",
    "torch.where(u > dt, dt, u) + torch.where(u < dt, 0.0, dt)",
    "torch.add(u, u, alpha=dt).sub_(u, alpha=dt).addcmul(u, u, value=dt).lerp(u, dt)",
    "(u > 0) * dt",
    "u.long() * dt",
    "u[0] * dt",
    "torch.full_like(u, dt) + torch.full((5,), dt, device=u.device) + u.new_full((1,), dt)",
    "u * torch.tensor(dt, dtype=u.dtype), torch.tensor(dt)",
    "u.masked_fill(u > 0, dt) + u.clone().fill_(dt)",
    "u.mul_(dt).add_(dt).div_(dt)",
    "u * dt, dt * 2, dt",
    "u * (dt if isinstance(dt, float) else 0)",
    "u * min(dt, 5.0) * sum([dt, 1])",
    "u * (dt * np.pi) + np.sqrt(dt) * np.sqrt(2)",
    "u * float(dt)",
    "u * round(dt, 1)",
    "u * len(f'{dt}')",
    "u * dt.real",
    "u * (dt * 1j)",
    "u * math.frexp(dt)[0]",
]
PINNED = [
    "u.abs() ** dt",
    "u * torch.tensor([math.cos(dt), math.sin(dt)])[1]",
    "u * u.new_tensor([dt])",
    "u * torch.tensor([dt, 1.0])[0]",
    "F.pad(u, (1, 1), value=dt)",
    "torch.full((2,), dt, dtype=torch.int64)",
]


def function_of(expression):
    return eval(f"lambda u, dt: ({expression})", {"torch": torch, "math": math, "F": F, "np": np})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("expression", RUN_TIME)
def test_a_changing_float_costs_one_more_race(fuse, races, device, expression, dtype):
    fused = fuse(function_of(expression))
    for dt in VALUES:
        check(fused, field(5, dtype=dtype, device=device), dt, winner="pure")
    assert len(races) == 2


@pytest.mark.parametrize("expression", PINNED)
def test_any_other_use_pins_the_value_and_then_runs_eagerly(fuse, races, expression):
    fused = fuse(function_of(expression))
    for dt in VALUES[:3]:
        check(fused, field(5), dt, winner="pure")
    for dt in (1.7, 1.8):
        check_fallback(fused, field(5), dt, because="`dt`")
    check(fused, field(5), VALUES[1], winner="pure")
    assert len(races) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_other_dtypes(fuse, races, dtype):
    fused = fuse(lambda u, dt: (u * dt, u.clone().mul_(dt)))
    for dt in (1e-7, 3e-7, 7e-7):
        check(fused, field(5, dtype=dtype) * 1000, dt, winner="pure", ulps=1)
    assert len(races) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("expression", ["u + dt", "u - dt", "u * dt", "u / dt"])
def test_a_changing_number_meets_half_precision_as_in_eager(fuse, races, dtype, expression):
    fused = fuse(function_of(expression))
    for dt in (0.1, 1 / 3, 0.7):
        check(fused, field(300, dtype=dtype), dt, winner="pure", ulps=0)
    assert len(races) == 2


def test_comparisons_become_guards(fuse, races):
    fused = fuse(lambda u, t: u + t if t < 1 else u * t)
    for t in (0.1, 0.2, 1.5, 0.3, 2.5, math.nan):
        check(fused, field(3), t, winner="pure")
    assert len(races) == 3


def test_a_step_counter(fuse, races):
    fused = fuse(lambda u, step: u * math.cos(step * 0.1) + step)
    for step in range(20):
        check(fused, field(3), step, winner="pure")
    assert len(races) == 2


def test_integers_that_shape_the_graph_are_pinned(fuse, races):
    fused = fuse(lambda u, k: (u.roll(k), u[:k] * 2, u[k] + sum(range(k)), u.long() + k, [0] * k))
    for k in range(3):
        check(fused, field(40), k, winner="pure")
    for k in range(3, 40):
        u = field(40)
        assert_same(fused(u, k), fused.__wrapped__(u, k))
        assert "`k` keeps changing" in fused.report().details()
    assert len(races) <= 3 + 3  # plus the graphs between the splits
    check(fused, field(40), 1, winner="pure")


def test_a_changing_index_into_a_table(fuse, races, device):
    def inject(u, wavelet, step):
        u[1, 2] += wavelet[step]

    fused, wavelet = fuse(inject), field(9, device=device)
    for step in range(9):
        check(fused, field(3, 4, device=device), wavelet, step, winner="pure")
    assert len(races) == 2
    check(fused, field(3, 4, device=device), wavelet, -1, winner="pure")
    with pytest.raises(IndexError):
        fused(field(3, 4, device=device), wavelet, 9)


@pytest.mark.parametrize("expression", ["u[dt]", "u[dt].mul_(2) * 1", "(u[dt], u.add_(1))[0] * 1"])
def test_a_changing_index_still_gives_a_view(fuse, expression):
    fused, u, twin = fuse(function_of(expression)), field(3, 4), field(3, 4)
    for step in range(3):
        result = fused(u, step)
        assert_same((result, u), (fused.__wrapped__(twin, step), twin))
        assert (result.data_ptr() == u[step].data_ptr()) == (expression == "u[dt]")


def test_a_changing_complex_number(fuse, races):
    fused = fuse(lambda u, z: u * z)
    for k in range(30):
        check(fused, field(3), complex(k, 1), winner="pure")
    assert len(races) == 2


def test_half_precision_with_the_number_first(fuse):
    fused = fuse(lambda u, t: (torch.div(t, u), t - u))
    for t in (0.1, 0.3, 1e5):
        check(fused, field(64, dtype=torch.float16), t, winner="pure", ulps=0)


def test_only_the_numbers_that_change_are_run_time(fuse, races):
    fused = fuse(lambda u, dt, power: dt * u**power)
    for dt in VALUES:
        check(fused, field(3), dt, 2.0, winner="pure")
    assert [graph.inputs.count(None) for graph in races] == [0, 1]


def test_zeros_and_nan(fuse, races):
    fused = fuse(lambda u, x: 1 / F.pad(u, (1, 1), value=x))
    for value in (0.0, -0.0, math.nan) * 2:
        check(fused, field(3), value, winner="pure")
    assert len(races) == 3


@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_numpy_scalars(fuse, races, kind):
    dx = np.float64(0.5)
    fused = fuse(lambda u, dt: (u * (dx / dt), dx * dt))
    for dt in np.linspace(0.1, 1, 5, dtype=kind):
        check(fused, field(3, dtype=torch.float32), dt, winner="pure")
    assert len(races) == 2


def test_scalar_arithmetic_raises_as_in_eager(fuse):
    def step(u, dt):
        _unused = 1 / (dt - 1)
        return u * math.sqrt(dt)

    fused = fuse(step)
    for dt in (0.1, 0.2):
        check(fused, field(3), dt, winner="pure")
    with pytest.raises(ZeroDivisionError):
        fused(field(3), 1.0)
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        fused(field(3), -1.0)
    check(fused, field(3), 0.3, winner="pure")


def test_a_power_that_turns_complex(fuse):
    fused = fuse(lambda u, x: u * x**0.5)
    for x in (1.0, 2.0, -1.0, 3.0):
        check(fused, field(3), x, winner="pure")


def test_a_number_too_large_for_the_dtype(fuse):
    u = field(3, dtype=torch.float32)
    product, filled = fuse(lambda u, x: u * x), fuse(lambda u, x: torch.full_like(u, x))
    for x in (1.0, 2.0):
        check(product, u, x, winner="pure"), check(filled, u, x, winner="pure")
    check(product, u, 1e300, winner="pure")
    with pytest.raises(RuntimeError, match="overflow"):
        filled(u, 1e300)
