"""Each reason for a split names the user's own function, file and line, and what to change."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import logging
import random
import sys
import textwrap
import typing

import numpy as np
import pytest
import torch
from helpers import field

ARRAY, LOG, FILE = np.ones(4), logging.getLogger(__name__), io.StringIO()


@typing.runtime_checkable
class HasSpacing(typing.Protocol):
    dx: float


@dataclasses.dataclass
class Scaled:
    u: torch.Tensor

    def __post_init__(self):
        self.scale = self.u.max().item()


def messages(fused):
    report = fused.report()
    return list(dict.fromkeys(filter(None, [report.reason, *report.notes])))


def place_of(function, offset=0):
    code = function.__code__
    return f"`{code.co_name}` at {code.co_filename}:{code.co_firstlineno + offset}:"


@pytest.mark.parametrize(
    ("function", "cause", "advice"),
    [
        (lambda u: u * isinstance(u, HasSpacing), "code of `typing`", "outside the decorated"),
        (lambda u: (inspect.signature(len), u * 2)[1], "`inspect.signature`", "outside the"),
        (lambda u: LOG.warning("step") or u * 2, "`logging.Logger.warning`", "once in many"),
        (lambda u: print(file=FILE) or u * 2, "`print`", "once in many steps"),
        (lambda u: u * random.gauss(0, 1), "`random.Random.gauss`", "`torch.randn`"),
        (lambda u: u * torch.randint(3, (4,)), "`randint`", "`torch.rand`"),
        (lambda u: u * np.pad(ARRAY, 1)[0], "pad`", "Use torch's functions"),
        (lambda u: np.sin(u), "`sin` reads a tensor's value", "Use torch's functions"),
        (lambda u: u * torch.from_numpy(ARRAY), "NumPy array", "`torch.tensor` once"),
        (lambda u: u * max(u.max(), 1.0), "reads a tensor's value", "`torch.where`"),
        (lambda u: u[u.argmax()], "reads a tensor's value", "Index with a 1-d tensor"),
        (lambda u: u[u > 0].mean(), "depends on the data", "Keep the full shape"),
        (lambda u: torch.linalg.inv(u.view(2, 2)), "raises on a bad matrix", "`inv_ex`"),
        (lambda u: torch.distributions.Normal(u, 1.0).mean, "normal.Normal`", "`torch.randn`"),
        (lambda u: Scaled(u).u, "in `__post_init__` at test_messages.py:", "Keep the value in"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_message_has_the_users_line_and_advice(fuse, function, cause, advice):
    fused = fuse(function)
    fused(field(4))
    first, *others = messages(fused)
    assert fused.report().winner == "eager" and cause in first and advice in first
    for each in (first, *others):
        assert f"(in {place_of(function)}" in each and "operand" not in each


@pytest.mark.parametrize("copy", [lambda fields: fields, dict], ids=["given", "made"])
def test_a_split_in_a_loop_over_a_dict_does_not_blame_the_dict(fuse, copy):
    def peaks(fields):
        return {name: (2 * u + 1).max().item() for name, u in copy(fields).items()}

    fused = fuse(peaks)
    assert fused({"u": torch.ones(9), "v": torch.zeros(9)}) == {"u": 3, "v": 1}
    loop, cause = fused.report().notes
    assert loop.startswith("the loop runs in Python") and cause.startswith("`.item()` reads")


def test_a_with_block_is_named_as_one(fuse):
    def step(u):
        with contextlib.redirect_stdout(FILE), np.errstate(all="ignore"):
            return u * 2

    fused = fuse(step)
    fused(field(4))
    assert any("Put the `with` block round the call" in each for each in messages(fused))
    assert all(place_of(step, 1) in each for each in messages(fused))


def test_a_function_that_cannot_be_read_names_the_statement_and_the_caller(fuse):
    def step(u):
        class Local:
            pass

        return u * 2

    fused = fuse(step)
    fused(field(4))
    (reason,) = messages(fused)
    assert f"`class` statement, at test_messages.py:{step.__code__.co_firstlineno + 1}" in reason
    assert f"`{sys._getframe().f_code.co_name}` at {__file__}" in reason


def test_a_cause_in_torchs_modules_is_reported_at_the_users_line(fuse):
    layer = torch.nn.RReLU()

    def step(u):
        return layer(u)

    fused = fuse(step)
    fused(field(4))
    (reason,) = messages(fused)
    assert "inside `torch.nn.modules.activation`" in reason and place_of(step, 1) in reason


SOLVER = """
    def integrate(rhs, u):
        for _ in range(2):
            u = u + rhs(u)
        return u

    def normalise(u):
        u = u / u.max().item()
        return u / u.sum().item()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Imports SOLVER from a folder of installed packages."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def install(name, imports=""):
        (folder / f"{name}.py").write_text(imports + textwrap.dedent(SOLVER))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield install
    sys.modules.pop("torch_solver", None), sys.modules.pop("plain_solver", None)


def rhs(u):
    return u / u.max().item()


def test_a_cause_in_an_installed_solver_names_both_lines(fuse, install):
    solver = install("torch_solver", "import torch")

    def step(u):
        return solver.normalise(u)

    fused = fuse(step)
    fused(field(4))
    assert len(messages(fused)) == 2  # the second is from a trace that resumes inside the solver
    for offset, each in enumerate(messages(fused), 1):
        assert place_of(step, 1) in each and f"inside {place_of(solver.normalise, offset)}" in each


def test_a_decorated_function_of_a_solver_names_the_line_that_called_it(fuse, install):
    fused = fuse(install("torch_solver", "import torch").normalise)
    fused(field(4))
    assert all(": fused(field(4)); inside `normalise`" in each for each in messages(fused))


def test_a_cause_in_a_solvers_callback_names_the_callback(fuse, install):
    solver = install("torch_solver", "import torch")
    fused = fuse(lambda u: solver.integrate(rhs, u))
    fused(field(4))
    assert f"(in {place_of(rhs, 1)}" in fused.report().reason


def test_a_library_that_runs_as_a_whole_advises_decorating_the_callback(fuse, install):
    solver = install("plain_solver")
    fused = fuse(step := lambda u: solver.integrate(rhs, u))
    fused(field(4))
    (reason,) = messages(fused)
    assert "`plain_solver.integrate`" in reason and "decorate your function instead" in reason
    assert place_of(step) in reason
