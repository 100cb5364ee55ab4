"""`autofuse doctor`, with the cause of each finding set up on this machine."""

import os
from types import SimpleNamespace

import pytest
import torch
from helpers import field

from autofuse._backends import REGISTRY, Candidate
from autofuse._cache import keys
from autofuse._diagnosis.doctor import gathering, inspection, measurements
from autofuse._diagnosis.doctor.facts import Compiler
from autofuse._diagnosis.doctor.findings import findings
from autofuse._tuning import process


@pytest.fixture
def found(monkeypatch):
    """The levels of the findings that need nothing run, by their names."""
    monkeypatch.setattr(inspection, "_WATCH_SECONDS", 0)

    def judge(compile_too=False, device="cpu"):
        with monkeypatch.context() as patch:
            if not compile_too:
                patch.setattr(inspection, "compiler", Compiler)
            facts = gathering.inspected(device and torch.device(device))
        return {finding.name: finding.level for finding in findings(facts)}

    return judge


@pytest.fixture
def only(monkeypatch):
    """Narrow the fusers, since Inductor alone takes half a minute. A value names a fake."""
    real = dict(REGISTRY)

    def narrow(*names, **fakes):
        chosen = {name: real[name] for name in ("eager", *names)}
        chosen |= {name: Candidate(f"fakes:{fake}") for name, fake in fakes.items()}
        monkeypatch.setattr(measurements, "REGISTRY", chosen)

    monkeypatch.setitem(measurements._COPIED_BYTES, "cpu", 1 << 20)
    return narrow


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def levels(ran):
    return {finding["name"]: finding["level"] for finding in ran.data["findings"]}


def test_a_working_machine(cli, only, device, cache_folder):
    only("stencil", "jit", "onednn")
    ran = cli("doctor", "--device", device, "--json")
    fusers = {trial["name"]: trial for trial in ran.data["fusers"]}
    assert ran.code == 0 and not ran.data["errors"] and not cache_folder.exists()
    assert fusers["stencil"]["status"] == "ok" and not ran.data["races_in_process"]
    assert device == "cpu" or fusers["onednn"]["reason"] == "oneDNN runs only on the CPU"
    rates = ran.data["rates"]
    assert all(rates[kind]["float64"] > 0 for kind in ("products", "pointwise", "divisions"))
    assert bool(rates["convolution_seconds"]) == (device == "cuda")


def test_fusers_that_fail_or_are_wrong(cli, only, rigged):
    only(stencil="build_raises", nnc="zeros", legacy="pure")
    ran = cli("doctor", "--device", "cpu")
    assert ran.code == 1 and "The set-up is broken" in ran.output
    assert "BROKEN fuser-fails\n  stencil fails" in ran.output and "no good" in ran.output
    assert "WARNING fuser-wrong\n  nnc" in ran.output and "legacy   fuses" in ran.output


def test_a_budget_that_runs_out(cli, only, rigged):
    only("inductor")
    ran = cli("doctor", "--device", "cpu", "--budget", "1e-9", "--json")
    assert (ran.code, levels(ran)["fuser-unchecked"]) == (0, "note")
    assert cli("doctor", "--budget", "0").code == cli("doctor", "--device", "tpu").code == 2


def test_a_worker_that_cannot_start(only, cli, monkeypatch):
    only()
    process.stop_idle()
    monkeypatch.delenv("_AUTOFUSE_STRICT")
    monkeypatch.setattr("sys.executable", "/no/such/python")
    assert levels(cli("doctor", "--device", "cpu", "--json"))["no-worker"] == "warning"


def test_an_operator_that_raises_is_a_finding_and_no_crash(cli, only, rigged, monkeypatch):
    def no_kernel(*args):
        raise RuntimeError("no kernel image is available")

    only()
    monkeypatch.setattr(measurements.rates, "product_rate", no_kernel)
    ran = cli("doctor", "--device", "cpu")
    assert ran.code == 1 and "BROKEN torch-fails" in ran.output and "no kernel image" in ran.output


def test_a_transformer_that_raises_under_autocast(cli, only, rigged, monkeypatch):
    forward = torch.nn.TransformerEncoderLayer.forward

    def fast_path(self, tokens, *args, **kwargs):
        if (tokens @ tokens.mT).dtype != tokens.dtype:
            raise RuntimeError("expected scalar type BFloat16 but found Float")
        return forward(self, tokens, *args, **kwargs)

    only()
    monkeypatch.setattr(torch.nn.TransformerEncoderLayer, "forward", fast_path)
    assert levels(cli("doctor", "--device", "cpu", "--json"))["transformer-autocast"] == "warning"


