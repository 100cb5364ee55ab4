"""The backend protocol, and what is particular to TorchScript and to Inductor."""

import re
import sys
import textwrap
import types
import warnings
from pathlib import Path

import pytest
import torch
from helpers import assert_same, check, field, marked, trial

from autofuse import autofuse
from autofuse._backends import REGISTRY, Candidate, protocol, torchscript
from kernels import GALLERY, weno5_step
from kernels.weno5 import make_inputs, weno5

pytestmark = pytest.mark.usefixtures("rigged")
TORCHSCRIPT = ["jit", "legacy", "nnc", "nvfuser", "onednn"]


def test_the_example_backend_in_the_protocols_docstring_serves(monkeypatch):
    module = types.ModuleType("interpreter")
    example = re.search(
        r"(?ms)^    from .*^    BACKEND = .*?$", Path(protocol.__file__).read_text()
    )
    exec(textwrap.dedent(example[0]), vars(module))
    monkeypatch.setitem(sys.modules, "interpreter", module)
    REGISTRY["interpreter"] = Candidate("interpreter:BACKEND")
    for source in ("tuned", "cache"):
        fused = autofuse(lambda u: u.add_(u.roll(1)) * 2, candidates=["interpreter"])
        check(fused, field(5), winner="interpreter")
        assert fused.report().source == source


def flags():
    values = {}
    for name in set(torchscript._FLAGS) - {"nvfuser"}:
        swap = torchscript._FLAGS[name]
        values[name] = swap(torchscript._NO_FUSER.get(name, False))
        swap(values[name])
    return values


@pytest.mark.parametrize("name", TORCHSCRIPT)
def test_torchscript_fuses_or_says_why_not(device, capfd, monkeypatch, name):
    monkeypatch.setenv("AUTOFUSE_QUIET", "1")
    absent = {
        "nvfuser": torchscript._why_not_nvfuser(device) and "nvFuser",
        "nnc": device == "cpu" and not torch._C._llvm_enabled() and "without LLVM",
        "onednn": device == "cuda" and "only on the CPU",
    }.get(name)
    inputs = make_inputs(16, torch.float32, device)
    # The user's own choice of flags, which must neither change nor get in the way.
    with torchscript._flags({"nnc": False, "on_gpu": False}):
        before = flags()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for source in ("tuned", "cache"):
                fused = autofuse(weno5, candidates=[name])
                check(fused, *inputs, winner="eager" if absent else name)
                assert fused.report().source == source and flags() == before
    assert capfd.readouterr() == ("", "")
    if absent:
        assert trial(fused, name).status == "unavailable" and absent in trial(fused, name).reason


def test_a_loaded_fuser_stays_fused_after_its_flags_are_restored(device):
    name, inputs = "legacy" if device == "cpu" else "nnc", make_inputs(16, device=device)
    fused = autofuse(weno5, candidates=[name])
    check(fused, *inputs, winner=name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(*inputs)
    assert sum(event.name == "aten::mul" for event in profile.events()) < 5
    assert fused.report().winner == name


def test_a_fuser_with_nothing_to_fuse_is_not_timed_under_its_name():
    fused = autofuse(lambda u: u.cumsum(0), candidates=["legacy"])
    check(fused, field(5), winner="eager")
    assert (trial(fused, "legacy").status, trial(fused, "legacy").seconds) == ("unavailable", None)


def test_a_fusion_group_that_is_interpreted_does_not_count(monkeypatch):
    """Once its CPU flag is off again, the legacy fuser keeps its node but runs unfused."""
    real = torchscript._flags
    monkeypatch.setattr(
        torchscript, "_flags", lambda values: real(values if len(values) > 1 else {})
    )
    fused = autofuse(weno5, candidates=["legacy"])
    check(fused, *make_inputs(16), winner="eager")
    assert "without fusing" in trial(fused, "legacy").reason


@pytest.mark.inductor
def test_inductor_autotune_from_the_cache_and_at_any_alignment(device, request):
    if device == "cpu":  # on a GPU, this is the test of the package
        request.getfixturevalue("quick_inductor")
    for source in ("tuned", "cache"):
        fused = autofuse(weno5_step.CASE.function, candidates=["inductor-autotune"], budget=600)
        for offset in (0, 1):
            u = field(257, device=device)[offset : offset + 256].view(16, 16)
            check(fused, u, winner="inductor-autotune")
        assert fused.report().source == source


@pytest.mark.inductor
def test_inductor_without_the_cuda_toolkit(device, monkeypatch, quick_inductor):
    from autofuse._backends import inductor_build

    monkeypatch.setattr(inductor_build, "_package", inductor_build._source)  # for the CPU
    fused = autofuse(weno5_step.CASE.function, candidates=["inductor"], budget=600)
    for offset in (0, 1):
        check(
            fused, field(257, device=device)[offset : offset + 256].view(16, 16), winner="inductor"
        )


@pytest.mark.inductor
def test_inductor_without_a_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    fused = autofuse(lambda u: u * 2, candidates=["inductor"])
    check(fused, field(3), winner="eager")
    assert "install g++" in trial(fused, "inductor").reason


@pytest.mark.inductor
def test_inductor_on_the_cpu_is_not_given_indices_that_may_be_bad():
    fused = autofuse(lambda u, index: u[index] * 2, candidates=["inductor"])
    check(fused, field(3), torch.tensor([0, 2]), winner="eager")
    assert trial(fused, "inductor").status == "unavailable"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nnc", *marked("inductor"), "stencil"])
def test_side_streams_and_cuda_graphs(name):
    inputs = make_inputs(64, device="cuda")
    fused = autofuse(weno5, candidates=[name], budget=600)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        check(fused, *inputs, winner=name)
    side.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused(*inputs)
    assert fused.report().winner == name
    inputs[2].mul_(2)
    graph.replay()
    torch.testing.assert_close(result, weno5(*inputs), rtol=0, atol=1e-13)


@pytest.mark.gpu
def test_a_first_call_inside_a_cuda_graph_capture_runs_eagerly(fuse):
    fused, u = fuse(lambda u: u * 2), field(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        fused(u)
    assert "CUDA graph capture" in fused.report().reason
    check(fused, u, winner="pure")


@pytest.mark.gpu
def test_a_cuda_graph_never_overwrites_a_result():
    case, name = GALLERY["spectral"], "stencil+cudagraph"
    first, *rest = case.make_inputs(16, case.dtype, "cuda")
    for source in ("tuned", "cache"):
        fused = autofuse(case.function, candidates=[name], budget=600)
        results = [check(fused, first * k, *rest, winner=name, ulps=256) for k in (1, 2)]
        assert_same(results, [case.function(first * k, *rest) for k in (1, 2)], ulps=256)
        assert fused.report().source == source
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        check(fused, first, *rest, winner=name, ulps=256)
    with torch.cuda.graph(graph):
        captured = fused(first, *rest)
    first.mul_(3)
    graph.replay()
    assert_same(captured, case.function(first, *rest), ulps=256)
