"""Generated kernels with other compilers, libraries and processors than the usual ones."""

import ctypes
import os
import platform
import random
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import run_script
from stencil.harness import assert_same, check, first_build, job_for, noise, outcome
from stencil.programs import Program

from autofuse import _driver, autofuse
from autofuse._backends.protocol import Unavailable
from autofuse._backends.stencil import BACKEND
from autofuse._errors import MissingTool
from autofuse._graph.replay import replay_tape
from autofuse._stencil import compiler, nvrtc
from autofuse._stencil.loops import cpu_vectors
from autofuse._stencil.planning.schedule import SCHEDULES
from autofuse._stencil.runtime import cpu, runner
from kernels.gallery import GALLERY

ARM_COMPILER = "aarch64-linux-gnu-g++"


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"it needs {missing}")


def functions(u):
    narrow = u.half().float().tanh().half()
    return u.exp() + u.roll(1, 0).sin() * u.abs() ** 1.4, narrow, -u.add(u, alpha=0.3)


def jobs():
    """Each job, with its tolerance in ulps."""
    yield job_for(functions, noise(300, 300)), 8
    for name in "weno5_step", "shallow_water", "fdtd":
        yield job_for(GALLERY[name].function, *GALLERY[name].make_inputs(20)), 64
    for seed in range(3):
        program = Program(random.Random(seed), "cpu", 5)
        yield job_for(program.function, *program.arguments, runtime_floats=True), 0


@needs("clang++")
@pytest.mark.usefixtures("small_machines")
def test_clang_builds_kernels_that_run_on_torchs_own_threads(monkeypatch):
    def runtimes():
        return {
            each.path for each in psutil.Process().memory_maps() if "omp" in Path(each.path).name
        }

    monkeypatch.setenv("CXX", "clang++")
    before = runtimes()
    for job, ulps in jobs():
        artifact = next(BACKEND.build(job))
        assert b"clang version" in artifact.payload
        expected = outcome(replay_tape(job.graph, job.device), job.inputs)
        assert_same(outcome(BACKEND.load(job, artifact), job.inputs), expected, ulps)
    assert runtimes() == before


_ARM_MAIN = r"""
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
// The library, a kernel, and then for each argument a file and an offset, or "-" and a number.
int main(int count, char** words) {
  union { void* pointer; double number; long long threads; } arguments[256];
  arguments[0].threads = 1;
  for (int n = 3; n < count; n += 2) {
    if (words[n][0] == '-') { arguments[n / 2].number = atof(words[n + 1]); continue; }
    const int file = open(words[n], O_RDWR);
    char* start = (char*)mmap(0, lseek(file, 0, SEEK_END), 3, MAP_SHARED, file, 0);
    arguments[n / 2].pointer = start + atol(words[n + 1]);
  }
  ((void (*)(void*))dlsym(dlopen(words[1], RTLD_NOW), words[2]))(arguments);
}
"""


@needs(ARM_COMPILER, "qemu-aarch64")
@pytest.mark.usefixtures("small_machines")
def test_kernels_for_arm_match_eager_under_qemu(monkeypatch, tmp_path):
    main, library = tmp_path / "main", tmp_path / "kernels.so"
    subprocess.run([ARM_COMPILER, "-xc++", "-", "-o", main], input=_ARM_MAIN.encode(), check=True)

    def emulate(name, tensors, numbers):
        memories = {cpu._torch.storage_of(t).data_ptr(): t for t in tensors}
        for address, tensor in memories.items():
            size = cpu._torch.storage_of(tensor).nbytes()
            (tmp_path / str(address)).write_bytes(ctypes.string_at(address, size))
        starts = [cpu._torch.storage_of(tensor).data_ptr() for tensor in tensors]
        words = [
            (tmp_path / str(s), t.data_ptr() - s) for s, t in zip(starts, tensors, strict=True)
        ]
        words += [("-", repr(number)) for number in numbers]
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", main, library, name]
        subprocess.run([*qemu, *(str(word) for pair in words for word in pair)], check=True)
        for address in memories:
            data = (tmp_path / str(address)).read_bytes()
            ctypes.memmove(address, data, len(data))

    class Emulating:
        def __init__(self, payload, source):
            library.write_bytes(payload)
            self.source = source

        def launch(self, name, settings, pointers, numbers):
            tensors = ", ".join(pointer.removesuffix(".data_ptr()") for pointer in pointers)
            call = f"{self.source.name(emulate)}({name!r}, [{tensors}], [{', '.join(numbers)}])"
            self.source.lines.append(call)

    monkeypatch.setenv("CXX", f"{ARM_COMPILER} -mcpu=neoverse-n1")
    monkeypatch.setattr(cpu, "CpuLauncher", Emulating)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(cpu._torch, "cpu_capability", lambda: "DEFAULT")
    assert cpu_vectors.vector_bytes() == 16
    for job, ulps in jobs():
        translation = next(compiler.translations(job.graph))
        payload = compiler.build_for_cpu(translation)[1]
        assert payload[18] == 183  # the ELF header's number for AArch64
        run = runner.load(job.graph, job.device, payload, translation.host)
        expected = outcome(replay_tape(job.graph, job.device), job.inputs)
        assert_same(outcome(run, job.inputs), expected, ulps)


