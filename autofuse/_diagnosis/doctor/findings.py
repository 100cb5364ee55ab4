"""Turns the facts about a machine into findings, each with a fix. Nothing here measures."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from autofuse._diagnosis import TORCHSCRIPT_FUSERS
from autofuse._diagnosis.doctor import architectures
from autofuse._diagnosis.doctor.facts import CacheFolder, Facts, Gpu
from autofuse._options import MODES
from autofuse._units import amount, duration

Level = Literal["broken", "warning", "note"]
LEVELS = ("broken", "warning", "note")

_INSTALL = "from https://pytorch.org/get-started"
#: A flag or a fuser must make this factor of difference to be worth a finding.
_NOTABLE = 1.5
#: A GPU is weak in float64 if float32 is this many times as fast.
_WEAK_FLOAT64 = 8


@dataclass(frozen=True)
class Finding:
    level: Level
    #: Scripts look for this name, so it must not change.
    name: str
    problem: str
    fix: str


def findings(facts: Facts) -> list[Finding]:
    """The worst first."""
    checks = [_threads, _compiler, _mode, _caches, _variables, _fusers, _default_fuser, _errors]
    if facts.requested != "cpu":
        checks[:0] = [_missing_gpu, _machine_code, _cudnn, _gpu_rates]
    found = [finding for check in checks for finding in check(facts)]
    return sorted(found, key=lambda finding: LEVELS.index(finding.level))


def _missing_gpu(facts: Facts) -> Iterator[Finding]:
    if facts.gpus:
        return
    driver, built_for = facts.driver, facts.software.cuda
    level: Level = "broken" if driver.gpus or facts.requested == "cuda" else "note"
    visible = facts.variables.get("CUDA_VISIBLE_DEVICES")
    unusable = f"but can use no GPU here: {driver.error or 'it sees none'}"
    if facts.software.rocm:
        fix = "Check HIP_VISIBLE_DEVICES and `rocm-smi`."
        yield Finding(level, "no-gpu", f"Torch was built with ROCm, {unusable}", fix)
    elif not built_for:
        if level == "broken":
            but = f"this machine has {driver.gpus[0]}" if driver.gpus else "a GPU was asked for"
            problem = f"Torch {facts.software.torch} was built without CUDA, but {but}."
            yield Finding(level, "cpu-build", problem, f"Install a CUDA build {_INSTALL}.")
    elif visible is not None and visible.strip() in ("", "-1", "NoDevFiles"):
        level = "broken" if facts.requested == "cuda" else "warning"
        problem = f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides every GPU."
        yield Finding(level, "gpu-hidden", problem, "Unset it. Under Slurm, pass --gpus=1.")
    elif driver.cuda and (major := _major(driver.cuda)) < _major(built_for):
        problem = f"The driver supports CUDA up to {driver.cuda}, but torch needs {built_for}."
        fix = f"Install a build of torch for CUDA {major} {_INSTALL}, or update the driver."
        yield Finding(level, "old-driver", problem, fix)
    else:
        fix = (
            "Check CUDA_VISIBLE_DEVICES and `nvidia-smi`. On a cluster, run this in a job that has"
            " a GPU, and start a container with --nv or --gpus."
        )
        yield Finding(level, "no-gpu", f"Torch was built with CUDA, {unusable}", fix)


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _machine_code(facts: Facts) -> Iterator[Finding]:
    for gpu in {gpu.capability: gpu for gpu in facts.gpus}.values():
        support = architectures.support(gpu.capability, facts.software.architectures)
        if support in (None, "machine code"):
            continue
        lack = (
            f"Torch {facts.software.torch} has no machine code for {gpu.name} ({sm(gpu)}), only"
            f" for {' '.join(facts.software.architectures)}."
        )
        first = architectures.FIRST_CUDA.get(gpu.capability[0])
        which = f"CUDA {first} or later" if first else "a newer CUDA"
        if support == "too old":
            which = f"an older CUDA than {facts.software.cuda}, or an older torch,"
        fix = f"Install a build with {which} {_INSTALL}."
        if support == "PTX only":
            slow = "The driver recompiles an older GPU's kernels, which start and run slowly."
            yield Finding("broken", "ptx-only", f"{lack} {slow}", fix)
        else:
            yield Finding("broken", "no-machine-code", f"{lack} Its kernels cannot run.", fix)


def sm(gpu: Gpu) -> str:
    return f"sm_{gpu.capability[0]}{gpu.capability[1]}"


def _cudnn(facts: Facts) -> Iterator[Finding]:
    if not facts.gpus:
        return
    if error := facts.software.cudnn_error:
        fix = "Take other cuDNNs out of LD_LIBRARY_PATH (`module unload`), so that torch's is used."
        yield Finding("broken", "cudnn-mismatch", f"cuDNN does not load: {error}", fix)
    elif not (facts.software.cudnn and facts.flags["cudnn"]):
        problem = "cuDNN is missing or switched off, so convolutions use slower kernels."
        fix = f"Leave torch.backends.cudnn.enabled on, in a build {_INSTALL}."
        yield Finding("warning", "no-cudnn", problem, fix)
    lines = {
        "benchmark": "torch.backends.cudnn.benchmark = True",
        "disabled": "torch.backends.cudnn.enabled = False",
    }
    for kind, seconds in facts.rates.convolution_seconds.items() if facts.rates else ():
        best = min(seconds, key=seconds.__getitem__)
        if (gain := seconds["default"] / seconds[best]) > _NOTABLE:
            problem = f"A {kind} trains {gain:.1f}x as fast with {lines[best]}."
            fix = "Set that flag, or decorate the model: @autofuse picks the flags for each call."
            yield Finding("warning", "cudnn-flags", problem, fix)


def _gpu_rates(facts: Facts) -> Iterator[Finding]:
    if facts.rates is None or facts.device == "cpu":
        return
    products = facts.rates.products
    gain = products.get("tf32", 0.0) / products["float32"]
    if gain > _NOTABLE and facts.flags["matmul_precision"] == "highest":
        yield Finding(
            "note",
            "tf32-off",
            f"TF32 is off. With it, float32 matrix products are {gain:.1f}x as fast here, and their"
            " inputs are rounded to about three digits.",
            "If that is accurate enough, use @autofuse(lossy=True, tolerance=1e-3), or"
            ' torch.set_float32_matmul_precision("high").',
        )
    rates = facts.rates.pointwise or products
    if (loss := rates["float32"] / rates["float64"]) > _WEAK_FLOAT64:
        problem = f"On this GPU, float32 arithmetic is {loss:.0f}x as fast as float64."
        fix = "Use float32 where the method allows, or a GPU made for float64 (V100, A100, H100)."
        yield Finding("note", "weak-float64", problem, fix)
    launch = facts.rates.launch_seconds
    yield Finding(
        "note",
        "small-work",
        f"An operator that moves less than {amount(launch * facts.rates.bytes_a_second, 'B')} takes"
        f" as long as its launch ({duration(launch)}), so a faster GPU does not speed it up.",
        "Fuse such operators with @autofuse, or use a larger grid or batch.",
    )


def _threads(facts: Facts) -> Iterator[Finding]:
    processor = facts.processor
    source = min(processor.allowances, key=processor.allowances.__getitem__)
    allowed = processor.allowances[source]
    cores = processor.allowances.get("the affinity mask", allowed)
    free = cores - processor.busy_cores
    usable_cores = int(min(allowed, free + 0.5)) // processor.threads_a_core
    situation = f"Torch's thread count is {processor.threads}, and {source} allows {allowed:g}."
    if processor.threads > math.ceil(allowed):
        problem = f"{situation} The threads wait for each other, which can be very slow."
        fix = f"Set OMP_NUM_THREADS={max(1, int(allowed))}, or ask for more cores."
        yield Finding("warning", "too-many-threads", problem, fix)
    elif facts.device == "cpu" and 2 * processor.threads <= usable_cores:
        problem = f"{situation} Cores are idle, unless other ranks use them."
        fix = f"Set OMP_NUM_THREADS={usable_cores}, and MKL_NUM_THREADS likewise if it is set."
        yield Finding("warning", "too-few-threads", problem, fix)
    if facts.device == "cpu" and free < min(processor.threads, cores) - 0.5:
        busy = f"{processor.busy_cores:.1f} of your {cores:g} processors busy"
        problem = f"Other programs keep {busy}, so the times above are too long."
        fix = "Use cores of your own, as with `srun --exclusive`, above all for tuning."
        yield Finding("warning", "cores-busy", problem, fix)


def _compiler(facts: Facts) -> Iterator[Finding]:
    compiler = facts.compiler
    if missing := compiler.missing:
        level: Level = "broken" if facts.variables.get("CXX", "").strip() else "warning"
        problem = "There is no C++ compiler, which Inductor and the CPU's stencil fuser need."
        yield Finding(level, "no-compiler", problem, f"{missing[0].upper()}{missing[1:]}.")
    elif compiler.error:
        problem = f"The compiler ({compiler.version}) cannot build a kernel: {compiler.error}"
        fix = "Set CXX to a compiler with C++17, such as g++ 9 or clang 11, or later."
        yield Finding("broken", "compiler-fails", problem, fix)


def _mode_of(facts: Facts) -> str:
    return facts.variables.get("AUTOFUSE_MODE", "").strip().lower() or "tune"


def _mode(facts: Facts) -> Iterator[Finding]:
    mode = _mode_of(facts)
    usable = sum(cache.winners - cache.outdated for cache in facts.caches)
    if mode not in MODES:
        problem = f"AUTOFUSE_MODE is {mode!r}, so every decorated call raises."
        yield Finding("broken", "unknown-mode", problem, f"Use one of {', '.join(MODES)}.")
    elif mode in ("off", "record"):
        problem = f"AUTOFUSE_MODE is {mode}, so every call runs eagerly."
        yield Finding("warning", "eager-mode", problem, "Unset it for a real run.")
    elif mode != "tune" and not usable:
        level: Level = "broken" if mode == "require" else "warning"
        problem = f"AUTOFUSE_MODE is {mode}, but no cache has a winner for this autofuse and torch."
        fix = "Check AUTOFUSE_CACHE, or fill the cache with `autofuse tune`."
        yield Finding(level, "nothing-to-serve", problem, fix)


def _caches(facts: Facts) -> Iterator[Finding]:
    for position, cache in enumerate(facts.caches):
        if position and not cache.exists:
            problem = f"The cache {cache.path} does not exist."
            yield Finding("warning", "cache-missing", problem, "Correct AUTOFUSE_CACHE.")
        yield from _cache(cache, is_written=_mode_of(facts) in ("tune", "record"))


def _cache(cache: CacheFolder, is_written: bool) -> Iterator[Finding]:
    if cache.refused:
        problem = f"The cache {cache.path} is ignored: {cache.refused}"
        fix = "Entries are code, so use a folder that only you or your group can write."
        yield Finding("broken", "cache-ignored", problem, fix)
    if cache.unwritable and is_written:
        problem = f"The cache cannot be written ({cache.unwritable}), so every run tunes again."
        fix = "Put a folder of yours first in AUTOFUSE_CACHE."
        yield Finding("broken", "cache-unwritable", problem, fix)
    if cache.damaged:
        problem = f"Damaged or unreadable entries in {cache.path}: {cache.damaged}."
        fix = "`autofuse cache verify` lists them, and `autofuse cache prune` removes damaged ones."
        yield Finding("warning", "cache-damaged", problem, fix)
    if cache.outdated:
        yield Finding(
            "note",
            "cache-outdated",
            f"{cache.outdated} of the {cache.winners} winners in {cache.path} were made with"
            " another autofuse, Python or torch, so they are not used.",
            "Tune into a new folder and see what changed with `autofuse diff OLD NEW`, or run"
            " `autofuse cache prune --outdated`.",
        )


#: A variable, its harmful values, the type of device that it harms, and how.
_HARMFUL = (
    ("CUDA_LAUNCH_BLOCKING", ("1",), "cuda", "makes the host wait for every kernel"),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", ("1",), "cuda", "makes every tensor call cudaMalloc"),
    ("NVIDIA_TF32_OVERRIDE", ("0",), "cuda", "keeps TF32 off, whatever torch asks for"),
    ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", ("1",), "cuda", "rounds float32 products to TF32"),
    ("ATEN_CPU_CAPABILITY", ("default",), "cpu", "keeps torch from using vector instructions"),
    ("PYTORCH_JIT", ("0", "false", "no"), "", "switches TorchScript off, with its fusers"),
)


def _variables(facts: Facts) -> Iterator[Finding]:
    for name, values, device, harm in _HARMFUL:
        value = facts.variables.get(name, "")
        if value.lower() in values and facts.device.startswith(device):
            yield Finding("warning", "harmful-variable", f"{name}={value} {harm}.", "Unset it.")


def _fusers(facts: Facts) -> Iterator[Finding]:
    why_no_kernel = facts.device == "cpu" and (facts.compiler.missing or facts.compiler.error)
    if unchecked := [trial.name for trial in facts.fusers if trial.status == "skipped"]:
        problem = f"The budget ran out before these were checked: {', '.join(unchecked)}."
        yield Finding("note", "fuser-unchecked", problem, "Give a larger --budget.")
    for trial in facts.fusers[1:]:
        name, is_main = trial.name, trial.name in ("stencil", "inductor")
        if trial.status == "wrong":
            problem = f"{name} gets a simple function wrong here: {trial.reason}"
            fix = "Do not enable it by hand. autofuse checks each build, and rejects wrong ones."
            yield Finding("warning", "fuser-wrong", problem, fix)
        elif trial.status == "failed" and not (is_main and why_no_kernel):
            yield Finding(
                "broken" if name == "stencil" else "warning",
                "fuser-fails",
                f"{name} fails on a simple function, so it cannot be used here: {trial.reason}",
                "If the error names a missing program, library or header, install it. If it is"
                " about loading a library, set TMPDIR to a folder that is not mounted noexec.",
            )
        elif trial.status == "unavailable" and name == "stencil" and not why_no_kernel:
            problem = "The stencil fuser, which wins most races, cannot run here."
            yield Finding("warning", "no-stencil-fuser", problem, f"{trial.reason}.")
    if facts.races_in_process:
        yield Finding(
            "warning",
            "no-worker",
            "No worker process could start, so a fuser that crashes or hangs stops your program.",
            "Free some of the GPU's memory, leave exclusive mode, or make room in TMPDIR. Or tune"
            " ahead of the run with `autofuse tune`.",
        )


def _default_fuser(facts: Facts) -> Iterator[Finding]:
    seconds = {trial.name: trial.seconds for trial in facts.fusers if trial.seconds}
    others = {name: seconds[name] for name in TORCHSCRIPT_FUSERS if name in seconds}
    default, fix = facts.default_fuser, "Use @autofuse instead, which times all the fusers."
    if default in others:
        best = min(others, key=others.__getitem__)
        if (loss := others[default] / others[best]) > _NOTABLE:
            problem = f"torch.jit.script uses {default}, which takes {loss:.1f}x as long as {best}."
            yield Finding("note", "default-fuser", problem, fix)
    elif "jit" in seconds and all(t.status != "skipped" for t in facts.fusers if t.name == default):
        problem = "torch.jit.script fuses nothing here, so it does not speed up pointwise code."
        yield Finding("note", "default-fuser", problem, fix)


def _errors(facts: Facts) -> Iterator[Finding]:
    if facts.transformer_error:
        yield Finding(
            "warning",
            "transformer-autocast",
            "In evaluation, nn.TransformerEncoder takes a fast path that raises under autocast:"
            f" {facts.transformer_error}",
            "Upgrade torch. Or avoid that path: call it with gradients enabled, build it with"
            " batch_first=False, or use torch.backends.mha.set_fastpath_enabled(False).",
        )
    for what, error in facts.errors.items():
        problem = f"Trying {what} on {facts.device} raised {error}"
        fix = "Fix the other findings first. If memory ran out, see who else is using the device."
        yield Finding("broken", "torch-fails", problem, fix)
