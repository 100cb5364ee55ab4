"""What cannot be in a graph runs in Python, once and in its turn, between fused graphs."""

import collections
import concurrent.futures
import contextlib
import copy
import ctypes
import functools
import io
import logging
import pickle
import signal
import sys
import time
import traceback
import warnings
import weakref

import numpy as np
import pytest
import torch
from capture.twins import State, diffuse, follow, laplacian
from helpers import assert_same, field, run_script

from autofuse._capture import tracer
from autofuse._dispatch import back_off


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


def through_the_address_of_a_temporary(tensor):
    owners = {"doubled": tensor * 2}
    address = owners["doubled"][1].data_ptr()
    tensor.clone().fill_(7).sum().item()  # this would reuse the memory, if it had been freed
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
    "array_operand": lambda t: t * np.arange(6.0),
    "dead_owner": through_the_address_of_a_temporary,
    "weak_reference": lambda t: (kept := [t * 2], weakref.ref(kept[0])())[1] is None,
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
@pytest.mark.filterwarnings("ignore")
def test_both_sides_of_any_use_of_a_tensor_are_fused(fuse, use):
    if USES[use] is None or not all(hasattr(torch, n) for n in NEEDS.get(use, ())):
        pytest.skip("this torch lacks it")

    def step(s):
        diffuse(s)
        result = USES[use](s.u)
        s.f = laplacian(s.f) * 0.1 + s.u
        return result

    scripted()
    fused, total = (int(word) for word in follow(fuse, step, calls=3).notes[0].split()[:4:3])
    assert fused >= 34 and total - fused < 8


NEEDS = {"vmap": ["vmap"], "default_device": ["set_default_device"], "no_functions": ["compile"]}


def test_the_report_describes_the_whole_call(fuse, races, device):
    def step(s):
        diffuse(s)
        s.dt = 0.1 / s.u.abs().max().item()
        diffuse(s)

    report = follow(fuse, step, lambda: State(device), causes=["`.item()` reads"])
    line = step.__code__.co_firstlineno + 2
    assert f"{__file__}:{line}" in report.notes[1] and report.notes[1] in report.details()
    assert "48 of the 48 operators" in report.notes[0] and "in eager" in report._repr_html_()
    assert all("in laplacian, twins.py:" in graph.details() for graph in report.graphs)
    assert len(report.graphs) == 2 and len(races) == 3


def test_the_same_graph_met_twice_is_raced_once(fuse, races):
    def step(u):
        u = laplacian(u)
        time.time()
        u = laplacian(u)
        time.time()
        return laplacian(u)

    fused = fuse(step)
    assert_same(fused(field(4, 4)), step(field(4, 4)))
    assert len(races) == 1 and fused.report().notes[0].startswith("27 of the 27")


def test_effects_happen_once_and_in_order(fuse, capsys, caplog):
    tqdm = pytest.importorskip("tqdm").tqdm

    def run(s):
        for _ in tqdm(range(3), file=io.StringIO()):
            diffuse(s)
            print(f"step {s.n}: {s.u[0, 0]:.6f}", len(s.seen))
            s.seen.append(s.n)
            logging.getLogger("solver").warning("step %d", s.n)

    outputs = []
    for function in (fused := fuse(run), run):
        s = State()
        function(s), function(s)
        records = [(r.getMessage(), r.funcName, r.lineno, r.pathname) for r in caplog.records]
        outputs.append((capsys.readouterr().out, records))
        caplog.clear()
    assert outputs[0] == outputs[1] and fused.report().notes[0].startswith("69 of the 69")


def relaxes(s):
    turns = 0
    while (s.f.abs().max() > 0.5 / (1 + s.n)) and turns < 50:
        s.f = 0.5 * s.f + 0.05 * laplacian(s.f)
        turns += 1
    s.f, s.n = s.f + s.u, s.n + 1
    return turns


def breaks(s):
    for turn in range(100):  # noqa: B007
        s.f = 0.5 * s.f + 0.05 * laplacian(s.f)
        if s.f.abs().max().item() < 0.5 / (1 + s.n):
            break
    s.f, s.n = s.f + s.u, s.n + 1
    return turn


