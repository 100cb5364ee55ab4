"""Python as solvers write it is traced whole, and leaves what eager leaves."""

import abc
import cmath
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import operator
import os
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from capture.twins import State, diffuse, follow, laplacian
from helpers import assert_same, field, twin

from autofuse import autofuse
from autofuse._tuning import timing


class Wall(enum.Enum):
    OPEN = 1
    CLOSED = 2


class Scheme(str, enum.Enum):
    UPWIND = "upwind"


class Point(typing.NamedTuple):
    x: float
    u: torch.Tensor

    def moved(self):
        return self._replace(x=self.x + 1)


@dataclasses.dataclass(frozen=True)
class Grid:
    spacing: float
    shape: tuple = (6, 6)


@dataclasses.dataclass
class Variable:
    data: torch.Tensor
    grid: Grid = Grid(0.5)

    def __post_init__(self):
        assert isinstance(self.data, torch.Tensor)

    def __mul__(self, other):
        return Variable(self.data * other, self.grid)

    __rmul__ = __mul__

    def __neg__(self):
        return -1 * self

    def __add__(self, other):
        return Variable(self.data + other.data) if isinstance(other, Variable) else NotImplemented

    def __radd__(self, other):
        return Variable(other + self.data)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return cls(function(*(a.data if type(a) is cls else a for a in args), **(kwargs or {})))


class Model(abc.ABC):
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    @abc.abstractmethod
    def rate(self): ...

    def __call__(self, u):
        self.calls += 1
        return self.rate() * u


class Decay(Model):
    __slots__ = ()

    def rate(self):
        return 0.5

    def __call__(self, u):
        return super().__call__(u) + 1

    @classmethod
    def made(cls):
        return cls()

    @staticmethod
    def twice(u):
        return 2 * u


class Settings(dict):
    __getattr__ = dict.__getitem__


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Level(enum.IntEnum):
    FINE = 1


@dataclasses.dataclass
class Clock:
    t: float
    self_: int
    function: int


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, u):
        context.save_for_backward(u)
        return 2 * u + 1

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient


SETTINGS, WALL, LOG = Settings(nu=0.3), Wall.CLOSED, logging.getLogger("solver")
WAVELET, WEIGHTS = np.linspace(0, 1, 10_000), np.array([0.25, 0.5, 0.25])
ATTRIBUTES, OPTIONS, TAGS = Attributes(nu=0.3), {"nu": 0.3}, {"wall"}
RATES = {Wall.OPEN: 1.0, Wall.CLOSED: 2.0}


@contextlib.contextmanager
def halved(s):
    s.dt /= 2
    try:
        yield s.dt
    finally:
        s.dt *= 2


def neighbours(u):
    for axis in range(2):
        yield from (u.roll(shift, axis) for shift in (1, -1))


def keywords(u, /, *rest, scale=2, **named):
    return scale * u + sum(rest) + sum(named.values())


def closures(s):
    total = 0

    def add(u, weight=0.5):
        nonlocal total
        total = total + weight * u

    add(s.u), add(s.f, weight=s.dt)
    return total


def handles_errors(s):
    try:
        try:
            return s.u * s.missing
        finally:
            s.seen.append("finally")
    except (KeyError, AttributeError):
        try:
            {}["key"]
        except LookupError:
            return s.f * 2


def tries_a_signature(s):
    try:
        return laplacian(s.u, s.dt)
    except TypeError:
        return laplacian(s.u)


def imports(s):
    import math as m
    from os import path

    return s.u * m.pi * len(path.sep)


def unpacks(s):
    first, *middle, (a, b) = [s.u, s.f, s.u * 2, (s.n, s.dt)]
    return {**vars(Grid(b)), "first": first, "rest": [*middle, a]}


def loops(s):
    total, count = s.u * 0, 0
    for index, (a, b) in enumerate(zip([s.u, s.f], reversed((1, 2)), strict=True)):
        if index == 5:
            break
        total = total + a * b
    else:
        while (count := count + 1) < 3:
            total = total + count
    return total


def matches(s):
    match "wall":
        case "open":
            return s.u
        case "wall":
            return s.f * 2


def fills_a_cache(s):
    if not hasattr(s, "mask"):
        s.mask = (s.u > 0) * 1.0
    vars(s).setdefault("tables", {}).setdefault("twice", s.mask * 2)
    return s.mask * s.tables["twice"]


