"""Whatever a function reads, a change to it must show in the next call."""

import collections
import contextlib
import functools
import importlib
import math
import types
import warnings

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import assert_same, check, check_fallback, field

from autofuse import _torch
from autofuse._dispatch import entry_point

SOURCE = """
import math
import torch
import torch.nn.functional as F

GAIN = 2.0
MODE = "constant"
TABLE = [1.0, -2.0, {"last": 1.0}]
WEIGHTS = torch.arange(4.0, dtype=torch.float64)

def helper(u, shift=1, *, power=2):
    return u.roll(shift) ** power

def step(u):
    padded = F.pad(u[None, None], (1, 1), mode=MODE)[0, 0]
    curvature = TABLE[0] * padded[:-2] + TABLE[1] * u + TABLE[2]["last"] * padded[2:]
    return GAIN * curvature + WEIGHTS * helper(u) + abs(-math.pi)
"""


@pytest.fixture
def solver():
    module = types.ModuleType("solver")
    exec(SOURCE, vars(module))
    return module


@pytest.mark.parametrize(
    "change",
    [
        "GAIN = 3.0",
        "GAIN = 3",
        "GAIN = torch.tensor(3.0)",
        "MODE = 'circular'",
        "TABLE[1] = 5.0",
        "TABLE[2]['last'] = 5.0",
        "TABLE = [0.0, 1.0, {'last': 2.0}]",
        "WEIGHTS += 1",
        "WEIGHTS = torch.ones(4, dtype=torch.float64)",
        "WEIGHTS = torch.ones(1, dtype=torch.float64)",
        "helper = lambda u: -u",
        "helper.__code__ = (lambda u, shift=1, *, power=2: u * shift).__code__",
        "helper.__defaults__ = (2,)",
        "helper.__kwdefaults__['power'] = 3",
        "abs = lambda x: 100.0",
    ],
)
def test_a_change_outside_the_function_is_seen(fuse, solver, change):
    fused, u = fuse(solver.step), field(4)
    before = check(fused, u, winner="pure")
    exec(change, vars(solver))
    assert not torch.equal(check(fused, u, winner="pure"), before)


def test_a_deleted_global_raises_as_in_eager(fuse, solver):
    fused = fuse(solver.step)
    check(fused, field(4), winner="pure")
    del solver.GAIN
    with pytest.raises(NameError, match="GAIN"):
        fused(field(4))


def test_new_values_of_an_outside_tensor_need_no_race(fuse, solver, races):
    fused = fuse(solver.step)
    for seed in range(3):
        solver.WEIGHTS = field(4, seed=seed)
        check(fused, field(4), winner="pure")
    assert len(races) == 1


def test_members_of_the_users_modules(fuse, solver):
    fused = fuse(lambda u: solver.helper(u) * solver.GAIN * np.pi)
    check(fused, field(4), winner="pure")
    solver.GAIN, solver.helper = 7.0, torch.cos
    check(fused, field(4), winner="pure")


def test_closures(fuse):
    gain = 2.0
    fused = fuse(lambda u: sum(u * gain * k for k in range(3)))
    check(fused, field(4), winner="pure")
    gain = field(4, seed=1)
    check(fused, field(4), winner="pure")


def test_a_function_argument_made_anew_for_each_call(fuse, races):
    fused = fuse(lambda rhs, u: u + rhs(u))
    for rate in (0.1, 0.2, 0.3, 0.4):
        check(fused, lambda u: rate * u, field(4), winner="pure")  # noqa: B023
    assert len(races) == 2


def test_two_functions_with_the_same_code_and_other_globals(fuse, solver):
    other = types.FunctionType(solver.step.__code__, {**vars(solver), "MODE": "replicate"})
    fused = fuse(lambda f, u: f(u))
    assert not torch.equal(
        *(check(fused, f, field(4), winner="pure") for f in (solver.step, other))
    )


def test_recursion(fuse):
    def sweeps(u, count):
        return sweeps(u.roll(1) + u, count - 1) if count else u

    for count in (3, 2):
        check(fuse(sweeps), field(4), count, winner="pure")


