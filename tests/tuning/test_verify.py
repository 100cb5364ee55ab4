import math
from functools import partial

import pytest
import torch
from helpers import check, field, trial

from autofuse import autofuse
from autofuse._backends.protocol import Job
from autofuse._capture.tracer import trace_graph
from autofuse._graph.analysis import checked_inputs
from autofuse._tuning import probes
from autofuse._tuning.validity import constrained_inputs
from autofuse._tuning.verify import Verifier, Wrong
from kernels.weno5 import make_inputs, weno5

pytestmark = pytest.mark.usefixtures("rigged")


def diffuse(u):
    return u + 0.1 * (u.roll(1, 0) - 2 * u + u.roll(-1, 0))


def verdict(candidate, function, *args, **options):
    fused = autofuse(function, candidates=[candidate], **options)
    fused(*args)
    result = trial(fused, candidate)
    assert fused.report().winner == (candidate if result.status == "ok" else "eager")
    return result


def deviation_of(candidate, function, *args):
    graph, inputs = trace_graph(function, *args)
    job = Job(graph, inputs, torch.device("cpu"))
    return Verifier(job, None).check(lambda *inputs: [candidate(*inputs)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zeros_do_not_pass_for_a_tiny_answer(device, dtype):
    u = field(6, 5, dtype=dtype, device=device)
    result = verdict("zeros", lambda u: 1e-11 * diffuse(u), u)
    assert (result.status, result.deviation) == ("wrong", 1.0)
    assert "the real inputs" in result.reason


def test_being_right_on_an_all_zero_start_is_not_enough(device):
    result = verdict("zeros", diffuse, torch.zeros(6, 5, device=device))
    assert result.status == "wrong" and "perturbed inputs" in result.reason


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.complex64])
def test_zero_starts_of_other_dtypes(dtype):
    assert verdict("zeros", lambda u: u.roll(1), torch.zeros(30, dtype=dtype)).status == "wrong"
    assert verdict("pure", lambda u: u.roll(1), torch.zeros(30, dtype=dtype)).status == "ok"


def test_each_output_is_judged_at_its_own_scale():
    result = verdict("second_output_zero", lambda u: (5 * u, 1e-20 * u), field(6, 5))
    assert result.status == "wrong" and "output 1" in result.reason


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        ("single_precision", "is off by"),
        ("drops_nan", "NaN or inf in other places"),
        ("drops_negative_zero", "zeros of the other sign"),
        ("transposes", "stride"),
        ("reuses_its_output", "shares memory"),
        ("scribbles", "eager leaves alone"),
    ],
)
def test_each_fault_is_caught(device, candidate, words):
    result = verdict(candidate, lambda u: u * u.roll(1, 0), field(6, 5, device=device))
    assert result.status == "wrong" and words in result.reason


def test_a_tolerance_replaces_the_rounding_level():
    u = field(6, 5)
    moving = verdict("single_precision", diffuse, u, tolerance=1e-6)
    assert moving.status == "wrong" and "at rest" in moving.reason and moving.seconds
    assert verdict("single_precision", diffuse, u).seconds is None
    loose = verdict("single_precision", lambda u: diffuse(u) + 1, u, tolerance=1e-6)
    assert loose.status == "ok" and 1e-9 < loose.deviation < 1e-7
    assert verdict("single_precision", diffuse, u, tolerance=1e-9).status == "wrong"
    assert verdict("drops_nan", diffuse, u, tolerance=0.5).status == "wrong"


def test_cancellation_widens_the_tolerance_by_what_it_costs_eager():
    def cancels(u):
        return (u + 1e6) - 1e6

    assert deviation_of(lambda u: (u + 2e6) - 2e6, cancels, field(50)) > 1e-12
    with pytest.raises(Wrong, match="is off by"):
        deviation_of(lambda u: u * (1 + 1e-7), cancels, field(50))


def test_noise_at_the_edge_of_a_domain_does_not_erase_the_tolerance():
    def cancels(u, offset=1e6):
        return (u + offset) - offset + 0 * (u / 2 - u * 0.5).sqrt().sum()

    assert deviation_of(lambda u: cancels(u, 2e6), cancels, field(50)) > 1e-12
    with pytest.raises(Wrong, match="is off by"):
        deviation_of(lambda u: cancels(u) * (1 + 1e-7), cancels, field(50))


