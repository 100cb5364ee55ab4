"""Gradients through fused forward and backward passes."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, field

from autofuse import autofuse
from autofuse._gradients import stages
from bench.measure import peak_bytes
from kernels import GALLERY


def leaves(count, device="cpu"):
    return [field(5, 6, seed=seed, device=device).requires_grad_() for seed in range(count)]


def diffuse(u, k):
    return u + k * k * torch.sin(u.roll(1, 0) - 2 * u + u.roll(-1, 1))


def compare(fused, scenario, winner="pure", count=2, device="cpu"):
    """A scenario takes a function and leaves, and returns what is to be compared."""
    expected = scenario(fused.__wrapped__, *leaves(count, device))
    for _ in range(2):
        assert_same(scenario(fused, *leaves(count, device)), expected, ulps=64)
        assert fused.report().winner == winner, fused.report()
        assert {graph.winner for graph in fused.report().graphs} <= {winner}


def backward(function, *inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    sum((r * r).sum() for r in results if r.requires_grad).backward()
    return (
        [r.requires_grad for r in results],
        [r.detach() for r in results],
        [x.grad for x in inputs],
    )


def ghosts(u, k):
    w = (u * k).clone()
    w[0], w[1:, 1:] = 0, w[1:, 1:] + u[1:, 1:] * k[:-1, 1:]
    return w


@pytest.mark.parametrize(
    "function",
    [
        diffuse,
        ghosts,
        lambda u, k: (u * k, u > 0, k.detach() * 2, u, (u * u)[1:].t()),
        lambda u, k: u * (u * k).detach(),
        lambda u, k: (u * u, k.argmax()),
        lambda u, k: (torch.fft.ifft(torch.fft.fft(u) * k).real * k,),
        lambda u, k: (u @ k.t()).tanh().sum(0),
    ],
)
def test_values_and_gradients(fuse, device, function):
    compare(fuse(function), backward, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["pure", "stencil"])
def test_complex_constants(rigged, device, name, dtype):
    def schroedinger(u, k):
        psi = torch.complex(u, k)
        psi = psi + 0.1j * (psi.roll(1, 0) - psi) / (1 - 2j) + 2j / (psi + 9) + 1j * u
        return torch.fft.ifft(1j * torch.fft.fft(psi)).real

    def in_own_precision(function, *inputs):
        return backward(function, *(x.detach().to(dtype).requires_grad_() for x in inputs))

    compare(autofuse(schroedinger, candidates=[name]), in_own_precision, name, device=device)


@pytest.mark.parametrize("name", ["pure", "stencil"])
def test_boundary_conditions_on_a_complex_field(rigged, device, name):
    def step(u, k):
        psi = torch.complex(u, k)
        new = psi * psi.roll(1, 0)
        new[0], new[:, -1] = 0, psi[:, 0].conj()
        new[1:3] += u[2:4]
        new.diagonal().mul_(2)
        return (new * new).imag

    def twice(function, u, k):
        (first,) = torch.autograd.grad(function(u, k).sum(), u, create_graph=True)
        return backward(function, u, k), torch.autograd.grad(first.square().sum(), (u, k))

    compare(autofuse(step, candidates=[name]), twice, name, device=device)


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_semi_lagrangian_advection(fuse, device, padding):
    """Eager's backward pass would crash on the probes that have NaN in the departure points."""

    def advect(u, k):
        departures = torch.stack([k, k.roll(1, 0)], -1)[None] / 4
        return F.grid_sample(u[None, None], departures, padding_mode=padding, align_corners=False)

    compare(fuse(advect), backward, device=device)


def test_no_kernel_is_given_a_zero_without_memory(fuse):
    fused = fuse(lambda u, k: u.sgn() * k)
    compare(fused, backward, "eager")
    assert "a zero without memory" in fused.report().reason
    compare(fuse(lambda u, k: u.sign() * k), backward)


def test_a_time_loop_with_a_changing_step(fuse, races, device):
    def loop(step, u, k):
        state = u
        for dt in (0.1, 0.2, 0.3, 0.4, 0.5):
            state = step(state, k, dt)
        state.sum().backward()
        return u.grad, k.grad

    compare(fuse(lambda u, k, dt: u + dt * diffuse(u, k)), loop, device=device)
    assert len(races) == 4


