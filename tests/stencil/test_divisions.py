"""What `lossy=True` does to float64 divisions, at every magnitude."""

import math

import pytest
import torch
from stencil.counting import gallery_graph, operations, schedule_names
from stencil.emulator import emulate
from stencil.harness import check_job, first_build, job_for, noise

from autofuse._stencil import compiler
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.schedule import SCHEDULES
from kernels.finite_volume import face_states

SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan, 5e-324, 1e-310, 1.7e308, -1.7e308, 1.0)


@pytest.fixture(params=["own", "emulated"])
def built(request, device):
    """Builds the first lossy schedule for the device, or for CUDA on the emulator."""
    if request.param == "emulated" and device != "cpu":
        pytest.skip("the emulator runs on the CPU")

    def build(function, *args):
        if request.param == "own":
            return first_build(function, *args, lossy=True)[0]
        job = job_for(function, *args)
        return emulate(
            job, next(compiler.translations(job.graph, Rounding.LOSSY, SCHEDULES["cuda"]))
        )

    return build


def scattered(*shape, decades, seed):
    """Positive, and spread evenly over this many decades either side of one."""
    generator = torch.Generator().manual_seed(seed)
    return 10 ** (decades * (2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1))


def with_special_values(x, seed):
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randint(10 * len(SPECIAL), x.shape, generator=generator)
    special = torch.tensor(SPECIAL, dtype=torch.float64)[chosen % len(SPECIAL)]
    return torch.where(chosen < len(SPECIAL), special, x)


def assert_matches(ours, eager, allowed):
    """At each point, and with NaN and each infinity just where eager has them."""
    finite = eager.isfinite()
    torch.testing.assert_close(ours[~finite], eager[~finite], equal_nan=True)
    assert ((ours - eager).abs() <= allowed)[finite].all()


def rough_fields(largest):
    """Rows of one magnitude each, of plateaus with jumps between them, and of neither."""
    levels = 10 ** torch.linspace(-largest, largest, 61, dtype=torch.float64)[:, None]
    waves = levels * (torch.arange(96) / 5).double().sin()
    plateaus = (scattered(40, 12, decades=largest, seed=1) * noise(40, 12).round()).T
    plateaus = plateaus.repeat_interleave(8, 0).T
    spikes = scattered(40, 96, decades=largest, seed=2) * noise(40, 96).sign()
    return torch.cat([waves, plateaus, spikes, with_special_values(noise(20, 96), seed=3)])


def rounding_of_neighbours(u):
    nearby = torch.stack([u.roll(shift, 1).abs() for shift in range(-3, 3)]).amax(0)
    return 32 * torch.finfo(u.dtype).eps * nearby.nan_to_num(math.inf) + torch.finfo(u.dtype).tiny


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float64, 30), (torch.float32, 8)])
def test_weno_matches_eager_at_every_magnitude_and_jump(built, device, dtype, largest):
    u = rough_fields(largest).to(device, dtype)
    for ours, eager in zip(built(face_states, u, 1)(u), face_states(u, 1), strict=True):
        assert eager[:-20].isfinite().all()
        assert_matches(ours, eager, rounding_of_neighbours(u))


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float64, 100), (torch.float32, 30)])
def test_weno_is_finite_wherever_eager_is_once_the_weights_overflow(built, device, dtype, largest):
    """Eager also fails on some plateaus, where the square of its own rounding error overflows."""
    u = rough_fields(largest).to(device, dtype)
    unmerged = first_build(face_states, u, 1, contracts=True)[0](u)
    results = built(face_states, u, 1)(u), unmerged, face_states(u, 1)
    for ours, exact, eager in zip(*results, strict=True):
        assert_matches(ours, exact, rounding_of_neighbours(u))
        assert ((ours - eager).abs() <= rounding_of_neighbours(u))[eager.isfinite()].all()


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float64, 150), (torch.float32, 36)])
def test_by_default_weno_overflows_exactly_as_in_eager(device, dtype, largest):
    u = rough_fields(largest).to(device, dtype)
    for ours, eager in zip(first_build(face_states, u, 1)[0](u), face_states(u, 1), strict=True):
        assert eager.isnan().any()
        assert_matches(ours, eager, 0)


def weighted_mean(a, b, x, y):
    return (a / x + b / y) / (1 / x + 3 / y)


def ratio_of_sums(a, b, x, y):
    return (a / x + b / y) / (b / x + a / y)


