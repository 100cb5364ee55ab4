"""The doctor's judgement of hardware that is not here, from its properties."""

from dataclasses import replace

import pytest

from autofuse import Trial
from autofuse._cli import doctor
from autofuse._diagnosis.doctor.architectures import support
from autofuse._diagnosis.doctor.facts import Driver, Facts, Gpu, Processor, Rates, Software
from autofuse._diagnosis.doctor.findings import findings
from autofuse._graph import settings

V100 = Gpu("Tesla V100-SXM2-32GB", (7, 0), 80, 32 << 30)
A100 = Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 40 << 30)
H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 80 << 30)


def build(torch, cuda, architectures):
    return Software("3.10", torch, cuda, 90000, None, tuple(architectures.split()))


CUDA_10 = build("1.6.0", "10.2", "sm_37 sm_50 sm_60 sm_61 sm_70 sm_75 compute_37")
CUDA_11 = build("1.13.1+cu117", "11.7", "sm_37 sm_50 sm_60 sm_70 sm_75 sm_80 sm_86")
CUDA_13 = build("2.11.0+cu130", "13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120")
CPU_BUILD = Software("3.11", "2.13.0+cpu")
RATES = Rates(7e-6, 3e12, {"float32": 50e12, "float64": 55e12}, {}, {})
HEALTHY = Facts(
    CUDA_13,
    Processor("a CPU", 16, {"the machine": 16}),
    "cuda:0",
    gpus=(H100,),
    driver=Driver("580.65", "13.0", (H100.name,)),
    flags=settings.current(),
)
GPU_UNUSED = replace(HEALTHY, gpus=(), device="cpu")


def judged(facts=HEALTHY, **changes):
    return {finding.name: finding for finding in findings(replace(facts, **changes))}


def levels(facts=HEALTHY, **changes):
    return {name: finding.level for name, finding in judged(facts, **changes).items()}


def test_a_healthy_machine_has_no_findings():
    assert levels() == {}


@pytest.mark.parametrize(
    ("gpu", "software", "name", "fix"),
    [
        (A100, CUDA_10, "ptx-only", "CUDA 11.0 or later"),
        (H100, CUDA_11, "no-machine-code", "CUDA 11.8 or later"),
        (V100, CUDA_13, "no-machine-code", "an older CUDA than 13.0"),
    ],
)
def test_a_build_that_does_not_match_the_gpu(gpu, software, name, fix):
    (finding,) = judged(gpus=(gpu, gpu), software=software).values()
    assert (finding.level, finding.name) == ("broken", name)
    assert gpu.name in finding.problem and fix in finding.fix


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), CUDA_10.architectures, "machine code"),
        ((8, 9), CUDA_11.architectures, "machine code"),
        ((12, 1), CUDA_13.architectures, "machine code"),
        ((8, 0), ["sm_75", "sm_86"], "too new"),
        ((9, 0), ["sm_90a"], "machine code"),
        ((10, 3), ["sm_100a", "compute_90a"], "too new"),
        ((10, 3), ["sm_100f"], "machine code"),
        ((9, 0), ["gfx90a"], None),
    ],
)
def test_which_code_runs_where(capability, architectures, expected):
    assert support(capability, architectures) == expected


def test_why_torch_has_no_gpu():
    assert levels(GPU_UNUSED, software=CPU_BUILD) == {"cpu-build": "broken"}
    assert levels(GPU_UNUSED, driver=Driver("535.1", "12.2", ("A100",))) == {"old-driver": "broken"}
    assert levels(GPU_UNUSED, variables={"CUDA_VISIBLE_DEVICES": ""}) == {"gpu-hidden": "warning"}
    assert levels(GPU_UNUSED) == {"no-gpu": "broken"}


