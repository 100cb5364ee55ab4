"""Large calls that Dynamo would split: the Python runs as it is, and the operators wait."""

import concurrent.futures
import copy
import cProfile
import ctypes
import functools
import gc
import pickle
import subprocess
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_same, field, run_script
from torch.utils import cpp_extension

from autofuse._deferral import call, learning, sharing
from autofuse._deferral.functions import FUNCTIONS, Need
from autofuse._dispatch import deferring_door, doors, tune
from autofuse._dispatch.doors import Way

pytestmark = pytest.mark.dynamo


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    yield
    assert sys.getprofile() is None and not torch.overrides._get_current_function_mode_stack()


def laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


class State:
    def __init__(self, device="cpu"):
        self.u, self.f = field(6, 6, device=device), field(6, 6, seed=1, device=device)
        self.trace, self.dt, self.n, self.seen = field(40, device=device), 0.01, 0, []


def diffuse(s):
    """Leaves both a write and a new tensor waiting."""
    s.u += s.dt * laplacian(s.u)
    s.f = 0.5 * s.f + 0.1 * laplacian(s.f)
    s.n += 1


def follow(fuse, step, ours=None, theirs=None, calls=6):
    ours, theirs, fused = ours or State(), theirs or State(), fuse(step)
    for _ in range(calls):
        results = []
        for function, solver in [(fused, ours), (step, theirs)]:
            torch.manual_seed(solver.n)
            results.append((function(solver), vars(solver)))
        assert_same(*results, ulps=64)
    assert next(iter(fused._dispatcher._doors.opened)) is Way.DEFERRING
    assert fused.report().winner == "pure", fused.report()
    return fused.report()


class Wrapped:
    """As in solvers that carry a grid with every tensor."""

    def __init__(self, data):
        self.data = data

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return cls(function(*(getattr(a, "data", a) if type(a) is cls else a for a in args)))


class Reflecting:
    def __rpow__(self, other):
        return other.sum().item()


class Subclass(torch.Tensor):
    pass


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, u):
        return 2 * u + 1


def in_a_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def through_an_address(tensor):
    address = tensor.data_ptr()
    tensor += 1
    return ctypes.c_double.from_address(address).value


def through_an_array(tensor):
    array = tensor.numpy()
    before = tensor * 2
    array[0, 0] = 7
    tensor += 1
    return before, float(array[1, 1])


def from_an_array(tensor):
    array = np.ones((6, 6))
    result = tensor * torch.from_numpy(array)
    array += 1
    return result


def under(context, function):
    def run(tensor):
        with context():
            inside = function(tensor)
        return inside, function(tensor)

    return run


def with_another_default_dtype(tensor):
    before = torch.ones(6, 6) + 1
    torch.set_default_dtype(torch.float64)
    after = torch.ones(6, 6) + 1
    torch.set_default_dtype(torch.float32)
    return before, after


def with_gradients(tensor):
    leaf = tensor.detach().requires_grad_()
    return torch.autograd.grad((leaf * leaf).sum(), leaf)


def with_a_bad_index(tensor):
    try:
        return tensor[(tensor[0] * 0 + 9).long()]
    except IndexError:
        return "caught"


def with_a_bad_shape(tensor):
    try:
        return tensor + tensor[1:]
    except RuntimeError as error:
        return str(error)


def with_running_statistics(tensor):
    mean, variance = tensor[0] * 0, tensor[0] * 0 + 1
    return torch.nn.functional.batch_norm(tensor, mean, variance, training=True), mean, variance


def hides_its_operators(tensor):
    with torch._C.DisableTorchFunction():
        return tensor * 2


def writes_through_data(tensor):
    tensor.data.mul_(2)
    return tensor + 1


def changes_its_shape(tensor):
    result = tensor * 2
    return result.unsqueeze_(0) + result.transpose_(1, 2)


def resizes_its_result(tensor):
    return torch.add(tensor, 1, out=torch.empty(0, dtype=tensor.dtype))


@functools.cache
def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(laplacian), torch.jit.script(torch.nn.Softplus())