def test_a_threshold_does_not_excuse_an_error():
    def gated(u):
        return torch.where(u / u == 1, u, 1e6 * u)

    with pytest.raises(Wrong, match="is off by"):
        deviation_of(lambda u: gated(u) * (1 + 1e-10), gated, field(50))


def test_a_flipped_integer_result_is_wrong():
    with pytest.raises(Wrong, match="other values"):
        deviation_of(lambda u: u >= 0, lambda u: u > 0, field(50))


def test_an_error_in_a_region_that_is_written():
    def boundary(u):
        u[0] = 1e-12 * u[1]

    graph, inputs = trace_graph(boundary, field(4, 5))
    verifier = Verifier(Job(graph, inputs, torch.device("cpu")), None)
    assert verifier.check(lambda u: boundary(u) or ()) == 0
    with pytest.raises(Wrong, match="the write to input 0"):
        verifier.check(lambda u: (u[0].mul_(0), ())[1])


def test_no_probe_has_an_index_out_of_bounds(device):
    def lookup(u, x, n):
        return u[(x * 40).long()], u.gather(0, (x * 4).long()), 7 // n

    x, n = torch.linspace(0, 0.09, 99, device=device), torch.ones(99, device=device).long()
    graph, inputs = trace_graph(lookup, field(4, device=device), x, n)
    for probe in probes.probes_for(graph)[1:]:
        varied = probes.probe_inputs(graph, inputs, probe)
        lookup(*(tensor.cpu() for tensor in varied))
        assert not torch.equal(varied[0], inputs[0])


def test_no_probe_has_a_pivot_out_of_bounds(device):
    factors, pivots = torch.linalg.lu_factor(field(20, 20, device=device))
    right = field(20, 3, device=device)
    graph, inputs = trace_graph(torch.linalg.lu_solve, factors, pivots, right)
    for probe in probes.probes_for(graph)[1:]:
        _, pivots, varied = probes.probe_inputs(graph, inputs, probe)
        assert 1 <= pivots.min() <= pivots.max() <= 20 and not torch.equal(varied, right)


def test_a_matrix_whose_pivots_the_graph_finds_is_varied():
    def upper(matrix):
        return torch.lu_unpack(*torch.linalg.lu_factor_ex(matrix)[:2])[2]

    with pytest.raises(Wrong, match="on perturbed inputs"):
        deviation_of(lambda matrix: upper(torch.eye(6)), upper, torch.eye(6))


def test_an_operator_that_raises_on_a_probe_fails_no_candidate():
    def spectrum(matrix, order):
        return torch.linalg.eigvalsh(matrix)[order]

    assert verdict("pure", spectrum, torch.eye(6), torch.arange(6)).status == "ok"


def test_a_field_that_also_gives_indices_is_varied(device):
    def advect(u):
        x = torch.arange(len(u), device=u.device) - 0.5 * u
        cell = x.floor().long()
        return torch.lerp(u[cell % len(u)], u[(cell + 1) % len(u)], x - cell)

    assert verdict("zeros", advect, torch.zeros(20, device=device)).status == "wrong"
    assert verdict("stencil", advect, torch.zeros(20, device=device)).status == "ok"


def test_branches_far_from_the_start_are_reached(device):
    def burn(t):
        return torch.where((t > 900) & (t < 3000), torch.exp(-8000 / t), 0.0)

    assert verdict("zeros", burn, torch.full((40,), 300.0, device=device)).status == "wrong"


def steepen(u, speed=lambda u: u):
    """Stable while the speed stays far below one."""
    for _ in range(8):
        u = u - 20 * speed(u) * (u.roll(-1) - u.roll(1)) + 0.3 * (u.roll(1) - 2 * u + u.roll(-1))
    return u


@pytest.mark.parametrize("size", [200, 5000])
def test_steps_that_blow_up_on_random_inputs_do_not_make_a_fuser_wrong(device, size):
    u = 1e-3 * torch.linspace(0, 2 * torch.pi, size, device=device).sin()
    check(autofuse(steepen, candidates=["stencil"]), u, winner="stencil")


