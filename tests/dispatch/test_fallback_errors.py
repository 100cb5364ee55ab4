"""AUTOFUSE_FALLBACK=error."""

import pytest
import torch
from helpers import check, field

from autofuse import autofuse


@pytest.fixture(autouse=True)
def forbidding(monkeypatch):
    monkeypatch.setenv("AUTOFUSE_FALLBACK", "error")


def smooth(u):
    return u + 0.1 * (u.roll(1) + u.roll(-1) - 2 * u)


def unchecked(u):
    return u.to(torch.complex32)


def nothing_fused(u):
    return torch.from_numpy(u.numpy() * 2)


def noisy_loop(u):
    for n in range(40):
        u = smooth(u)
        print(n)
    return u


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    ("function", "cause"),
    [(unchecked, "complex32"), (nothing_fused, "numpy"), (noisy_loop, "`print`")],
)
def test_every_such_call_raises_with_the_cause_and_the_line(fuse, monkeypatch, function, cause):
    fused = fuse(function)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"AUTOFUSE_FALLBACK is error.*{cause}") as raised:
            fused(field(8))
        assert f"in `{function.__name__}` at {__file__}:" in str(raised.value)
    monkeypatch.setenv("AUTOFUSE_FALLBACK", "eager")
    assert torch.equal(torch.view_as_real(fused(field(8)).cdouble()), _expected(function))


def _expected(function):
    return torch.view_as_real(function(field(8)).cdouble())


def test_splits_and_rare_iterations_in_python_are_allowed(fuse):
    def solve(u):
        print(smooth(u).sum().item())
        for _ in range(2):
            for n in range(60):
                u = smooth(u)
                if n % 30 == 29:
                    print(n)
        return u

    fused = fuse(solve)
    check(fused, field(8), winner="pure")
    assert any(note.startswith("the loop is compiled") for note in fused.report().notes)


def test_an_error_of_the_users_own_is_not_replaced(fuse):
    fused = fuse(lambda u, index: smooth(u)[index])
    for _ in range(2):  # while it is traced, and from the runner
        with pytest.raises(IndexError):
            fused(field(8), torch.tensor([8]))
        check(fused, field(8), torch.tensor([7]), winner="pure")


@pytest.mark.filterwarnings("ignore:autofuse")
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_compiler_that_fails_raises(monkeypatch, needs_gradient):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(RuntimeError, match=r"stencil \(failed\)"):
        autofuse(smooth)(field(8).requires_grad_(needs_gradient))


def test_modes(fuse, monkeypatch):
    monkeypatch.setenv("AUTOFUSE_MODE", "off")
    check(fuse(smooth), field(8), winner="eager")
    monkeypatch.setenv("AUTOFUSE_MODE", "frozen")
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="cache has no entry"):
        fuse(smooth)(field(8))


def test_a_misspelt_value_is_named(fuse, monkeypatch):
    monkeypatch.setenv("AUTOFUSE_FALLBACK", "erorr")
    with pytest.raises(ValueError, match="Did you mean 'error'"):
        fuse(nothing_fused)(field(8))
