"""Suites that time new Python processes, first with empty caches and then with filled ones."""

import compileall
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.fresh_process import Reply, Request
from bench.gallery import gallery_sizes, solver_sizes
from bench.job import Job, Sizes, Suite, require, usable_cores
from bench.measure import check
from bench.results import Outcome, Ratio, Table
from bench.simulations import SIMULATIONS
from bench.solvers import SOLVERS

ROOT = Path(__file__).resolve().parents[1]
#: A cold start has an empty folder for each. Inductor keeps its precompiled headers in TMPDIR.
CACHE_VARIABLES = (
    "AUTOFUSE_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TMPDIR",
)
#: By default JAX caches only what is large and slow to compile.
JAX_CACHES_EVERYTHING = {
    "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
WARM_STARTS = 3
#: The grid and the steps for which eager takes about 20 s, on two cores and on an H100.
#: Conjugate gradients stop when they have converged, after about 2,000 and 4,000 iterations.
ANSWER_RUNS = {
    "heat": {"cpu": (1024, 5_000), "cuda": (4096, 25_000)},
    "seismic": {"cpu": (1024, 2_500), "cuda": (4096, 12_000)},
    "conjugate_gradients": {"cpu": (768, 10_000), "cuda": (6144, 10_000)},
}
#: A wave keeps its rounding errors: over 12,000 steps in float32, JAX's and eager's can reach 6e-4.
ANSWER_TOLERANCES = {"seismic": 3e-3}


def run_starts(request: Request, warm_starts: int) -> list[tuple[float, Reply]]:
    """A cold start, and then warm ones. For each: when it was launched, and its reply."""
    starts = []
    with tempfile.TemporaryDirectory(prefix="autofuse-bench-") as scratch:
        caches = {name: tempfile.mkdtemp(dir=scratch) for name in CACHE_VARIABLES}
        environment = {**os.environ, **caches, **JAX_CACHES_EVERYTHING}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        files = Path(scratch, "request"), Path(scratch, "reply")
        files[0].write_bytes(pickle.dumps(tuple(request)))
        for _ in range(1 + warm_starts):
            command = [sys.executable, "-m", "bench.fresh_process", *map(str, files)]
            launched = time.time()
            if status := subprocess.run(command, cwd=ROOT, env=environment).returncode:
                raise RuntimeError(f"its process ended with status {status}: see the log")
            starts.append((launched, Reply(*pickle.loads(files[1].read_bytes()))))
    return starts


def compare_starts(
    job: Job, request_for: Callable[[str], Request], tools: tuple[str, ...], with_imports: bool
) -> None:
    """Times a cold start and the warm starts of each tool, and checks every answer.

    Eager has no cache, so it runs once. It always runs, since it gives the expected answer.
    """
    compileall.compile_dir(ROOT / "autofuse", quiet=2)  # as pip does when it installs a package
    tolerance = ANSWER_TOLERANCES.get(job.name)
    warm_starts = WARM_STARTS if job.options.repeats is None else job.options.repeats
    ((launched, eager),) = run_starts(request_for("eager"), 0)
    seconds = eager.finished - (launched if with_imports else eager.began)
    job.row.outcomes["eager"] = Outcome("ok", samples=[seconds])

    def measure_tool(tool: str) -> None:
        if tool == "jax":
            require("jax")
        for count, (launched, reply) in enumerate(run_starts(request_for(tool), warm_starts)):
            column = f"{tool} warm" if count else tool
            outcome = check(reply.answer, eager.answer, tolerance)
            earlier = job.row.outcomes.get(column, Outcome("ok"))
            seconds = reply.finished - (launched if with_imports else reply.began)
            # One wrong answer among the warm starts makes the whole column wrong.
            job.row.outcomes[column] = outcome if earlier.status == "ok" else earlier
            job.row.outcomes[column].samples = [*earlier.samples, seconds]
            if reply.served_by:
                job.row.figures["warm winner" if count else "winner"] = reply.served_by

    for tool in tools:
        job.attempt(tool, partial(measure_tool, tool))


def measure_answer(job: Job) -> None:
    def requests(n: int, steps: int) -> Callable[[str], Request]:
        # Every tool reads the same inputs from a file, as a solver reads its model.
        inputs = SIMULATIONS[job.name].make_inputs(n, steps, "cpu")
        arrays = [each.numpy() if torch.is_tensor(each) else each for each in inputs]
        return partial(_request, job, "simulation", arrays)

    def small_run(tool: str) -> None:
        if tool == "jax":
            require("jax")
        run_starts(requests(64, 100)(tool), 0)

    # An untimed small run, with caches of its own, compiles each tool's Python bytecode and brings
    # its files into memory. Otherwise the first case would pay for that, and the others would not.
    tools = ("autofuse", "compile", "jax")
    for tool in tools:
        job.attempt(tool, partial(small_run, tool))
    steps = job.options.steps or ANSWER_RUNS[job.name][job.device][1]
    job.row.figures["steps, at most"] = steps
    request_for = requests(job.n, steps)
    with job.exclusive():
        compare_starts(job, request_for, tools, with_imports=True)


def measure_startup(program: str, job: Job) -> None:
    """There are too many starts to time one by one, so each job has an equal share of the cores."""
    if program == "solver":
        require(SOLVERS[job.name].package)
    if job.options.jobs > 1:
        cores = usable_cores()
        each = max(1, len(cores) // job.options.jobs)
        first = job.slot * each % len(cores)
        os.sched_setaffinity(0, cores[first : first + each])
        os.environ.update(OMP_NUM_THREADS=str(each), TORCHINDUCTOR_COMPILE_THREADS=str(each))
    request_for = partial(_request, job, program, [job.n])
    compare_starts(job, request_for, ("autofuse", "compile"), with_imports=False)


def measure_study(job: Job) -> None:
    sizes = [job.n * twelfths // 12 for twelfths in (2, 3, 4, 6, 8, 12)]
    request_for = partial(_request, job, "study", [sizes, job.options.steps or 500])
    compare_starts(job, request_for, ("autofuse",), with_imports=False)


def _request(job: Job, program: str, arguments: list[Any], tool: str) -> Request:
    return Request(program, job.name, tool, job.device, arguments, job.options.for_autofuse)


def _answer_sizes(device: str) -> Sizes:
    return {name: {"": runs[device][0]} for name, runs in ANSWER_RUNS.items()}


def _table(*peers: str) -> Table:
    ratios = {}
    for state, suffix in ("cold", ""), ("warm", " warm"):
        for peer in peers:
            rival = peer if peer == "eager" else peer + suffix
            ratios[f"× {peer}, {state}"] = Ratio([rival], "autofuse" + suffix)
    return Table("seconds", ratios)


ANSWER = Suite(
    "from launching Python to the answer of a whole simulation, with cold and warm caches",
    _answer_sizes,
    ("autofuse", "compile", "jax"),
    measure_answer,
    _table("eager", "compile", "jax"),
)
STARTUP = Suite(
    "from `import torch` to a kernel's first result, with cold and warm caches",
    gallery_sizes,
    ("autofuse", "compile"),
    partial(measure_startup, "kernel"),
    _table("compile"),
)
SOLVER_STARTUP = Suite(
    "the same for the public solvers",
    solver_sizes,
    ("autofuse", "compile"),
    partial(measure_startup, "solver"),
    _table("compile"),
)
STUDY = Suite(
    "a convergence study of the WENO5 step on six grids, with all waiting included",
    lambda device: {"weno5_step": {"": 384}},
    ("autofuse",),
    measure_study,
    _table("eager"),
)