USES = {
    "item": lambda t: t[1, 1].item(),
    "branch": lambda t: 1 if t[1, 1] > 0 else 2,
    "tolist": lambda t: torch.tensor(t.tolist()),
    "text": lambda t: (f"{t[0, 0]:.3f}", repr(t)),
    "numpy": lambda t: torch.tensor(np.sin(np.asarray(t))),
    "numpy_of_a_list": lambda t: torch.tensor(np.array([t[0, 0], t[0, 1]])),
    "tensor_of_tensors": lambda t: torch.tensor([t[0, 0], t[0, 1]]),
    "old_constructor": lambda t: torch.Tensor([t[0, 0], t[0, 1]]),
    "old_alias": lambda t: torch.autograd.Variable(t * 2) + 1,
    "parameter": lambda t: torch.nn.Parameter(t * 2, requires_grad=False) + 1,
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "dlpack": lambda t: torch.tensor(np.from_dlpack(t).copy()),
    "thread": lambda t: in_a_thread(t.clone),
    "address": through_an_address,
    "array": through_an_array,
    "from_array": from_an_array,
    "script": lambda t: scripted()[0](t),
    "script_module": lambda t: scripted()[1](t),
    "operator": lambda t: torch.ops.aten.sin(t),
    "custom_function": Doubling.apply,
    "vmap": lambda t: torch.vmap(lambda row: row.sum() * row)(t),
    "gradients": with_gradients,
    "subclass": lambda t: (t.as_subclass(Subclass) * 2).as_subclass(torch.Tensor),
    "wrapper": lambda t: torch.sin(Wrapped(t)).data,
    "reflected": lambda t: t ** Reflecting(),
    "mask": lambda t: t[t > 0],
    "mask_write": lambda t: t.__setitem__(t > 1, 0.5),
    "computed_index": lambda t: t[t.argsort()[0]],
    "split_by_tensor": lambda t: t.tensor_split((t[0, :1] * 0 + 2).long()),
    "cholesky": lambda t: torch.linalg.cholesky(t @ t.T + torch.eye(6)),
    "random": lambda t: (torch.randn_like(t) + t, torch.rand(3), t.clone().uniform_()),
    "dropout": lambda t: [torch.nn.functional.dropout(t, p) for p in (0.0, 0.5)],
    "batch_norm": with_running_statistics,
    "several_results": lambda t: (tuple(t.max(0)), t.unbind(), t.chunk(2)),
    "complex": lambda t: (torch.fft.fft(t).conj() * 1j).real,
    "sparse": lambda t: t.to_sparse().to_dense(),
    "numbers": lambda t: (
        t * 1,
        t * True,
        t * 0.0,
        t * -0.0,
        2 - t,
        2 / t,
        t // 2,
        t * np.int64(2),
    ),
    "out": lambda t: torch.add(t, 1, out=torch.empty_like(t)),
    "out_resized": resizes_its_result,
    "data": writes_through_data,
    "shape_in_place": changes_its_shape,
    "bad_index": with_a_bad_index,
    "bad_shape": with_a_bad_shape,
    "default_dtype": with_another_default_dtype,
    "default_device": under(lambda: torch.device("meta"), lambda t: torch.ones(3).is_meta),
    "autocast": under(lambda: torch.autocast("cpu"), lambda t: t.float() @ t.float()),
    "inference": under(torch.inference_mode, lambda t: (t * 2).reshape(-1).is_inference()),
    "no_functions": hides_its_operators,
    "compiled": torch.compile(laplacian, backend="eager") if hasattr(torch, "compile") else None,
}


@pytest.mark.parametrize("use", USES)
def test_whatever_uses_a_waiting_tensor_sees_eager_s_values(fuse, deferring, use):
    scripted()

    def step(s):
        diffuse(s)
        first = USES[use](s.f)
        diffuse(s)
        return first, USES[use](s.u)

    follow(fuse, step, calls=3)


def test_every_function_that_the_hook_lets_pass_reaches_the_mode():
    """One that did not would read a waiting tensor. It shows by returning something of its own."""

    class Answering(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_):
            return self

    u = field(2, 2)
    guesses = [(u,), (u, u), (u, u, u), (u, 0), (u, 0, 0), (u, 0, u), ([u, u],), (u, (2, 2))]
    unseen = set()
    for item, function in FUNCTIONS.items():
        is_builtin = isinstance(item, (types.BuiltinFunctionType, types.MethodDescriptorType))
        for arguments in guesses if is_builtin and function.need is not Need.NOTHING else ():
            with Answering() as mode, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    if id(item(*arguments)) not in (id(mode), id(NotImplemented)):
                        unseen.add(function.name)
                except Exception:
                    continue
    assert len(FUNCTIONS) > 1000 and unseen <= {"is_vulkan_available"}  # which takes no tensor


