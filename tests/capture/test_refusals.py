"""What cannot be traced runs eagerly, exactly once a call, and the report says where."""

import inspect
import random
import time

import numpy as np
import pytest
import torch
from helpers import assert_same, check, check_fallback, field, run_script

from autofuse._capture import recorder

CALLS = 0
HISTORY = []
ARRAY = np.ones(4)
SCALE = torch.tensor(2.0)


def item(u):
    return u * (0.5 / u.abs().max().item())  # here


def branch(u):
    if u.sum() > 0:  # here
        return u
    return -u


def to_float(u):
    return u * float(u[0])  # here


def to_numpy(u):
    return u * u.numpy().sum()  # here


def global_item(u):
    return u * SCALE.item()  # here


def tensor_of_tensors(u):
    return u * torch.tensor([u.max()])  # here


def list_of_indices(u):
    return u[None, [u.argmax(), u.argmin()]]  # here


def only_a_list_of_indices(u):
    return u[[u.argmax(), u.argmin()] * 20]  # here


def write_at_a_list_of_indices(u):
    (u * 2)[[u.argmax(), u.argmin()] * 20] = u[0]  # here


def array_of_tensors(u):
    return u * torch.asarray([u.max()])  # here


def split_points(u):
    return torch.tensor_split(u, u.argmax()[None])[0] + 1  # here


def formatted(u):
    return u * len(f"{u[0]}")  # here


def masked(u):
    return u[u > 0]  # here


def unique(u):
    return torch.unique(u) + 1  # here


def offset(u):
    return u + u.storage_offset()  # here


def strided(u):
    return u.as_strided((2,), (2,)) + 1  # here


def inverse(u):
    return torch.linalg.inv(u.view(2, 2)) + 1  # here


def numpy_array(u):
    return u * torch.as_tensor(ARRAY)  # here


def clock(u):
    return u * (time.time() > 0)  # here


def python_random(u):
    return u * (random.random() < 2)  # here


def makes_a_leaf(u):
    return u * torch.ones(4, requires_grad=True).detach()  # here


def in_a_helper(u):
    return item(u) + 1


@pytest.mark.parametrize(
    ("function", "because"),
    [
        (item, "`.item()`"),
        (branch, "reads a tensor's value"),
        (to_float, "reads a tensor's value"),
        (to_numpy, "`.numpy()`"),
        (global_item, "`.item()`"),
        (tensor_of_tensors, "`tensor` reads a tensor"),
        (list_of_indices, "reads a tensor"),
        (only_a_list_of_indices, "reads a tensor"),
        (write_at_a_list_of_indices, "reads a tensor"),
        (array_of_tensors, "reads a tensor"),
        (split_points, "reads a tensor"),
        (formatted, "reads a tensor"),
        (masked, "depends on the data"),
        (unique, "depends on the data"),
        (offset, "`.storage_offset`"),
        (strided, "as_strided"),
        (inverse, "`inv_ex`"),
        (numpy_array, "NumPy array"),
        (clock, "`time.time`"),
        (python_random, "`random.Random.random`"),
        (makes_a_leaf, "gradients"),
        (in_a_helper, "`.item()`"),
    ],
)
def test_the_reason_and_the_line(fuse, races, function, because):
    fused = fuse(function)
    for seed in range(3):
        check_fallback(fused, field(6, seed=seed)[seed : seed + 4], because=because)
    lines, first = inspect.getsourcelines(item if function is in_a_helper else function)
    marked = next(number for number, line in enumerate(lines, first) if "# here" in line)
    assert f"{__file__}:{marked}:" in fused.report().reason
    assert not races and fused.report().graphs == ()


def test_side_effects_happen_once_a_call(fuse, capsys):
    count = 0

    def counts(u):
        global CALLS
        CALLS += 1
        return u + 1

    def counts_nearby(u):
        nonlocal count
        count += 1
        return u + 1

    def rebinds(state):
        state["u"] = state["u"] + 1

    before, state = CALLS, {"u": torch.zeros(1)}
    HISTORY.clear()
    for function, argument, winner in [
        (counts, field(1), "pure"),
        (counts_nearby, field(1), "pure"),
        (lambda u: HISTORY.append(u + 1), field(1), "pure"),
        (lambda u: print("step"), field(1), "eager"),
        (rebinds, state, "pure"),
    ]:
        fused = fuse(function)
        fused(argument), fused(argument)
        assert fused.report().winner == winner
    assert (CALLS - before, count, len(HISTORY), state["u"].item()) == (2, 2, 2, 2)
    assert capsys.readouterr().out == "step\n" * 2