def test_an_input_may_change_before_the_backward_pass_where_eager_allows(fuse):
    def scenario(function, u, k):
        source = u * 1
        result = function(source, k)
        with torch.no_grad():
            source.zero_()
        result.sum().backward()
        return u.grad, k.grad

    compare(fuse(diffuse), scenario)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scenario(fuse(lambda u, k: u * u * k), *leaves(2))


def test_outputs_can_be_changed_in_place(fuse):
    def scenario(function, u, k):
        return backward(lambda u, k: function(u, k).mul_(3), u, k)

    compare(fuse(diffuse), scenario)


def test_one_backward_pass_for_each_independent_output(fuse):
    def scenario(function, u, k):
        for result in function(u.exp(), k.exp()):
            result.sum().backward()
        return u.grad, k.grad

    compare(
        fuse(lambda a, b: (a * a, a.sin(), b * b)),
        lambda f, u, k: scenario(lambda a, b: f(a, b)[1:], u, k),
    )
    compare(fuse(lambda a, b: (a * a, a.sin())), lambda f, u, k: scenario(lambda *_: f(u, k), u, k))


def test_the_gradient_of_one_output_by_another(fuse):
    def with_energy(u, k):
        state = diffuse(u, k)
        return state, (state * state * u).sum()

    def scenario(function, u, k):
        state, energy = function(u, k)
        return torch.autograd.grad(energy, [state, u, k])

    compare(fuse(with_energy), scenario)


def test_an_unused_output_adds_no_nan(fuse):
    def scenario(function, u, k):
        function(u, k)[0].sum().backward()
        return u.grad, k.grad

    compare(fuse(lambda u, k: (u * k, (u * k * 0).sqrt())), scenario)


def test_second_derivatives(fuse, device):
    def scenario(function, u, k):
        (slope,) = torch.autograd.grad(function(u, u * k).square().sum(), u, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [u, k])

    compare(fuse(diffuse), scenario, device=device)


def test_batched_gradients(fuse):
    def scenario(function, u, k):
        return torch.autograd.grad(function(u, k), u, field(3, 5, 6), is_grads_batched=True)

    compare(fuse(diffuse), scenario)


def test_autocast(fuse, device):
    def scenario(function, u, k):
        with torch.autocast(device, torch.bfloat16):
            result = function(u.float(), k.float())
        result.float().sum().backward()
        return result.detach(), u.grad.bfloat16()

    compare(fuse(lambda u, k: (u * u) @ (k * k).t()), scenario, device=device)


def test_a_custom_function_keeps_its_own_backward(fuse):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, u: u.clone())
        backward = staticmethod(lambda context, gradient: -gradient)

    compare(fuse(lambda u, k: diffuse(Reverse.apply(u), k)), backward)


@pytest.mark.parametrize(
    ("function", "because"),
    [
        (lambda u, k: torch.where(u > k, u, k), "more memory"),
        (lambda u, k: u * k.detach().add_(1), "detach"),
    ],
)
def test_what_is_left_to_eager(fuse, function, because):
    fused = fuse(function)
    compare(fused, backward, winner="eager")
    assert because in fused.report().reason


def test_a_linear_stencil_saves_nothing(fuse):
    fused = fuse(lambda u: u + 0.1 * u.roll(1, 0))
    assert fused(*leaves(1)).grad_fn.saved_tensors == () and fused.report().winner == "pure"


@pytest.mark.parametrize("name", ["wave", "shallow_water", "gray_scott"])
def test_generated_backward_kernels(rigged, races, device, name):
    case = GALLERY[name]

    def gradients(function):
        arguments = case.make_inputs(12, torch.float64, device)
        tensors = [x.clone().requires_grad_() for x in arguments if isinstance(x, torch.Tensor)]
        return backward(lambda *xs: function(*xs, *arguments[len(xs) :]), *tensors)

    for source in ("tuned", "cache"):
        fused = autofuse(case.function, candidates=["stencil"], budget=600)
        assert_same(gradients(fused), gradients(case.function), ulps=256)
        graphs = fused.report().graphs
        assert len(graphs) >= 2
        assert {(g.winner, g.source, g.aten_calls) for g in graphs} == {("stencil", source, ())}


