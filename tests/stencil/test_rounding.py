"""By default arithmetic gives eager's bits. What changes rounding is a build of its own."""

import dataclasses
import math
import random

import pytest
import torch
from helpers import check as check_call
from helpers import trial
from stencil.harness import check, check_job, first_build, job_for, noise

from autofuse import autofuse
from autofuse._backends import stencil
from autofuse._backends.protocol import Artifact
from autofuse._dispatch.graphs.compiler import GraphCompiler
from autofuse._stencil.planning.schedule import SCHEDULES
from autofuse._tuning import timing
from autofuse._tuning.verify import Verifier, Wrong

DTYPES = [torch.float32, torch.float64]


def lap(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def bits(tensor):
    return tensor.nan_to_num(7.0).view(
        torch.int32 if tensor.dtype == torch.float32 else torch.int64
    )


def with_zeros(u):
    return torch.where(u.abs() > 0.2, 0 * u, u)


FORMS = [
    *("{x} + {y}", "{x} - {k} * {y}", "{x} * {y}", "{x} / ({y} * {y} + {k})", "{x} / {k}", "-{x}"),
    *("{k} - {x}", "{k} / ({x}.abs() + 1)", "{x} ** 2", "{x} ** 3", "{x} * dt", "{x} / dt"),
    *("{x}.add({y}, alpha={k})", "{x}.sub({y}, alpha=dt)", "{x}.addcmul({y}, {x})", "lap({x})"),
    *("{x}.addcmul({y}, {y}, value={k})", "{x}.addcmul({y}, {x}, value=dt)", "{x}.lerp({y}, dt)"),
    *("{x}.addcdiv({y}, {x}.abs() + 1, value=dt)", "{x}.lerp({y}, {k})", "{x}.roll(1, 1) * -1"),
    *("torch.where({x} > {y}, {x}, {k} * {y})", "{x}.clone().add_({y}, alpha=dt).div_(dt)"),
]


def arithmetic(seed):
    """A program that uses every form, so that each is covered whatever the seed."""
    choose, names, lines = random.Random(seed), ["u", "v"], []
    for form in choose.sample(FORMS, len(FORMS)):
        operands = {"x": choose.choice(names[-3:]), "y": choose.choice(names)}
        names.append(f"x{len(names)}")
        lines.append(f"{names[-1]} = {form.format(**operands, k=choose.uniform(0.1, 0.9))}")
    text = "\n    ".join(["def program(u, v, dt):", *lines, f"return {', '.join(names[2::3])}"])
    exec(text, namespace := {"torch": torch, "lap": lap})
    return namespace["program"]


@pytest.mark.usefixtures("rigged")
def test_the_stencil_compiler_serves_every_generated_program_bit_for_bit(device):
    served = 0
    for seed, dtype in enumerate(DTYPES * 2):
        program = arithmetic(seed)
        fused = autofuse(program, candidates=["stencil"], tolerance=0)
        u, v = with_zeros(noise(2, 19, 37, device=device, dtype=dtype, seed=seed))
        for dt in 0.3, 0.001, 0.77:
            for ours, eager in zip(fused(u, v, dt), program(u, v, dt), strict=True):
                assert torch.equal(bits(ours), bits(eager)), (seed, dt)
            report = fused.report()
            served += (
                report.winner == "stencil" and not report.aten_calls and len(report.notes) == 1
            )
    assert served == 12


@pytest.mark.parametrize("contracts", [False, True])
def test_zeros_keep_their_signs_under_a_minus(device, contracts):
    def residuals(u, v):
        return v - 0.2 * lap(u), -lap(u), v - lap(u) / 0.01, -u.add(v, alpha=0.3), lap(u) * -1

    u, v = 0 * noise(2, 40, 40, device=device)
    run, _ = first_build(residuals, u, v, contracts=contracts)
    for ours, eager in zip(run(u, v), residuals(u, v), strict=True):
        assert torch.equal(bits(ours), bits(eager))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_contracted_division_has_no_bias(dtype):
    """Multiplying by a rounded inverse made a wave's gradient several times less accurate."""

    def divided(u):
        return [u / divisor for divisor in (9.0, 49.0, -121.0, 961.0, 0.01)]

    u = noise(4000, dtype=dtype)
    u[:5] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan])
    run, details = first_build(divided, u, contracts=True)
    assert (
        " / " not in details["code"].partition("kernel0_blocks")[2].partition("const Index b0")[0]
    )
    assert details["code"].count("= fused(") >= 5
    for ours, eager in zip(run(u), divided(u), strict=True):
        assert torch.equal(bits(ours[:5]), bits(eager[:5]))
        assert (ours[5:] != eager[5:]).sum() <= 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_library_function_rounds_alike_at_the_ends_of_a_row(dtype):
    def functions(u):
        return u.exp(), u.sin(), u**1.4, u.tanh(), u.log()

    run, _ = first_build(functions, torch.ones(3, 47, dtype=dtype)[:, :-2])
    for level in torch.linspace(0.1, 2, 200).tolist():
        results = run(torch.full((3, 47), level, dtype=dtype)[:, :-2])
        assert [len(result.unique()) for result in results] == [1] * 5