def keeps_a_history(s):
    s.seen.insert(0, s.u * 1)
    del s.seen[3:]
    return sum(w * u for w, u in zip((3, 2, 1), s.seen, strict=False))


def deletes(s):
    try:
        del s.absent
    except KeyError:
        return 1
    except AttributeError:
        return 2


def swaps(s):
    s.u, s.f = s.f, s.u


def with_a_context(s):
    with halved(s) as dt, torch.no_grad():
        s.f = s.f * dt
    with contextlib.suppress(KeyError):
        {}["absent"]


WHOLE = {
    "dataclass": lambda s: vars(torch.sin(0.5 * -Variable(s.u) + Variable(s.f)))["data"],
    "tensor_first": lambda s: (s.u + Variable(s.f)).data,
    "frozen_dataclass": lambda s: s.u * len({Grid(0.5), Grid(0.5)}) * (Grid(1.0) == Grid(s.dt)),
    "replace": lambda s: s.u * dataclasses.replace(Grid(1.0), spacing=s.dt).spacing,
    "named_tuple": lambda s: Point(s.dt, s.u * 2).moved(),
    "slots_and_super": lambda s: Decay.made()(s.u) + Decay.twice(s.f) * isinstance(Decay(), Model),
    "enum": lambda s: (
        s.u * (WALL is Wall.CLOSED) * WALL.value * RATES[WALL] * (Scheme.UPWIND == "upwind")
    ),
    "dict_subclass": lambda s: s.u * SETTINGS.nu * SETTINGS["nu"],
    "namespace": lambda s: types.SimpleNamespace(u=s.u * 2).u,
    "generators": lambda s: sum(neighbours(s.u)) + next(iter(neighbours(s.f))),
    "comprehensions": lambda s: (
        [s.u * k for k in (1, 2)],
        {k: s.f * k for k in range(2)},
        {2 * k for k in (1, 2)},
    ),
    "functional": lambda s: functools.reduce(
        operator.add, map(torch.sin, itertools.chain([s.u], [s.f]))
    ),
    "partial": lambda s: functools.partial(keywords, s.u, 1, scale=s.dt)(2, extra=s.f),
    "starred": lambda s: keywords(*[s.u, s.f], scale=3, other=s.n),
    "sorted": lambda s: sorted([(2, s.u), (1, s.f)], key=lambda pair: pair[0])[0][1] * 2,
    "text": lambda s: (f"{s.n:03d} {s.dt!r} {s.u.shape}", "%d" % s.n, str(s.n).zfill(3)),  # noqa: UP031
    "numpy": lambda s: s.u * np.sqrt(s.dt) * WAVELET[s.n] * WEIGHTS.sum() * np.arange(3)[1],
    "numpy_table": lambda s: s.u[np.argsort(WEIGHTS)] * torch.tensor(WEIGHTS)[0],
    "complex": lambda s: s.u * cmath.exp(0.1j * s.n) + s.f * np.exp(0.2j * s.n),
    "random": lambda s: s.u + torch.randn_like(s.u) * torch.rand(6),
    "custom_function": lambda s: Doubling.apply(s.u),
    "several_results": lambda s: (s.u.max(0).values, s.u.sort(1), s.f.unbind(), *s.f.chunk(2)),
    "rows": lambda s: [row * 2 for row in s.u],
    "reversed": lambda s: [row.add_(1) for row in reversed(s.u)],
    "any_keyword": lambda s: vars(Clock(t=s.dt, self_=s.n, function=1)),
    "self_as_dict": lambda s: s.u * ATTRIBUTES.nu,
    "union": lambda s: s.u * (OPTIONS | {"order": 2})["nu"],
    "environment": lambda s: s.u * float(os.environ.get("SOLVER_GAIN", "2")),
    "extend": lambda s: s.seen.extend([s.n, s.u * 2]),
    "sets_and_levels": lambda s: [s.u, s.f][Level.FINE] * (2 if TAGS and "wall" in TAGS else 3),
    "data": lambda s: s.trace.data.mul_(0.5) * 1,
    "silent_logger": lambda s: LOG.debug("step %d", s.n),
    **{
        f.__name__: f
        for f in (closures, handles_errors, tries_a_signature, with_a_context, imports)
    },
    **{
        f.__name__: f
        for f in (deletes, unpacks, loops, matches, fills_a_cache, keeps_a_history, swaps)
    },
}