@pytest.mark.parametrize("step", [relaxes, breaks])
def test_a_loop_that_ends_on_a_residual_needs_no_graph_for_each_count(fuse, races, device, step):
    follow(fuse, step, lambda: State(device), calls=20)
    # Two graphs each for the loop and its last iteration: with `s.n` constant, and as a symbol.
    assert sum(graph.loop is not None for graph in races) == 2 and len(races) <= 4


def counts(s):
    for _ in range(40 + s.n % 7):
        diffuse(s)


def watches_the_clock(s):
    end = s.n + 45
    while s.n < end:
        diffuse(s)


@pytest.mark.parametrize("step", [counts, watches_the_clock])
def test_a_long_loop_is_compiled_once_for_every_count(fuse, races, step):
    assert "the loop is compiled" in follow(fuse, step, calls=3).notes[1]
    # The last iteration of a `while` goes another way, and has a graph of its own.
    assert len(races) == 1 + (step is watches_the_clock)


def writes_through_masks(s):
    hot = s.u > 0.1 * s.n
    s.u[hot] = 0.5 * s.f[hot] - s.u[hot]
    s.f[s.f < 0] *= -0.5
    s.f[s.u > 1] += s.f[s.u > 1] / (1 + s.n)
    s.n += 1


def test_writes_through_a_mask_do_not_split_the_call(fuse, device):
    report = follow(fuse, writes_through_masks, lambda: State(device), calls=4)
    assert report.winner == "pure" and len(report.notes) == 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers_are_updated_through_a_mask_in_one_graph(fuse, device, dtype):
    def flip(spins):
        spins[spins.roll(1) > 0] *= -100

    ours, theirs = ((3 * field(40, device=device)).to(dtype) for _ in range(2))
    (fused := fuse(flip))(ours), flip(theirs)
    assert torch.equal(ours, theirs)
    assert fused.report().winner == "pure" and len(fused.report().notes) == 1


def mixes_two_masks(s):
    s.f.copy_(s.u.flip(0, 1))
    s.u[s.f > 0] = s.u[s.u > 0] * 2
    kept = s.u[s.u > 0]
    kept += 1
    diffuse(s)
    return kept


def test_a_selection_that_is_kept_or_stored_elsewhere_is_eagers(fuse):
    assert any("depends on the data" in note for note in follow(fuse, mixes_two_masks).notes)


def test_a_mask_that_changes_costs_no_races(fuse, races):
    def step(s):
        diffuse(s)
        chosen = s.u[s.u > 0.1 * s.n - 1]
        s.f = laplacian(s.f) * 0.1 + (chosen.sin() * chosen + 2 * chosen.cos()).sum()

    follow(fuse, step, calls=12)
    assert len(races) == 2


def test_an_operator_that_needs_a_clock_constant_runs_alone(fuse, races):
    def step(s):
        diffuse(s)
        s.f = laplacian(s.f.roll(s.n, 0)) * 0.1

    follow(fuse, step, calls=12, causes=["`s.n` keeps changing"])
    assert len(races) == 2


def test_a_changing_index_beside_a_list_of_them(fuse):
    def step(s):
        diffuse(s)
        s.u[s.n % 6, (0, -1)] = 0
        s.u[s.n % 6, range(2)] += 1
        return s.u[s.n % 6, (1, 2)] * 2

    follow(fuse, step, calls=8)


def grows_a_tuple(s):
    s.times = (*getattr(s, "times", ()), s.n)


def grows_a_tensor(s):
    s.trace = torch.cat([s.trace, s.u[0]])


@pytest.mark.parametrize("grow", [grows_a_tuple, grows_a_tensor])
def test_a_history_that_grows_stops_costing_traces(fuse, monkeypatch, grow):
    traces, trace = [], tracer.trace
    monkeypatch.setattr(tracer, "trace", lambda *args: traces.append(1) or trace(*args))
    follow(fuse, lambda s: (diffuse(s), grow(s)), calls=60)
    assert len(traces) < 30


def test_a_deque_is_changed_while_a_loop_goes_through_it(fuse):
    def step(s):
        window = s.seen[0]
        for index, u in enumerate(window):
            window[index] = laplacian(u) + sum(window)
            float(u[0, 0])

    ours, theirs, fused = State(), State(), fuse(step)
    for s, function in [(ours, fused), (theirs, step)]:
        s.seen.append(collections.deque([s.u, s.f]))
        function(s)
    assert_same(list(ours.seen[0]), list(theirs.seen[0]))
    assert fused.report().winner == "pure"


