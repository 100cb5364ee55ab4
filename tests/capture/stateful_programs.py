"""Generate solvers with state, and compare each with eager while its state is changed between
calls.

    cd tests; python -m capture.stateful_programs FIRST COUNT [DEVICE]

runs COUNT seeds, and prints the share of their operators that ran fused. Each Graph's pure nodes
run without a race, so that the verifier cannot hide a fault of the tracer from the comparison.
"""

import collections
import contextlib
import dataclasses
import gc
import io
import math
import os
import random
import sys
import tempfile
import textwrap
import traceback
import types
from unittest import mock

import numpy as np
import torch

PRELUDE = """
import collections, contextlib, dataclasses, functools, math, sys
import numpy as np
import torch

GAIN, CALLS, TABLE = 0.5, 0, {"a": 0.25}
Pair = collections.namedtuple("Pair", "low high")

def lap(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u

def shifts(u, count):
    for k in range(count):
        yield u.roll(k, 0)

def counter():
    count = 0
    def tick(by=1):
        nonlocal count
        count += by
        return count
    return tick

@functools.lru_cache
def weight(k):
    return 1 / (1 + k)

@contextlib.contextmanager
def noted(log):
    log.append("enter")
    try:
        yield
    finally:
        log.append("exit")

class Halving:
    def __init__(self, owner):
        self.owner = owner
    def __enter__(self):
        self.owner.dt /= 2
    def __exit__(self, kind, error, trace):
        self.owner.dt *= 2
        return kind is IndexError

@dataclasses.dataclass
class Wrapped:
    data: torch.Tensor
    offset: float = 0.0
    def __add__(self, other):
        return Wrapped(self.data + getattr(other, "data", other), self.offset + 0.5)
    def __rmul__(self, factor):
        return dataclasses.replace(self, data=factor * self.data)

class Slotted:
    __slots__ = ("value", "hits")
    def __init__(self, value):
        self.value, self.hits = value, 0

class Base:
    rate = 0.1
    def damp(self, u, by=0.9):
        return by * u

class Solver(Base):
    def __init__(self, fields):
        self.u, self.v, self.w, self.ring, self.trace = fields
        self.dt, self.t, self.n, self.z = 0.05, 0.0, 0, 1 + 0j
        self.nu, self.coefficients = np.float64(0.3), np.array([0.5, 0.25, 0.125])
        self.log, self.other, self.options = [], [0.5], {"gain": 1.0}
        self.recent = collections.deque(maxlen=2)
        self.buffers, self.pair = [self.u * 2, self.u * 3], Pair(0.1, self.v * 1)
        self.slotted, self.wrapped, self.tick = Slotted(self.w * 1), Wrapped(self.w * 2), counter()
        self.index, self.mode, self.flag, self.cache = torch.tensor([0, 2]), "wall", True, None
    @property
    def scale(self):
        return self.dt * self.rate
    @scale.setter
    def scale(self, value):
        self.options["scale"] = value
    @functools.cached_property
    def mask(self):
        return (self.w > 0) * 1.0
    def damp(self, u, by=0.9):
        return super().damp(u, by) + 0.01
    def largest(self, u):
        return 1 + u.abs().max().item()
"""