def test_shape_stride_and_dtype_each_get_their_own_graph(fuse, races):
    fused = fuse(lambda u: u * u.shape[0] + (1 if u.is_contiguous() else 2))
    square = field(3, 3)
    calls = [square, square.t(), square.float(), square[:2], square.long(), square[:0]]
    for u in calls * 2:
        check(fused, u, winner="pure")
    assert len(races) == len(calls)


def test_equal_values_of_other_types_are_told_apart(fuse):
    fused, u = fuse(lambda u, k: u * k), torch.arange(4)
    for factor in (1, 1.0, True, 1 + 0j, np.float64(1), np.int64(1)):
        check(fused, u, factor, winner="pure")
    keyed = fuse(lambda u, table: u * next(iter(table)))
    for key in (1, 1.0, True):
        check(keyed, u, {key: None}, winner="pure")


def test_the_identity_of_arguments(fuse):
    fused, u = fuse(lambda a, b: a + 1 if a is b else a - b), field(3)
    for pair in [(u, u), (u, u.clone()), (u, u[:])] * 2:
        check(fused, *pair, winner="pure")
    lists, first = fuse(lambda u, a, b: u + (a is b)), [1]
    for pair in [(first, [1]), (first, first)] * 2:
        check(lists, u, *pair, winner="pure")


def test_objects_keep_their_identity(fuse):
    def scaled(factor):
        return lambda u: u * factor

    first, second = (collections.namedtuple("Boundary", "value") for _ in range(2))
    for chosen, other in [
        (first(0.0), first(0.0)),
        (first, second),
        (functools.partial(torch.mul, other=2), functools.partial(torch.mul, other=2)),
        (scaled(1.0), scaled(1.0)),
        (math.sin, math.cos),
    ]:
        fused, u = fuse(lambda u, given: u + 1 if given is chosen else u - 1), field(3)  # noqa: B023
        for given, sign in [(other, -1), (chosen, 1)] * 2:
            assert_same(fused(u, given), u + sign)
            assert fused.report().winner == "pure"


def test_a_method_added_to_tensor_is_read_like_any_other(fuse, monkeypatch):
    spacing = [1.0]
    monkeypatch.setattr(torch.Tensor, "ddx", lambda u: u / spacing[0], raising=False)
    fused = fuse(lambda u: u.ddx() * 2)
    for spacing[0] in (1.0, 0.5):
        check(fused, field(3), winner="pure")


def test_the_default_dtype(fuse):
    fused = fuse(lambda u: u + torch.ones(3) / 3)
    check(fused, torch.arange(3), winner="pure")
    torch.set_default_dtype(torch.float64)
    try:
        assert check(fused, torch.arange(3), winner="pure").dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.torch_has("set_default_device")
def test_the_default_device(fuse, device):
    fused, u = fuse(lambda u: (u * 2, torch.ones(3))), field(3, device=device)
    check(fused, u, winner="pure")
    with torch.device(device):
        assert check(fused, u, winner="pure")[1].device.type == device
    with torch.device("meta"):
        assert fused(u)[1].is_meta
    assert "meta" in fused.report().reason


def test_a_default_tensor_type_on_a_gpu_shares_no_trace(fuse, monkeypatch):
    for owner in (_torch, _torch.modes):
        monkeypatch.setattr(owner, "default_tensor_device", lambda: kind)
    fused = fuse(lambda u: (u * 2, torch.ones(3)))
    for kind, count in [("cpu", 1), ("cuda", 2), ("cpu", 2)]:
        fused(field(3))
        assert len(fused._dispatcher.serving) == count, kind


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*set_default_tensor_type")
def test_the_default_tensor_type(fuse):
    fused, u = fuse(lambda u: (u * 2, torch.ones(3))), field(3, device="cuda")
    assert not check(fused, u, winner="pure")[1].is_cuda
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        assert check(fused, u, winner="pure")[1].is_cuda
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def test_autocast_and_inference_mode(fuse, device):
    fused, u = fuse(lambda u: (u @ u).sum(0)), field(4, 4, dtype=torch.float32, device=device)
    contexts = [contextlib.nullcontext, torch.inference_mode, torch.no_grad]
    for context in [*contexts, lambda: torch.autocast(device, torch.bfloat16)] * 2:
        with context():
            result = check(fused, u, winner="pure")
            assert result.is_inference() == torch.is_inference_mode_enabled()


