import copy
import functools
import gc
import inspect
import pickle
import threading
import weakref
from collections import namedtuple
from typing import NamedTuple

import pytest
import torch
from helpers import assert_same, check, check_fallback, field, run_script

from autofuse import Report, autofuse
from autofuse._backends import REGISTRY


def smooth(u: torch.Tensor, weight: float = 0.25, *, axis: int = 0) -> torch.Tensor:
    """Average with both neighbours."""
    return u + weight * (u.roll(1, axis) - 2 * u + u.roll(-1, axis))


@autofuse(candidates=["jit"], budget=5)
def decorated(u):
    return u * 2


class State(NamedTuple):
    height: torch.Tensor
    speed: torch.Tensor


def test_it_looks_like_the_function():
    fused = autofuse(smooth)
    assert (fused.__name__, fused.__doc__) == ("smooth", "Average with both neighbours.")
    assert (fused.__module__, fused.__qualname__) == (smooth.__module__, "smooth")
    assert inspect.signature(fused) == inspect.signature(smooth)
    assert fused.__annotations__ == smooth.__annotations__
    assert fused.__wrapped__ is smooth
    assert autofuse(fused).__wrapped__ is smooth


def test_keywords_and_defaults(fuse):
    fused, u = fuse(smooth), field(5, 6)
    check(fused, u, winner="pure")
    check(fused, u, 0.1, winner="pure")
    check(fused, u, axis=1, weight=0.3, winner="pure")
    check(fused, u=u, axis=1, winner="pure")


def test_a_keyword_may_be_called_self_or_args(fuse):
    fused = fuse(lambda self, args, kwargs: self * args + kwargs)
    assert_same(fused(self=field(3), args=2, kwargs=1.5), field(3) * 2 + 1.5)
    assert fused.report().winner == "pure"


def test_nested_arguments_and_results(fuse):
    @fuse
    def step(fields, extras):
        (u, [v, w]), gain = fields, extras["gain"]
        return {"sum": u + v, 3: [w * gain, (u - w, None)], "shape": u.shape, "name": "x"}, 7

    fields = (field(4), [field(4, seed=1), field(4, seed=2)])
    first = check(step, fields, {"gain": field(4, seed=3)}, winner="pure")
    second = check(step, fields, {"gain": field(4, seed=4)}, winner="pure")
    assert first[0] is not second[0] and first[0][3] is not second[0][3]


def test_named_tuples(fuse):
    @fuse
    def step(state):
        return State(state.height + state.speed, state.speed)._replace(speed=-state.speed)

    assert type(check(step, State(field(4), field(4, seed=1)), winner="pure")) is State
    largest = check(fuse(lambda u: u.max(0)), field(4, 3), winner="pure")
    assert largest.indices.dtype == torch.int64


def test_named_tuples_with_the_same_shape_are_told_apart(fuse):
    fused = fuse(lambda pair: pair.a - pair.b)
    for fields in ("a b", "b a"):
        pair = namedtuple("Pair", fields)(field(3), field(3, seed=1))
        assert_same(fused(pair), pair.a - pair.b)
        assert fused.report().winner == "pure"


def test_a_container_argument_is_returned_as_itself(fuse):
    @fuse
    def step(state):
        state["u"] += state["v"]
        return state

    for seed in range(2):
        state = {"u": field(4), "v": field(4, seed=seed)}
        assert check(step, state, winner="pure") is state


def test_functions_without_tensor_arguments_or_results(fuse):
    check(fuse(lambda n: torch.linspace(0, 1, n).sin()), 5, winner="pure")
    check_fallback(fuse(lambda u: u.shape[0] * 2), field(3), because="no operator")


def test_partials_and_torch_functions(fuse):
    check(fuse(functools.partial(smooth, axis=1)), field(3, 4), winner="pure")
    check(fuse(torch.sin), field(3), winner="pure")


