"""A loaded build, in the places where users' programs call it."""

import ctypes
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from stencil.harness import first_build, job_for, load, whole_numbers

from autofuse import _torch
from autofuse._backends.protocol import Job, Unavailable
from autofuse._backends.stencil import BACKEND
from autofuse._graph.graph import Graph, Node, Ref, Tape, TensorSpec


def smooth(u):
    return u.roll(1, 0) + u.roll(-1, 1) - 2 * u


def test_threads_share_a_runner(device):
    fields = [whole_numbers(300, 300, device=device, seed=seed) for seed in range(4)]
    run, _ = first_build(smooth, fields[0])

    def agrees(u):
        return all(torch.equal(run(u)[0], smooth(u)) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, fields))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    u = whole_numbers(400, 400)
    run, details = first_build(smooth, u)
    assert "share_out(a[0]" in details["code"]
    expected = run(u)[0].numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((run(u)[0].numpy() != expected).any())), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_an_input_may_start_at_any_offset(device):
    memory = whole_numbers(1300, device=device, dtype=torch.float32)
    run, _ = first_build(smooth, memory[:1200].view(30, 40))
    u = memory[3:1203].view(30, 40)
    assert torch.equal(run(u)[0], smooth(u))


@pytest.mark.parametrize("variable", ["PATH", "CXX"])
def test_without_a_compiler_it_says_what_to_install_and_still_loads(
    monkeypatch, tmp_path, variable
):
    u = whole_numbers(8, 8)
    job = job_for(smooth, u)
    artifact = next(BACKEND.build(job))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    with pytest.raises(Unavailable, match="install"):
        next(BACKEND.build(job))
    assert torch.equal(load(job, artifact)(u)[0], smooth(u))


def test_it_loads_where_the_temporary_folder_forbids_execution(monkeypatch):
    def refusing(path, *mode, real=ctypes.CDLL):
        if str(path).endswith("kernels.so"):
            raise OSError("failed to map segment from shared object")
        return real(path, *mode)

    monkeypatch.setattr(ctypes, "CDLL", refusing)
    u = whole_numbers(7, 11)
    runs = [first_build(function, u)[0] for function in (smooth, lambda u: u * 3)]
    assert torch.equal(runs[0](u)[0], smooth(u)) and torch.equal(runs[1](u)[0], u * 3)


def test_loading_imports_no_compiler():
    code = "import sys, autofuse._backends.stencil; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"autofuse._stencil.compiler", "networkx", "torch._dynamo"} & set(modules)


def test_more_than_two_billion_elements(device):
    # Tracing would copy the field several times, and memory that is never touched costs nothing.
    u = torch.empty(2**16 + 9, 2**15, dtype=torch.uint8, device=device)
    column = u[:, -1]
    column[-40:] = torch.arange(40)
    flat = TensorSpec((u.numel(),), (1,), u.dtype, device)
    nodes = (
        Node("aten.flip.default", (Ref(0), (0, 1)), {}, TensorSpec.of(u)),
        Node("aten.reshape.default", (Ref(1), (-1,)), {}, flat),
        Node("aten.add.Tensor", (Ref(2), 1), {}, flat),
    )
    graph = Graph((TensorSpec.of(u),), nodes, (Ref(3),), (), Tape(nodes, (Ref(3),)))
    job = Job(graph, [u], u.device)
    u[0, :3] = torch.tensor([7, 8, 9])
    (result,) = load(job, next(BACKEND.build(job)))(u)
    assert result[-3:].tolist() == [10, 9, 8]
    assert result[: 40 * 2**15 : 2**15].tolist() == list(range(40, 0, -1))


@pytest.mark.gpu
def test_it_launches_on_the_current_stream():
    u = whole_numbers(64, 64, device="cuda")
    run, _ = first_build(smooth, u)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        u *= 3
        assert torch.equal(run(u)[0], smooth(u))


@pytest.mark.gpu
def test_it_can_be_captured_in_a_cuda_graph():
    u = whole_numbers(64, 64, device="cuda")
    run, _ = first_build(
        lambda u: smooth(u)[[3, 1, 2]] * torch.linspace(1, 64, 64, device="cuda"), u
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (result,) = run(u)
    u *= 3
    graph.replay()
    assert torch.equal(result, run(u)[0]) and result.any()


@pytest.mark.gpu
def test_a_thread_that_has_never_used_cuda_can_launch():
    u = whole_numbers(64, 64, device="cuda")
    run, _ = first_build(lambda u: u.add_(1), u)
    expected = u + 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, u).result()
    assert torch.equal(u, expected)


@pytest.mark.gpu
def test_it_switches_device_when_another_seems_current(monkeypatch):
    answers = [0, 1]
    monkeypatch.setattr(_torch, "current_device_getter", lambda: answers.pop)
    u = whole_numbers(64, 64, device="cuda:0")
    run, _ = first_build(smooth, u)
    assert torch.equal(run(u)[0], smooth(u)) and not answers


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_the_tensors_need_not_be_on_the_current_device():
    u = whole_numbers(64, 64, device="cuda:1")
    run, _ = first_build(smooth, u)
    assert torch.equal(run(u)[0], smooth(u)) and torch.cuda.current_device() == 0
