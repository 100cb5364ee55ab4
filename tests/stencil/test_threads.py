"""When a CPU kernel uses its threads. The clock is a script, so nothing here is timed."""

import ctypes

import pytest

from autofuse._stencil import cxx
from autofuse._stencil.emit import cpu
from autofuse._stencil.runtime.cpu import _open

BLOCKS, SLICE = 8, 8e-3
KERNEL = """
static bool omp_in_parallel() { return autofuse_openmp.team_size() > 1; }
static thread_local double now;
static double team_ends[2];
static bool has_team_run;
static double stall;
extern "C" double scripted_clock() noexcept {
  if (!omp_in_parallel() && has_team_run) {
    now += (team_ends[1] > team_ends[0] ? team_ends[1] - team_ends[0] : 0) + stall;
    has_team_run = false;
  }
  return now;
}

extern "C" double call(double wait, const double* costs, int* visits, bool* was_shared) {
  const double start = now;
  stall = wait;
  autofuse_openmp.seconds = scripted_clock;
  share_out(2, 8, [=](Index from, Index to) {
    const double begun = now;
    for (Index number = from; number < to; ++number) now += costs[number], ++visits[number];
    if (from == 0) *was_shared = has_team_run = omp_in_parallel();
    team_ends[from > 0] = now - begun;
  });
  return now - start;
}
"""


@pytest.fixture
def calls():
    """Given the team's wait at each call, says which calls used threads, and the total seconds."""
    built = cxx.compile_library(cpu.prelude(()), [KERNEL])
    call = _open.__wrapped__(built).call
    call.restype = ctypes.c_double

    def run(waits, costs=(1e-5,) * BLOCKS, waking=0):
        visits, was_shared = (ctypes.c_int * BLOCKS)(), ctypes.c_bool()
        arguments = (ctypes.c_double * BLOCKS)(*costs), visits, ctypes.byref(was_shared)
        shared, seconds = [], 0
        for wait in waits:
            seconds += call(ctypes.c_double(wait + waking * (not was_shared.value)), *arguments)
            shared.append(was_shared.value)
        assert list(visits) == [len(waits)] * BLOCKS
        return shared, seconds

    return run


def test_on_idle_cores_every_call_is_shared_despite_a_slow_start_and_a_hiccup(calls):
    shared, _ = calls([1e-3, *[2e-6] * 1000, SLICE, *[2e-6] * 10])
    assert all(shared)


def test_on_busy_cores_it_takes_about_as_long_as_one_thread_and_recovers_afterwards(calls):
    _, seconds = calls([SLICE] * 50_000)
    assert seconds < 1.06 * 50_000 * BLOCKS * 1e-5
    shared, _ = calls([0] * 5000, waking=1e-3)
    assert all(shared[-1000:])


def test_a_team_that_must_be_woken_for_every_call_is_mostly_left_asleep(calls):
    _, seconds = calls([2e-4] * 50_000)
    assert seconds < 1.06 * 50_000 * BLOCKS * 1e-5


def test_a_long_pause_is_soon_forgotten(calls):
    shared, _ = calls([3600, *[0] * 400])
    assert not shared[1] and all(shared[300:])


def test_a_long_kernel_keeps_its_threads_on_busy_cores(calls):
    shared, _ = calls([SLICE] * 50, costs=(1e-2,) * BLOCKS)
    assert all(shared)


def test_a_thread_with_more_work_is_not_taken_for_a_stall(calls):
    shared, _ = calls([0] * 100, costs=(1e-5,) * 4 + (1e-3,) * 4)
    assert all(shared)