def test_methods_and_static_methods(fuse):
    class Solver:
        gain = 2.0

        @fuse
        def step(self, u):
            return u * self.gain

        @fuse
        @staticmethod
        def double(u):
            return u * 2

    solver, u = Solver(), field(3)
    assert_same(solver.step(u), u * 2)
    solver.gain = 3.0
    assert_same(solver.step(u), u * 3)
    assert solver.step.report().winner == "pure"
    check(solver.double, u, winner="pure")
    module = torch.nn.Linear(3, 2).double()
    assert_same(fuse(module)(u), module(u))
    assert list(fuse(module).state_dict()) == ["weight", "bias"]
    check(fuse(module.forward), u, winner="pure")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"candidates": ["inducter"]}, ValueError, ["'inducter'", "mean 'inductor'", *REGISTRY]),
        ({"candidates": [3]}, ValueError, list(REGISTRY)),
        ({"candidates": "nnc,jit"}, ValueError, list(REGISTRY)),
        ({"budjet": 3}, TypeError, ["'budjet'", "candidates, tolerance, lossy, budget"]),
        ({"lossy": True}, ValueError, ["needs a tolerance"]),
        ({"lossy": "yes"}, TypeError, ["True or False"]),
        ({"tolerance": -1e-3}, ValueError, ["tolerance"]),
        ({"tolerance": float("nan")}, ValueError, ["tolerance"]),
        ({"tolerance": "1e-4"}, TypeError, ["tolerance must be a number"]),
        ({"budget": 0}, ValueError, ["positive"]),
        ({"budget": None}, TypeError, ["budget must be a number"]),
    ],
)
def test_bad_options_are_named_at_decoration(options, error, words):
    with pytest.raises(error) as caught:
        autofuse(**options)
    assert all(word in str(caught.value) for word in words)


def test_options_go_by_keyword():
    with pytest.raises(TypeError, match="by keyword"):
        autofuse(["nnc"])


def test_a_bad_mode_lists_the_valid_ones(monkeypatch):
    monkeypatch.setenv("AUTOFUSE_MODE", "fozen")
    with pytest.raises(
        ValueError, match=r"'fozen'.*mean 'frozen'.*tune, frozen, require, record, off"
    ):
        autofuse(smooth)(field(3))


def test_the_mode_is_followed_as_it_changes(fuse, monkeypatch, races, cache_folder):
    fused = fuse(smooth)
    monkeypatch.setenv("AUTOFUSE_MODE", " OFF ")
    check_fallback(fused, field(4), because="off")
    assert not races and not cache_folder.exists()
    monkeypatch.setenv("AUTOFUSE_MODE", "tune")
    check(fused, field(4), winner="pure")
    monkeypatch.setenv("AUTOFUSE_MODE", "off")
    check_fallback(fused, field(4), because="off")


def test_frozen_uses_the_cache_and_warns_once_on_a_miss(fuse, monkeypatch, races):
    check(fuse(smooth), field(4), winner="pure")
    monkeypatch.setenv("AUTOFUSE_MODE", "frozen")
    fused = fuse(smooth)
    with pytest.warns(RuntimeWarning, match="frozen") as caught:
        for size in (5, 5, 6):
            check_fallback(fused, field(size), because="frozen")
        for weight in range(20):
            check_fallback(fused, field(4), weight / 3, because="frozen")
    assert len(caught) == 1 and caught[0].filename.endswith("helpers.py")
    check(fused, field(4), winner="pure")
    assert fused.report().source == "cache" and len(races) == 1


def test_the_report(fuse):
    fused = fuse(smooth)
    assert "not been called" in fused.report().reason
    fused(field(4))
    report = fused.report()
    assert isinstance(report, Report)
    assert (report.winner, report.source, report.reason) == ("pure", "tuned", None)
    assert [(t.name, t.status) for t in report.trials] == [("eager", "ok"), ("pure", "ok")]
    assert report.graphs == (report,)
    assert "smooth(float64[4] on cpu): pure wins, 4.0x as fast as eager" in str(report)
    assert str(report).isascii() and "<td>pure *</td>" in report._repr_html_()


def test_users_text_stays_text(fuse):
    key = "'] <script>[bold]\n{0}"
    fused = fuse(lambda table: {key: table[key] * 2})
    check(fused, {key: field(3)}, winner="pure")
    assert fused({key: field(3).to_sparse()})[key].is_sparse
    assert "<script>" in str(fused.report()) and "<script>" not in fused.report()._repr_html_()


