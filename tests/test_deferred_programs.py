"""Random stateful programs whose operators wait, against an eager twin."""

import random
import types

import pytest
import torch
from helpers import assert_same, field

from autofuse._dispatch.doors import Way
from autofuse._graph.memory import storage_id

pytestmark = pytest.mark.dynamo

#: Each holds a 6 x 6 tensor. Locals are dropped when the step ends, and attributes are kept.
PLACES = ["s.a", "s.b", "s.c", "s.d", "x", "y"]
#: `{w}` is a place that is rebound or written, `{p}` and `{q}` are read, and `{i}` is an index.
STATEMENTS = [
    # New tensors
    "{w} = 0.5 * {p} - 0.25 * {q}",
    "{w} = {p}.roll(1, 0) * s.dt + {q}.sin()",
    "{w} = torch.where({p} > 0.123, {q}, s.dt)",
    "{w} = torch.cat([{p}[:2], {q}[2:]])",
    "{w} = {p}[[5, 0, 1, 2, 3, 4]] / (1 + s.n)",
    "{w} = {p}.t().reshape(36).view(6, 6)",
    "{w} = {p}[{i}].expand(6, 6) + {q}[:, {i}, None]",
    "{w} = torch.zeros_like({p})",
    "{w} = 1 - {p}.contiguous()",
    # Aliases, some of which outlive their base
    "{w} = {p}",
    "{w} = {p}.t()",
    "{w} = {p}.detach()",
    "{w} = torch.stack([{p}, {q}])[1]",
    "{w}, y = torch.cat([{p}, {q}], 1).chunk(2, 1)",
    "{w} = s.history[{i}]",
    "{w} = s.wide[:, {i} : {i} + 6]",
    "{w} = s.history[s.n % 6]",
    "s.a, s.b = s.b, s.a",
    "s.kept.append({p}[{i}])",
    "s.kept = s.kept[-1:]",
    # Writes
    "{w} *= 0.75",
    "{w} += s.dt * {p}",
    "{w}.add_({w}, alpha=-0.5)",
    "{w}[1:-1] = 0.5 * ({p}[2:] + {q}[:-2])",
    "{w}[1:] = {w}[:-1].clone()",
    "{w}[0] = {w}[-1]",
    "{w}[:, {i}] = s.dt",
    "{w}[{i}, 0] = s.n",
    "{w}[s.n % 6] -= 0.5 * {p}[{i}]",
    "{w}[{p} > 0.123] = 0.5",
    "{w}.clamp_(-1, 1)",
    "{w}.diagonal().zero_()",
    "torch.mul({p}.cos(), 0.5, out={w})",
    "s.wide[:, 3:9] = {p} * 0.5",
    "s.trace[s.n] = {p}[{i}, 1]",
    "s.clock += s.dt",
    # Values and numbers
    "s.dt = 0.1 + 0.01 * ({p}[{i}, 2].item() > 0.123)",
    "s.dt *= 0.99",
    "{w} = {p} * (0.5 if {q}.sum() > 0.123 else s.clock * 0.1)",
    "s.kept.append(torch.tensor({p}[{i}].tolist(), dtype=torch.float64))",
    "s.kept.append(torch.from_numpy({p}.numpy().copy()))",
    "{w} = {p} + 0.1 * torch.rand(6, 6)",
]


def random_step(seed):
    generator = random.Random(seed)
    lines = ["s.e = s.e * 0.5 + s.a.cos() * 0.25 - s.e.roll(1, 1) * 0.125", "x, y = s.a * 1, s.b"]
    for statement in generator.choices(STATEMENTS, k=generator.randint(6, 16)):
        w, p, q = generator.choices(PLACES, k=3)
        lines.append(statement.format(w=w, p=p, q=q, i=generator.randrange(6)))
    text = "\n    ".join(["def step(s):", *lines, "s.n += 1", "return x"])
    namespace = {"torch": torch}
    exec(text, namespace)
    return namespace["step"], text


def new_state():
    s = types.SimpleNamespace(dt=0.1, n=0, kept=[], clock=field(), trace=field(20))
    s.history, s.wide, s.e = field(6, 6, 6, seed=1), field(6, 12, seed=2), field(6, 6, seed=3)
    s.a, s.b, s.c, s.d = field(6, 6, seed=4), field(6, 6, seed=5), s.history[0], s.history[1]
    return s


def sharing(values):
    """For each tensor, the first that lies in the same storage."""
    storages = [storage_id(value) for value in values if isinstance(value, torch.Tensor)]
    return list(map(storages.index, storages))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_step_follows_its_eager_twin(fuse, deferring, monkeypatch, seed):
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    step, text = random_step(seed)
    print(text)  # shown if it fails
    fused, ours, theirs, winners = fuse(step), new_state(), new_state(), set()
    for call in range(9):
        outcomes = []
        for function, s in [(fused, ours), (step, theirs)]:
            torch.manual_seed(call)
            values = [function(s), *vars(s).values(), *s.kept]
            outcomes.append((values, sharing(values)))
        assert_same(*outcomes, ulps=64, scale=4)
        winners.add(fused.report().winner)
    assert list(fused._dispatcher._doors.opened) == [Way.DEFERRING]
    assert "pure" in winners, fused.report()