FIELDS = ["self.u", "self.v", "self.w", "a", "b"]
TENSORS = [
    *FIELDS,
    "lap({T})",
    "({T} + {T})",
    "({N} * {T})",
    "({T} - {N})",
    "torch.tanh({T})",
    "{T}.roll(1, 0)",
    "{T}.t()",
    "{T}.clamp(max={N})",
    "torch.where({T} > {N}, {T}, {T})",
    "self.damp({T})",
    "self.damp({T}, by={N})",
    "self.buffers[self.n % 2]",
    "self.ring[(self.n + 1) % 3]",
    "self.pair.high",
    "self.slotted.value",
    "({N} * self.wrapped + {T}).data",
    "(self.mask * {T})",
    "sum(shifts({T}, 2))",
    "torch.stack([k * a for k in (1, 2)]).mean(0)",
    "({T} * self.z).real",
    "({T} + self.trace[self.n % 7])",
    "({T} + self.trace[self.n % 3 : self.n % 3 + 4])",
    "({T} + 0.1 * torch.rand_like(self.u))",
    "({T} if {C} else {T})",
    "(lambda y, k={N}: y * k)({T})",
    "({T} + torch.tensor(self.coefficients).sum().to(a.device))",
    "({T} / self.largest({T}))",
]
NUMBERS = [
    *("0.5", "self.dt", "self.t", "self.nu", "self.rate", "self.scale", "GAIN", "x", "self.n"),
    "TABLE['a']",
    "self.options.get('gain', 2.0)",
    "self.pair.low",
    "self.other[-1]",
    "self.coefficients[self.n % 3]",
    "math.sin({N})",
    "min({N}, {N})",
    "({N} * {N})",
    "weight(self.n % 2)",
    "(len(self.log) % 3)",
    "getattr(self, 'extra', 0.25)",
    "(self.tick() % 4)",
]
CONDITIONS = [
    *("self.flag", "self.n % 3 == 0", "self.mode == 'wall'", "self.t > 0.12", "not self.log"),
    *("self.u is self.v", "'scale' in self.options", "isinstance(self.rate, float)"),
    *("({C} and {C})", "({C} or {C})", "{N} < {N}"),
]
STATEMENTS = [
    "{F} = torch.tanh({T})",
    "{F} = {F} + 0.1 * lap({T}).tanh()",
    "{F} += 0.1 * torch.sin({T})",
    "{F}[1:-1] = {T}[1:-1].cos()",
    "{F}[0, 0] = {N}",
    "{F}[self.n % 4] += 0.5",
    "{F}, {F} = {F}, {F}",
    "self.ring[self.n % 3] = {T}.tanh()",
    "self.trace[self.n % 7] = {T}[1, 1].tanh()",
    "self.buffers[self.n % 2] = {T}.tanh()",
    "self.buffers.reverse()",
    "self.n += 1",
    "self.t += self.dt",
    "self.z *= complex(math.cos(self.dt), math.sin(self.dt))",
    "x = math.cos({N})",
    "self.flag = not self.flag",
    "self.scale = {N}",
    "self.extra = math.cos({N})",
    "self.log.append({T}[0].clone())",
    "self.log.append((self.n, [{N}]))",
    "self.other.append(math.cos({N}))",
    "self.recent.append({N})",
    "self.options[f'key{{self.n % 2}}'] = {N}",
    "self.options.pop('scale', None)",
    "self.slotted.hits += 1",
    "self.slotted.value = {T}.tanh()",
    "self.wrapped = 0.5 * self.wrapped + {T}.tanh()",
    "self.pair = self.pair._replace(high={T}.tanh())",
    "CALLS += 1",
    "TABLE['a'] = math.cos({N})",
    "if self.cache is None:\n    self.cache = {T} * 2\na = a + self.cache",
    "if {C}:\n{B}",
    "if {C}:\n{B}\nelse:\n{B}",
    "for k in range(2):\n{B}",
    "for k, y in enumerate(self.buffers):\n    b = b + k * y",
    "with torch.no_grad():\n{B}",
    "with noted(self.log):\n{B}",
    "with Halving(self):\n{B}",
    "try:\n{B}\nexcept (IndexError, KeyError) as error:\n    self.log.append(type(error).__name__)",
    "try:\n{B}\nfinally:\n    self.slotted.hits += 10",
    "if self.n % 5 == 4:\n    return {T}",
    "x = math.cos(self.options['gain'])",
]
#: Each of these splits the call, or may raise.
SPLITS = [
    "x = 1 / (1 + {T}.abs().max().item())",
    "if {T}.sum() > 0.123:\n{B}",
    "y = {N}\nprint(f'step {{self.n}}: {{y:.3f}}')",
    "a = a + {T}[self.index].sum()",
    "{T}[self.index]",
    "a = a + {T}[self.u > 0.123].sum().tanh()",
    "b = torch.linalg.solve(4 * torch.eye(4).to(a) + {T}.tanh() / 2, {T})",
    "self.coefficients[0] = math.cos({N})",
    "{K} = 0\nwhile {K} < 3 and float({T}.sum()) < 1.23:\n    {K} += 1\n{B}",
    "if self.n == 3:\n    raise ValueError(f'at {{self.n}}')",
    "self.log.append([y.sum().item() for y in self.buffers])",
    "x = math.cos(sum(float(y[0, 0]) for y in shifts(b, 2)))",
]
MEDDLING = [
    *("s.dt *= 0.5", "s.u = s.u * 0.5", "s.v = s.u", "s.v = s.v.clone()", "s.w = s.u.t()"),
    *("s.rate = 0.3", "Solver.rate = 0.2", "Base.rate = 1", "GAIN = 0.75", "s.mode = 'open'"),
    "Base.damp.__code__ = (lambda self, u, by=0.9: u * by * by).__code__",
    "Solver.damp.__defaults__ = (0.5,)",
    "s.damp = lambda u, by=1.0: -u",
    "lap = lambda u: u.flip(0) - u",
    "s.index = torch.tensor([0, 9])",
    "s.index = torch.tensor([1, 1])",
    "s.options = {}",
    "s.options = TABLE",
    "s.log.clear()",
    "s.buffers[0] = s.u",
    "s.coefficients[1] = 0.75",
    "s.nu = 0.25",
    "vars(s).pop('mask', None)",
    "s.cache = None",
    "s.n += 1",
]
CALLS = 7