def harmonic_mean(a, b, x, y):
    return 4 / (1 / a + 1 / b + 1 / x + 1 / y)


def with_whole_terms(a, b, x, y):
    return (a + b * x**-2) / (0.5 + x**-2 - -(a / y))


def normalised_weights(a, b, x, y):
    first, second = 0.25 / x, 0.75 / y
    total = first + second
    return first / total * a + second / total * b


def one_divisor(a, b, x, y):
    return a / x + b / x + y / x


FORMULAS = [
    *(weighted_mean, ratio_of_sums, harmonic_mean),
    *(with_whole_terms, normalised_weights, one_divisor),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_each_point_is_accurate_wherever_eager_is(built, device, formula):
    """Nothing cancels, so eager is accurate unless a step underflows, and that takes 1e-100."""
    arguments = [
        torch.stack([scattered(4096, decades=d, seed=n) for d in (1, 30, 60, 300, 2)])
        for n in range(4)
    ]
    for n, argument in enumerate(arguments):
        argument[-1] = with_special_values(argument[-1], seed=4 + n)
    arguments = [argument.to(device) for argument in arguments]
    assert schedule_names(formula, *arguments, lossy=True)[0] == "tiled-lossy"
    (ours,), eager = built(formula, *arguments)(*arguments), formula(*arguments)
    allowed = 8 * torch.finfo(eager.dtype).eps * eager.abs()
    assert_matches(ours[:3], eager[:3], allowed[:3])
    assert_matches(ours[3:], eager[3:], allowed[3:] + 1e-100)


def test_negative_divisors_keep_the_sign_of_zero(built, device):
    a = torch.tensor([0.0, -0.0, 1.0, -1.0, 2.0, -2.0], dtype=torch.float64, device=device)
    arguments = [x.contiguous() for x in torch.cartesian_prod(a, a, a[2:], a[2:]).T]
    for formula in weighted_mean, one_divisor:
        (ours,), eager = built(formula, *arguments)(*arguments), formula(*arguments)
        assert_matches(ours, eager, 1e-15 * eager.abs())
        assert torch.equal(ours[eager == 0].signbit(), eager[eager == 0].signbit())


def test_a_failed_guard_does_not_repeat_a_write_in_place(device):
    def relax(u, x, y):
        u += weighted_mean(u, u, x, y)

    u, x, y = (scattered(5, 50, decades=60, seed=n).to(device) for n in range(3))
    built = check_job(job_for(relax, u, x, y, lossy=True), schedules=SCHEDULES[device][:1])
    assert [details["schedule"] for details in built] == ["tiled-lossy", "tiled-contracted"]


@pytest.mark.parametrize(
    ("name", "exact", "merged"), [("weno5_step", 4, 1), ("burgers", 30, 12), ("euler", 156, 60)]
)
def test_a_reconstruction_takes_one_division(name, exact, merged):
    graph = gallery_graph(name, 256)
    assert operations(graph)["div"] == exact and not operations(graph)["guarded"]
    assert operations(graph, lossy=True)["div"] == merged
    on_gpu = operations(graph, "cuda", lossy=True)
    assert on_gpu["div"] == 0 < on_gpu["rough_inverse"]


@pytest.mark.parametrize("target", list(SCHEDULES))
def test_nothing_is_merged_unless_lossy_and_never_before_a_step(target):
    arguments = [noise(64, seed=n) for n in range(4)]

    def is_merged(function, *args, lossy):
        return any(
            "lossy" in n for n in schedule_names(function, *args, target=target, lossy=lossy)
        )

    assert is_merged(weighted_mean, *arguments, lossy=True)
    assert not is_merged(weighted_mean, *arguments, lossy=False)
    assert not is_merged(weighted_mean, *(x.float() for x in arguments), lossy=True)
    assert not is_merged(lambda *x: weighted_mean(*x).floor(), *arguments, lossy=True)


@pytest.mark.skipif(not torch.version.cuda, reason="it needs the NVRTC of a CUDA build of torch")
def test_merged_divisions_compile_for_cuda_without_a_gpu():
    translation = next(
        compiler.translations(gallery_graph("weno5", 64), Rounding.LOSSY, SCHEDULES["cuda"])
    )
    code, cubin = compiler.build_for_cuda(translation, (8, 0), lossy=True)
    assert "= rough_inverse(" in code and cubin.startswith(b"\x7fELF")