@pytest.mark.parametrize("name", WHOLE)
def test_it_is_one_graph(fuse, name):
    LOG.isEnabledFor(logging.DEBUG)  # which fills the logger's cache

    def step(s):
        diffuse(s)
        return WHOLE[name](s)

    follow(fuse, step, causes=[])


def test_a_cached_function_runs_as_often_as_in_eager(fuse):
    @functools.lru_cache(1)
    def noise(size):
        built.append(size)
        return torch.randn(size)

    def step(u):
        return laplacian(u + noise(len(u)))

    outcomes = []
    for function in (fused := fuse(step), step):
        built = []
        noise.cache_clear(), torch.manual_seed(0)
        outcomes.append(([function(field(n, n)) for n in (3, 3, 4, 3)], built))
    assert_same(*outcomes)
    assert fused.report().winner == "pure" and "the cache of `noise`" in fused.report().notes[1]


def test_einops(fuse):
    einops = pytest.importorskip("einops")

    def step(s):
        diffuse(s)
        blocks = einops.rearrange(s.u, "(a b) c -> a b c", b=2)
        return einops.reduce(blocks, "a b c -> a c", "mean"), einops.repeat(s.f, "a b -> a b 2") * 1

    follow(fuse, step, causes=[])


def test_a_custom_function_keeps_its_backward_pass(fuse):
    def step(u):
        return laplacian(Doubling.apply(laplacian(u))).sin()

    fused, u = fuse(step), field(5, 5).requires_grad_()
    assert_same(*(torch.autograd.grad(each(u).sum(), u) for each in (fused, step)))
    report = fused.report()
    assert report.winner == "pure" and "backward pass of its own" in report.notes[1]


def at_the_step(s):
    s.u[2, 2] += s.trace[s.n]
    s.trace[s.n + 20] = s.u[4, 4]


def in_a_ring(s):
    s.ring[(s.n + 1) % 3] = 2 * s.ring[s.n % 3] - s.ring[(s.n - 1) % 3]


def in_a_list(s):
    s.pair[s.n % 2] = s.pair[(s.n + 1) % 2] * 0.5


def with_ring():
    s = State()
    s.ring, s.pair = field(3, 6, 6), [s.u * 2, s.f * 2]
    return s


@pytest.mark.parametrize(
    ("use", "graphs"),
    [
        (lambda s: s.u + s.ring[:, s.n % 6].sum(), 1),
        (lambda s: s.u[0] + s.trace[s.n : s.n + 6], 1),
        (lambda s: s.u * math.sin(0.1 * s.n) * min(s.n, 3), 1),
        (lambda s: s.u * 2 if s.n % 4 == 0 else None, 2),
        (in_a_ring, 1),
        (in_a_list, 1),
    ],
)
def test_numbers_that_the_step_advances_cost_no_race(fuse, races, device, use, graphs):
    def make():
        s = with_ring()
        vars(s).update({k: v.to(device) for k, v in vars(s).items() if torch.is_tensor(v)})
        s.pair = [each.to(device) for each in s.pair]
        return s

    follow(fuse, lambda s: (diffuse(s), use(s)), make, calls=14, causes=[])
    assert len(races) == graphs


def test_a_source_and_a_receiver_in_one_table(fuse, races, device):
    follow(fuse, lambda s: (diffuse(s), at_the_step(s)), lambda: State(device), 14, causes=[])
    assert len(races) == 1


class Base(State):
    k = 0.1

    def rate(self):
        return self.k


class Solver(Base):
    def step(self):
        self.u = self.u + self.rate() * laplacian(self.u)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, s: patch(Base.rate, "__code__", (lambda self: 0.2).__code__),
        lambda patch, s: patch(Base, "k", 0.2),
        lambda patch, s: patch(Solver, "k", 0.2, raising=False),
        lambda patch, s: patch(Solver, "k", property(lambda self: 0.2), raising=False),
        lambda patch, s: patch(Solver, "rate", lambda self: 0.2, raising=False),
        lambda patch, s: patch(s, "rate", lambda: 0.2),
        lambda patch, s: patch(s, "__class__", type("Other", (Solver,), {"k": 0.2})),
        lambda patch, s: setattr(type(s), "__bases__", (type("Other", (Solver,), {"k": 0.2}),)),
    ],
)
def test_a_change_to_a_class_shows_in_the_next_call(fuse, monkeypatch, change):
    solver = type("Own", (Solver,), {})()
    step = fuse(solver.step)
    step(), step()
    change(monkeypatch.setattr, solver)
    expected = solver.u + 0.2 * laplacian(solver.u)
    step()
    assert_same(solver.u, expected)
    assert step.report().winner == "pure"