def test_pickling(fuse):
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    fused = fuse(smooth)
    check(fused, field(4), winner="pure")
    for clone in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
        check(clone, field(4), winner="pure")
        assert clone.report().source == "cache"


def test_cloudpickle_sends_a_scripts_function_to_another_process(tmp_path):
    sent = tmp_path / "sent"
    run_script(
        tmp_path / "send.py",
        f"""
        import pathlib, pickle, cloudpickle
        from autofuse import autofuse

        @autofuse(budget=7)
        def triple(u):
            return 3 * u

        assert pickle.loads(pickle.dumps(triple)) is triple
        pathlib.Path({str(sent)!r}).write_bytes(cloudpickle.dumps(triple))
        """,
    )
    received = pickle.loads(sent.read_bytes())
    assert received.__wrapped__(2) == 6 and received._autofuse_options.budget == 7


def test_no_argument_is_kept_alive(fuse):
    fused, u = fuse(smooth), field(4)
    watcher = weakref.ref(u)
    fused(u)
    del u
    gc.collect()
    assert watcher() is None and fused.report().winner == "pure"


def test_threads_share_one_race(fuse, races):
    fused, results = fuse(smooth), {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: fused(field(9, seed=i))}))
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([results[i] for i in range(4)], [smooth(field(9, seed=i)) for i in range(4)])
    assert len(races) == 1 and fused.report().winner == "pure"


def test_a_decorated_helper_is_fused_into_its_caller(fuse, races):
    inner = fuse(smooth)
    check(fuse(lambda u: inner(u) * inner(u, 0.5)), field(4), winner="pure")
    races.clear()
    fuse(lambda u: inner(u) * inner(u, 0.7))(field(5))
    assert len(races) == 1


def test_eagers_exceptions(fuse):
    fused = fuse(lambda u, v: u + v)
    with pytest.raises(RuntimeError, match="must match the size") as caught:
        fused(field(3), field(4))
    assert caught.value.__context__ is None
    with pytest.raises(TypeError, match="missing 1 required"):
        fused(field(3))


def test_an_exception_that_depends_on_data_does_not_end_fusing(fuse):
    fused, u = fuse(lambda u, index: u[index] * 2), field(4)
    for _ in range(2):
        with pytest.raises(IndexError, match="out of bounds"):
            fused(u, torch.tensor([1, 9]))
        check(fused, u, torch.tensor([1, 3]), winner="pure")


def test_a_first_call_in_a_forked_child(tmp_path):
    script = """
        import os, signal
        import torch
        from autofuse import autofuse
        from kernels.weno5 import make_inputs, weno5

        torch.set_num_threads(2)
        torch.rand(1000, 1000).exp()  # starts the threads that the child will lack
        inputs, fused = make_inputs(100), autofuse(weno5, candidates=["stencil"])
        expected = weno5(*inputs)
        if os.fork():
            raise SystemExit(os.wait()[1] != 0)
        signal.alarm(200)
        print(float((fused(*inputs) - expected).abs().max()) < 1e-14, fused.report().winner)
    """
    assert run_script(tmp_path / "run.py", script)[0] == "True stencil\n"


def test_a_forked_child_loads_a_parallel_kernel_from_the_cache(tmp_path):
    script = """
        import os, signal
        import torch
        from autofuse import autofuse
        from kernels.weno5 import make_inputs, weno5

        torch.set_num_threads(2)
        inputs, fused = make_inputs(512), autofuse(weno5, candidates=["stencil"])
        expected = weno5(*inputs).numpy()  # starts the threads that the child will lack
        if os.environ["AUTOFUSE_MODE"] == "require" and os.fork():
            raise SystemExit(os.wait()[1] != 0)
        signal.alarm(200)
        error = abs(fused(*inputs).numpy() - expected).max()
        print(error < 1e-14, fused.report().winner, "share_out(a[0]" in fused.report().code)
    """
    for mode in ("tune", "require"):
        output, _ = run_script(tmp_path / "run.py", script, AUTOFUSE_MODE=mode)
        assert output == "True stencil True\n"