def test_grad_mode_needs_a_race_only_where_it_shows(fuse, races):
    blind, seeing = fuse(lambda u: u * 2), fuse(lambda u: u * torch.is_grad_enabled())
    for enabled in (True, False):
        with torch.set_grad_enabled(enabled):
            check(blind, field(3), winner="pure"), check(seeing, field(3), winner="pure")
    assert len(races) == 3


def test_inference_tensors_are_written_only_where_eager_allows(fuse):
    fused = fuse(lambda u: u.mul_(2))
    with torch.inference_mode():
        u = field(3) + 0
        check(fused, u, winner="pure")
    twin = u.clone()
    with pytest.raises(RuntimeError, match="inference tensor"):
        fused(u)
    assert_same(u.clone(), twin * 2)  # eager raises after it has written


def test_no_grad_and_parameters(fuse):
    fused, u = fuse(lambda u: (u**3).sum()), torch.nn.Parameter(field(3))
    with torch.no_grad():
        assert not check(fused, u, winner="pure").requires_grad
    assert fused(u).requires_grad and fused.report().winner == "pure"


def test_transforms_and_tracers_see_the_plain_function(fuse):
    def plain(u):
        return u.sin() * u

    fused, u = fuse(plain), field(3)
    check(fused, u, winner="pure")
    transforms = getattr(torch, "func", None) or importlib.import_module("functorch")
    assert_same(transforms.vmap(fused)(field(2, 3)), plain(field(2, 3)))
    assert_same(transforms.grad(lambda u: fused(u).sum())(u), u.cos() * u + u.sin())
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fused(forward_ad.make_dual(u, torch.ones_like(u)))).tangent
    assert_same(tangent, u.cos() * u + u.sin())
    assert "forward-mode" in fused.report().reason
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its deprecation
        traced = torch.jit.trace(lambda u: fused(u), u, check_trace=False)
    assert "torch.jit.trace" in fused.report().reason
    assert_same(traced(u + 1), plain(u + 1))


@pytest.mark.torch_has("compile")
def test_torch_compile_sees_the_plain_function(fuse):
    fused, u = fuse(lambda u: u.sin() * u), field(3)
    check(fused, u, winner="pure")
    compiled = torch.compile(lambda u: fused(u) + 1, backend="eager", fullgraph=True)
    assert_same(compiled(u), u.sin() * u + 1)


def test_unusual_tensors_run_eagerly(fuse):
    class Tagged(torch.Tensor):
        pass

    fused = fuse(lambda u: u * 2)
    check(fused, field(3), winner="pure")
    for _ in range(2):
        assert type(fused(field(3).as_subclass(Tagged))) is Tagged
        assert "subclass" in fused.report().reason
        assert fused(field(3).to("meta")).is_meta
        assert_same(fused(field(3).to_sparse()).to_dense(), field(3) * 2)
        assert "sparse" in fused.report().reason
        check_fallback(fused, (field(3) * 1j).conj(), because="conjugated")
        check(fused, field(3), winner="pure")


def test_endless_signatures_meet_the_limits(fuse, races, monkeypatch):
    monkeypatch.setattr(entry_point, "MAX_SPECIALIZATIONS", 3)
    monkeypatch.setattr(entry_point, "MAX_SHAPES", 12)
    fused = fuse(lambda u: u * math.e)
    for size in [*range(1, 20), 2]:
        check(fused, field(size), winner="pure" if size <= 12 else "eager")
    assert len(races) == 12
    fused = fuse(lambda u, kind: u * math.e * kind.gain)
    for count in range(1, 6):
        kind = type(f"Kind{count}", (), {"gain": 2})
        check(fused, field(3), kind, winner="pure" if count <= 3 else "eager")
    assert "too many signatures" in fused.report().reason


def test_a_monkey_patched_torch_function_is_read_like_any_other(fuse, monkeypatch):
    gains, fused = [2.0], fuse(lambda u: torch.sinh(u))
    check(fused, field(3), winner="pure")
    monkeypatch.setattr(torch, "sinh", lambda u: u * gains[0])
    for gains[0] in (2.0, 3.0):
        check(fused, field(3), winner="pure")
