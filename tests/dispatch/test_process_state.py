"""What the rest of a program sees of a fused call: other threads, signals and standard error."""

import contextlib
import functools
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from fakes import FAKES
from helpers import check, field, run_script

from autofuse import autofuse
from autofuse._threads import is_only_thread


def heat(u):
    return u + 0.2 * (u.roll(1) - 2 * u + u.roll(-1))


@contextlib.contextmanager
def another_thread(work=lambda: None):
    """It works over and over. An exception of its own fails the test."""
    stop, errors = threading.Event(), []

    def repeat():
        try:
            while not stop.wait(0.0005):
                work()
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not errors


def test_a_progress_bars_thread_does_not_count():
    from tqdm import tqdm

    with tqdm(range(3), disable=False, leave=False):
        assert any("monitor" in type(each).__module__ for each in threading.enumerate())
        assert is_only_thread()
        with another_thread():
            assert not is_only_thread()


@pytest.mark.parametrize("noisy", [lambda u: F.dropout(u, 0.5), lambda u: u + torch.rand_like(u)])
def test_another_threads_random_numbers_never_repeat(fake_candidates, device, noisy):
    drawn, u = [], field(64, device=device)
    fused = autofuse(lambda u: heat(noisy(heat(u))), candidates=["pure"])
    with another_thread(lambda: drawn.append(torch.rand(1, dtype=u.dtype, device=device).item())):
        for _ in range(3):
            fused(u)
    assert len(set(drawn)) == len(drawn) > 10
    assert fused.report().graphs


def test_dropout_is_in_the_graph_only_while_no_other_thread_runs(fuse):
    fused = fuse(lambda u: heat(F.dropout(heat(u).sin(), 0.5).cos()))
    for company, notes in [(contextlib.nullcontext, False), (another_thread, True)] * 2:
        with company():
            results = []
            for function in fused, fused.__wrapped__:
                torch.manual_seed(0)
                results.append([function(field(64)), torch.rand(1)])
        assert all(map(torch.equal, *results))
        assert ("another thread" in fused.report().details()) == notes
        assert [graph.winner for graph in fused.report().graphs] == ["pure"] * (1 + notes)


@pytest.mark.parametrize("company", [contextlib.nullcontext, another_thread])
def test_a_winner_that_runs_out_of_memory_leaves_eagers_stream(fuse, monkeypatch, company):
    def out_of_memory(*_):
        raise torch.cuda.OutOfMemoryError

    fused, results = fuse(lambda u: heat(u) + torch.rand_like(u)), []
    fused(field(8))
    monkeypatch.setattr(FAKES["pure"], "spoil", out_of_memory)
    with company():
        for function in fused, fused.__wrapped__:
            torch.manual_seed(0)
            results.append([function(field(8)), torch.rand(1)])
    assert all(map(torch.equal, *results)) and "OutOfMemory" in fused.report().reason


def test_a_failed_call_does_not_take_back_another_threads_draws(fuse, monkeypatch):
    def draw_and_fail(*_):
        (thread := threading.Thread(target=lambda: drawn.append(torch.rand(8)))).start()
        thread.join()
        raise torch.cuda.OutOfMemoryError

    fused, drawn = fuse(lambda u: heat(u) + torch.rand_like(u)), []
    fused(field(8))
    monkeypatch.setattr(FAKES["pure"], "spoil", draw_and_fail)
    with another_thread():
        fused(field(8))
    assert not torch.equal(drawn[0], torch.rand(8))


def test_ctrl_c_in_a_kernel_leaves_the_field_and_its_clock_in_step(fuse, monkeypatch, request):
    class Solver:
        def step(self):
            self.steps += 1
            self.u.copy_(heat(self.u))

    solver = Solver()
    solver.steps, solver.u = 0, field(8)
    step, handler = fuse(solver.step), signal.default_int_handler
    # A background job ignores it.
    request.addfinalizer(functools.partial(signal.signal, 2, signal.signal(2, handler)))
    step()
    monkeypatch.setattr(FAKES["pure"], "spoil", lambda out, _: signal.raise_signal(2) or out)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert step.report().winner == "pure" and signal.getsignal(signal.SIGINT) is handler
    assert solver.steps == 2 and torch.equal(solver.u, heat(heat(field(8))))


@pytest.mark.parametrize("name", ["roll", "__mul__", "__rsub__", "__neg__", "mT"])
def test_a_member_of_tensor_that_is_replaced_later_is_noticed(fuse, monkeypatch, name):
    def uses_all(u):
        return (1 - -u.roll(1) * u)[:2].mT + 1

    def replacement(self, *_):
        return self + 5

    check(fused := fuse(uses_all), field(4, 4), winner="pure")
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, name, property(replacement) if name == "mT" else replacement)
        for function in fused, fuse(uses_all):  # the second finds the first's trace in the cache
            assert torch.equal(function(field(4, 4)), uses_all(field(4, 4)))
    check(fused, field(4, 4), winner="pure")


def test_a_gradient_that_eager_gives_as_none_is_none(fuse):
    u, w = field(64).requires_grad_(), field(64, seed=1).requires_grad_()
    fused = fuse(lambda u, w: heat(heat(u)) * w.norm(p=0))
    fused(u, w).sum().backward()
    assert w.grad is None and u.grad.any() and "None" in fused.report().reason


def test_tuning_prints_none_of_torchs_own_warnings(tmp_path):
    script = """
        import warnings, torch
        from autofuse import autofuse
        warnings.simplefilter("ignore")
        fused = autofuse(lambda u: (u[:1].var(), (u + u.roll(1)).sum())[1], candidates=["stencil"])
        fused(torch.rand(8))
        print(fused.report().trials[1].status)
    """
    assert run_script(tmp_path / "warns.py", script, AUTOFUSE_QUIET="1") == ("ok\n", "")


@pytest.mark.gpu
@pytest.mark.usefixtures("rigged")
def test_another_thread_can_draw_and_wait_while_a_cuda_graph_serves():
    def draw_and_wait():
        torch.rand(1, device="cuda")
        torch.cuda.synchronize()

    fused = autofuse(lambda u: heat(heat(u)), candidates=["eager+cudagraph"])
    with another_thread(draw_and_wait):
        for seed in range(40):
            check(fused, field(64, device="cuda", seed=seed), winner="eager+cudagraph")
    check(fused, field(64, device="cuda"), winner="eager+cudagraph")


@pytest.mark.gpu
@pytest.mark.usefixtures("rigged")
@pytest.mark.parametrize("name", ["eager+cudnn-benchmark", "eager+no-cudnn"])
def test_another_thread_never_sees_other_cudnn_flags(name):
    u, w = (field(*shape, device="cuda").requires_grad_() for shape in [(4, 3, 9, 9), (5, 3, 3, 3)])
    fused, seen = autofuse(lambda u, w: F.conv2d(u, w).tanh(), candidates=[name]), set()
    cudnn = torch.backends.cudnn
    with another_thread(lambda: seen.add((cudnn.enabled, cudnn.benchmark))):
        for _ in range(50):
            fused(u, w).sum().backward()
        check(fused, u.detach(), w.detach(), winner=name, ulps=64)
    assert seen == {(True, False)}
