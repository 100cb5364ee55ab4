"""The decision rule, on made-up times."""

import itertools
import random

import pytest
import torch

from autofuse._tuning import timing


def noisy(seconds, generator):
    """Times with 10% noise, and one batch in ten interrupted."""
    return lambda: seconds * generator.lognormvariate(0, 0.1) * (1 + 3 * (generator.random() < 0.1))


def wins(ratio, count=400):
    generator = random.Random(0)
    pairs = (timing.time_pair(noisy(1, generator), noisy(ratio, generator)) for _ in range(count))
    return sum(pair.challenger_wins for pair in pairs) / count


def test_an_identical_challenger_rarely_wins():
    assert wins(1.0) <= 0.01


def test_a_faster_challenger_wins_and_a_slower_one_does_not():
    assert wins(0.8) >= 0.98
    assert wins(1.2) == 0


def test_a_gain_below_the_margin_is_a_tie():
    assert not timing.time_pair(lambda: 1.0, lambda: 0.99).challenger_wins
    assert timing.time_pair(lambda: 1.0, lambda: 0.95).challenger_wins


def test_a_rough_timing_is_not_misled_by_batches_that_were_held_up():
    times = itertools.chain([30.0] * 5, itertools.repeat(0.1))
    pair = timing.time_pair(lambda: 1.0, times.__next__, rough=True)
    assert pair.challenger_wins and pair.challenger.seconds == 0.1


def test_a_machine_that_speeds_up_favours_nobody():
    clock = (0.97**tick for tick in itertools.count())
    pair = timing.time_pair(clock.__next__, clock.__next__)
    assert not pair.challenger_wins


def test_a_far_slower_challenger_is_dropped_after_three_rounds():
    batches = []
    pair = timing.time_pair(lambda: 1.0, lambda: batches.append(1) or 50.0)
    assert (len(batches), pair.ratio, pair.challenger_wins) == (3, 50.0, False)


def test_the_stopwatch_waits_for_the_device(monkeypatch):
    """Work is only queued by a call, and the clock moves when it is waited for."""
    state = {"clock": 0.0, "queued": 0.0}

    def call():
        state["queued"] += 1e-4

    def synchronize(device):
        state.update(clock=state["clock"] + state["queued"], queued=0.0)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: state["clock"])
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch, "zeros", lambda *args, **kwargs: None)
    measured = timing.Stopwatch(call, torch.device("cuda")).alone()
    assert abs(measured.seconds - 1e-4) < 1e-12


def test_a_batch_outlasts_the_wait_for_a_shared_gpu(monkeypatch):
    now, wait, work = [0.0], 5e-3, 1e-4
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "_wait_for", lambda devices: now.__setitem__(0, now[0] + wait))
    stopwatch = timing.Stopwatch(lambda: now.__setitem__(0, now[0] + work), torch.device("cpu"))
    assert stopwatch.batch() < 1.2 * work


@pytest.mark.parametrize("held_up", [0, 1, 2])
def test_one_batch_that_is_held_up_does_not_shorten_the_rest(monkeypatch, held_up):
    now, batches, work = [0.0], itertools.count(), 1e-5

    def call():
        now[0] += work

    def wait(devices):
        if devices and next(batches) == 2 * held_up + 1:  # the end of that batch
            now[0] += 3e-3

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "_wait_for", wait)
    stopwatch = timing.Stopwatch(call, torch.device("cpu"))
    start = now[0]
    stopwatch.batch()
    assert now[0] - start >= 2e-3
