"""Calls under `torch.vmap` and `torch.func`."""

import pytest
import torch
import torch.nn.functional as F
from gradients.shots import gradients, laplacian, leaves, served_by, shot
from helpers import assert_same, field

pytestmark = pytest.mark.torch_has("func", "_C._functorch.pop_dynamic_layer_stack")


def smooth(c, wavelet):
    u = F.pad(c.sin(), (1, 1, 1, 1))[1:-1, 2:] + wavelet[0] * laplacian(c) * c.detach()
    u[0] = u[1] * 2
    return u


def batched_shot(c, wavelet):
    """Eager cannot add a batch to a field that has none."""
    return shot(c + 0 * wavelet[0], wavelet)


def total(function):
    return lambda *inputs: function(*inputs).sin().sum()


def three(tensor):
    return torch.stack([tensor, tensor * 0.9, tensor.flip(0)], -1)


TRANSFORMS = {
    "vmap": lambda f, c, w: torch.vmap(f, (None, -1))(c, three(w)),
    "vmap of vmap": lambda f, c, w: torch.vmap(torch.vmap(f, (None, 1)), (2, None))(
        three(c), three(w)
    ),
    "autograd of vmap": lambda f, c, w: gradients(
        torch.vmap(f, (None, 1)), c.requires_grad_(), three(w)
    ),
    "grad": lambda f, c, w: torch.func.grad(total(f), (0, 1))(c, w),
    "vjp": lambda f, c, w: torch.func.vjp(total(f), c, w)[1](c[0, 0]),
    "jacrev": lambda f, c, w: torch.func.jacrev(lambda c: f(c, w)[-1, :3])(c),
    "vmap of grad": lambda f, c, w: torch.vmap(torch.func.grad(total(f)), (None, 1))(c, three(w)),
    "grad of grad": lambda f, c, w: torch.func.grad(total(torch.func.grad(total(f))))(c, w),
    "jvp of vjp": lambda f, c, w: torch.func.jvp(
        torch.func.vjp(total(f), c, w)[1], (c[0, 0],), (c[1, 1],)
    ),
}


def dense(result):
    return [each.detach().contiguous() for each in torch.utils._pytree.tree_flatten(result)[0]]


@pytest.mark.parametrize("function", [smooth, batched_shot])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_runs_fused(fuse, device, name, function):
    def run(inner):
        return dense(TRANSFORMS[name](inner, *(each.detach() for each in leaves(device, 24))))

    assert_same(run(fused := fuse(function)), run(function), ulps=4096)
    served_by(fused, "pure", function is batched_shot)


def test_a_batch_of_shots_needs_nothing_from_aten(stencil, device):
    def run(inner):
        return dense(TRANSFORMS["autograd of vmap"](inner, *(x.detach() for x in leaves(device))))

    assert_same(run(fused := stencil(batched_shot)), run(batched_shot), ulps=1024)
    graphs = served_by(fused, "stencil").graphs
    assert not any(graph.aten_calls for graph in graphs) and "float64[3, 6, 8]" in graphs[-1]._call


def test_a_result_that_is_the_same_for_all_samples_can_be_read(fuse):
    def scaled(u, c):
        return u * laplacian(c), laplacian(c).abs().max()

    def caller(u):
        result, size = fused(u, c)
        return result / size.item()

    fused, c, batch = fuse(scaled), field(6, 8), field(3, 6, 8, seed=1)
    assert_same(torch.vmap(caller)(batch), batch * laplacian(c) / scaled(c, c)[1].item())
    served_by(fused, "pure", is_loop=False)


def test_a_write_reaches_every_sample(fuse):
    def cool(u):
        u[1:-1] += 0.1 * laplacian(u)[1:-1]
        return u.sum()

    fused, ours, theirs = fuse(cool), field(3, 6, 8), field(3, 6, 8)
    assert_same((torch.vmap(fused)(ours), ours), (torch.vmap(cool)(theirs), theirs))
    served_by(fused, "pure", is_loop=False)


def test_random_numbers_and_forward_mode_are_left_to_eager(fuse):
    noisy, plain, c = (
        fuse(lambda u: laplacian(u) + torch.rand_like(u)),
        fuse(laplacian),
        field(6, 8),
    )
    samples = torch.vmap(noisy, randomness="different")(c.expand(2, 6, 8))
    assert not samples[0].equal(samples[1]) and "random" in noisy.report().reason
    assert_same(torch.func.jvp(plain, (c,), (c,)), (laplacian(c), laplacian(c)))
    assert "torch.func" in plain.report().reason