def test_steps_that_blow_up_are_still_probed_with_both_signs():
    def calm_for_long(u, speed=lambda u: u):
        return steepen(steepen(u, speed), speed)

    with pytest.raises(Wrong, match="on random inputs, is off by"):
        deviation_of(lambda u: calm_for_long(u, abs), calm_for_long, torch.full((200,), 1e-3))


def signed(v, is_faulty):
    return (v.abs() if is_faulty else v).sin()


@pytest.mark.parametrize(
    "function",
    [
        lambda u, v, fault: 1e20 * v.flip(0).sqrt() * signed(v, fault),
        lambda u, v, fault: (1e20 * (v.abs() if fault else v)).sqrt() * 0 + u,
        lambda u, v, fault: (v.abs() if fault else v).sqrt().masked_fill(u > 0.9, 3e38) * 1,
        lambda u, v, fault: (300 * v.flip(0).sqrt() * signed(v, fault)).half(),
        lambda u, v, fault: torch.cat([steepen(u), signed(v, fault)]).clamp(-1, 1),
        lambda u, v, fault: torch.cat([steepen(u), v.sqrt() ** 2 if fault else v * 1]),
    ],
)
def test_only_elements_that_overflow_are_excused(function):
    inputs = torch.full((5000,), 1e-3), torch.ones(5000)
    with pytest.raises(Wrong, match="on random inputs"):
        deviation_of(partial(function, fault=True), lambda u, v: function(u, v, False), *inputs)


def test_an_overflow_in_one_result_excuses_no_other_and_no_stray_write():
    def step(u, v):
        return steepen(u), v.sqrt()

    def scribbles(u, v):
        results = step(u, v)
        u.masked_fill_(u < -0.5, 0)
        return results

    graph, inputs = trace_graph(step, torch.full((5000,), 1e-3), torch.ones(5000))
    verifier = Verifier(Job(graph, inputs, torch.device("cpu")), None)
    with pytest.raises(Wrong, match="output 1, on random inputs, has NaN"):
        verifier.check(lambda u, v: step(u, v.abs()))
    with pytest.raises(Wrong, match="eager leaves alone"):
        verifier.check(scribbles)


def test_a_candidate_may_overflow_just_before_eager_does():
    def grows(u):
        return (u * 80).exp()

    assert deviation_of(lambda u: grows(u) * 2**20 / 2**20, grows, torch.zeros(5000)) == 0


def test_a_candidate_that_always_needs_the_excuse_is_wrong():
    def explodes(u):
        return (1e30 * (1e30 * u)).exp()

    graph, inputs = trace_graph(explodes, torch.zeros(50))
    verifier = Verifier(Job(graph, inputs, torch.device("cpu")), None)
    with pytest.raises(Wrong, match="on random inputs, has NaN"):
        verifier.check(lambda u: [explodes(u).nan_to_num()], [probes.RANDOM])


def fades(u):
    return (u * 1e-4 * 1e-4).float()


@pytest.mark.half_on_cpu
def test_a_candidate_may_keep_digits_that_float16_loses_on_random_inputs():
    def layer(u, x):
        return fades(u) * x.softmax(1)

    inputs = torch.full((2500, 2), 3e4, dtype=torch.float16), torch.ones(2500, 2)
    assert 0 < deviation_of(lambda u, x: layer(u.float(), x), layer, *inputs) < 0.01


@pytest.mark.half_on_cpu
@pytest.mark.parametrize(
    ("dtype", "real", "error", "probe"),
    [
        (torch.float16, 1, 0, "the real"),
        (torch.float16, 3e4, 1e-3, "random"),  # a normal number
        (torch.float16, 3e4, 2e-5, "random"),  # a subnormal one, but 7% of the real result
        (torch.float32, 3e4, 1e-7, "random"),
    ],
)
def test_an_underflow_excuses_nothing_else(dtype, real, error, probe):
    u = torch.full((5000,), real, dtype=dtype)
    with pytest.raises(Wrong, match=f"on {probe} inputs, is off"):
        deviation_of(lambda u: fades(u.float()) + error * (u < 0), fades, u)


