import math

import pytest
import torch
import torch.nn.functional as F
from stencil.harness import check, check_job, first_build, job_for, noise, whole_numbers

from autofuse._backends.protocol import Job
from autofuse._backends.stencil import CONTRACTED
from autofuse._graph.graph import Graph, Node, Ref, Tape, TensorSpec, map_refs

HALF = pytest.param(torch.float16, marks=pytest.mark.half_on_cpu)
FLOATS = [torch.float32, torch.float64, HALF, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 0.1, -2.5, 3.0, 1.5, math.inf, -math.inf, math.nan]


def every_pair(device, dtype):
    """Each special value against each other, and then ordinary ones."""
    special = torch.tensor(SPECIAL, dtype=dtype, device=device)
    pairs = torch.cartesian_prod(special, special)
    return torch.cat([pairs, noise(157, 2, device=device, dtype=dtype)]).T.contiguous().unbind()


def single_operations(x, y):
    return (
        *(x + y, x - y, x * y, x / y, 2 - x, -x, x.abs(), x.sign(), x.reciprocal(), 0 * x, x + 0),
        *(x**2, x**1, x**0, x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x / 4, x / 0),
        *(
            torch.copysign(x, y),
            torch.where(x > y, x, 0.5),
            x.masked_fill(y < 0, 2),
            x.nan_to_num(),
        ),
        *(x == y, x != y, x < y, x <= 0.1, x >= y, x.isnan(), x.isinf(), x.isfinite(), x.signbit()),
        *(x.isposinf(), x.isneginf(), torch.heaviside(x, y), torch.logical_xor(x, y)),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_single_operations_are_exact_down_to_the_sign_of_zero(device, dtype):
    x, y = every_pair(device, dtype)
    run, details = first_build(single_operations, x, y)
    assert details["aten_calls"] == [] and details["kernels"] == 1
    for number, (ours, eager) in enumerate(zip(run(x, y), single_operations(x, y), strict=True)):
        torch.testing.assert_close(ours, eager, rtol=0, atol=0, equal_nan=True, msg=str(number))
        assert torch.equal(ours.signbit()[eager == 0], eager.signbit()[eager == 0]), number


@pytest.mark.parametrize("dtype", FLOATS)
def test_limiters_propagate_nan_as_eager_does(device, dtype):
    def limiters(x, y):
        return (
            *(torch.maximum(x, y), torch.minimum(x, y), torch.fmax(x, y), torch.fmin(x, y)),
            *(x.clamp(-1, 0.5), x.clamp(min=y), x.clamp(y, -y), x.clamp_max(0), x.clamp(2, 1)),
            *(x.relu(), F.hardtanh(x), F.hardtanh(x, -0.1, 0.1)),
        )

    check(limiters, *every_pair(device, dtype), ulps=0)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_transcendentals(device, dtype):
    def functions(x, y):
        return (
            *(x.sqrt(), x.rsqrt(), x.exp(), x.exp2(), x.expm1(), x.erf(), x.erfc(), x.sigmoid()),
            *(x.log(), x.log2(), x.log10(), x.log1p(), x.sin(), x.cos(), x.tan(), F.silu(x)),
            *(x.asin(), x.acos(), x.atan(), x.sinh(), x.cosh(), x.tanh(), x.deg2rad()),
            *(x.asinh(), x.acosh(), x.atanh(), torch.atan2(x, y), torch.hypot(x, y), x.rad2deg()),
            *(x**3, x**7, x**-1, x**-2, x.abs() ** 0.5, x.abs() ** -0.5, x**1.4, x**y, 2**x),
            *(x.addcmul(x, y, value=2), x.addcdiv(x, y), x.add(y, alpha=3), x / 3, x / y[7]),
            *(torch.lerp(x, y, 0.25), torch.lerp(x, y, x)),
        )

    check(functions, *every_pair(device, dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_floored_division_follows_eager(device, dtype):
    def divisions(x, y):
        truncated = torch.div(x, y, rounding_mode="trunc")
        return x // y, x % y, x % 0.1, x // 0.1, torch.fmod(x, y), truncated, (x / 0.1).floor()

    x, y = every_pair(device, dtype)
    check(divisions, x, y, ulps=0)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_around(device, dtype):
    def integers(x, y):
        return (
            *(x + y, x - y, x * y, -x, x.abs(), x.sign(), x**3, x // 7, x % 7, x.fmod(7), x / y),
            *(
                x & y,
                x | 5,
                x ^ y,
                ~x,
                x > y,
                x < 2.5,
                x.clamp(3, 90),
                x * 0.5,
                x.floor(),
                x.bool(),
            ),
            torch.div(x, 3, rounding_mode="trunc"),
        )

    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, limits.max, limits.max - 1, 0, 1, 7, 100], dtype=dtype)
    values = torch.cat([values, whole_numbers(20, dtype=torch.int64).to(dtype)]).to(device)
    check(integers, values[:, None], values[None, :], ulps=1)


def test_booleans(device):
    def logic(a, b):
        return a & b, a | b, a ^ b, ~a, a + b, a * b, a == b, a.float(), a * 2, torch.maximum(a, b)

    check(logic, noise(99, device=device) > 0, noise(99, device=device, seed=1) > 0, ulps=0)


def test_type_promotion(device):
    def mixed(single, double, integer, half, lone):
        return (
            *(single + double, single * integer, integer / 2, half + single, half * integer),
            *(single * lone, integer * lone, single > double, single == lone, integer > single),
            *(torch.where(single > 0, integer, half), torch.cat([single, double]), integer.sqrt()),
            *(double.float(), double.half(), single.bfloat16(), (5 * double).int(), half.long()),
        )

    single, double = noise(50, device=device).float(), noise(50, device=device)
    integer = whole_numbers(50, device=device, dtype=torch.int32)
    check(mixed, single, double, integer, single.half(), double[3].clone(), ulps=1)


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_every_half_precision_value_converts_both_ways(device, dtype):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    ties = (every.float()[1:] + every.float()[:-1]) / 2
    check(lambda x, y: (x.float(), y.to(x.dtype), (y * 1.001).to(x.dtype)), every, ties, ulps=0)


def test_a_run_time_scalar_is_passed_on_every_call(device):
    def step(u, dt):
        return (u * dt).clamp(max=dt) + u / dt

    u = noise(40, device=device) * 1e-300
    run, details = first_build(step, u, 0.1, runtime_floats=True)
    assert details["aten_calls"] == [] and details["kernels"] == 1
    for dt in (0.2, -3.0, 0.0, math.inf, 1e-310):
        torch.testing.assert_close(run(u, dt)[0], step(u, dt), rtol=1e-15, atol=0, equal_nan=True)


def test_lossy_admits_fusion_before_a_comparison(device):
    def upwind(u, v):
        return torch.where(u * v + 1 > 0, u / v, v.abs().sqrt())

    u, v = noise(2, 100, device=device, dtype=torch.float32)
    assert not list(CONTRACTED.build(job_for(upwind, u, v)))
    assert "= fused(" in check_job(job_for(upwind, u, v, lossy=True))[0]["code"]


def test_integer_division_by_a_tensor_is_left_to_raise():
    x = torch.arange(5)
    run, details = first_build(lambda a, b: (a + 1) // b, x, x + 1)
    assert details["aten_calls"] == ["aten.floor_divide.default"]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(x, x)


def test_gradient_operators(device):
    g, y = noise(4, 9, device=device), noise(4, 9, device=device, seed=1)
    calls = [
        ("threshold_backward", (Ref(0), Ref(1), 0)),
        ("tanh_backward", (Ref(0), Ref(1))),
        ("sigmoid_backward", (Ref(0), Ref(1))),
        ("slice_backward", (Ref(0), (4, 20), 1, 1, 19, 2)),
        ("select_backward", (Ref(0), (4, 3, 9), 1, -1)),
    ]
    nodes = []
    for name, args in calls:
        result = getattr(torch.ops.aten, name)(*map_refs(args, lambda ref: (g, y)[ref.index]))
        nodes.append(Node(f"aten.{name}.default", args, {}, TensorSpec.of(result)))
    nodes, outputs = tuple(nodes), tuple(Ref(2 + number) for number in range(len(nodes)))
    graph = Graph((TensorSpec.of(g), TensorSpec.of(y)), nodes, outputs, (), Tape(nodes, outputs))
    check_job(Job(graph, (g, y), g.device))