def test_a_setter_that_is_added_later_runs(fuse, monkeypatch):
    solver, names = Solver(), []
    step = fuse(solver.step)
    step()
    monkeypatch.setattr(Base, "__setattr__", lambda self, name, value: names.append(name))
    step()
    assert names == ["u"]


def test_a_function_that_becomes_one_of_torchs(fuse):
    fused = fuse(lambda u, activation: u * (2 if activation is torch.nn.functional.relu else 1))
    for activation, factor in [(laplacian, 1), (torch.nn.functional.relu, 2)]:
        assert_same(fused(field(3), activation), field(3) * factor)
        assert fused.report().winner == "pure"


def test_a_module_sets_its_buffers_and_switches_gradients_off(fuse):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).double()
            self.register_buffer("memory", field(4, 4))

        @torch.no_grad()
        def forward(self):
            self.memory = self.layers(laplacian(self.memory))

    twin = copy.deepcopy(net := Net())
    fused = fuse(net)
    for _ in range(3):
        fused(), twin()
    assert_same(net.memory, twin.memory)
    (graph,) = fused.report().graphs
    assert len(fused.report().notes) == 2  # only the switch of the grad mode splits the call
    assert graph.winner == "pure" and "12 of the 12" in fused.report().notes[0]


def test_timing_leaves_the_users_objects_alone():
    class Tally:
        totals = torch.zeros(3, 6, 6, dtype=torch.float64)

    def step(s):
        for _ in range(10):
            diffuse(s)
        s.seen.append(s.n)
        if s.dt > 0.015:
            Tally.totals[s.n % 3] += s.u

    for dt, is_timed in [(0.01, True), (0.02, False)]:
        fused, ours, theirs = autofuse(step, candidates=["stencil"]), State(), State()
        ours.dt = theirs.dt = dt
        fused(ours)
        totals = Tally.totals.clone()
        Tally.totals.zero_(), step(theirs)
        assert_same((vars(ours), totals), (vars(theirs), Tally.totals), ulps=64)
        report = fused.report(wait=False)
        assert report.winner == "stencil" and ("in eager" in report.notes[0]) == is_timed
        Tally.totals.zero_()


def test_a_counter_that_is_a_tensor_can_be_timed(device, monkeypatch):
    # The timings really run, but on so small a grid either side may win.
    duel = timing.time_pair
    monkeypatch.setattr(timing, "time_pair", lambda *a, **k: duel(*a, **k)._replace(ratio=0.25))

    def step(u, history, count):
        history[count] = laplacian(laplacian(u))
        count += 1

    arguments = (
        field(4, 4, device=device),
        field(3, 4, 4, device=device),
        torch.tensor([0], device=device),
    )
    fused, expected = autofuse(step, candidates=["stencil"]), twin(arguments)
    fused(*arguments), step(*expected)
    assert fused.report(wait=False).winner == "stencil"
    assert_same(arguments, expected)
    assert [each.status for each in fused.report().trials if each.seconds] == ["ok", "ok"]


def test_a_module_keeps_its_type(fuse):
    class Net(torch.nn.Module):
        def forward(self, u):
            return laplacian(u) * (1 if type(self) is Net else 2)

    fused = fuse(Net())
    assert_same(fused(field(4, 4)), laplacian(field(4, 4)))
    assert fused.report().winner == "pure"


def test_objects_that_are_made_keep_their_class_and_their_aliasing(fuse):
    def step(s):
        variable, queue = Variable(laplacian(s.u)), s.seen
        queue.append(variable)
        shared = [variable, s]
        return shared, shared, variable.data[1:], lambda: variable

    fused, s = fuse(step), State()
    s.seen = collections.deque(maxlen=2)
    for _ in range(3):
        first, second, view, getter = fused(s)
        assert first is second and first[1] is s and first[0] is s.seen[-1] is getter()
        assert type(first[0]) is Variable and first[0].grid is Variable.grid
        assert view.data_ptr() == first[0].data[1].data_ptr()
    assert len(s.seen) == 2 and fused.report().winner == "pure"


def test_a_field_that_is_replaced_is_freed_at_once(fuse):
    solver = Solver()
    step = fuse(solver.step)
    gc.disable()
    try:
        for _ in range(3):
            old = weakref.ref(solver.u)
            step()
            assert old() is None
    finally:
        gc.enable()
