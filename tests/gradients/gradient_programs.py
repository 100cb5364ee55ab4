"""Random time loops, whose gradients are compared with eager's.

cd tests; python -m gradients.gradient_programs FIRST COUNT [DEVICE]
"""

import contextlib
import math
import random
import sys
import types
from unittest import mock

import torch
import torch.nn.functional as F
from seed_runner import compare_loops
from torch.utils.checkpoint import checkpoint

from autofuse._dispatch import loop_specialization
from autofuse._dispatch.autograd import memory_budget
from autofuse._dispatch.loops import chunks

SHAPE, ROWS = (6, 7), 30
HEADERS = [
    "for n in range(steps):",
    "for n in range(steps):",
    "for n, a in enumerate(wavelet[:steps]):",
    "while (n := n + 1) < steps:",
]
#: X, Y and Z stand for fields.
UPDATES = [
    "X = 0.5 * X + 0.2 * k * (Y.roll(1, 0) - Z.roll(-1, 1))",
    "X = (X + Y * nu).tanh()",
    "X, Y = 0.9 * X - 0.5 * Y + 0.1 * k * X.roll(1, 1), X",
    "X[1:-1, 1:-1] = 0.4 * X[2:, 1:-1] + k[1:-1, 1:-1] * (Y[1:-1, :-2] * 0.3)",
    "X += 0.1 * (k + Y.roll(2, 1)).sin()",
    "X[0] = Y[1]; X[:, -1] = 0.3",
    "X, Y = Y, X",
    "X, Y, Z = Y, Z, 0.5 * (X + Z.flip(0))",
    "X = F.pad(Y.sin(), (1, 1, 1, 1))[1:-1, 2:] * k + 0.1 * X",
    "X = F.pad(Y[None], (1, 1, 1, 1), mode='replicate')[0, :-2, 1:-1] * 0.6 + 0.3 * X",
    "X = F.pad(Y[None], (2, 0, 0, 1), mode='reflect')[0, 1:, :-2] * 0.6 + 0.3 * X.cos()",
    "X = F.pad(0.9 * Y + 0.1, (1, 1, 1, 1))[1:-1, 1:-1]",
    "X = 0.8 * Y - 0.1 * Y.mean() + 0.1 * Z.sum(0) * nu",
    "X = X * 0.9; X[rows, columns] += wavelet[:10] * 0.1",
    "X = (0.5 * Y).index_add(0, rows.abs(), 0.1 * Z[rows].sin())",
    "X = 0.3 * X + F.conv2d(Y[None, None], taps, padding=1)[0, 0].tanh()",
    "X = torch.where(Y > 0.2, X * k, 0.5 * Y.detach())",
    "X = (Y + 0.1 * Z).clamp(-0.7, 0.8)",
]
EXTRAS = [
    "X = X * 1; X[2, 3] += wavelet[n]",
    "X = X + 0.1 * math.sin(n) * k",
    "X = X + 0.1 * forcing[n]",
    "X = X + 0.1 * forcing[n // 2, :, 3, None]",
    "record[:, n] = X[3, :4]",
    "record[0, n] += X.sum()",
    "traces.append(X[2])",
    "traces.append(X[rows, columns][:7])",
    "X = X * 1; states.append(X); X = X * 1",
    "s.kept.append(X.square().sum())",
    "s.kept.append((X * 2)[1])",
    "s.kept.append(X.detach().abs().max().item())",
    "s.kept.append((X * 0).sqrt())",
    "s.kept.append(X)",
    "loss = loss + (X[1] - forcing[n, 0]).square().sum()",
    "s.last = X * k",
    "if n % 11 == 5: s.kept.append(X * 1)",
    "if X.detach().sum() > 9: break",
    "X = X * (1 / (1 + X.abs().max().item()))",
    "for _ in range(2): X = 0.5 * (X + X.roll(1, 1))",
    "X = checkpoint(lambda a, b: (a * b).sin(), X * 1, k, use_reentrant=False)",
]
_NEEDING = ("u", "v", "w", "k", "nu", "taps", "wavelet", "forcing")


def source(seed):
    draw = random.Random(seed)
    names = [draw.choice([name, name, f"s.{name}"]) for name in "uvw"]
    lines = [
        *draw.choices(UPDATES, k=draw.randint(1, 3)),
        *draw.choices(EXTRAS, k=draw.randint(0, 2)),
    ]
    draw.shuffle(lines)
    header = draw.choice(HEADERS)
    lines += ["X = X + a * 0.1"] * (", a in" in header)
    for number, line in enumerate(lines):
        for placeholder, name in zip("XYZ", draw.sample(names, 3), strict=True):
            line = line.replace(placeholder, name)
        lines[number] = line
    body = "".join(f"        {line}\n" for line in lines)
    results = ["loss", "record", *draw.sample(names, draw.randint(0, 3))]
    results += [f"torch.stack({name})" for name in ("traces", "states") if name in body]
    return (
        "def program(s, u, v, w, k, nu, taps, wavelet, forcing, record, rows, columns, steps):\n"
        f"    n, loss, traces, states = 0, 0.0, [], []\n    {header}\n{body}"
        f"    return {', '.join(results)}\n"
    )


def inputs(seed, device):
    generator = torch.Generator().manual_seed(seed)
    shapes = [SHAPE] * 4 + [(), (1, 1, 3, 3), (ROWS,), (ROWS, *SHAPE)]
    made = (torch.rand(shape, generator=generator, dtype=torch.float64) - 0.4 for shape in shapes)
    return {name: each.to(device) for name, each in zip(_NEEDING, made, strict=True)}


