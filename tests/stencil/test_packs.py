"""A CUDA thread's neighbouring elements, loaded and stored as one."""

import re

import pytest
import torch
from stencil.emulator import emulate
from stencil.harness import assert_same, job_for, load, outcome, whole_numbers

from autofuse._backends.stencil import BACKEND
from autofuse._stencil import compiler
from autofuse._stencil.planning.schedule import Schedule

pytestmark = pytest.mark.usefixtures("small_machines")
PACKED = [Schedule("cuda", "packed", tiles=False, rows=1, lanes=4)]


def spread(u):
    return u.roll(4, 1) + u.roll(1, 1) + u.roll(-3, 1) + u.roll(1, 0)


def translation_of(job):
    return next(compiler.translations(job.graph, schedules=PACKED))


def pack_sizes(function, u):
    (kernel,) = translation_of(job_for(function, u)).kernels
    return sorted(map(int, re.findall(r"\*\((?:const )?Pack<[\w ]+, (\d)>", kernel)))


def test_a_pack_is_as_wide_as_an_instruction_allows_even_where_the_grid_wraps():
    assert pack_sizes(lambda u: u.roll(4, 1) + u, torch.ones(8, 32)) == [4, 4, 4]
    assert pack_sizes(lambda u: u.roll(4, 1) + u, torch.ones(8, 32).double()) == [2, 2, 2]
    assert pack_sizes(lambda u: u.roll(2, 1) + u, torch.ones(8, 32)) == [2, 4, 4]


def test_rows_that_start_anywhere_are_not_packed():
    assert pack_sizes(spread, torch.ones(8, 33)) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16])
@pytest.mark.parametrize("start", [0, 1, 2])
def test_a_build_serves_a_view_that_starts_between_packs(device, dtype, start):
    u = whole_numbers(8 * 32 + 4, device=device, dtype=dtype)
    job = job_for(spread, u[:256].view(8, 32))
    if device == "cuda":
        artifact = next(BACKEND.build(job, PACKED))
        run, code = load(job, artifact), artifact.details["code"]
    else:
        translation = translation_of(job)
        run, code = emulate(job, translation), translation.kernels[0]
    assert "(const Pack<" in code
    view = u[start : start + 256].view(8, 32)
    assert_same(outcome(run, [view]), [spread(view), view], ulps=0)