def test_a_machine_without_a_gpu_is_broken_only_if_one_was_asked_for():
    assert levels(GPU_UNUSED, driver=Driver()) == {"no-gpu": "note"}
    assert levels(GPU_UNUSED, driver=Driver(), requested="cuda") == {"no-gpu": "broken"}
    assert levels(GPU_UNUSED, driver=Driver(), software=CPU_BUILD) == {}
    assert levels(GPU_UNUSED, software=CPU_BUILD, requested="cpu") == {}


def test_cudnn():
    mismatched = replace(CUDA_13, cudnn=None, cudnn_error="version incompatibility")
    assert levels(software=mismatched) == {"cudnn-mismatch": "broken"}
    assert levels(software=replace(CUDA_13, cudnn=None)) == {"no-cudnn": "warning"}
    seconds = {
        "conv2d": {"default": 1.1, "benchmark": 1.0, "disabled": 3.0},
        "conv3d": {"default": 12.0, "benchmark": 2.0, "disabled": 1.0},
    }
    (finding, _) = findings(replace(HEALTHY, rates=replace(RATES, convolution_seconds=seconds)))
    assert (
        "conv3d trains 12.0x as fast with torch.backends.cudnn.enabled = False" in finding.problem
    )


def test_tf32_small_work_and_weak_float64():
    assert "less than 21 MB" in judged(rates=RATES)["small-work"].problem
    rates = replace(RATES, products={"float32": 20e12, "float64": 0.5e12, "tf32": 80e12})
    found = judged(rates=rates)
    assert "4.0x as fast" in found["tf32-off"].problem and "40x" in found["weak-float64"].problem
    assert "tf32-off" not in judged(rates=rates, flags=HEALTHY.flags | {"matmul_precision": "high"})
    assert list(judged(rates=RATES)) == ["small-work"]


@pytest.mark.parametrize(
    "setting",
    [
        "CUDA_LAUNCH_BLOCKING=1",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "NVIDIA_TF32_OVERRIDE=0",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1",
    ],
)
def test_a_variable_that_harms_a_gpu(setting):
    name, value = setting.split("=")
    assert judged(variables={name: value})["harmful-variable"].problem.startswith(setting)
    assert levels(variables={name: value}, device="cpu") == {}
    assert levels(variables={name: str(1 - int(value))}) == {}


def test_idle_cores_are_not_hyperthreads_and_do_not_matter_to_a_gpu():
    def cpu(threads):
        return Processor("a CPU", threads, {"the machine": 64}, threads_a_core=2)

    assert "=32" in judged(processor=cpu(1), device="cpu")["too-few-threads"].fix
    assert levels(processor=cpu(32), device="cpu") == levels(processor=cpu(1)) == {}


def timed(**seconds):
    return tuple(Trial(name, "ok", each) for name, each in {"eager": 20, **seconds}.items())


def test_a_default_fuser_that_is_slow_or_absent():
    fusers = timed(jit=20, nnc=1, nvfuser=9)
    problem = judged(fusers=fusers, default_fuser="nvfuser")["default-fuser"].problem
    assert "uses nvfuser, which takes 9.0x as long as nnc" in problem
    assert levels(fusers=fusers, default_fuser="nnc") == {}
    assert "fuses nothing" in judged(fusers=timed(jit=20))["default-fuser"].problem


def test_a_gpu_without_nvrtc():
    stencil = Trial("stencil", "unavailable", reason="`pip install cuda-bindings`")
    assert "cuda-bindings" in judged(fusers=(*timed(), stencil))["no-stencil-fuser"].fix


def test_a_gpu_s_facts_are_printed(capsys):
    rates = replace(RATES, convolution_seconds={"conv2d": {"default": 1e-3}})
    facts = replace(HEALTHY, gpus=(A100, V100), software=CUDA_10, rates=rates)
    doctor._print(facts, findings(facts))
    output = capsys.readouterr().out
    assert "sm_80, 108 multiprocessors, 40 GiB; machine code in torch: no" in output
    assert "sm_70, 80 multiprocessors, 32 GiB; machine code in torch: yes" in output
    assert "matrix products: no, convolutions: yes" in output and "BROKEN ptx-only" in output
