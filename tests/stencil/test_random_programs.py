import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from stencil.emulator import emulate
from stencil.harness import assert_same, check, check_job, extreme_schedules, job_for, outcome
from stencil.programs import Program

from autofuse._backends.stencil import CONTRACTED
from autofuse._graph.replay import replay_tape
from autofuse._stencil import compiler
from autofuse._stencil.planning.schedule import SCHEDULES, Schedule

pytestmark = pytest.mark.usefixtures("small_machines")
randoms = st.randoms(use_true_random=True)


def any_schedule(random, target):
    return random.choice([*SCHEDULES[target], *extreme_schedules(target)])


def check_on_device(program, schedule):
    options = {"aten_calls": None, "ulps": 0, "runtime_floats": True}
    check(program.function, *program.arguments, schedules=[schedule], **options)


def check_emulated(program, schedule):
    job = job_for(program.function, *program.arguments, runtime_floats=True)
    expected = outcome(replay_tape(job.graph, job.device), job.inputs)
    for translation in compiler.translations(job.graph, schedules=[schedule]):
        assert translation.is_in_bounds
        assert_same(outcome(emulate(job, translation), job.inputs), expected, ulps=0)


@settings(max_examples=25)
@given(randoms, st.integers(2, 8))
def test_a_random_program_matches_eager_exactly(device, random, length):
    program = Program(random, device, length)
    note(program.text)
    check_on_device(program, any_schedule(random, device))


@settings(max_examples=10)
@given(randoms, st.integers(4, 8))
def test_a_contracted_build_of_a_random_program_matches_eager(device, random, length):
    program, schedules = Program(random, device, length), [any_schedule(random, device)]
    note(program.text)
    job = job_for(program.function, *program.arguments, runtime_floats=True)
    assume(next(CONTRACTED.translations(job, schedules), None))
    check_job(job, aten_calls=None, ulps=0, schedules=schedules, contracts=True)


@settings(max_examples=15)
@given(randoms, st.integers(2, 8))
def test_emulated_cuda_of_a_random_program_matches_eager_exactly(random, length):
    program = Program(random, "cpu", length)
    note(program.text)
    check_emulated(program, any_schedule(random, "cuda"))


@settings(max_examples=15)
@given(randoms, st.integers(2, 5))
def test_a_random_program_matches_eager_with_neighbours_in_packs(device, random, length):
    program = Program(random, device, length, shapes=[(72,), (12, 40), (5, 6, 16), (9, 264)])
    note(program.text)
    schedule = Schedule("cuda", "packed", False, 0, rows=random.choice([1, 2]), lanes=4)
    (check_on_device if device == "cuda" else check_emulated)(program, schedule)