def test_a_refusal_on_one_branch_leaves_the_other_fused(fuse, races):
    fused = fuse(lambda u, step: u / float(u.max()) if step % 10 == 0 else u * 2)
    for step in range(25):
        check(fused, field(3), step, winner="pure" if step % 10 else "eager")
    assert len(races) == 1


def test_random_numbers_are_eagers_and_tuning_draws_none(fuse, device):
    def kick(u, size):
        first = torch.rand(3, device=u.device)
        return u + size * torch.randn_like(u).mul_(2), first, torch.randn(2)

    fused, u = fuse(kick), field(40, device=device)
    torch.manual_seed(1)
    expected = [kick(u, size) for size in (0.1, 0.2, 0.3)]
    torch.manual_seed(1)
    assert_same([fused(u, size) for size in (0.1, 0.2, 0.3)], expected)
    assert fused.report().winner == "pure"


def test_other_random_operators_run_eagerly(fuse):
    fused = fuse(lambda u: torch.poisson(u.abs()))
    torch.manual_seed(1)
    expected = fused.__wrapped__(field(40))
    torch.manual_seed(1)
    assert_same(fused(field(40)), expected)
    assert "random" in fused.report().reason


def test_limits_on_size(fuse, monkeypatch):
    check_fallback(fuse(lambda u, table: u * sum(table)), field(3), [1.0] * 5000, because="4096")
    loop = [1.0]
    loop.append(loop)
    assert_same(fuse(lambda u, table: u * table[1][0])(field(3), loop), field(3))
    monkeypatch.setattr(recorder, "MAX_OPERATORS", 50)
    check_fallback(fuse(lambda u: sum(u for _ in range(99))), field(3), because="50 operators")


def test_ordinary_python_is_accepted(fuse):
    @fuse
    def busy(u, *rest, scale=2, **named):
        if u.ndim != 1:
            raise ValueError(f"{u.ndim:d} axes")
        first, *others = rest
        terms = {name: value * scale for name, value in sorted(named.items())}
        total = sum(a * b for a, b in zip(others, terms.values(), strict=False))

        def shifted(k):
            nonlocal total
            total = total + first
            return u.roll(k)

        count = 0
        while (count := count + 1) < 3:
            if count in {1, 5} and not isinstance(scale, torch.Tensor):
                continue
            total = total + torch.stack([*map(shifted, range(count))]).sum(0)
        return total[..., ::2] if 0 < count <= 3 else None

    check(busy, field(4), field(4, seed=1), field(4, seed=2), gain=field(4, seed=3), winner="pure")


def test_a_first_operator_that_imports_a_module_from_c(tmp_path):
    script = """
        import torch
        from autofuse._capture.tracer import trace_graph

        graph, _ = trace_graph(lambda x: torch.where(x > 0, x, 0.5), torch.ones(3))
        print(graph.nodes[-1].op)
    """
    assert run_script(tmp_path / "run.py", script)[0] == "aten.where.self\n"


def test_a_growing_list_needs_one_trace(fuse):
    log = []
    fused = fuse(lambda u: log.append(u + 1))
    for _ in range(20):
        fused(field(1))
    assert len(log) == 20 and len(fused._dispatcher.serving) == 1


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name",
    ["complex32", pytest.param("float8_e5m2", marks=pytest.mark.torch_has("float8_e5m2"))],
)
def test_a_dtype_that_cannot_be_checked_runs_eagerly(fuse, name):
    narrow, wide = getattr(torch, name), torch.complex64 if "complex" in name else torch.float32
    u = field(8).to(wide)
    for function, argument in [
        (lambda u: (u * 2).to(narrow), u),
        (lambda u: u.to(wide) * 2, u.to(narrow)),
    ]:
        fused = fuse(function)
        assert torch.equal(fused(argument).to(wide), function(argument).to(wide))
        assert fused.report().source == "fallback" and name in fused.report().reason
    check(fuse(lambda u: u.to(narrow).to(wide) * 2), u, winner="pure", ulps=0)
