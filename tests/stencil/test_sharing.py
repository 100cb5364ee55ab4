"""Fields that are shifts of each other are computed once."""

import itertools
from fractions import Fraction

import pytest
import torch
from stencil.counting import gallery_graph, operations, schedule_names
from stencil.emulator import emulate
from stencil.harness import (
    assert_same,
    check,
    extreme_schedules,
    first_build,
    job_for,
    noise,
    outcome,
)

from autofuse._graph.replay import replay_tape
from autofuse._stencil import compiler
from autofuse._stencil.lowering.rounding import Rounding
from kernels.finite_volume import face_states


def smoothness(a, b, c):
    return 1 / (1 + (a - 2 * b + c) ** 2 + (a - 4 * b + 3 * c).abs())


def rolled(u):
    a, b, c, d = (u.roll(shift, 1) for shift in (1, 0, -1, -2))
    return smoothness(a, b, c) + 2 * (1 / (1 + (d - 2 * c + b) ** 2 + (3 * d - 4 * c + b).abs()))


def sliced(u):
    def bump(x, y):
        return 1 / (1 + (x - y) ** 2)

    return bump(u[:-2, 1:], u[1:-1, 1:]) + 2 * bump(u[2:, :-1], u[1:-1, :-1])


def of_different_extents(u):
    return u[1:].exp(), u[:-3, 2:].exp(), u.exp() * 2


def with_a_profile(u):
    profile = u[0].abs() + 1
    return u[:, 1:].abs() / profile[1:] + 2 * (u[:, :-1].abs() / profile[:-1])


def across_a_periodic_pad(u):
    padded = torch.cat([u[-2:], u, u[:2]]).T
    return padded[:, :-3].cosh() + 2 * padded[:, 3:].cosh()


def in_place(u):
    u += u.roll(1, 0).exp() * 2 + u.roll(-1, 1).exp()


SHARED = [rolled, sliced, of_different_extents, with_a_profile, across_a_periodic_pad, in_place]


@pytest.mark.usefixtures("small_machines")
@pytest.mark.parametrize("function", SHARED)
def test_shared_fields_match_eager(device, function):
    u = noise(21, 70, device=device)
    contracts = function in (rolled, sliced)  # only then are their mirror images alike
    built = check(function, u, schedules=extreme_schedules(device)[::2], contracts=contracts)
    assert built[-1]["schedule"].startswith("tiled-unshared")


@pytest.mark.usefixtures("small_machines")
@pytest.mark.parametrize("function", [rolled, sliced])
def test_emulated_cuda_of_shared_fields_matches_eager(function):
    job = job_for(function, noise(21, 70))
    expected = outcome(replay_tape(job.graph, job.device), job.inputs)
    for translation in compiler.translations(
        job.graph, Rounding.CONTRACTED, extreme_schedules("cuda")[:2]
    ):
        assert_same(outcome(emulate(job, translation), job.inputs), expected, ulps=8)


@pytest.mark.parametrize(("name", "divisions"), [("burgers", 10), ("euler", 52)])
def test_both_sides_of_a_cell_share_their_weights(name, divisions):
    """Apart, they would take 16 and 76 divisions a cell in each of three stages."""
    assert operations(gallery_graph(name, 256))["div"] <= 3 * divisions


def reversed_sum(u, term):
    a, b, c, d = (u.roll(shift) for shift in (1, 0, -1, -2))
    return 1 / (1 + term(a, b, c)) + 2 * (1 / (1 + term(d, c, b)))


@pytest.mark.parametrize(
    ("term", "is_shared"),
    [
        (lambda a, b, c: (a - 2 * b + c) ** 2, True),
        (lambda a, b, c: (a - c).abs(), True),
        (lambda a, b, c: a * c + b, True),
        (lambda a, b, c: a - 2 * b + c, False),
        (lambda a, b, c: (a - 2 * b + c) ** 3 + (a - c), False),
        (lambda a, b, c: (a - 4 * b + 3 * c) ** 2, False),
        (lambda a, b, c: (a - b * b + c) ** 2, False),
        (lambda a, b, c: ((a - 2 * b + c) ** 2).floor(), False),
        (lambda a, b, c: ((a - 2 * b + c) ** 2).sqrt(), False),
        (lambda a, b, c: ((a - 2 * b + c).abs() > 1) * b.abs(), False),
    ],
)
def test_only_a_squared_difference_that_precedes_no_jump_is_reordered(term, is_shared):
    assert ("tiled-unshared" in schedule_names(reversed_sum, noise(64), term)) == is_shared


def test_a_value_that_is_doubled_again_and_again_is_not_expanded():
    def doubled(u):
        for _ in range(60):
            u = u + u
        return u.abs()

    check(doubled, noise(64), ulps=0)


def test_cheap_or_distant_fields_are_left_alone():
    u = noise(64)
    assert "tiled-unshared" not in schedule_names(lambda u: u[1:] * 2 + u[:-1] * 2, u)
    assert "tiled-unshared" not in schedule_names(lambda u: u[32:].exp() + u[:32].exp(), u)


@pytest.mark.parametrize("weights", [(1, -2, 1), (1, -4, 3), (0.3, 0.7, -0.3), (0.1, -0.7, 0.1)])
def test_a_reordered_difference_keeps_the_bound_on_its_error(weights):
    def both_ways(u):
        p, q, r = weights
        a, b, c, d = (u.roll(shift) for shift in (1, 0, -1, -2))
        # Dividing by a power of two is exact, and makes it worth sharing.
        two = 2 + 0 * b
        return (p * a + q * b + r * c).abs() / two, (r * d + q * c + p * b).abs() / (2 + 0 * c)

    smooth = 1 + torch.linspace(0, 3, 100, dtype=torch.float64).sin()
    u = torch.cat([smooth, noise(100), noise(100) * 10 ** (10 * noise(100, seed=1))])
    assert "tiled-unshared" in schedule_names(both_ways, u)
    (ours, _), (eager, _) = first_build(both_ways, u, contracts=True)[0](u), both_ways(u)
    for i, result in itertools.product(range(1, len(u) - 1), (ours, eager)):
        taps = zip(weights, u[i - 1 : i + 2].tolist(), strict=True)
        terms = [Fraction(weight) * Fraction(x) for weight, x in taps]
        error = abs(2 * Fraction(result[i].item()) - abs(sum(terms)))
        assert error <= 3 * 2.0**-53 * sum(map(abs, terms))


def test_a_mirror_symmetry_is_kept_to_the_last_bit(device):
    half = noise(8, 40, device=device)
    u = torch.cat([half, half.flip(1)], 1)
    for contracts in False, True:
        left, right = first_build(face_states, u, 1, contracts=contracts)[0](u)
        assert torch.equal(left, right.roll(1, 1).flip(1))
