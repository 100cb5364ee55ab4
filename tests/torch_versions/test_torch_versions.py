"""What differs between torch's releases: the fusers that they have, and our substitutes."""

import contextlib
import json

import pytest
import torch
from helpers import assert_same, check, check_fallback, field, run_script, trial

from autofuse import _torch, autofuse
from autofuse._backends import inductor, torchscript
from autofuse._capture.aten import check_operator
from autofuse._capture.refusal import Refusal
from autofuse._torch import guards
from kernels.weno5 import make_inputs, weno5

TORCHSCRIPT = ["jit", "legacy", "nnc", "nvfuser", "onednn"]


def operators_run(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return {event.name.removeprefix("aten::").rstrip("_") for event in profile.events()}


@pytest.mark.nnc_on_cpu
def test_nnc_wins_a_real_race_and_serves_fused_code():
    inputs, arithmetic = make_inputs(64), {"add", "sub", "mul", "div", "pow"}
    assert arithmetic <= operators_run(weno5, *inputs)
    for source in ("tuned", "cache"):
        fused = autofuse(weno5, candidates=["nnc"], budget=600)
        check(fused, *inputs, winner="nnc")
        assert not arithmetic & operators_run(fused, *inputs)
        assert (fused.report().winner, fused.report().source) == ("nnc", source)


@pytest.mark.nnc_on_cpu
def test_nnc_serves_writes_and_a_changing_number(rigged, races):
    @autofuse(candidates=["nnc"])
    def step(u, dt):
        u[1:-1] += dt * (u[2:] - 2 * u[1:-1] + u[:-2])

    u = field(40)
    for dt in (0.1, 0.2, 0.3):
        check(step, u, dt, winner="nnc")
    assert "mul" not in operators_run(step, u, 0.4)
    assert step.report().winner == "nnc" and len(races) == 2


@pytest.mark.nnc_on_cpu
def test_nnc_serves_both_passes_of_a_gradient(rigged):
    fused = autofuse(lambda u, k: u + k * k * torch.sin(u * u - k), candidates=["nnc"])
    leaves = [field(5, 6, seed=seed).requires_grad_() for seed in range(2)]
    expected = torch.autograd.grad(fused.__wrapped__(*leaves).sum(), leaves)
    assert_same(torch.autograd.grad(fused(*leaves).sum(), leaves), expected)
    assert [graph.winner for graph in fused.report().graphs] == ["nnc", "nnc"]


@pytest.mark.parametrize("name", TORCHSCRIPT)
def test_a_fuser_never_warms_up_on_the_users_tensors(rigged, name):
    u = field(16, 16, dtype=torch.float32)
    autofuse(lambda u: u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) - 2 * u), candidates=[name])(u)
    assert torch.equal(u, field(16, 16, dtype=torch.float32))


def test_an_inductor_that_cannot_load_its_builds_is_unavailable(rigged, monkeypatch):
    monkeypatch.delattr(torch._C, "_aoti", raising=False)
    fused = autofuse(lambda u: u * 2, candidates=["inductor"])
    check(fused, field(3), winner="eager")
    assert trial(fused, "inductor").status == "unavailable"
    assert "Inductor" in trial(fused, "inductor").reason


@pytest.mark.recent_torch
def test_a_recent_torch_needs_no_substitute():
    """Otherwise a renamed private API would quietly skip tests and slow the hot path."""
    assert guards.has_native_guards()
    assert inductor.why_not_inductor() is None


@pytest.mark.parametrize(
    ("removal", "gone"),
    [
        ("del torch.jit, torch._C._get_tracing_state; sys.modules['torch.jit'] = None",
         TORCHSCRIPT),
        ("[delattr(torch._C, n) for n in dir(torch._C) if n.startswith('_jit_')"
         " and n not in ('_jit_get_operation', '_jit_get_schema')]", TORCHSCRIPT),
        ("del torch._C._jit_set_llga_enabled", ["onednn", "nvfuser"]),
    ],
    ids=["the module", "the switches", "one switch"],
)  # fmt: skip
def test_a_torch_without_torchscript_loses_only_those_candidates(tmp_path, removal, gone):
    # The worker gets the script's path, and Python imports a module of this name as it starts.
    (tmp_path / "sitecustomize.py").write_text(f"import sys, torch\n{removal}\n")
    script = f"""
        import json
        exec(open({str(tmp_path / "sitecustomize.py")!r}).read())
        from autofuse import autofuse
        from kernels.weno5 import make_inputs, weno5

        inputs = make_inputs(16, torch.float32)
        trials = {{}}
        for names in (["stencil"], {TORCHSCRIPT}):
            fused = autofuse(weno5, candidates=names, budget=600)
            assert torch.allclose(fused(*inputs), weno5(*inputs), rtol=1.3e-6, atol=1e-5)
            trials |= {{t.name: [t.status, t.reason] for t in fused.report().trials}}
        print(json.dumps(trials))
    """
    trials = json.loads(run_script(tmp_path / "run.py", script)[0])
    for name in gone:
        assert trials[name][0] == "unavailable" and trials[name][1], trials
    for name in {"eager", "stencil", "jit", "legacy"} - set(gone):
        assert trials[name][0] == "ok", trials