def test_a_partial_backward_pass_needs_no_entry_when_entries_are_required(fuse, monkeypatch):
    def pair(u, k):
        return u * k, (u * k).sin()

    def first_only(function, u, k):
        return torch.autograd.grad(function(u, k)[0].sum(), [u, k])

    compare(fuse(pair), backward)
    monkeypatch.setenv("AUTOFUSE_MODE", "require")
    compare(fuse(pair), first_only)


def wave(u, k):
    return u + (k * 0.5) ** 2 * (u.roll(1, 0) + u.roll(-1, 1) - 2 * u)


def layered(u, k):
    return F.dropout(F.layer_norm((u * 2) @ (k + 1).t(), [5]).exp(), 0.3).t().tanh() * 2


@pytest.mark.parametrize("function", [wave, layered])
def test_second_derivatives_after_the_inputs_have_changed(fuse, device, function):
    def scenario(function, u, k):
        torch.manual_seed(0)
        sources = u * 1, k * 1
        result = function(*sources)
        for source in sources:
            source.detach().zero_()
        slopes = torch.autograd.grad(result.square().sum(), [u, k], create_graph=True)
        bends = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), [u, k])
        return bends, torch.rand(3, device=device)

    compare(fuse(function), scenario, device=device)


def test_second_derivatives_by_an_output_that_another_reads(fuse):
    def pair(u, k):
        state = wave(u, k)
        return state, (state + 1).sin() * (k + 1)

    def scenario(function, u, k):
        state, other = function(u, k)
        (slope,) = torch.autograd.grad(other.sum(), k, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [state, u, k])

    compare(fuse(pair), scenario)


def test_a_backward_pass_repeats_no_library_call(fuse, races):
    compare(fuse(layered), lambda *call: (torch.manual_seed(0), backward(*call))[1])
    repeated = {"aten.native_layer_norm.default", "aten.bernoulli.p"}
    assert [len(repeated & {node.op for node in graph.nodes}) for graph in races] == [2, 0]


def test_an_output_that_eager_saves_is_not_copied(fuse):
    fused = fuse(lambda u, k: (u + k).exp())
    compare(fused, backward)
    result = fused(*leaves(2))
    assert result.grad_fn.saved_tensors[0].data_ptr() == result.data_ptr()


@pytest.mark.torch_has("_C._autograd._get_current_graph_task_keep_graph")
def test_gradients_take_the_memory_of_the_saved_values(rigged, monkeypatch, device):
    monkeypatch.setattr(stages, "FEWEST_BYTES", 0)
    *inputs, dt, dx = GALLERY["wave"].make_inputs(12, torch.float64, device)
    inputs, tangent = [x.requires_grad_() for x in inputs], field(12, 12, 12, device=device)
    fused = autofuse(GALLERY["wave"].function, candidates=["stencil"], budget=600)

    def gradients(function, repeats):
        result = function(*inputs, dt, dx)
        kept = [torch.autograd.grad(result, inputs, tangent, True) for _ in range(repeats)]
        return kept, torch.autograd.grad(result, inputs, tangent)

    assert_same(gradients(fused, 2), gradients(fused.__wrapped__, 2), ulps=256)
    assert [graph.winner for graph in fused.report().graphs] == ["stencil"] * 4
    gradients(fused, 0)  # which loads the winners
    # The result and the three gradients.
    assert peak_bytes(lambda: gradients(fused, 0), device) == 4 * 8 * 12**3


def normalised(u, k, mean, variance):
    return F.batch_norm(u * k, mean, variance, training=True).sin()


@pytest.mark.torch_has("ops.aten._native_batch_norm_legit_functional")
@pytest.mark.parametrize("with_gradients", [False, True])
def test_new_running_statistics_do_not_spoil_an_earlier_eager_call(fuse, with_gradients):
    def scenario(function, u, k):
        statistics = field(6), field(6).abs()
        earlier = normalised(u, k, *statistics)
        with torch.set_grad_enabled(with_gradients):
            later = function(k, u + 1, *statistics)
        return torch.autograd.grad((earlier * later).sum(), [u, k]), statistics

    compare(fuse(normalised), scenario)


def test_a_write_beside_gradients(fuse):
    def counted(u, k, count):
        scaled = u * (count + 1)
        count[1:, ::2] += 1
        return scaled * k

    def scenario(function, u, k):
        count = field(5, 6)
        return backward(lambda u, k: function(function(u, k, count), k, count), u, k), count

    compare(fuse(counted), scenario)