def test_with_no_tolerance_what_it_cannot_round_alike_is_left_to_aten(device):
    def mixed(u):
        return (lap(u) * 0.3).exp() * 0.1 + u**5, (u * 0.7)[:9].sum(0) - 1

    job = dataclasses.replace(job_for(mixed, noise(16, 16, device=device)), bitwise=True)
    check_job(job, aten_calls=None, ulps=0, schedules=SCHEDULES[device][:1])
    calls = next(stencil.BACKEND.build(job)).details["aten_calls"]
    assert {op.split(".")[1] for op in calls} - {"slice"} == {"exp", "pow", "sum"}
    assert not list(stencil.CONTRACTED.build(job))


@pytest.mark.parametrize(
    "spoil", [lambda x: x + 0.0, lambda x: x.nextafter(x * 2), lambda x: x + 1e-300]
)
@pytest.mark.parametrize("function", [lambda u: -u, lambda u: 0 * u])
def test_no_tolerance_admits_no_other_bit(function, spoil):
    job = job_for(function, with_zeros(noise(8)))
    Verifier(job, 0).check(lambda u: [function(u)])
    if not torch.equal(bits(spoil(function(*job.inputs))), bits(function(*job.inputs))):
        with pytest.raises(Wrong):
            Verifier(job, 0).check(lambda u: [spoil(function(u))])


def weighted(u):
    return 0.3 * u.roll(1) - 0.6 * u + 0.3 * u.roll(-1)


def lake(h, bed):
    """The slopes of the depth and of the bed, which cancel where the surface is flat."""
    return (h - h.roll(1)) * 0.6 + 2 * (bed - bed.roll(1)) * 0.3


def a_lake_at_rest():
    bed = (noise(500).abs() * 2**30).floor() / 2**33
    return 1 - bed, bed


@pytest.mark.parametrize(
    ("function", "arguments", "probe"),
    [
        (weighted, [noise(500)], "uniform"),
        (lambda u: u + weighted(u)[None][0] * 64, [noise(500)], "uniform"),
        (lambda u: torch.cat([u[:9] * 0.3 + 1, weighted(u)[9:]]), [noise(500)], "uniform"),
        (lambda u: u[1:-1].add_(weighted(u)[1:-1] * 64) * 1, [noise(500)], "uniform"),
        (lake, a_lake_at_rest(), "the real"),
    ],
)
def test_a_build_that_moves_what_eager_leaves_at_rest_is_rejected(function, arguments, probe):
    job = job_for(function, *arguments)
    contracted = first_build(function, *arguments, contracts=True)[0]
    Verifier(job, None).check(first_build(function, *arguments)[0])
    with pytest.raises(Wrong, match=f"on {probe} inputs, moves where eager's is at rest"):
        Verifier(job, None).check(contracted)


def test_a_rest_that_eager_keeps_only_by_chance_is_not_required():
    def by_chance(u):
        return u * 0.1 * 3 - u.roll(1) * 0.3

    job = job_for(by_chance, noise(500))
    assert Verifier(job, None).check(lambda u: [u * 0.30000000000000004 - u.roll(1) * 0.3]) > 0


@pytest.mark.usefixtures("rigged")
def test_the_plain_build_serves_when_the_contracted_one_is_rejected(device):
    fused = autofuse(weighted, candidates=["stencil"])
    fused(noise(300, device=device))
    assert "at rest" in trial(fused, "stencil").reason and fused.report().winner == "stencil"
    assert not fused(torch.full((300,), 0.7, dtype=torch.float64, device=device)).any()


@pytest.mark.usefixtures("rigged")
@pytest.mark.parametrize("at_once", [False, True])
def test_a_sum_whose_order_disturbs_a_rest_is_left_to_aten(device, at_once, monkeypatch):
    monkeypatch.setattr(GraphCompiler, "_races_at_once", lambda self: at_once)

    def imbalance(f, density):
        return (f.sum(-1) - density) * 0.3

    f = noise(300, 27, device=device)
    fused = autofuse(imbalance, candidates=["stencil"])
    assert not fused(f, f.sum(-1)).any()
    assert fused.report(wait=False).winner == "stencil"
    assert fused.report().winner == "stencil"
    assert not fused(f, f.sum(-1)).any()
    assert fused.report().aten_calls == ("aten.sum.dim_IntList",)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 5, 9, 19, 27])
def test_a_gpu_sums_components_in_eagers_order(count):
    f = noise(count, 40, 50, device="cuda", dtype=torch.float32)
    check(lambda f: f.sum(0) + f[0], f, ulps=0)