def test_a_collective_splits_the_call(tmp_path):
    script = f"""
        import torch, torch.distributed as dist
        from autofuse import autofuse
        from capture.twins import State, diffuse

        def step(s):
            diffuse(s)
            total = s.u.sum()
            dist.all_reduce(total)
            s.f = s.f / total
            diffuse(s)

        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        ours, theirs, fused = State(), State(), autofuse(step, candidates=["stencil"])
        fused(ours), step(theirs)
        print(torch.allclose(ours.f, theirs.f), [g.winner for g in fused.report().graphs])
    """
    assert run_script(tmp_path / "run.py", script)[0] == "True ['stencil', 'stencil']\n"


# Memory that is shared


def updates_a_kept_view(s):
    s.seen += 0.1 * laplacian(s.u)[1:-1, 1:-1]
    diffuse(s)


def moves_its_source(s):
    s.u[s.n % 6] += 1
    diffuse(s)


@pytest.mark.parametrize("step", [updates_a_kept_view, moves_its_source])
def test_a_view_that_overlaps_its_base_splits_the_call(fuse, step):
    def make():
        s = State()
        s.seen = s.u[1:-1, 1:-1]
        return s

    cause = "at an index that changes" if step is moves_its_source else "overlaps another"
    assert cause in follow(fuse, step, make, calls=7).notes[1]


def through_dlpack(s):
    return s.u, torch.from_dlpack(s.u)


def from_one_array(s):
    array = s.u.numpy().copy()
    return torch.from_numpy(array), torch.from_numpy(array[2:])


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("pair", [through_dlpack, from_one_array])
def test_two_storages_on_one_memory(fuse, pair, written):
    def step(s):
        diffuse(s)
        target, other = s.pair[written], s.pair[1 - written]
        target += 1
        return other * 2

    def make():
        s = State()
        s.pair, s.u = pair(s), field(6, 6)
        return s

    follow(fuse, step, make)


@pytest.mark.parametrize("view", [np.asarray, lambda u: memoryview(u.numpy())])
def test_a_write_is_seen_through_an_array_or_a_buffer(fuse, view):
    def step(s, cells):
        diffuse(s)
        return cells[1, 1]

    fused, s = fuse(step), State()
    for cells in (view(s.u.clone()), view(s.u), view(s.u)):
        assert fused(s, cells) == cells[1, 1] and fused.report().winner == "pure"


# Errors and interrupts


def suppresses_a_bad_index(s):
    diffuse(s)
    with contextlib.suppress(IndexError):
        s.f = s.f[(s.u[0] * 0 + 3 * s.n).long()]


def catches_a_division_by_zero(s):
    diffuse(s)
    try:
        s.seen = torch.arange(6) // s.trace
    except RuntimeError:
        s.seen = "caught"
    s.trace = torch.full((6,), 3 - s.n)


def catches_an_overlap(s):
    diffuse(s)
    try:
        s.u[1:] += s.u[:-1]
    except RuntimeError:
        s.seen = "caught"


@pytest.mark.parametrize(
    "step", [suppresses_a_bad_index, catches_a_division_by_zero, catches_an_overlap]
)
def test_an_error_that_the_step_handles_is_raised_in_time(fuse, step):
    fused, ours, theirs, winners = fuse(step), State(), State(), set()
    for _ in range(6):
        fused(ours), step(theirs)
        assert_same(vars(ours), vars(theirs), ulps=64)
        winners.add(fused.report().winner)
    assert "pure" in winners


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_bad_index_leaves_eagers_state(fuse, splits, is_used):
    def step(s, index):
        with torch.no_grad():
            diffuse(s)
            s.seen.append(s.u.sum().item() > 0 if splits else None)
            diffuse(s)
            probe = s.f[index]
            diffuse(s)
        return probe if is_used else None

    fused, ours, theirs = fuse(step), State(), State()
    for index in map(torch.tensor, ([1], [2], [99], [3])):
        for function, s in [(fused, ours), (step, theirs)]:
            with pytest.raises(IndexError) if index > 9 else contextlib.nullcontext():
                function(s, index)
        assert_same(vars(ours), vars(theirs), ulps=64)
    assert torch.is_grad_enabled() and fused.report().winner == "pure"


