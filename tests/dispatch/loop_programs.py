"""Generates time loops with reductions, scatters and effects, and compares each with eager.

    cd tests; python -m dispatch.loop_programs FIRST COUNT [DEVICE]

Their values stay small whole numbers, so any difference is a bug.
"""

import contextlib
import io
import math
import random
import sys
import types
from unittest import mock

import torch
from seed_runner import compare_loops

from autofuse._dispatch import loop_specialization

ROWS = 45
HEADERS = [
    "for n in range(steps):",
    "for n in range(3, 2 * steps, 2):",
    "for n, a in enumerate(table[:steps]):",
    "for n, a in zip(range(steps), numbers):",
    "while (n := n + 1) < steps:",
    "while s.t < 0.25 * steps:",
]
#: X, Y and Z stand for fields.
UPDATES = [
    "X = (Y.roll(1, 0) - 2 * Z.roll(-1, 1) + X) % 7",
    "X = (X + Y * 2) % 5",
    "X[1:-1, 1:-1] = (X[2:, 1:-1] + Y[1:-1, :-2] * 3) % 7",
    "X += Y.roll(2, 1); X %= 9",
    "X[0] = Y[1]; X[:, -1] = 3",
    "X, Y = Y, X",
    "X, Y, Z = Y, Z, (X + Z.flip(0)) % 7",
    "X = torch.nn.functional.pad(Y + 1, (1, 1, 1, 1))[1:-1, 1:-1] % 6",
    "X = (Y - Y.sum() + Z.amax(0) + X.min()) % 7",
    "X = (Y + (Y * Z).sum(1, keepdim=True) + (Z > 5).any()) % 8",
    "X[rows, columns] += 2; X %= 7",
    "X[rows[:2], columns[:2]] = Y[rows[:2], 0]",
    "X = Y.index_add(0, rows.abs(), Z[rows]) % 7",
    "X = (Y + Y[(Z[:, 0].long() + rows[0]) % 9]) % 7",
    "X[Y > 4] = 1",
    "X[Y > 3] = Z[Y > 3]",
]
EXTRAS = [
    "X[2, 3] += table[n % 45]; X %= 7",
    "X = (X + n + numbers[n % 45]) % 7",
    "X = X + round(3 * math.sin(n)); X %= 7",
    "X[n % 36, 3] += table[n % 45]; X %= 7",
    "X[n // 3, -n % 7 - 5] = Y[2, n % 40] + 1; X %= 7",
    "X[..., n] *= 2; X %= 7",
    "X[5, n : n + 4] = 3",
    "X[n % 30 : n % 30 + 3, n % 7] -= Y[1, :3]; X %= 7",
    "X[n % 30 : n % 30 + 3, n % 38 : n % 38 + 2] += Y[:3, :2]; X %= 7",
    "X[n % 36] = X[(n + 1) % 36].clone()",
    "X[steps // 2, steps] += 1; X %= 7",
    "row = X[n % 36, 1:-1]; X[3] = 1; row += 2; Y[0, 2:] = row * 2 % 7",
    "record[:, n % 45] = X[steps // 3, :4]",
    "s.kept.append(X[n % 36, 2].item())",
    "s.kept.append(X[n % 36])",
    "X[1] = forcing[n % 45, 1]",
    "X = (X + forcing[(n + 1) % 45]) % 7",
    "forcing[n % 45] = Y",
    "record[:, n % 45] = X[3, :4]",
    "record[0, n] = X.sum()",
    "s.kept.append(X[rows, columns])",
    "s.kept.append(X)",
    "s.kept.append((n, s.t, X.max().item()))",
    "s.count += n % 3",
    "s.pair = (X * 2, s.t)",
    "s.last = X",
    "if n % 7 == 0: print(n, X[0, 0].item())",
    "if n % 9 == 4: s.kept.append(X.clone())",
    "if n % 11 == 5: continue",
    "if X[4, 4] + Y[5, 5] + X[0, 1] > 14: break",
    "if float(X[1, 1] + X[2, 2]) > 10: s.count += 1",
    "k = max(X[3].max().item(), 2.0); s.t += k / 16; Y = (Y + k) % 7",
    "s.share = 3 / (X[1, 2].item() + X[2, 1].item() + Y[3, 3].item())",
    "for _ in range(3): X = (X + X.roll(1, 1)) % 5",
    "for _ in range(20): X = (X + X.roll(1, 0)) % 5",
]


