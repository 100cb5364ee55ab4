import math
import operator
import os

import pytest
import torch
from fakes import FAKES
from hypothesis import HealthCheck, settings

from autofuse import autofuse
from autofuse._backends import REGISTRY, Candidate, torchscript
from autofuse._backends.inductor import why_not_inductor
from autofuse._dispatch.graphs import first_kernel, pending, tune
from autofuse._stencil.planning.schedule import SCHEDULES
from autofuse._tuning import timing
from autofuse._tuning.worker_client import WorkerClient

pytest.register_assert_rewrite("helpers")

# An internal error must fail the test, not fall back to eager.
os.environ["_AUTOFUSE_STRICT"] = "1"

# Test processes run side by side, and with a thread on every core each would wait for the others.
torch.set_num_threads(min(2, torch.get_num_threads()))
os.environ.update(OMP_NUM_THREADS=str(torch.get_num_threads()), OMP_WAIT_POLICY="passive")

RECENT_TORCH = torch.__version__ >= "2.11"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    obstacles = {
        "gpu": None if torch.cuda.is_available() else "no CUDA device",
        "recent_torch": None if RECENT_TORCH else "it describes torch 2.11 and later",
        "inductor": why_not_inductor(),
        "nnc_on_cpu": torchscript.NNC.why_not("cpu"),
        "half_on_cpu": _why_not_half_on_cpu(),
    }
    for item in items:
        reasons = [why for name, why in obstacles.items() if why and item.get_closest_marker(name)]
        for marker in item.iter_markers("torch_has"):
            reasons += [f"this torch has no torch.{n}" for n in marker.args if not _torch_has(n)]
        if reasons:
            item.add_marker(pytest.mark.skip(reason=reasons[0]))


def _why_not_half_on_cpu():
    try:
        one = torch.ones(1, dtype=torch.float16)
        one.floor().sqrt().clamp(0, 1).erf().atan2(one).hypot(one)
    except RuntimeError as error:
        return f"eager lacks float16 operators on the CPU: {error}"
    return None


def _torch_has(name):
    try:
        operator.attrgetter(name)(torch)
    except AttributeError:
        return False
    return True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("AUTOFUSE_CACHE", str(folder))
    monkeypatch.delenv("AUTOFUSE_MODE", raising=False)
    monkeypatch.delenv("AUTOFUSE_QUIET", raising=False)
    return folder


@pytest.fixture
def fake_candidates():
    """Make the backends in fakes.py valid candidates. They race before the real ones."""
    real = dict(REGISTRY)
    fakes = {name: Candidate(f"fakes:{name}") for name in FAKES}
    REGISTRY.clear()
    REGISTRY.update({"eager": real["eager"], **fakes, **real})
    yield
    for race in list(pending._all):  # at exit, their winners would be unknown
        race._close()
    pending._all.clear()
    REGISTRY.clear()
    REGISTRY.update(real)


@pytest.fixture
def rigged(monkeypatch, fake_candidates):
    """Race in this process, and let every challenger that is right win, whatever its speed."""
    second = timing.Timing(1.0, 0.0)
    monkeypatch.setattr(WorkerClient, "open", WorkerClient.move_in_process)
    # Otherwise, on a busy machine, a real time of eager's is compared with one of these.
    monkeypatch.setattr(first_kernel, "_SLOW_SECONDS", math.inf)
    monkeypatch.setattr(timing.Stopwatch, "__init__", lambda *args: None)
    monkeypatch.setattr(timing.Stopwatch, "batch", lambda self: 1.0)
    monkeypatch.setattr(timing.Stopwatch, "alone", lambda self: second)
    monkeypatch.setattr(
        timing, "time_pair", lambda *args, **_: timing.PairedTiming(second, second, 0.25, True)
    )


@pytest.fixture
def races(monkeypatch):
    """The Graphs that have been raced so far."""
    raced, race = [], tune.race

    def counted(job, *args):
        raced.append(job.graph)
        return race(job, *args)

    monkeypatch.setattr(tune, "race", counted)
    return raced


@pytest.fixture
def fuse(rigged):
    """A decorator under which the pure Graph itself serves, as the candidate "pure"."""
    return autofuse(candidates=["pure"])


@pytest.fixture
def one_schedule(monkeypatch):
    """For tests that race in this process, on graphs that are slow to compile."""
    for target, schedules in SCHEDULES.items():
        monkeypatch.setitem(SCHEDULES, target, schedules[:1])


@pytest.fixture
def quick_inductor(monkeypatch):
    """The same kernels, several times sooner.

    On a GPU Inductor builds only its source form. On a CPU all builds share precompiled headers,
    and the code that calls the kernels is not optimised.
    """
    if not why_not_inductor():
        from autofuse._backends import inductor_build

        options = inductor_build._quick_build_options() | {
            "aot_inductor.precompile_headers": True,
            "aot_inductor.compile_wrapper_opt_level": "O0",
        }
        monkeypatch.setattr(inductor_build, "_quick_build_options", lambda: options)
        monkeypatch.setattr(inductor_build, "_has_cuda_toolkit", lambda: False)