def test_a_bad_index_draws_no_number_twice(fuse):
    def step(u, index):
        noise = torch.nn.functional.dropout(torch.randn_like(u))
        with contextlib.suppress(IndexError):
            noise = noise[index]
        return laplacian(noise)

    fused = fuse(step)
    for index in map(torch.tensor, ([1], [9], [2])):
        results = []
        for function in (fused, step):
            torch.manual_seed(0)
            results.append((function(field(4, 4), index), torch.rand(1)))
        assert_same(*results)
    assert fused.report().winner == "pure"


def test_an_error_after_a_split_has_the_users_lines_and_its_cause(fuse):
    def check(s):
        try:
            int(f"{s.u.sum().item()}")
        except ValueError as error:
            s.seen.append(sys.exc_info()[0])
            raise RuntimeError("blew up") from error

    def step(s):
        diffuse(s)
        check(s)

    outcomes = []
    for function in (fuse(step), step):
        with pytest.raises(RuntimeError, match="blew up") as caught:
            function(s := State())
        frames = traceback.extract_tb(caught.tb)
        lines = [(each.name, each.lineno) for each in frames if each.filename == __file__]
        outcomes.append((lines[1:], type(caught.value.__cause__), s.seen, s.n))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("splits", [False, True])
def test_no_interrupt_is_lost(fuse, splits):
    def step(s):
        for _ in range(4):
            s.f = 0.5 * s.f + 0.1 * laplacian(s.f)
            if splits:
                s.f.max().item()

    fused, s = fuse(step), State()
    fused(s), fused(s)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for count in range(50):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + 0.00037 * count)
                for _ in range(100_000):
                    fused(s)
    finally:
        signal.signal(signal.SIGALRM, previous)
    fused(s)
    assert fused.report().winner == "pure" and s.f.isfinite().all()


def test_a_function_that_looks_at_its_own_frame_is_not_split(fuse):
    def helper(u):
        doubled = u * 2
        return eval("doubled") + len(locals())

    follow(fuse, lambda s: (diffuse(s), helper(s.u)), causes=["`eval`"])


def test_locals_are_the_users_own(fuse):
    def step(s):
        doubled, unset = s.u * 2, None
        del unset
        diffuse(s)
        s.seen.append(s.f.sum().item() > 0)
        scale = lambda: doubled  # noqa: E731
        return [(name, value) for name, value in locals().items() if name != "s"]

    follow(fuse, step, causes=["`.item()`"])


def test_calls_that_splitting_slows_go_back_to_eager(fuse, monkeypatch):
    monkeypatch.setattr(back_off.Specialization, "split_seconds", 10.0)
    monkeypatch.setattr(back_off, "FIRST_BACK_OFF", 2)
    fused, s = fuse(lambda s: (diffuse(s), s.u.sum().item())), State()
    winners = [fused(s) and fused.report().winner for _ in range(5)]
    assert winners == ["pure", "eager", "eager", "pure", "eager"]
    assert "do not repay" in fused.report().reason and s.n == 5


def test_a_warm_start_takes_no_trace(tmp_path):
    script = """
        import sys
        from autofuse import autofuse
        from capture.twins import State, diffuse

        class Solver(State):
            @autofuse(candidates=["stencil"])
            def step(self):
                diffuse(self)
                self.dt = 0.1 / self.u.abs().max().item()
                diffuse(self)
                self.seen.append(self.f[0, 0] * 1)

        solver = Solver()
        for _ in range(4):
            solver.step()
        heavy = {"autofuse._capture.tracer", "autofuse._tuning.verify", "torch._dynamo"}
        report = solver.step.report()
        print(report.winner, report.source, bool(heavy & set(sys.modules)), solver.f.sum().item())
    """
    cold, warm = (run_script(tmp_path / "run.py", script)[0].split() for _ in range(2))
    assert cold[:3] == ["stencil", "tuned", "True"] and warm == [
        "stencil",
        "cache",
        "False",
        cold[3],
    ]
