"""Library flags and CUDA graphs as variants of other candidates."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, field, trial

from autofuse import _driver, autofuse
from autofuse._backends import REGISTRY, Candidate, cudagraph, cudagraph_replay, cudnn
from autofuse._graph import settings
from autofuse._tuning import timing

pytestmark = pytest.mark.usefixtures("rigged")
CUDNN = ["eager+cudnn-benchmark", "eager+cudnn-heuristic", "eager+no-cudnn"]


def single(*shape, seed=0):
    return field(*shape, dtype=torch.float32, device="cuda", seed=seed)


def convolved(images, weights):
    return F.conv2d(images, weights, padding=1).tanh()


def chain(u, k):
    return ((u @ k).tanh() @ k).sin() * u


def test_a_lossy_candidate_serves_only_when_allowed_and_is_otherwise_reported():
    name = "single_precision"
    REGISTRY[name] = Candidate(f"fakes:{name}", lossy=True)
    for source in ("tuned", "cache"):
        # A tolerance alone does not admit it.
        fused = autofuse(lambda u: u * 1.1, candidates=[name], tolerance=1e-3)
        check(fused, field(50), winner="eager", ulps=0)
        barred = trial(fused, name)
        assert (barred.status, barred.seconds, fused.report().source) == ("skipped", None, source)
        assert 1e-9 < barred.deviation < 1e-7
        assert "lossy=True it would be 4.0x as fast as eager" in barred.reason
    fused = autofuse(lambda u: u * 1.1, candidates=[name], tolerance=1e-3, lossy=True)
    check(fused, field(50), winner=name, ulps=2**29)


def test_a_variant_takes_the_build_of_its_candidate():
    REGISTRY["variant"] = Candidate("fakes:build_raises", variant_of="pure")
    check(autofuse(lambda u: u * 2, candidates=["pure", "variant"]), field(5), winner="variant")
    alone = autofuse(lambda u: u * 2, candidates=["variant"])
    check(alone, field(5), winner="eager")
    assert trial(alone, "variant").status == "failed"


@pytest.mark.parametrize(("frees_host", "winner"), [(True, "variant"), (False, "pure")])
def test_a_tie_goes_to_a_variant_that_frees_the_host(monkeypatch, frees_host, winner):
    second, ratios = timing.Timing(1.0, 0.0), iter([0.25, 1.01, 0.25])
    monkeypatch.setattr(
        timing,
        "time_pair",
        lambda *_, **__: timing.PairedTiming(second, second, ratio := next(ratios), ratio < 1),
    )
    REGISTRY["variant"] = Candidate("fakes:pure", variant_of="pure", frees_host=frees_host)
    check(autofuse(lambda u: u * 2, candidates=["pure", "variant"]), field(5), winner=winner)


def test_flags_enter_only_races_that_they_affect(device):
    for name in [
        name for name, each in REGISTRY.items() if name != "eager" and not each.variant_of
    ]:
        del REGISTRY[name]

    def entered(function, *args):
        fused = autofuse(function)
        fused(*args)
        return {each.name for each in fused.report().trials if each.name.startswith("eager+")}

    u, on_gpu = field(2, 2, 3, 3, device=device), device == "cuda"
    for name in [name for name in REGISTRY if name.startswith("inductor")]:
        del REGISTRY[name]
    assert entered(lambda u: u * 2, u) == ({"eager+cudagraph"} if on_gpu else set())
    assert entered(lambda u: u @ u, u) == ({"eager+cudagraph", "eager+tf32"} if on_gpu else set())
    assert (set(CUDNN) <= entered(convolved, u, u + 1)) is on_gpu


def test_an_overridden_flag_is_restored():
    users = settings.current()
    with pytest.raises(KeyError), settings.overridden("cudnn", False):
        assert not torch.backends.cudnn.enabled
        raise KeyError
    assert settings.current() == users


def test_a_convolution_takes_the_users_other_flags_as_arguments(monkeypatch):
    monkeypatch.setattr(torch, "_convolution", lambda *args: args)
    with torch.backends.cudnn.flags(True, benchmark=False, deterministic=True, allow_tf32=False):
        assert cudnn.convolution_with(cudnn_tf32=True)("u") == ("u", False, True, True, True)


@pytest.mark.torch_has("_C._storage_Use_Count")
def test_shared_outputs_are_in_use_while_anything_holds_their_memory():
    shared = cudagraph_replay.SharedOutputs([torch.ones(4), torch.ones(3)])
    view = shared.aliases()[1][1:]
    assert shared.are_in_use()
    del view
    assert not shared.are_in_use()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CUDNN)
def test_cudnn_variants_match_eager_and_leave_the_flags_alone(name):
    def gradients(function):
        inputs = [single(4, 3, 9, 9).requires_grad_(), (single(5, 3, 3, 3) / 5).requires_grad_()]
        result = function(*inputs)
        return result.detach(), torch.autograd.grad(result.square().sum(), inputs)

    with torch.backends.cudnn.flags(True, benchmark="heuristic" in name, allow_tf32=False):
        users, expected = settings.current(), gradients(convolved)
        for source in ("tuned", "cache"):
            fused = autofuse(convolved, candidates=[name])
            assert_same(gradients(fused), expected, ulps=64)
            served = [(graph.winner, graph.source) for graph in fused.report().graphs]
            backward = "eager" if name == "eager+no-cudnn" else name
            assert served == [(name, source), (backward, source)], str(fused.report())
            assert settings.current() == users


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["eager+cudnn-benchmark", "eager+no-cudnn"])
def test_asking_for_determinism_after_a_race_retires_its_winner(name):
    fused, inputs = autofuse(convolved, candidates=[name]), (single(4, 3, 9, 9), single(5, 3, 3, 3))
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        check(fused, *inputs, winner=name, ulps=64)
    with torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
        check(fused, *inputs, winner="eager", ulps=0)
    assert "determinism" in trial(fused, name).reason


@pytest.mark.gpu
def test_an_exact_convolution_passes_where_eager_rounds_to_tf32():
    fused = autofuse(lambda u, w: F.conv2d(u, w), candidates=["eager+no-cudnn"])
    check(fused, single(8, 64, 32, 32), single(64, 64, 3, 3), winner="eager+no-cudnn", ulps=2**13)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a @ b[:, :96],
        lambda a, b: a.t() @ b[::2, ::2].repeat(2, 1),
        lambda a, b: F.linear(a, b[:64], b[0, :64]),
        lambda a, b: torch.addmm(a, a, b, beta=0.5, alpha=-2),
        lambda a, b: a.view(2, 64, 128) @ b.view(2, 64, 128).transpose(1, 2),
        lambda a, b: torch.baddbmm(b[:64], a.view(2, 64, 128), b.expand(2, 128, 128)),
    ],
)
def test_tf32_products(function):
    inputs, users = (single(128, 128), single(128, 128, seed=1)), settings.current()
    fused = autofuse(function, candidates=["eager+tf32"], lossy=True, tolerance=2e-3)
    check(fused, *inputs, winner="eager+tf32", ulps=2**14)
    assert trial(fused, "eager+tf32").deviation > 1e-5 and settings.current() == users
    exact = autofuse(function, candidates=["eager+tf32"])
    check(exact, *inputs, winner="eager", ulps=0)
    assert "lossy=True" in trial(exact, "eager+tf32").reason


@pytest.mark.gpu
def test_a_small_tf32_product_is_replayed_and_follows_its_operands(monkeypatch):
    recordings, record = [], _driver.captured
    monkeypatch.setattr(
        _driver, "captured", lambda launch: recordings.append(record(launch)) or recordings[-1]
    )
    options = {"candidates": ["eager+tf32"], "lossy": True, "tolerance": 2e-3}
    fused, store = autofuse(lambda a, b: a @ b, **options), single(96 * 96 + 1)
    b, kept = single(96, 80, seed=1), []
    for start in [0] * 40 + [1] * 20:
        a = store.mul_(-1.01)[start : start + 96 * 96].view(96, 96)
        kept.append((fused(a, b).clone(), a @ b))
    assert fused.report().winner == "eager+tf32" and recordings and all(recordings)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fused(a, b)
    a.mul_(2)
    graph.replay()
    for ours, eager in [*kept, (captured, a @ b)]:
        assert_same(ours, eager, ulps=2**14)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["eager+cudagraph", "inductor+cudagraph"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_float32_attention_is_replayed_with_the_same_draws(name, dropout):
    def attended(u):
        for _ in range(2):
            u = F.scaled_dot_product_attention(u.sin(), u.cos(), u * 2, dropout_p=dropout)
        return u.tanh()

    def history(function):
        torch.manual_seed(2**63 + 5)
        u, seen = single(2, 2, 16, 16).requires_grad_(), []
        for _ in range(6):
            first, second = function(u), function(u * 2)
            seen += [first.detach(), *torch.autograd.grad((first * second).sum(), u)]
        return seen, torch.cuda.get_rng_state()

    fused = autofuse(attended, candidates=[name], budget=600)
    assert_same(history(fused), history(attended), ulps=256)
    assert [graph.winner for graph in fused.report().graphs] == [name] * 2, str(fused.report())


@pytest.mark.gpu
@pytest.mark.parametrize("most_bytes", [1 << 20, 5000], ids=["copied", "shared"])
def test_a_cuda_graph_overwrites_neither_results_nor_saved_values(monkeypatch, most_bytes):
    monkeypatch.setattr(cudagraph, "MOST_BYTES", most_bytes)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    u, k = (field(16, 16, device="cuda", seed=seed).requires_grad_() for seed in range(2))

    def scenario(function):
        first, second = function(u, k), function(u * 2, k)
        both = torch.autograd.grad((first * second).sum(), [u, k])
        alone = [torch.autograd.grad(function(u * n, k).sum(), k) for n in range(4)]
        return first.detach(), second.detach(), both, alone

    fused = autofuse(chain, candidates=["eager+cudagraph"])
    for _ in range(2):
        replays.clear()
        assert_same(scenario(fused), scenario(chain), ulps=256)
    assert [graph.winner for graph in fused.report().graphs] == ["eager+cudagraph"] * 2
    assert len(replays) >= 5


@pytest.mark.gpu
def test_a_cuda_graph_follows_large_inputs_that_change_or_move(monkeypatch):
    monkeypatch.setattr(cudagraph, "MOST_BYTES", 1000)
    fused = autofuse(lambda u: (u.sin() * u + 1).sum(0), candidates=["eager+cudagraph"])
    fields = [field(64, 16, device="cuda", seed=seed) for seed in range(2)]
    for which in [0] * 8 + [1, 0] + [1] * 8:
        check(fused, fields[which].mul_(1.1), winner="eager+cudagraph")


def test_a_cuda_graph_pins_the_inputs_that_stay_put(monkeypatch):
    monkeypatch.setattr(cudagraph_replay, "FEW_INPUTS", 1)
    policy = cudagraph_replay.CapturePolicy(range(3), copyable=[0, 1])
    asked = [policy.inputs_to_pin([call, 50, 60]) for call in range(6)]
    assert asked == [[2], None, None, [1, 2], None, None]
    assert policy.fits([9, 50, 60]) and not policy.fits([9, 51, 60])
    assert [policy.inputs_to_pin([0, 50 + call % 2, 61]) for call in range(4)][-1] == [0, 2]
    # Nothing can be recorded while an input that is too large to copy keeps moving.
    assert not any(policy.inputs_to_pin([0, 50, 70 + call]) for call in range(20))


def test_inputs_that_settle_only_after_the_first_calls_are_pinned_too(monkeypatch):
    monkeypatch.setattr(cudagraph_replay, "FEW_INPUTS", 1)
    policy = cudagraph_replay.CapturePolicy(range(2), copyable=[0, 1])
    asked = [policy.inputs_to_pin([min(call, 6), min(call, 6)]) for call in range(100)]
    assert [pinned for pinned in asked if pinned is not None] == [[], [0, 1]]


def test_inputs_that_keep_settling_elsewhere_end_up_copied(monkeypatch):
    monkeypatch.setattr(cudagraph_replay, "FEW_INPUTS", 0)
    policy = cudagraph_replay.CapturePolicy([0], copyable=[0])
    asked = [policy.inputs_to_pin([call // 8]) for call in range(1000)]
    recordings = [pinned for pinned in asked if pinned is not None]
    assert len(recordings) == cudagraph_replay.MOST_CAPTURES and recordings[-1] == []
    assert policy.fits([12345])


@pytest.mark.gpu
def test_a_cuda_graph_writes_and_drops_out_once_a_call_while_it_records_again(monkeypatch):
    monkeypatch.setattr(cudagraph_replay, "FEW_INPUTS", 0)

    def step(u, count):
        count += 1
        return F.dropout(u.sin() * u, 0.5) + count

    def history(function):
        torch.manual_seed(0)
        u, counts = field(64, device="cuda"), [field(64, device="cuda") for _ in range(2)]
        results = []
        for which in [0] * 10 + [1] * 10:
            version = counts[which]._version
            results.append(function(u.add_(1), counts[which]))
            assert counts[which]._version > version
        return results, counts, torch.cuda.get_rng_state()

    fused = autofuse(step, candidates=["eager+cudagraph"])
    assert_same(history(fused), history(step), ulps=0)
    assert fused.report().winner == "eager+cudagraph"