def fill(template, rng, depth, splits):
    class Holes(dict):
        def __missing__(self, kind):
            if kind == "K":  # a counter that no inner loop resets
                return f"turns{depth}"
            if kind == "B":
                return textwrap.indent(block(rng, depth + 1, splits, rng.randint(1, 2)), "    ")
            options = {"T": TENSORS, "N": NUMBERS, "C": CONDITIONS, "F": FIELDS}[kind]
            if depth > 1:
                options = [each for each in options if "{" not in each]
            if not splits:
                options = [each for each in options if "largest" not in each]
            return fill(rng.choice(options), rng, depth + 1, splits)

    return template.format_map(Holes())


def block(rng, depth, splits, count):
    options = STATEMENTS + SPLITS * splits + STATEMENTS[:3] * 3
    options = [each for each in options if depth < 2 or "{B}" not in each]
    return "\n".join(fill(rng.choice(options), rng, depth, splits) for _ in range(count))


def source(seed):
    rng = random.Random(seed)
    body = block(rng, 0, seed % 2, rng.randint(3, 9))
    result = fill(
        rng.choice(["{T}", "({T}, {N})", "Wrapped({T})", "self", "dict(a=a, b=[a, b])"]), rng, 1, 0
    )
    start = "global CALLS\na, b, x = self.u * 1, self.v * 2, argument"
    lines = f"{start}\n{body}\nself.n += 1\nreturn {result}"
    meddling = [rng.choice(MEDDLING) if rng.random() < 0.3 else "" for _ in range(CALLS)]
    return f"def step(self, argument):\n{textwrap.indent(lines, '    ')}\n", meddling


