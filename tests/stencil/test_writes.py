"""Writes are stored in place where that is safe, and only there."""

import pytest
import torch
from stencil.harness import check, extreme_schedules, first_build, whole_numbers

from kernels import elastic

pytestmark = pytest.mark.usefixtures("small_machines")


def allocations(details):
    return sum(action[0] == "allocate" for action in details["host"]["actions"])


def pointwise(u, v):
    u += v * u
    v -= u


def swap(u, v):
    old = u.clone()
    u[:] = v
    v[:] = old


def staggered(e, h):
    e[1:-1, 1:-1] += h[1:-1, 1:-1] - h[:-2, 1:-1]
    h[:-1] -= e[1:] - e[:-1]


def one_plane(u, v):
    u[0] = u[1] + v[-1]


def slabs_and_a_source(e, h):
    e += h.roll(1, 0) - h
    e[:8] -= 2 * h[:8]
    e[:, -8:] *= h[:, :8]
    e[20, 30] += 1
    h[1:] -= e[1:] - e[:-1]


def boundary_from_new_values(e, h):
    e[1:-1] += h[2:] - h[:-2]
    e[0], e[-1] = e[1], e[-2]


def red_from_black(u, v):
    u[1:-1:2] = u[:-2:2] + u[2::2]


@pytest.mark.parametrize("update", [pointwise, swap, staggered, one_plane, slabs_and_a_source])
def test_a_safe_write_needs_no_temporary(device, update):
    u, v = whole_numbers(2, 40, 70, device=device)
    assert allocations(check(update, u, v, ulps=0)[0]) == 0


def test_fields_that_are_read_after_a_write_to_their_interior_take_one_pass(device):
    arguments = elastic.make_inputs(20, torch.float32, device)
    for details in check(elastic.elastic_step, *arguments, ulps=0):
        assert (details["kernels"], allocations(details)) == (2, 0), details["schedule"]


def test_a_written_interior_can_be_read_again_and_returned(device):
    def update(u, v):
        new = u[1:-1, 2:] + v[:-2, :-2]
        u[1:-1, 2:] = new
        v[2:] += u[2:] - u[:-2]
        return new, u[1:-1, 1:] * 2, u[1:-1].cumsum(1), new[1:] - new[:-1]

    check(update, *whole_numbers(2, 40, 70, device=device), aten_calls=None, ulps=0)


def test_a_boundary_that_copies_new_values_does_not_cost_a_temporary(device):
    u, v = whole_numbers(2, 40, 70, device=device)
    assert min(map(allocations, check(boundary_from_new_values, u, v, ulps=0))) == 0


def shift(u, v):
    u[1:] = u[:-1].clone()


def diffusion(u, v):
    u += u.roll(1, 0) - 2 * u + u.roll(-1, 1)


def old_value_read_later(u, v):
    old = u.clone()
    u += v
    v += u.roll(1, 0) * old.roll(1, 1)


def old_value_returned(u, v):
    old = u.flip(0)
    u *= 2
    return old


def overlapping_regions(u, v):
    u[:, 0] = u[:, 1]
    u[0] = u[-2] + 1
    u[:20, :9] *= v[:20, :9]
    u[5:, 3:] += u[:-5, :-3].clone()
    return u.sum(0) + 1


def source_then_diffusion(u, v):
    u[[3, 7], [4, 4]] = 5
    u += u.roll(1, 0) - u


def transposed(u, v):
    u[:, :40] = u[:, :40].T.clone()


def read_through_an_aten_view(u, v):
    u += (u.view(torch.int64).roll(1, 0) > 0) * v


def streamed(u, v):
    u[:] = (u * v + 1).roll((1, -1), (0, 1))


@pytest.mark.parametrize(
    "update",
    [
        *(shift, diffusion, old_value_read_later, old_value_returned, overlapping_regions),
        *(source_then_diffusion, transposed, streamed, red_from_black, read_through_an_aten_view),
    ],
)
def test_a_write_never_spoils_a_read(device, update):
    u, v = whole_numbers(2, 40, 70, device=device)
    check(update, u, v, ulps=0, aten_calls=None, schedules=extreme_schedules(device))


def test_a_write_bumps_the_version_of_its_input_alone(device):
    u, v = whole_numbers(40, 70, device=device), whole_numbers(40, 70, device=device)
    run, _ = first_build(one_plane, u, v)
    before = u._version, v._version
    run(u, v)
    assert u._version > before[0] and v._version == before[1]


def test_an_exception_leaves_the_inputs_as_they_were():
    def step(u, positions):
        u += 1
        return u[positions] * 2

    u, positions = torch.zeros(9), torch.arange(3)
    run, _ = first_build(step, u, positions)
    with pytest.raises(IndexError):
        run(u, positions + 9)
    assert not u.any()


def test_nothing_is_allocated_once_an_input_has_changed(device):
    def step(u, v):
        u += v
        return u.roll(1, 0) * u

    (details, *_) = check(step, *whole_numbers(2, 40, 70, device=device), ulps=0)
    actions = [action[0] for action in details["host"]["actions"]]
    assert actions == ["allocate", "launch", "launch"]


def test_a_write_of_complex_numbers_is_left_to_aten(device):
    def step(z, u):
        z[1:] *= 1j
        u += z.real

    u = whole_numbers(30, device=device)
    check(step, torch.complex(u, u + 1), u, aten_calls=None, ulps=0)