@pytest.mark.usefixtures("rigged")
@pytest.mark.parametrize(("ratio", "contracts"), [(0.92, False), (0.9, True)])
def test_a_contracted_build_must_be_a_tenth_faster(monkeypatch, one_schedule, ratio, contracts):
    def compiled(backend, *details, plainly=stencil.StencilBackend.compiled):
        ratios.append(ratio if backend.contracts else 0.5)
        return plainly(backend, *details)

    second, ratios = timing.Timing(1.0, 0.0), []
    monkeypatch.setattr(stencil.StencilBackend, "compiled", compiled)
    monkeypatch.setattr(
        timing, "time_pair", lambda *_, **__: timing.PairedTiming(second, second, ratios[-1], True)
    )
    fused = autofuse(lambda u, v: u * v + u, candidates=["stencil"])
    check_call(fused, noise(64), noise(64, seed=1), winner="stencil")
    assert ("= fused(" in fused.report().code) == contracts


#: Functions that jump, or give NaN, if their first argument moves from zero by a rounding error.
JUMPS = {
    "floor": lambda x, y: x.floor(),
    "ceil": lambda x, y: x.ceil(),
    "round": lambda x, y: (x + 0.5).round(),
    "trunc": lambda x, y: (x + 1).trunc(),
    "frac": lambda x, y: (x + 1).frac(),
    "floor_divide": lambda x, y: torch.floor_divide(x, y),
    "rounding_mode": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "remainder": lambda x, y: x % y,
    "fmod": lambda x, y: (x + y).fmod(y),
    "long": lambda x, y: (x + 1).long(),
    "eq": lambda x, y: x == 0,
    "ne": lambda x, y: x != 0,
    "lt": lambda x, y: x < 0,
    "le": lambda x, y: x <= 0,
    "gt": lambda x, y: x > 0,
    "ge": lambda x, y: x >= 0,
    "sign": lambda x, y: x.sign(),
    "sgn": lambda x, y: x.sgn(),
    "signbit": lambda x, y: x.signbit(),
    "copysign": lambda x, y: y.copysign(x),
    "heaviside": lambda x, y: x.heaviside(y),
    "atan2": lambda x, y: x.atan2(-y),
    "pow": lambda x, y: x**y,
    "fractional_power": lambda x, y: x**1.5,
    "sqrt": lambda x, y: x.sqrt(),
    "rsqrt": lambda x, y: x.rsqrt(),
    "log": lambda x, y: x.log(),
    "log2": lambda x, y: x.log2(),
    "log10": lambda x, y: x.log10(),
    "log1p": lambda x, y: (x - 1).log1p(),
    "acos": lambda x, y: (x + 1).acos(),
    "asin": lambda x, y: (x + 1).asin(),
    "acosh": lambda x, y: (x + 1).acosh(),
    "atanh": lambda x, y: (x + 1).atanh(),
}


def test_nothing_is_contracted_just_before_a_jump(device):
    """`a * b - c` is zero in eager. Contracted, it would be the product's rounding error."""

    def jumps(a, b, c, y):
        # Each has a row of its own, so that none is protected for another's sake.
        results = [jump(a[n] * b[n] - c[n], y) for n, jump in enumerate(JUMPS.values())]
        return *results, y * y + y

    a, b = 30 * noise(2, len(JUMPS), 64, device=device)
    built = check(jumps, a, b, a * b, torch.full_like(a[0], 1.5), contracts=True)
    assert all("= fused(" in details["code"] for details in built)


def test_equal_products_cancel_exactly_in_a_contracted_build(device):
    def differences(a, b):
        flux = a * b
        return flux[1:] - flux[:-1], a * 0.5 + b

    a = torch.full((100,), 0.7, device=device)
    built = check(differences, a, a * 0.3, ulps=0, contracts=True)
    assert all("= fused(" in details["code"] for details in built)


def test_nothing_to_contract_gives_no_second_build():
    assert not list(stencil.CONTRACTED.build(job_for(lambda u: u + u.roll(1), noise(64))))
    assert isinstance(next(stencil.CONTRACTED.build(job_for(weighted, noise(64)))), Artifact)


@pytest.mark.parametrize("count", [999, 1024])
@pytest.mark.parametrize("step", [1, 2])
def test_complex_products_and_quotients_overflow_where_eager_does(device, count, step):
    def products(z, c):
        results = z * z.roll(1), z * (2 + 3j), z * c, z / c, 1j * c * z, z * z.conj(), z / 1e-40
        return [torch.view_as_real(each).nan_to_num(1, 2, 3) * 1 for each in results]

    z = torch.complex(*noise(2, count, device=device, dtype=torch.float32))
    run, _ = first_build(products, z.repeat_interleave(step)[::step], z.real * 1)
    for scale in 1, 1e25, 2e38, 1e-42:
        arguments = (z * scale).repeat_interleave(step)[::step], z.real * scale
        pairs = zip(run(*arguments), products(*arguments), strict=True)
        same = [all(torch.equal(a == mark, b == mark) for mark in (1, 2, 3)) for a, b in pairs]
        assert same == [True] * 7, scale


def test_a_product_of_complex_fields_is_fused_where_eager_has_one_formula(device):
    z, w = torch.complex(*noise(2, 2, 32, 32, device=device))
    paired, *_ = check(lambda z, w: z * w + z, z.clone(), w.clone(), aten_calls=None, ulps=0)
    assert "aten.mul.Tensor" not in paired["aten_calls"]