def test_a_whole_step_is_one_graph_and_one_race(fuse, deferring, races, device):
    def step(s):
        with torch.no_grad():
            diffuse(s)
        s.seen.append(torch.sin(Wrapped(s.u)).data[[0, 1], [2, 3]])
        s.u[0] = s.trace[3].item() + torch.randn(6, device=device)

    report = follow(fuse, step, State(device), State(device))
    assert len(races) == 1 and len(report.graphs) == 1
    assert report.notes == ("27 of the 27 operators that were captured run fused",)


def test_the_report_names_the_line_that_needs_values(fuse, deferring):
    def step(s):
        diffuse(s)
        s.dt = 0.01 / s.u.abs().max().item()
        diffuse(s)

    report = follow(fuse, step)
    assert len(report.graphs) == 2
    assert report.notes[1].startswith(
        f"`item` needs the values ({__file__}:{step.__code__.co_firstlineno + 2}"
    )


def source_and_receiver(s):
    diffuse(s)
    s.u[2, 2] += s.trace[s.n] * s.n
    s.f *= s.n
    s.trace[s.n + 1] = s.u[4, 4]


def changes_dt(s):
    s.dt *= 1.01
    diffuse(s)


@pytest.mark.parametrize(("step", "count"), [(source_and_receiver, 3), (changes_dt, 2)])
def test_numbers_that_follow_the_time_cost_few_races(fuse, deferring, races, device, step, count):
    report = follow(fuse, step, State(device), State(device), calls=20)
    assert len(races) == count and len(report.graphs) == 1


def test_a_loop_of_steps_is_cut_into_equal_graphs(fuse, deferring, races):
    def run(s):
        for _ in range(200):
            diffuse(s)

    follow(fuse, run, calls=2)
    assert len(races) == 2  # and one for the remainder
    assert max(len(graph.tape.nodes) for graph in races) < 2 * learning.LOOP_OPERATORS


def test_operators_that_never_repeat_go_back_to_eager(fuse, deferring, races, monkeypatch):
    def step(s):
        s.trace = torch.cat([s.trace, s.trace[:1]]).sin().cos().exp() * 0.1

    monkeypatch.setattr(call, "MAX_STEPS", 20)
    fused, ours, theirs = fuse(step), State(), State()
    monkeypatch.setitem(deferring_door.OVERHEAD_SECONDS, "cpu", 0.1)
    for _ in range(12):
        fused(ours), step(theirs)
    assert_same(vars(ours), vars(theirs))
    assert len(races) == 1 and "would not repay the cost of deferring" in fused.report().reason
    assert any("do not repeat" in note for note in fused.report().notes)


@pytest.mark.parametrize("has_array", [True, False])
def test_a_tensor_from_numpy_waits_only_if_its_array_is_out_of_reach(fuse, deferring, has_array):
    def step(s):
        s.f = s.f + 0.1 * laplacian(s.f) * s.u
        if has_array:
            s.box.array[...] += 1
        s.f = s.f * 0.5

    def numpy_state():
        s, array = State(), np.full((6, 6), 0.5)
        s.u = torch.from_numpy(array)
        s.box = functools.partial(print)  # which the comparison of states passes over
        s.box.array = array if has_array else None
        return s

    report = follow(fuse, step, numpy_state(), numpy_state())
    assert any("NumPy's memory" in note for note in report.notes) == has_array


def test_an_exception_leaves_eager_s_state(fuse, deferring):
    def step(s):
        diffuse(s)
        raise KeyError(s.n)

    fused, ours, theirs = fuse(step), State(), State()
    for function, solver in [(fused, ours), (step, theirs)] * 2:
        with pytest.raises(KeyError):
            function(solver)
    assert_same(vars(ours), vars(theirs))
    assert fused.report().winner == "pure"


@pytest.mark.parametrize("trouble", ["interrupt", "require"])
def test_a_race_that_is_cut_off_leaves_no_tensor_unfilled(fuse, deferring, monkeypatch, trouble):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tune, "race", interrupted)
    monkeypatch.setenv("AUTOFUSE_MODE", "require" if trouble == "require" else "tune")
    ours, theirs = State(), State()
    with pytest.raises(KeyboardInterrupt if trouble == "interrupt" else RuntimeError):
        fuse(diffuse)(ours)
    diffuse(theirs)
    assert_same(vars(ours), vars(theirs), ulps=0)


