"""Checkpointing, and other hooks on saved tensors."""

import pytest
import torch
from gradients.shots import STEPS, gradients, laplacian, leaves, served_by, shot
from helpers import assert_same, field
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from autofuse import autofuse

sees_hooks = pytest.mark.torch_has("_C._autograd._top_saved_tensors_default_hooks")
both_forms = pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=sees_hooks)])


def react(u, c, dt=0.1):
    return u + dt * (c * c * laplacian(u)).tanh()


def accumulated(function, *inputs):
    """The reentrant form does not allow `autograd.grad`."""
    function(*inputs).sin().sum().backward()
    return [each.grad for each in inputs]


@both_forms
@pytest.mark.parametrize("function", [react, shot])
def test_a_checkpoint_round_a_decorated_function(fuse, device, function, reentrant):
    def run(inner):
        c, wavelet = leaves(device)
        inputs = (
            (c, wavelet) if function is shot else (c, field(6, 8, device=device).requires_grad_())
        )
        return accumulated(lambda *x: checkpoint(inner, *x, use_reentrant=reentrant), *inputs)

    assert_same(run(fused := fuse(function)), run(function), ulps=256)
    assert any("backward" in g._call for g in served_by(fused, "pure", function is shot).graphs)


@both_forms
@pytest.mark.parametrize("steps", [3, STEPS])
def test_a_checkpoint_inside_one(fuse, device, reentrant, steps):
    def run(c, wavelet):
        u = c * 1
        for n in range(steps):
            u = checkpoint(
                lambda u, dt: react(u, c, 0.1) + dt, u, wavelet[n], use_reentrant=reentrant
            )
        return u

    fused = fuse(run)
    assert_same(accumulated(fused, *leaves(device)), accumulated(run, *leaves(device)), ulps=1024)
    served_by(fused, "pure", is_loop=steps == STEPS and not reentrant)


@sees_hooks
def test_a_call_is_served_alike_when_it_comes_again(one_schedule):
    """Meanwhile its numbers have been seen to change, and its race has been run."""
    fused = autofuse(react, candidates=["stencil"])

    def run(function, c):
        u = c * 1
        for n in range(6):
            u = checkpoint(function, u, c, 0.1 + 0.01 * n, use_reentrant=False)
        fused.report()
        return u

    (c, _), large = leaves(), field(128, 128).requires_grad_()
    for each in c, large:
        assert_same(gradients(run, fused, each), gradients(run, react, each), ulps=256)
    served_by(fused, "stencil", is_loop=False)


@sees_hooks
@pytest.mark.parametrize("function", [react, shot])
def test_hooks_hold_all_that_is_kept_and_may_change_its_layout(stencil, device, function):
    packed = []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().t().contiguous().t()

    fused, (c, wavelet) = stencil(function), leaves(device)
    inputs = (c, wavelet) if function is shot else (c, field(6, 8, device=device).requires_grad_())
    expected = gradients(function, *inputs)
    for hooks in saved_tensors_hooks(pack, lambda x: x), save_on_cpu(device == "cuda"):
        with hooks:
            result = fused(*inputs)
        found = torch.autograd.grad(result.sin().sum(), inputs, retain_graph=True)
        assert_same([x.contiguous() for x in found], list(expected[1]), ulps=256)
    assert 0 < len(packed) < 30
    served_by(fused, "stencil", function is shot)


@sees_hooks
def test_an_error_in_a_hook_reaches_the_caller(fuse):
    def refuse(_):
        raise KeyError("no room")

    fused, (c, _) = fuse(react), leaves()
    with saved_tensors_hooks(refuse, refuse), pytest.raises(KeyError, match="no room"):
        fused(c, c * 2)