def test_nvfuser_enters_only_on_a_gpu_that_torch_can_use_it_on(monkeypatch):
    monkeypatch.setattr(torch._C, "_jit_set_nvfuser_enabled", lambda value: False, raising=False)
    for operators, can_be_enabled, device, reason in [
        (["guard"], True, "cuda", None),
        (["guard"], True, "cpu", "nvFuser runs only on GPUs"),
        (["guard"], False, "cuda", "this torch cannot switch nvFuser on for this GPU"),
        ([], True, "cuda", "this torch has no nvFuser (only CUDA builds up to 2.1 have it)"),
    ]:
        answers = {"get_schemas_for_operator": operators, "nvfuser_can_be_enabled": can_be_enabled}
        for name, answer in answers.items():
            monkeypatch.setattr(torch._C, f"_jit_{name}", lambda *_, a=answer: a, raising=False)
        assert torchscript.NVFUSER.why_not(device) == reason


def test_an_nvfuser_that_raises_on_entry_leaves_the_other_fusers_on(rigged, monkeypatch):
    """Torch's own `torch.jit.fuser("fuser2")` would not restore them."""

    def switch(value):
        if value:
            raise RuntimeError("Running CUDA fuser is only supported on CUDA builds")
        return False

    monkeypatch.setattr(torch._C, "_jit_set_nvfuser_enabled", switch, raising=False)
    monkeypatch.setattr(torchscript, "_has_nvfuser", lambda: False)
    anywhere = torchscript.TorchScript(torchscript.NVFUSER.flags, torchscript.NVFUSER.group)
    monkeypatch.setattr(torchscript, "NVFUSER", anywhere)
    with torchscript._flags({"nnc": True, "on_cpu": True}):
        fused = autofuse(weno5, candidates=["nvfuser"])
        check(fused, *make_inputs(8), winner="eager")
        assert "CUDA builds" in trial(fused, "nvfuser").reason
        assert torch._C._jit_texpr_fuser_enabled() and torch._C._jit_can_fuse_on_cpu()


@pytest.fixture(params=["chosen", "python"])
def either_guard(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(guards, "has_native_guards", lambda: False)


def test_the_guard_on_tensors_tells_them_apart(either_guard):
    def make():
        return field(4, 4, dtype=torch.complex128)

    with torch.inference_mode():
        inference = make() * 1
    first = make()
    holds = _torch.tensor_guard([first, make()])
    assert holds(make(), make()) and holds(first, torch.cat([make(), make()])[4:])
    others = [first, make()[:3], make().t(), make().to(torch.complex64), make().to("meta")]
    others += [make().requires_grad_(), make().conj(), torch._neg_view(make()), inference]
    others += [make().to_sparse(), torch.nn.Parameter(make(), requires_grad=False), 1.0]
    assert [other for other in others if holds(first, other)] == []


@contextlib.contextmanager
def setting(write, new, old):
    write(new)
    try:
        yield
    finally:
        write(old)


@pytest.mark.parametrize(
    "change",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: _torch.dispatch_mode(lambda operator, args, kwargs: operator(*args, **kwargs)),
        lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: setting(
            torch.set_num_threads, torch.get_num_threads() + 1, torch.get_num_threads()
        ),
        lambda: setting(torch.use_deterministic_algorithms, True, False),
        lambda: setting(torch.set_float32_matmul_precision, "high", "highest"),
    ],
)
def test_the_guards_see_torchs_state_change(either_guard, change):
    u = field(3)
    tensors, state = _torch.tensor_guard([u]), _torch.global_state_guard()
    with change():
        assert not (tensors(u) and state())
    assert tensors(u) and state()


def test_looking_for_hooks_on_saved_tensors_leaves_them_working():
    packed = []
    assert not _torch.saves_through_hooks()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        assert _torch.saves_through_hooks()
        field(3).requires_grad_().sin()
    assert len(packed) == 1 and not _torch.saves_through_hooks()


@pytest.mark.parametrize(
    "call",
    ["u.repeat_interleave(2)", "u.t().repeat_interleave(3, -1)", "u.repeat_interleave(0, dim=0)",
     "torch.repeat_interleave(u, repeats=2, dim=1)", "u.long() | 3, u.long() ^ 5"],
)  # fmt: skip
def test_calls_that_older_torch_decomposes_differently(fuse, call):
    check(fuse(eval(f"lambda u: ({call})", {"torch": torch})), field(3, 4), winner="pure", ulps=0)


@pytest.mark.parametrize("mask", ["(u > 0) | True", "torch.full((3,), True)"])
def test_a_bool_is_never_traced_as_an_integer(fuse, mask):
    fused = fuse(eval(f"lambda u: u * ~({mask})", {"torch": torch}))
    if _torch.passes_bools_as_integers():
        check_fallback(fused, field(3), because="as an integer")
    else:
        check(fused, field(3), winner="pure", ulps=0)


def test_an_operator_that_older_torch_forgot_to_tag():
    with pytest.raises(Refusal, match="depends on the data"):
        check_operator(torch.ops.aten._unique.default, (field(3),), {})