def test_nothing_is_kept_alive_and_temporaries_are_not_stored(fuse, deferring, races):
    fused, solver = fuse(diffuse), State()
    gc.disable()
    try:
        fused(solver), fused(solver)
        old = weakref.ref(solver.f)
        fused(solver)
        assert old() is None
    finally:
        gc.enable()
    watchers = [weakref.ref(solver.u), weakref.ref(solver.f)]
    del solver
    gc.collect()
    assert not any(watcher() is not None for watcher in watchers)
    assert [len(graph.writes) for graph in races] == [2]


def test_a_decorated_helper_joins_the_graph(fuse, deferring):
    helper = fuse(laplacian)
    helper(field(6, 6))

    def step(s):
        s.u = s.u + 0.1 * helper(helper(s.u) * 0.1)

    assert follow(fuse, step).notes == ("21 of the 21 operators that were captured run fused",)


def test_threads_with_a_solver_each(fuse, deferring):
    fused, solvers, twin = fuse(diffuse), [State() for _ in range(3)], State()
    threads = [
        threading.Thread(target=lambda s=solver: [fused(s) for _ in range(30)])
        for solver in solvers
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for _ in range(30):
        diffuse(twin)
    assert_same([vars(solver) for solver in solvers], [vars(twin)] * 3, ulps=64)
    fused(twin)
    assert fused.report().winner == "pure"


def test_under_a_profiler_or_at_a_debugger_s_prompt(fuse, deferring):
    def step(s):
        diffuse(s)
        return in_a_thread(s.f.clone)

    def at_a_prompt(*_):
        sys.settrace(None)
        results.append(fused(ours))

    fused, ours, theirs, results = fuse(step), State(), State(), []
    results.append(cProfile.Profile().runcall(fused, ours))
    sys.settrace(at_a_prompt)
    State()
    assert "debugger's prompt" in str(fused.report())
    assert_same(results, [step(theirs), step(theirs)])


def test_a_library_that_shares_memory_rules_out_deferring(fuse, deferring, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.ModuleType("cupy"))
    fused = fuse(diffuse)
    fused(State())
    assert list(fused._dispatcher._doors.opened) == [Way.DYNAMO]
    assert any("`cupy`" in note for note in fused.report().notes), fused.report()
    torch.compiler.reset()


def test_a_process_that_cannot_list_its_libraries_does_not_defer(fuse, deferring, monkeypatch):
    def missing(path, mode):
        raise FileNotFoundError(path)

    monkeypatch.setattr(sharing, "open", missing, raising=False)
    fused, ours, theirs = fuse(diffuse), State(), State()
    fused(ours), diffuse(theirs)
    assert_same(vars(ours), vars(theirs))
    assert list(fused._dispatcher._doors.opened) == [Way.DYNAMO]
    assert "may use tensors unseen" in str(fused.report())


def test_an_extension_that_unwraps_tensors_is_recognised(tmp_path):
    (tmp_path / "a.c").write_text("extern void* THPVariableClass; void* f() { return USED; }")
    (folder,) = cpp_extension.library_paths()[:1]
    linking = [f"-L{folder}", f"-Wl,-rpath,{folder},--no-as-needed", "-ltorch_python"]
    for name, used in [("takes", "THPVariableClass"), ("linked", "0")]:
        command = ["g++", "-xc", "-shared", "-fPIC", f"-DUSED={used}", "a.c", f"-o{name}.so"]
        subprocess.run([*command, *linking], cwd=tmp_path, check=True)
        ctypes.CDLL(str(tmp_path / f"{name}.so")) if name == "linked" else None
    assert sharing.outside_user() is None
    output, _ = run_script(
        tmp_path / "script.py",
        f"""
        import ctypes
        from autofuse._deferral import sharing
        ctypes.CDLL({str(tmp_path / "takes.so")!r})
        print(sharing.outside_user())
        """,
    )
    assert output.strip().endswith("takes.so")


def appends(s):
    diffuse(s)
    s.seen.append(s.u[0, 0] * 1)


def branches(s):
    diffuse(s)
    if s.u.max() > 9:
        s.u.zero_()


def learns(s):
    branches(s)
    return laplacian(s.u * s.gain)


@pytest.mark.parametrize(
    ("step", "size", "ways"),
    [
        (diffuse, 6, [Way.DYNAMO]),
        (branches, 6, [Way.DYNAMO]),
        (diffuse, 8, [Way.DYNAMO_IF_WHOLE]),
        (branches, 8, [Way.DYNAMO_IF_WHOLE, Way.DEFERRING]),
        (appends, 8, [Way.DYNAMO_IF_WHOLE]),
        (diffuse, 16, [Way.DEFERRING]),
        (learns, 16, [Way.DYNAMO_IF_WHOLE, Way.DEFERRING, Way.DYNAMO]),
    ],
)
def test_the_door_follows_from_the_size(fuse, monkeypatch, step, size, ways):
    monkeypatch.setitem(doors.DEFERRING_PAYS, "cpu", 8 * 8 * 8)
    monkeypatch.setitem(doors.DEFERRING_IS_FREE, "cpu", 16 * 16 * 8)
    fused, ours, theirs = fuse(step), State(), State()
    for solver in (ours, theirs):
        solver.u, solver.gain = field(size, size), field(1).requires_grad_(step is learns)
    for _ in range(2):
        assert_same((fused(ours), vars(ours)), (step(theirs), vars(theirs)), ulps=64)
        assert fused.report().winner == "pure"
    assert list(fused._dispatcher._doors.opened) == ways
    torch.compiler.reset()


def shatters(s):
    for part in (appends, branches, changes_dt, source_and_receiver):
        part(s)
        s.seen.append(Wrapped(s.u).data.sum().item() > 0)


@pytest.mark.parametrize(("step", "defers"), [(branches, False), (shatters, True)])
def test_a_gpu_s_rule_stays_with_dynamo_for_a_few_graphs(fuse, monkeypatch, step, defers):
    monkeypatch.setattr(doors, "_way_for", lambda tensors: Way.DYNAMO_IF_FEW)
    monkeypatch.setitem(doors._MOST_FRAMES, Way.DYNAMO_IF_FEW, 3)
    fused, ours, theirs = fuse(step), State(), State()
    for _ in range(3):
        fused(ours), step(theirs)
        assert_same(vars(ours), vars(theirs), ulps=64)
    assert (Way.DEFERRING in fused._dispatcher._doors.opened) == defers
    assert fused.report().winner == "pure"
    torch.compiler.reset()


def test_frozen_serves_hits_and_runs_misses_eagerly(fuse, deferring, races, monkeypatch):
    def step(s):
        diffuse(s)
        s.seen.append(s.u.sum().item())
        s.f = s.f - 0.2 * laplacian(s.f).sin()

    follow(fuse, diffuse)
    monkeypatch.setenv("AUTOFUSE_MODE", "frozen")
    assert follow(fuse, diffuse).source == "cache"

    fused, ours, theirs = fuse(step), State(), State()
    with pytest.warns(RuntimeWarning, match="frozen") as caught:
        for _ in range(12):
            fused(ours), step(theirs)
            assert_same(vars(ours), vars(theirs), ulps=0)
    assert len(races) == 1 and len(caught) == 2  # one for each graph
    assert fused.report().source == "fallback" and "frozen" in str(fused.report())


def test_recorded_tuned_and_required_without_dynamo(tmp_path):
    script = """
        import os, sys, types, torch
        from autofuse import autofuse
        from autofuse._dispatch import doors

        doors.DEFERRING_IS_FREE["cpu"] = 0

        @autofuse(candidates=["stencil"])
        def step(s):
            for _ in range(4):
                s.u = s.u + 0.1 * (s.u.roll(1, 0) + s.u.roll(-1, 0) - 2 * s.u)
            s.trace[s.n] = s.u[0]

        s = types.SimpleNamespace(u=torch.linspace(0, 1, 1 << 18), trace=torch.zeros(6))
        for s.n in range(3 if os.environ["AUTOFUSE_MODE"] == "record" else 6):
            step(s)
        print(step.report().source, "torch._dynamo" in sys.modules, round(s.trace[0].item(), 4))
    """
    path = tmp_path / "script.py"
    assert run_script(path, script, AUTOFUSE_MODE="record")[0] == "fallback False 0.2565\n"
    run_script(
        tmp_path / "tune.py",
        "from autofuse._cli.app import main\nimport sys\nsys.argv[1:] = ['tune']\nmain()",
    )
    assert run_script(path, script, AUTOFUSE_MODE="require")[0] == "cache False 0.2565\n"