def source(seed):
    draw = random.Random(seed)
    names = [draw.choice([name, f"s.{name}"]) for name in "uvw"]
    lines = [
        *draw.choices(UPDATES, k=draw.randint(1, 3)),
        *draw.choices(EXTRAS, k=draw.randint(0, 3)),
    ]
    draw.shuffle(lines)
    header = draw.choice(HEADERS)
    lines = ["n += 1"] * ("s.t" in header) + ["s.t += 0.25"] + lines
    lines += ["X[0, 0] = a"] * (", a in" in header)
    for number, line in enumerate(lines):
        for placeholder, name in zip("XYZ", draw.sample(names, 3), strict=True):
            line = line.replace(placeholder, name)
        lines[number] = line
    results = ", ".join(["n", *draw.sample(names, draw.randint(1, 3))])
    body = "".join(f"        {line}\n" for line in lines)
    parameters = "s, u, v, w, rows, columns, table, numbers, forcing, record, steps"
    return f"def program({parameters}):\n    n = 0\n    {header}\n{body}    return {results}\n"


def arguments(seed, steps, device):
    generator = torch.Generator().manual_seed(seed)

    def whole(*shape, low=0, high=7, dtype=torch.float64):
        return torch.randint(low, high, shape, generator=generator).to(device, dtype)

    u, v, w, *own = (whole(36, 40) for _ in range(6))
    state = types.SimpleNamespace(**dict(zip("uvw", own, strict=True)), t=0.0, count=0, kept=[])
    rows = torch.randperm(36, generator=generator)[:12].to(device) - 17
    columns, numbers = whole(12, low=-40, high=40, dtype=torch.int64), whole(ROWS).tolist()
    tables = whole(ROWS), numbers, whole(ROWS, 36, 40), whole(4, ROWS)
    return state, u, v, w, rows, columns, *tables, steps


def described(value, seen):
    """Its contents, and which of its tensors are one object."""
    if torch.is_tensor(value):
        is_new = id(value) not in seen
        return seen.setdefault(id(value), len(seen)), is_new and (value.stride(), value.tolist())
    if isinstance(value, types.SimpleNamespace):
        value = sorted(vars(value).items())
    if isinstance(value, (list, tuple)):
        return [described(each, seen) for each in value]
    return repr(value)


def outcome(function, args):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = function(*args)
        except (IndexError, ZeroDivisionError) as error:
            result = type(error)
    return described((args, result), {}), printed.getvalue()


def check(seed, decorate, device="cpu"):
    """The iterations that ran in a compiled loop, and the report. It raises on a difference."""
    namespace = {"torch": torch, "math": math}
    exec(text := source(seed), namespace)
    eager, compiled, run = namespace["program"], [], loop_specialization.LoopSpecialization.run

    def counted(self, *args):
        compiled.append((finished := run(self, *args)).done)
        return finished

    fused = decorate(eager)
    with mock.patch.multiple(
        loop_specialization.LoopSpecialization, run=counted, limit=lambda _: 5 + seed % 20
    ):
        for steps in 40, 23:
            ours, theirs = (
                outcome(f, arguments(seed + steps, steps, device)) for f in (fused, eager)
            )
            assert ours == theirs, f"seed {seed}, {steps} steps:\n{text}"
    return sum(compiled), fused.report(wait=False)


if __name__ == "__main__":
    sys.exit(bool(compare_loops(check, source, *sys.argv[1:])))
