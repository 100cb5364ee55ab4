import dataclasses
import math

import pytest
import torch
from stencil.harness import check, check_job, first_build, job_for, noise, whole_numbers

from autofuse import _torch
from autofuse._stencil import fft

VIEWS = {"resolve_conj", "view_as_real", "view_as_complex"}


def computed_by_aten(details):
    return [name for op in details["aten_calls"] if (name := op.split(".")[1]) not in VIEWS]


def left_to_older_eager(device, *names):
    left = [name for name in names if _torch.mishandles_huge_complex(name, device)]
    assert not left or torch.__version__ < "2.11", "a recent torch leaves none"
    return left


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_spreads_nan_and_infinity_as_eager_does(device, dtype):
    def arithmetic(z, w, x):
        results = z + w, z - w, 2 - z, z * w, z * x, 1j * x, z / x, z / 4, -z, z.conj() * w, z + x
        return *map(torch.view_as_real, results), z.abs(), torch.complex(x, x).imag + 1

    special = torch.tensor([0, -0.0, 1, -2, math.inf, -math.inf, math.nan], dtype=dtype)
    a, b, c, d = torch.cartesian_prod(*[special] * 4).to(device).T
    paired, *_ = check(arithmetic, torch.complex(a, b), torch.complex(c, d), c, aten_calls=None)
    # A product is ATen's where eager has two formulas for it.
    others = [name for name in computed_by_aten(paired) if name != "mul"]
    assert others == left_to_older_eager(device, "div", "div", "abs")


@pytest.mark.recent_torch
@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 89.0), (torch.float64, 710.0)])
def test_an_exponential_is_fused_with_the_special_cases_of_eager(dtype, huge):
    special = [0, -0.0, 1, -2, 1.57, 1e-20, torch.finfo(dtype).tiny / 1000, math.nan]
    special += [huge, -huge, 2.005 * huge, 9 * huge, math.inf, -math.inf]
    pairs = torch.cartesian_prod(*[torch.tensor(special, dtype=dtype)] * 2)
    z = torch.view_as_complex(torch.cat([pairs, 30 * noise(300, 2, dtype=dtype)]))
    run, details = first_build(torch.exp, z)
    assert not computed_by_aten(details)
    ours, eager = map(torch.view_as_real, (run(z)[0], z.exp()))
    limits = torch.finfo(dtype)
    torch.testing.assert_close(ours, eager, rtol=8 * limits.eps, atol=limits.tiny, equal_nan=True)
    assert torch.equal(ours.signbit()[eager == 0], eager.signbit()[eager == 0])


def test_with_no_tolerance_an_exponential_is_left_to_aten():
    job = dataclasses.replace(job_for(lambda x: (2j * x).exp() * x, noise(64)), bitwise=True)
    assert all("exp" in computed_by_aten(each) for each in check_job(job, aten_calls=None, ulps=0))


def test_a_complex_stencil_is_one_kernel(device):
    def schrodinger(psi, potential):
        laplacian = psi.roll(1, 0) + psi.roll(-1, 0) - 2 * psi
        result = torch.zeros_like(psi)
        result[:, 1:] = (psi + 2j * (laplacian - potential * psi))[:, :-1]
        return result.T, torch.cat([psi, psi.flip(0)]).to(torch.complex64)[:20] * (potential > 0)

    psi = torch.complex(*whole_numbers(2, 20, 30, device=device))
    paired, *_ = check(schrodinger, psi, whole_numbers(30, device=device), aten_calls=None, ulps=0)
    assert paired["kernels"] == 1 and set(computed_by_aten(paired)) <= {"permute"}


def test_arithmetic_between_transforms_is_fused(device):
    def derivative(u, k):
        return torch.fft.irfft2(1j * k * torch.fft.rfft2(u) / (1 + k * k))

    u, k = noise(16, 16, device=device), noise(9, device=device)
    paired, *_ = check(derivative, u, k, aten_calls=None, ulps=32)
    left = left_to_older_eager(device, "div")
    assert paired["kernels"] == 1 + len(left)
    assert computed_by_aten(paired) == ["_fft_r2c", *left, "_fft_c2r"]


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_the_kernel_after_an_inverse_transform_normalises_it_as_eager_would(norm):
    def filtered(u):
        spectrum = torch.fft.rfft2(u)
        real = torch.fft.irfft2(spectrum, s=u.shape, norm=norm) * u
        return real, torch.fft.ifft(spectrum, dim=0, norm=norm) * 2

    job = job_for(filtered, noise(12, 15, device="cuda"))
    inverses = [node for node in fft.split_inverse_ffts(job.graph).nodes if "_fft_c2" in node.op]
    assert [node.args[2] for node in inverses] == [0, 0]
    check_job(job, aten_calls=None, ulps=0)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only MKL's passes are split")
@pytest.mark.parametrize(
    "options",
    [
        {"dim": (1, 2)},
        {"dim": (0, 1, 2), "norm": "ortho"},
        {"dim": (1, 0, 2), "s": (6, 5, 13), "norm": "forward"},
        {"dim": (0, 2), "s": (8, 6)},
    ],
)
def test_a_kernel_transposes_between_the_passes_of_an_inverse_transform(monkeypatch, options):
    monkeypatch.setattr(fft, "_WORTH_TRANSPOSING", 1)
    # It is not Hermitian, which shows the order of the passes.
    spectrum = torch.complex(noise(5, 6, 7), noise(5, 6, 7, seed=1))
    job = job_for(lambda z: torch.fft.irfftn(z, **options) * 2, spectrum)
    first, *_ = check_job(job, aten_calls=None)
    assert "aten._fft_c2c.default" in first["aten_calls"]
