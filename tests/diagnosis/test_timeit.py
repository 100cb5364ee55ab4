"""`autofuse.timeit`, on a clock that only the timed function moves."""

import pytest
import torch

from autofuse import timeit
from autofuse._tuning import timing


@pytest.fixture
def clock(monkeypatch):
    state = {"now": 0.0, "queued": 0.0}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: state["now"])
    return state


def test_slow_first_calls_stay_out_of_the_steady_time(clock):
    costs, seen = iter([0.8, 0.5, 0.2]), []

    def compiles(*args, **kwargs):
        seen[:] = args, kwargs
        clock["now"] += next(costs, 1e-4)

    times = timeit(compiles, 1, function=2)
    assert (times.first, times.seconds) == pytest.approx((0.8, 1e-4))
    assert seen == [(1,), {"function": 2}]
    assert str(times).startswith("100.0 us") and str(times).endswith("first call took 800.0 ms")


def test_a_slow_function_is_called_a_few_times(clock):
    assert timeit(lambda: clock.update(now=clock["now"] + 10)).seconds == 10
    assert clock["now"] <= 70


def test_it_waits_for_the_gpu_that_works_and_opens_no_other(clock, monkeypatch):
    waited = set()

    def synchronize(device):
        waited.add(device.index)
        clock.update(now=clock["now"] + clock["queued"], queued=0.0)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index == 2)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch, "zeros", lambda size, device: waited.add(device.index))
    clock["queued"] = 5.0  # earlier work, which is not the function's
    times = timeit(lambda: clock.update(queued=clock["queued"] + 1e-3))
    assert (times.first, times.seconds) == pytest.approx((1e-3, 1e-3))
    assert waited == {2}


def test_a_result_in_place_of_a_function_is_named():
    with pytest.raises(TypeError, match=r"not a Tensor. Write timeit\(f, x\)"):
        timeit(torch.ones(3).sum())


def test_an_operator_is_timed(device):
    x = torch.ones(64, 64, device=device)
    times = timeit(torch.mm, x, x)
    assert times.seconds > 0 and times.first > 0
    assert device == "cpu" or torch.cuda.current_stream().query()
