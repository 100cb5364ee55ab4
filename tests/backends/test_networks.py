"""Neural networks: batch normalisation, dropout and attention, in inference and in training."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, field

from autofuse import autofuse
from autofuse._stencil import cxx
from autofuse._threads import is_only_thread
from autofuse._tuning import timing
from bench.networks import PatchTransformer, convolutional

NETWORKS = {
    "conv2d": (lambda: convolutional(2, (4, 8)), (4, 3, 8, 8)),
    "channels-last": (
        lambda: convolutional(2, (4,)).to(memory_format=torch.channels_last),
        (2, 3, 4, 4),
    ),
    "conv3d": (lambda: convolutional(3, (4,)), (2, 3, 4, 4, 4)),
    "transformer": (lambda: PatchTransformer(8, 16, 2, 1), (3, 3, 8, 8)),
}


def generator_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def steps(network, shape, device, training, autocast):
    """All that a few calls show: results, gradients, running statistics and the generator."""
    torch.manual_seed(1)
    network.train(training)
    seen = []
    for seed in range(2 if device == "cpu" else 12):  # by when CUDA graphs have been recorded again
        batch = field(*shape, dtype=torch.float32, device=device, seed=seed)
        with torch.set_grad_enabled(training), torch.autocast(device, torch.bfloat16, autocast):
            result = network(batch)
        seen.append(result.detach())
        if training:
            gradients = torch.autograd.grad(result.square().sum(), list(network.parameters()))
            seen.append(torch.cat([each.flatten() for each in gradients]).to(result.dtype))
    return seen, list(network.buffers()), generator_state(device)


def compare(name, winner, device, training, autocast=False):
    torch.manual_seed(0)
    build, shape = NETWORKS[name]
    network = build().to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = steps(copy.deepcopy(network), shape, device, training, autocast)
        fused = autofuse(network, candidates=[winner], budget=600)
        actual = steps(fused, shape, device, training, autocast)
    report = fused.report()
    assert [graph.winner for graph in report.graphs] == [winner] * (1 + training), str(report)
    fused_count, captured = (int(word) for word in report.notes[0].split() if word.isdigit())
    assert fused_count == captured and len(report.notes) == 1, report
    assert_same(actual, expected, ulps=4 if autocast else 64)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    ("name", "autocast"), [*((name, False) for name in NETWORKS), ("transformer", True)]
)
@pytest.mark.torch_has("backends.mha")
def test_a_network_is_one_graph_and_matches_eager(
    rigged, monkeypatch, device, name, autocast, training
):
    if autocast:  # as torch itself does for a GPU's autocast
        monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    compare(name, "pure", device, training, autocast)


@pytest.mark.parametrize(("name", "training"), [("conv2d", True), ("transformer", False)])
@pytest.mark.torch_has("backends.mha")
def test_a_network_under_the_stencil_fuser(rigged, one_schedule, monkeypatch, name, training):
    monkeypatch.setattr(timing.Stopwatch, "batch", lambda self: 1e-6)  # the first kernel serves
    compare(name, "stencil", "cpu", training)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "winner", "autocast"),
    [
        ("conv2d", "eager+cudagraph", False),
        ("conv2d", "inductor+cudnn-benchmark+cudagraph", False),
        ("transformer", "eager+cudagraph", True),
        ("transformer", "inductor", False),
    ],
)
def test_training_under_other_candidates(rigged, quick_inductor, name, winner, autocast):
    compare(name, winner, "cuda", training=True, autocast=autocast)


@pytest.mark.parametrize("name", ["pure", "stencil"])
def test_dropout_draws_eagers_numbers_and_tuning_draws_none(rigged, device, name):
    def dropped(u):
        F.dropout(u, 0.2)  # nothing reads it, but it moves the generator on
        return F.dropout((u * 2).t()) + F.dropout(u + 1, 0.7).t()

    def history(function):
        torch.manual_seed(0)
        results = [function(field(6, 7, device=device, seed=seed)) for seed in range(3)]
        return results, generator_state(device)

    for source in ("tuned", "cache"):
        fused = autofuse(dropped, candidates=[name])
        assert_same(history(fused), history(dropped))
        assert (fused.report().winner, fused.report().source) == (name, source), fused.report()


def test_the_threads_that_build_a_kernel_do_not_count_as_the_users(monkeypatch):
    alone, run = [], cxx._run
    monkeypatch.setattr(cxx, "_run", lambda *a, **k: alone.append(is_only_thread()) or run(*a, **k))
    autofuse(lambda u: u * u.roll(1) + 1)(field(5))
    assert alone and all(alone)


def test_a_draw_after_dropout_splits_the_call(fuse):
    fused = fuse(lambda u: F.dropout(u) + torch.rand_like(u))
    results = [(torch.manual_seed(0), each(field(5)))[1] for each in (fused, fused.__wrapped__)]
    assert_same(*results)
    assert "after dropout" in fused.report().details()


@pytest.mark.torch_has("backends.mha")
def test_another_attention_kernel_is_another_graph(fuse, races):
    fused = fuse(lambda u: F.scaled_dot_product_attention(u, u * 2, u + 1))
    check(fused, field(1, 2, 4, 8), winner="pure")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        check(fused, field(1, 2, 4, 8), winner="pure")
    assert [any("attention" in node.op for node in graph.nodes) for graph in races] == [True, False]
