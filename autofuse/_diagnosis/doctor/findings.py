"""From facts to findings, each with its fix. Nothing here looks at the machine."""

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
#: A gain from a flag, or a loss from a fuser, of less than this is not worth a finding.
_NOTABLE = 1.5
_WEAK_FLOAT64 = 8


@dataclass(frozen=True)
class Finding:
    level: Level
    #: It never changes, so that scripts can look for it.
    name: str
    problem: str
    fix: str


def findings(facts: Facts) -> list[Finding]:
    """The worst first."""
    checks = [_threads, _compiler, _mode, _caches, _variables, _fusers, _default_fuser, _traps]
    if facts.requested != "cpu":
        checks[:0] = [_missing_gpu, _machine_code, _cudnn, _gpu_rates]
    found = [finding for check in checks for finding in check(facts)]
    return sorted(found, key=lambda finding: LEVELS.index(finding.level))


def _missing_gpu(facts: Facts) -> Iterator[Finding]:
    if facts.gpus:
        return
    driver, built_for = facts.driver, facts.software.cuda
    level: Level = "broken" if driver.gpus or facts.requested == "cuda" else "note"
    has = f"this machine has {driver.gpus[0]}" if driver.gpus else "a GPU was asked for"
    visible = facts.variables.get("CUDA_VISIBLE_DEVICES")
    if facts.software.rocm:
        problem = (
            f"Torch was built with ROCm, but can use no GPU here: {driver.error or 'it sees none'}"
        )
        yield Finding(level, "no-gpu", problem, "Check HIP_VISIBLE_DEVICES and `rocm-smi`.")
    elif not built_for:
        if level == "broken":
            problem = f"Torch {facts.software.torch} is a build without CUDA, and {has}."
            yield Finding(level, "cpu-build", problem, f"Install a CUDA build {_INSTALL}.")
    elif visible is not None and visible.strip() in ("", "-1", "NoDevFiles"):
        yield Finding(
            "broken" if facts.requested == "cuda" else "warning",
            "gpu-hidden",
            f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides every GPU.",
            "Unset it. Under Slurm, ask for a GPU with --gpus=1.",
        )
    elif driver.cuda and _major(driver.cuda) < _major(built_for):
        yield Finding(
            level,
            "old-driver",
            f"The driver runs CUDA up to {driver.cuda}, and torch was built with {built_for}.",
            f"Install a build of torch for CUDA {_major(driver.cuda)} {_INSTALL}, or have the"
            " driver updated.",
        )
    else:
        yield Finding(
            level,
            "no-gpu",
            f"Torch was built with CUDA, but can use no GPU here: {driver.error or 'it sees none'}",
            "Check CUDA_VISIBLE_DEVICES and `nvidia-smi`. On a cluster, run this in a job that has"
            " a GPU, and start a container with --nv or --gpus.",
        )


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
            slow = (
                "The driver compiles kernels that were written for an older GPU, so it starts"
                " slowly and can lose to that older GPU."
            )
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
            yield Finding(
                "warning",
                "cudnn-flags",
                f"cuDNN picks a poor algorithm here: a {kind} trains {gain:.1f}x as fast with"
                f" {lines[best]}.",
                "Set that, or decorate the model: @autofuse races cuDNN's flags for each call.",
            )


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
            "If that will do, use @autofuse(lossy=True, tolerance=1e-3), or"
            ' torch.set_float32_matmul_precision("high").',
        )
    rates = facts.rates.pointwise or products
    if (loss := rates["float32"] / rates["float64"]) > _WEAK_FLOAT64:
        yield Finding(
            "note",
            "weak-float64",
            f"On this GPU, float32 arithmetic is {loss:.0f}x as fast as float64.",
            "Use float32 where the method allows, or a GPU made for float64 (V100, A100, H100).",
        )
    launch = facts.rates.launch_seconds
    yield Finding(
        "note",
        "small-work",
        f"An operator that moves less than {amount(launch * facts.rates.bytes_a_second, 'B')} takes"
        f" as long as its launch ({duration(launch)}). On such work the host sets the pace, and a"
        " lesser GPU can win.",
        "Fuse with @autofuse, or use a larger grid or batch. `autofuse explain` tells when.",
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
        yield Finding(
            "warning",
            "too-many-threads",
            f"{situation} The threads wait for each other, which can cost many times the work.",
            f"Set OMP_NUM_THREADS={max(1, int(allowed))}, or ask for more cores.",
        )
    elif facts.device == "cpu" and 2 * processor.threads <= usable_cores:
        yield Finding(
            "warning",
            "too-few-threads",
            f"{situation} Cores are idle, unless other ranks use them.",
            f"Set OMP_NUM_THREADS={usable_cores}, and MKL_NUM_THREADS likewise if it is set.",
        )
    if facts.device == "cpu" and free < min(processor.threads, cores) - 0.5:
        yield Finding(
            "warning",
            "cores-busy",
            f"Other programs keep {processor.busy_cores:.1f} of these {cores:g} processors busy, so"
            " torch's threads wait for them, and the times above are too long.",
            "Take a node or cores of your own, as with `srun --exclusive`, above all for tuning.",
        )


def _compiler(facts: Facts) -> Iterator[Finding]:
    compiler = facts.compiler
    if compiler.missing:
        yield Finding(
            "broken" if facts.variables.get("CXX", "").strip() else "warning",
            "no-compiler",
            "There is no C++ compiler, which the stencil fuser on a CPU and Inductor need to tune.",
            f"{compiler.missing[:1].upper()}{compiler.missing[1:]}.",
        )
    elif compiler.error:
        yield Finding(
            "broken",
            "compiler-fails",
            f"The compiler ({compiler.version}) cannot build a kernel: {compiler.error}",
            "Set CXX to a compiler with C++17, such as g++ 9 or clang 11, or later.",
        )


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
        yield Finding(
            "broken" if mode == "require" else "warning",
            "nothing-to-serve",
            f"AUTOFUSE_MODE is {mode}, and no cache holds a winner for this autofuse and torch.",
            "Check AUTOFUSE_CACHE, or fill the cache with `autofuse tune`.",
        )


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
        problem = f"Entries of {cache.path} are damaged or unreadable: {cache.damaged}."
        fix = "`autofuse cache verify` names them, and `autofuse cache prune` removes the damaged."
        yield Finding("warning", "cache-damaged", problem, fix)
    if cache.outdated:
        yield Finding(
            "note",
            "cache-outdated",
            f"{cache.outdated} of the {cache.winners} winners in {cache.path} were made with"
            " another autofuse, Python or torch, and do not serve this one.",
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
    lacks_compiler = facts.device == "cpu" and (facts.compiler.missing or facts.compiler.error)
    if unchecked := [trial.name for trial in facts.fusers if trial.status == "skipped"]:
        problem = f"The budget ran out before these were checked: {', '.join(unchecked)}."
        yield Finding("note", "fuser-unchecked", problem, "Give a larger --budget.")
    for trial in facts.fusers[1:]:
        name, is_main = trial.name, trial.name in ("stencil", "inductor")
        if trial.status == "wrong":
            problem = f"{name} gets a simple function wrong here: {trial.reason}"
            fix = "Do not switch it on by hand. autofuse checks each build, and drops such a one."
            yield Finding("warning", "fuser-wrong", problem, fix)
        elif trial.status == "failed" and not (is_main and lacks_compiler):
            yield Finding(
                "broken" if name == "stencil" else "warning",
                "fuser-fails",
                f"{name} fails on a simple function, so it will not serve here: {trial.reason}",
                "If that names a missing program, library or header, install it. If it is about"
                " loading a library, set TMPDIR to a folder that is not mounted noexec.",
            )
        elif trial.status == "unavailable" and name == "stencil" and not lacks_compiler:
            problem = "The stencil fuser, which wins most races, cannot run here."
            yield Finding("warning", "no-stencil-fuser", problem, f"{trial.reason}.")
    if facts.races_in_process:
        yield Finding(
            "warning",
            "no-worker",
            "No second process could take the race, so a fuser that crashes or hangs would take"
            " your program with it.",
            "Free some of the GPU's memory, leave exclusive mode, or make room in TMPDIR. Or tune"
            " ahead of the run with `autofuse tune`.",
        )


def _default_fuser(facts: Facts) -> Iterator[Finding]:
    seconds = {trial.name: trial.seconds for trial in facts.fusers if trial.seconds}
    others = {name: seconds[name] for name in TORCHSCRIPT_FUSERS if name in seconds}
    default, fix = facts.default_fuser, "Use @autofuse, which times them all, in its place."
    if default in others:
        best = min(others, key=others.__getitem__)
        if (loss := others[default] / others[best]) > _NOTABLE:
            problem = f"torch.jit.script uses {default}, which takes {loss:.1f}x as long as {best}."
            yield Finding("note", "default-fuser", problem, fix)
    elif "jit" in seconds and all(t.status != "skipped" for t in facts.fusers if t.name == default):
        problem = (
            "torch.jit.script fuses nothing here, so scripted code is slower than where it does."
        )
        yield Finding("note", "default-fuser", problem, fix)


def _traps(facts: Facts) -> Iterator[Finding]:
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
        yield Finding(
            "broken",
            "torch-fails",
            f"Trying {what} on {facts.device} raised {error}",
            "Mend the other findings first. If memory ran out, see who else is using the device.",
        )