class World:
    def __init__(self, text, device):
        self.names = {"__name__": "generated"}
        with mock.patch.dict(sys.modules, generated=types.ModuleType("generated")):
            exec(compile(PRELUDE + text, "generated.py", "exec"), self.names)
        generator = torch.Generator().manual_seed(0)
        shapes = [(4, 4)] * 3 + [(3, 4, 4), (7,)]
        fields = [
            torch.randn(s, dtype=torch.float64, generator=generator, device="cpu") for s in shapes
        ]
        self.names["s"] = self.names["Solver"]([each.to(device) for each in fields])
        self.step = self.names["step"]

    def call(self, count, meddling):
        """All that the user can see afterwards."""
        exec(meddling, self.names)
        torch.manual_seed(count)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                outcome = self.step(self.names["s"], 0.1 * (1 + count // 2))
            except (IndexError, KeyError, ValueError, RuntimeError) as error:
                outcome = type(error).__name__, str(error)
        outside = [self.names[name] for name in ("s", "CALLS", "TABLE")]
        return outcome, outside, printed.getvalue(), torch.rand(1).item(), torch.is_grad_enabled()


def compare(ours, theirs, where, seen):
    """Values and types, and also which objects are identical and which tensors share memory."""
    assert type(ours).__name__ == type(theirs).__name__, (where, ours, theirs)
    if isinstance(theirs, (float, complex)):
        assert abs(ours - theirs) <= 1e-7 * (1 + abs(theirs)), (where, ours, theirs)
    elif isinstance(theirs, tuple):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            compare(*pair, f"{where}[{index}]", seen)
    elif theirs is None or isinstance(theirs, (int, str, np.generic)):
        assert ours == theirs, (where, ours, theirs)
    elif not are_paired(id(ours), id(theirs), where, seen):
        seen.setdefault("kept", []).append((ours, theirs))
        if isinstance(theirs, torch.Tensor):
            assert (ours.stride(), ours.storage_offset()) == (
                theirs.stride(),
                theirs.storage_offset(),
            ), where
            starts = (t.data_ptr() - t.storage_offset() * t.element_size() for t in (ours, theirs))
            are_paired(*((start,) for start in starts), where, seen)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
            assert torch.equal(ours, theirs) or ours.allclose(theirs, 1e-7, 1e-7, True), where
        else:
            compare(contents(ours), contents(theirs), where, seen)


def are_paired(ours, theirs, where, seen):
    was_seen = ("ours", ours) in seen
    assert seen.setdefault(("ours", ours), theirs) == theirs, f"{where} is aliased"
    assert seen.setdefault(("theirs", theirs), ours) == ours, f"{where} is not aliased"
    return was_seen


def contents(value):
    if isinstance(value, (list, collections.deque, np.ndarray)):
        return tuple(value)
    if isinstance(value, types.FunctionType):
        return tuple(cell.cell_contents for cell in value.__closure__ or ())
    if hasattr(value, "__slots__"):
        return tuple(getattr(value, name) for name in value.__slots__)
    return tuple((value if isinstance(value, dict) else vars(value)).items())


@dataclasses.dataclass
class Tally:
    calls: int = 0
    #: The calls that were one graph, and those with at least one fused graph.
    whole: int = 0
    fused: int = 0
    #: Eager's operators, and those of them that ran inside a fused graph.
    operators: int = 0
    fused_operators: int = 0


def run(seed, tally, device="cpu"):
    from autofuse import autofuse

    text, meddling = source(seed)
    ours, theirs = World(text, device), World(text, device)
    try:
        for count in range(CALLS):
            if count in (0, 5):  # the second decorator loads the first one's traces
                ours.step = autofuse(ours.names["step"])
            with counting() as operators:
                expected = theirs.call(count, meddling[count])
            compare(ours.call(count, meddling[count]), expected, "", {})
            report = ours.step.report()
            tally.calls += 1
            tally.operators += len(operators)
            if report.source != "fallback":
                tally.fused += 1
                tally.whole += len(report.notes) == 1
                tally.fused_operators += min(int(report.notes[0].split()[0]), len(operators))
    except Exception as error:
        raise AssertionError(f"seed {seed}, call {count}, after {meddling}:\n{text}") from error


@contextlib.contextmanager
def counting():
    from autofuse import _torch
    from autofuse._graph.operators import is_view

    operators = []

    def count(operator, args, kwargs):
        operators.extend([operator] * (not is_view(str(operator))))
        return operator(*args, **kwargs)

    with _torch.dispatch_mode(count):
        yield operators
    del operators[-2:]  # those of `World.call` itself


@contextlib.contextmanager
def pure_graphs():
    from fakes import FAKES

    from autofuse import Report, Trial
    from autofuse._backends.protocol import Artifact, Job
    from autofuse._dispatch.graphs.compiler import GraphCompiler
    from autofuse._dispatch.graphs.request import CompiledGraph

    def compile(self, request):
        trials = (Trial("eager", "ok", 1.0), Trial("pure", "ok", 0.5))
        runner = FAKES["pure"].load(
            Job(request.graph(), request.inputs, request.device), Artifact(b"fake")
        )
        return CompiledGraph(runner, Report("pure", "tuned", None, trials), request.graph())

    with mock.patch.object(GraphCompiler, "compile", compile):
        yield


def main(first, count, device="cpu"):
    tally, failures = Tally(), 0
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as cache, pure_graphs():
            os.environ.update(AUTOFUSE_CACHE=cache, _AUTOFUSE_STRICT="1")
            try:
                run(seed, tally, device)
            except AssertionError as error:
                failures += 1
                print(error, *traceback.format_exception(error.__cause__, limit=-3), flush=True)
    share = math.floor(100 * tally.fused_operators / tally.operators)
    print(f"{count} programs, {failures} differ. {share}% of the operators ran fused. {tally}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