def test_convolutions_are_timed_under_each_flag_and_the_flags_put_back(monkeypatch):
    cudnn, seen = torch.backends.cudnn, []

    def record(layer, samples):
        seen.append((cudnn.enabled, cudnn.benchmark))
        return 2.0 * len(samples)

    monkeypatch.setattr(measurements, "_training_seconds", record)
    seconds = measurements.convolution_seconds(torch.device("cpu"))
    assert seconds["conv3d"] == {"default": 2, "benchmark": 2, "disabled": 2}
    assert seen == [(True, False), (True, True), (False, False)] * 2
    assert (cudnn.enabled, cudnn.benchmark) == (True, False)


def test_the_compiler(found, monkeypatch, tmp_path):
    assert not {"no-compiler", "compiler-fails"} & set(found(compile_too=True))
    monkeypatch.setenv("CXX", script(tmp_path / "c++", "echo unsupported -fopenmp >&2; exit 1"))
    assert found(compile_too=True)["compiler-fails"] == "broken"
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert found(compile_too=True)["no-compiler"] == "broken"
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert found(compile_too=True)["no-compiler"] == "warning"


def test_more_threads_than_slurm_gave(found, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert found()["too-many-threads"] == "warning"
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert not {"too-many-threads", "too-few-threads"} & set(found())


@pytest.mark.parametrize(
    ("own", "files", "allowed"),
    [
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, [1.5]),
        (
            "3:memory:/\n2:cpu,cpuacct:/job",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [0.5],
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_cgroup_s_quota(found, monkeypatch, tmp_path, own, files, allowed):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("autofuse._tuning.resources._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("autofuse._tuning.resources._CGROUPS", tmp_path)
    allowances = inspection.processor().allowances
    assert [number for source, number in allowances.items() if "cgroup" in source] == allowed


@pytest.mark.parametrize(("percent", "is_busy"), [(99, True), (1, False)])
def test_cores_that_others_keep_busy(found, monkeypatch, percent, is_busy):
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [percent] * os.cpu_count())
    assert ("cores-busy" in found()) == is_busy


@pytest.mark.parametrize(
    ("setting", "name", "level"),
    [
        ("AUTOFUSE_MODE=fast", "unknown-mode", "broken"),
        ("AUTOFUSE_MODE=Off", "eager-mode", "warning"),
        ("AUTOFUSE_MODE=frozen", "nothing-to-serve", "warning"),
        ("AUTOFUSE_MODE=require", "nothing-to-serve", "broken"),
        ("ATEN_CPU_CAPABILITY=default", "harmful-variable", "warning"),
        ("PYTORCH_JIT=0", "harmful-variable", "warning"),
    ],
)
def test_a_variable(found, monkeypatch, setting, name, level):
    assert name not in found()
    monkeypatch.setenv(*setting.split("="))
    assert found()[name] == level


def test_folders_that_cannot_be_used(found, monkeypatch, tmp_path, mode):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOFUSE_CACHE", f"{tmp_path}/file/cache{os.pathsep}{tmp_path}/absent")
    assert (found()["cache-unwritable"], found()["cache-missing"]) == ("broken", "warning")
    mode("frozen")
    assert "cache-unwritable" not in found()


def test_entries_that_cannot_be_used(found, fuse, monkeypatch, cache_folder, mode):
    def about_the_cache():
        return {name: level for name, level in found().items() if name.startswith(("cache", "not"))}

    fuse(lambda u: u * 2)(field(4))
    mode("require")
    assert about_the_cache() == {}
    mode("tune")
    software = keys.software() | {"torch": "a later one"}
    monkeypatch.setattr(keys, "software", lambda: software)
    assert about_the_cache() == {"cache-outdated": "note"}
    next(cache_folder.rglob("*.graph")).write_text("cut")
    assert about_the_cache() == {"cache-damaged": "warning"}
    cache_folder.chmod(0o777)
    assert about_the_cache() == {"cache-ignored": "broken"}


def test_a_cpu_build_beside_a_gpu(found, monkeypatch, tmp_path):
    script(tmp_path / "nvidia-smi", "echo '580.65.06, NVIDIA H100 80GB HBM3'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", None)
    driver = inspection.gpus_and_driver()[1]
    assert (driver.version, driver.gpus) == ("580.65.06", ("NVIDIA H100 80GB HBM3",))
    assert found(device=None)["cpu-build"] == "broken"


def test_a_gpu_s_properties_reach_the_findings(found, cli, monkeypatch):
    a100 = SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=108, total_memory=1)
    monkeypatch.setattr(torch.version, "cuda", "10.2")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: a100)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_70", "sm_75", "compute_37"])
    assert found(device=None)["ptx-only"] == "broken"
    assert "the last GPU here is cuda:0" in cli("doctor", "--device", "cuda:1").errors


@pytest.mark.skipif(torch.__version__ >= "2.0", reason="only older torch has this fault")
def test_the_transformer_of_torch_1_13_does_raise():
    assert "expected scalar type" in measurements.transformer_error(torch.device("cpu"))