def simulate(function, given, steps):
    """Every tensor that the call shows."""
    u, v, w, *others = (given[name] for name in _NEEDING)
    state = types.SimpleNamespace(u=u * 0.5, v=v * 0.5, w=w * 0.5, kept=[], last=None)
    rows = torch.tensor([0, 5, -2, 3, 1, 2, -5, 4, 3, 0], device=u.device)
    fields, record = [u * 1, v * 1, w * 1], u.new_zeros(4, ROWS) * u.sum().detach()
    results = function(state, *fields, *others, record, rows, torch.arange(10).to(rows) % 7, steps)
    shown = [*results, *fields, state.u, state.v, state.w, state.last, *state.kept]
    return [each for each in shown if torch.is_tensor(each)]


def loss_of(shown, seed):
    draw = random.Random(seed)
    terms = [x for x in shown if draw.random() < 0.5]
    return sum((x * torch.arange(x.numel()).to(x).cos().view(x.shape)).sum() for x in terms), terms


def by_autograd(function, given, needing, steps, seed):
    shown = simulate(function, given := with_leaves(given, needing), steps)
    loss, _ = loss_of(shown, seed)
    flags = [each.requires_grad for each in shown]
    wanted = [*(given[name] for name in needing), *(each for each in shown if each.requires_grad)]
    if not getattr(loss, "requires_grad", False):
        return flags, shown
    return flags, shown, torch.autograd.grad(loss, wanted, allow_unused=True)


def twice(function, given, needing, steps, seed):
    loss, _ = loss_of(simulate(function, given := with_leaves(given, needing), steps), seed)
    leaves = [given[name] for name in needing]
    if not getattr(loss, "requires_grad", False):
        return None
    slopes = torch.autograd.grad(loss.sin(), leaves, create_graph=True, allow_unused=True)
    size = sum(each.square().sum() for each in slopes if each is not None)
    found = torch.autograd.grad(size, leaves, allow_unused=True)
    return slopes, [
        torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves, strict=True)
    ]


def under_checkpoint(function, given, needing, steps, seed):
    def loss(*leaves):
        shown = simulate(function, given | dict(zip(needing, leaves, strict=True)), steps)
        return loss_of(shown, seed)[0] + leaves[0].sum()

    leaves = [given[name].clone().requires_grad_() for name in needing]
    # Without checkpointing too, since with it eager overlooks a write to a saved tensor.
    losses = loss(*leaves), checkpoint(loss, *leaves, use_reentrant=False)
    return [torch.autograd.grad(each, leaves, allow_unused=True) for each in losses]


def under_transforms(function, given, needing, steps, seed):
    def loss(varied, fields):
        return (
            loss_of(simulate(function, given | fields | varied, steps), seed)[0] + fields["u"].sum()
        )

    fields = {name: torch.stack([given[name], given[name].cos()]) for name in "uvw"}
    varied = {name: given[name] for name in needing}
    return torch.vmap(torch.func.grad_and_value(loss), (None, 0))(varied, fields)


def with_leaves(given, needing):
    return given | {name: given[name].clone().requires_grad_() for name in needing}


def assert_close(ours, theirs, where):
    assert type(ours) is type(theirs), f"{where}: {type(ours)} for {type(theirs)}"
    if isinstance(theirs, dict):
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, (list, tuple)):
        assert len(ours) == len(theirs), where
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_close(*pair, f"{where}[{number}]")
    elif torch.is_tensor(theirs):
        limit = 1e-9 * max(theirs.detach().abs().nan_to_num(0, 0, 0).max().item(), 1e-3)
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=limit, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
    else:
        assert ours == theirs, where


def check(seed, decorate, device="cpu"):
    """The iterations that ran in a compiled loop, and the report. It raises on a difference."""
    namespace = {"torch": torch, "math": math, "F": F, "checkpoint": checkpoint}
    exec(text := source(seed), namespace)
    draw, eager, compiled, run = (
        random.Random(seed),
        namespace["program"],
        [],
        loop_specialization.LoopSpecialization.run,
    )
    scenarios = [by_autograd] * 4 + [twice, under_checkpoint]
    scenario = draw.choice(scenarios + [under_transforms] * hasattr(torch, "func"))
    needing = draw.sample(_NEEDING[3:], draw.randint(1, 4)) + draw.sample("uvw", draw.randint(0, 2))
    needing = [name for name in needing if scenario is not under_transforms or name not in "uvw"]

    def counted(self, *args):
        compiled.append((finished := run(self, *args)).done)
        return finished

    fused, budget = decorate(eager), draw.choice([0, 3000, 1 << 30])
    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(loop_specialization.LoopSpecialization, "run", counted)
        )
        patches.enter_context(
            mock.patch.object(chunks.ChunkRunner, "longest", lambda _: 8 + seed % 40)
        )
        patches.enter_context(mock.patch.object(memory_budget, "_available", lambda _: 4 * budget))
        for steps in 28, 21:
            arguments = inputs(seed + steps, device), needing, steps, seed + steps
            try:
                theirs = scenario(eager, *arguments)
            except RuntimeError:  # eager forbids some of these writes, and `.item()` under vmap
                continue
            where = f"seed {seed}, {scenario.__name__} by {needing}, {steps} steps:\n{text}"
            assert_close(scenario(fused, *arguments), theirs, where)
    return sum(compiled), fused.report(wait=False)


if __name__ == "__main__":
    sys.exit(bool(compare_loops(check, source, *sys.argv[1:])))