@needs("g++")
def test_a_compiler_whose_own_system_lacks_libmvec(monkeypatch, tmp_path):
    script = tmp_path / "cxx"
    script.write_text(
        '#!/bin/sh\ncase "$*" in *mvec*|*gomp*|*-fopenmp\\ *) exit 1;; esac\nexec g++ "$@"'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    check(functions, noise(40, 40), schedules=SCHEDULES["cpu"][:1])


@needs("g++")
def test_a_relative_compiler_is_found_by_the_worker(monkeypatch, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "g++").symlink_to(shutil.which("g++"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "tools/g++ -O2")
    fused = autofuse(lambda u: u + u.roll(1), candidates=["stencil"])
    fused(noise(8))
    assert fused.report().trials[1].status == "ok"


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="one core")
def test_a_worker_gets_all_cores_though_the_main_thread_is_bound_to_one(tmp_path):
    script = """
        import os, torch
        from autofuse._tuning.process import Worker
        worker = Worker()
        print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(worker.pid)))
        worker.stop()
    """
    output, _ = run_script(tmp_path / "bound.py", script, OMP_PROC_BIND="true")
    assert output.split() == ["1", str(len(os.sched_getaffinity(0)))]


@pytest.mark.parametrize(
    ("cuda", "package"),
    [("11.8", "nvrtc-cu11==11.8"), ("12.6", "nvrtc-cu12==12.6"), ("13.0", "nvrtc==13.0")],
)
def test_without_nvrtc_it_names_the_one_for_this_torch(monkeypatch, cuda, package):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: open("/nowhere/at/all"))  # noqa: SIM115
    with pytest.raises(MissingTool, match=f"pip install 'nvidia-cuda-{package}"):
        nvrtc.library.__wrapped__()


def test_rocm_is_not_told_to_install_nvidias_packages(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(MissingTool, match=r"^it generates CUDA, and this torch is for ROCm$"):
        nvrtc.library.__wrapped__()


@pytest.mark.skipif(not torch.version.cuda, reason="it needs the NVRTC of a CUDA build of torch")
def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_a_reason():
    job = job_for(functions, noise(40, 40))
    translation = next(compiler.translations(job.graph, schedules=SCHEDULES["cuda"]))
    assert b".target sm_" in compiler.build_for_cuda(translation, (99, 0), False)[1]
    with pytest.raises(MissingTool, match="older CUDA"):
        compiler.build_for_cuda(translation, (2, 0), False)


@pytest.mark.gpu
def test_ptx_runs(monkeypatch):
    monkeypatch.setattr(nvrtc, "_architectures", lambda: [75])
    job = job_for(functions, noise(40, 40, device="cuda"))
    assert b".target sm_75" in next(BACKEND.build(job)).payload
    check(functions, *job.inputs, schedules=SCHEDULES["cuda"][:1])
    monkeypatch.setattr(nvrtc, "_architectures", lambda: [999])
    with pytest.raises(Unavailable, match="older CUDA"):
        next(BACKEND.build(job))


@pytest.mark.gpu
def test_a_driver_before_cuda_11_8_launches_on_the_current_stream(monkeypatch):
    class Older:
        def __getattr__(self, name, driver=_driver.library()):  # noqa: B008
            return getattr(driver, name.replace("KernelEx", "Missing"))

    monkeypatch.setattr(_driver, "library", Older)
    u = noise(64, 64, device="cuda")
    run, _ = first_build(lambda u: u + u.roll(1, 0), u)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        u *= 3
        assert torch.equal(run(u)[0], u + u.roll(1, 0))