@pytest.mark.half_on_cpu
def test_an_underflow_does_not_widen_the_users_tolerance():
    graph, inputs = trace_graph(fades, torch.full((5000,), 3e4, dtype=torch.float16))
    verifier = Verifier(Job(graph, inputs, torch.device("cpu")), 0.01)
    with pytest.raises(Wrong, match="on random inputs, is off"):
        verifier.check(lambda u: [fades(u.float())], [probes.RANDOM])


def gas(state, direction=lambda speed: speed):
    density, momentum = state
    return direction(momentum / density) + density.sqrt().max()


def test_a_field_that_must_stay_positive_does_not_hide_the_other_fields_signs():
    at_rest = torch.stack([torch.ones(50), torch.zeros(50)])
    assert deviation_of(gas, gas, at_rest) == 0
    with pytest.raises(Wrong, match="on random inputs, is off by"):
        deviation_of(lambda state: gas(state, abs), gas, at_rest)


def test_nan_outside_a_domain_is_still_required():
    at_rest = torch.stack([torch.ones(50), torch.zeros(50)])
    with pytest.raises(Wrong, match="on random inputs, has NaN or inf in other places"):
        deviation_of(lambda state: gas(torch.stack([state[0].abs(), state[1]])), gas, at_rest)


def test_an_overflow_that_eager_recovers_from_is_still_probed():
    def switch(u):
        return 1 / (1 + (-200 * u).exp())

    with pytest.raises(Wrong, match="on random inputs, has NaN or inf in other places"):
        deviation_of(lambda u: (200 * u).exp() / (1 + (200 * u).exp()), switch, torch.zeros(50))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("function", [diffuse, lambda z: 2j - z, lambda z: -z])
def test_the_signs_of_complex_zeros_do_not_make_the_stencil_fuser_wrong(device, function, dtype):
    z = torch.complex(field(19, 21), field(19, 21, seed=1)).to(device, dtype)
    check(autofuse(function, candidates=["stencil"]), z, winner="stencil")


def test_a_padded_convolution_is_probed_with_nan_in_its_field_alone(device):
    def spread(u, weights):
        return u + 0.1 * torch.nn.functional.conv2d(u, weights, padding=1, groups=2)

    shapes = (2, 2, 30, 30), (2, 1, 3, 3)
    inputs = [field(*shape, dtype=torch.float32, device=device) for shape in shapes]
    assert verdict("stencil", spread, *inputs).status == "ok"
    assert verdict("drops_nan", spread, *inputs).status == "wrong"
    assert verdict("drops_nan", lambda u, w: spread(u, w * u.mean()), *inputs).status == "wrong"


def test_a_real_nan_is_no_obstacle():
    u = field(6, 5)
    u[2, 2], u[4, 0] = math.nan, math.inf
    check(autofuse(diffuse, candidates=["stencil"]), u, winner="stencil")


def test_onednn_in_float64_is_wrong_or_raises():
    result = verdict("onednn", weno5, *make_inputs(32, torch.float64))
    if torch.__version__.startswith("1."):
        assert result.status == "failed" and "Double" in result.reason
    else:
        assert result.status == "wrong" and 1e-10 < result.deviation < 1e-5


def test_a_fill_through_a_mask_needs_no_check_of_its_indices():
    """Checking ahead that a loop's indices stay valid takes dozens of eager steps."""

    def cleared(u, index):
        u[u < 0] = 0
        return u[index]

    graph, _ = trace_graph(cleared, torch.randn(9), torch.arange(3))
    assert checked_inputs(graph) == constrained_inputs(graph) == {1}


def test_a_number_that_is_zero_is_varied_without_making_a_phase_overflow():
    def turned(potential, real, imaginary):
        return torch.exp(potential * real) * torch.cos(potential * imaginary)

    graph, inputs = trace_graph(turned, 1e3 * field(5000), 0.0, 1e-3, runtime_floats=True)
    varied = [probes.probe_inputs(graph, inputs, p) for p in (probes.PERTURBED, probes.RANDOM)]
    assert all(turned(*each).isfinite().all() for each in varied)
    assert 0 < varied[0][1] < 0.01 and varied[1][1] > 0.5
