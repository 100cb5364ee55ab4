"""Runs Tasks on a Slurm cluster through submitit, as one job array for each kind of node."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofuse._cache import folders
from autofuse._cluster.task import Result, Task, attempt, variables
from autofuse._errors import BadRequest
from autofuse._tuning import process
from autofuse._tuning.progress import say

#: Sites limit the size of arrays, so with more tasks each job takes several.
MAX_JOBS_IN_ARRAY = 100
#: A result may take this long to show on a shared filesystem after its job has left the queue.
LATE_RESULT_SECONDS = 30.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 1.0, 30.0
_SILENT_POLLS = 60
#: The cores that a job for a GPU asks for, to run compilers.
_CORES_WITH_A_GPU = 4
_RESERVED = ("array", "output", "error", "wrap", "wait", "parsable", "partition", "constraint")
#: Sbatch reads most options from SBATCH_<OPTION>. These options have other names there.
_VARIABLE_OF = {"array": "array_inx", "time": "timelimit", "mem": "mem_per_node"}


@dataclass(frozen=True)
class SlurmRequest:
    """Where and how the user wants the jobs to run."""

    #: For each kind of node, the options of sbatch that select it.
    pools: tuple[dict[str, str], ...]
    #: Other options of sbatch, with underscores in their names. True stands for a bare flag.
    options: dict[str, Any]

    @staticmethod
    def parse(
        partitions: str | Iterable[str], constraints: str | Iterable[str], sbatch: Mapping[str, Any]
    ) -> SlurmRequest | None:
        """None if nothing asks for Slurm."""
        # Split "a,b", because sbatch would pick one partition and leave the other untuned.
        names = [name for text in _texts(partitions) for name in _texts(text.split(","))]
        axes = {"partition": list(dict.fromkeys(names)), "constraint": _texts(constraints)}
        axes = {name: values for name, values in axes.items() if values}
        options = {name.lstrip("-").replace("-", "_"): value for name, value in sbatch.items()}
        if not axes and not options:
            return None
        if cluster := options.pop("cluster", options.get("clusters", os.getenv("SBATCH_CLUSTERS"))):
            # Each cluster numbers its own jobs, so with several we could cancel the wrong one.
            if "," in str(cluster) or cluster == "all":
                raise BadRequest(f"name one cluster at a time, not {cluster!r}")
            options["clusters"] = cluster
        for name in options:
            if not re.fullmatch(r"[a-z][a-z0-9_]+", name):
                raise BadRequest(
                    f"give sbatch's options by long name, as in account=x, not {name!r}"
                )
            if name in _RESERVED:
                instead = f"use --{name}" if name in _RESERVED[-2:] else "autofuse sets it itself"
                raise BadRequest(f"{name} cannot be among the options for sbatch: {instead}")
        if not re.fullmatch(r"[1-9]\d*", str(options.get("cpus_per_task", 1))):
            raise BadRequest(f"cpus-per-task must be a count, not {options['cpus_per_task']!r}")
        for value in itertools.chain(options.values(), *axes.values()):
            if not str(value).isprintable():  # it would end its line of the job script
                raise BadRequest(f"{value!r} holds a line break or a control character")
        pools = (dict(zip(axes, pool, strict=True)) for pool in itertools.product(*axes.values()))
        return SlurmRequest(tuple(pools), {k: v for k, v in options.items() if v is not False})


@dataclass(frozen=True)
class _Submitted:
    job: Any
    tasks: list[Task]


def is_present() -> bool:
    return shutil.which("sbatch") is not None


def run(
    tasks: Sequence[Task], request: SlurmRequest, announce: Callable[[str], None]
) -> Iterator[Result]:
    try:
        import submitit
    except ImportError:
        raise BadRequest("Slurm needs submitit: pip install submitit") from None
    if not re.fullmatch(r"[^%\\\n\r]*", os.getcwd()):
        raise BadRequest(f"Slurm cannot keep logs in {os.getcwd()}, whose name has a % or a \\")
    # Submitit's pickles must stay out of the cache, and the nodes cannot see this machine's /tmp.
    logs = Path(tempfile.mkdtemp(prefix="autofuse-slurm-", dir=os.getcwd()))
    waiting: list[_Submitted] = []
    keep_logs = False
    try:
        for pool, on_gpu in itertools.product(request.pools, (False, True)):
            where = " ".join(pool.values()) or "Slurm"
            group = [
                dataclasses.replace(task, label=f"{task.label} on {where}")
                for task in tasks
                if task.on_gpu == on_gpu
            ]
            if not group:
                continue
            try:
                submitted = _submit(submitit.SlurmExecutor(logs), group, pool | request.options)
            except (RuntimeError, OSError) as error:
                refusal = " ".join(str(error).split()) or "sbatch failed, and gave no reason"
                yield from (Result(task.label, None, refusal) for task in group)
            else:
                waiting += submitted
                say(f"submitted job {submitted[0].job.job_id.partition('_')[0]} to {where}")
        for result in _collect(waiting, logs, announce, request.options):
            keep_logs |= result.report is None
            yield result
    finally:
        if waiting:  # such as after Ctrl-C
            _output("scancel", request.options, *(each.job.job_id for each in waiting))
        if keep_logs:
            say(f"the jobs' logs are in {logs}")
        else:
            shutil.rmtree(logs, ignore_errors=True)


def _submit(executor: Any, tasks: list[Task], options: dict[str, Any]) -> list[_Submitted]:
    wanted = max(task.threads or _CORES_WITH_A_GPU for task in tasks)
    cores = int(options.get("cpus_per_task") or min(wanted, _cores(options)))
    tasks = [dataclasses.replace(t, threads=t.threads and min(t.threads, cores)) for t in tasks]
    count = min(len(tasks), MAX_JOBS_IN_ARRAY)
    chunks = [tasks[first::count] for first in range(count)]
    # A task may first wait for another process's race, and must check the winner after its own.
    seconds = max(sum(2 * task.budget + 120 for task in chunk) for chunk in chunks)
    asks_for_gpus = any(name.startswith(("gpus", "gres")) for name in options)
    executor.update_parameters(
        job_name="autofuse",
        time=min(10 + math.ceil(seconds / 60), 24 * 60),
        cpus_per_task=cores,
        gres="gpu:1" if tasks[0].on_gpu and not asks_for_gpus else None,
        wckey=None,  # sites that enforce keys refuse submitit's own
        stderr_to_stdout=True,
        use_srun=False,  # from Slurm 22.05 on, srun may not inherit the job's cores
        setup=[f"export PYTHONPATH={shlex.quote(process.environment()['PYTHONPATH'])}"],
        additional_parameters=options,
    )
    # Sbatch's variables override the job script, and would move a job to another partition.
    ours = ("array", "output", "error", "wait", *options)
    with variables(**{f"SBATCH_{_VARIABLE_OF.get(name, name).upper()}": None for name in ours}):
        jobs = executor.map_array(_work, chunks, [folders.roots()] * count)
    return [_Submitted(job, chunk) for job, chunk in zip(jobs, chunks, strict=True)]


def _work(tasks: list[Task], roots: list[Path]) -> list[Result]:
    """The function that each job runs on its node."""
    if not roots[0].is_dir():
        reason = f"the node cannot see {roots[0]}: put AUTOFUSE_CACHE on a shared filesystem"
        return [Result(task.label, None, reason) for task in tasks]
    with variables(AUTOFUSE_CACHE=os.pathsep.join(map(str, roots))):
        return [attempt(task) for task in tasks]


def _collect(
    waiting: list[_Submitted],
    logs: Path,
    announce: Callable[[str], None],
    options: Mapping[str, Any],
) -> Iterator[Result]:
    """Yield each job's results as it ends, and remove the job from `waiting`.

    This polls squeue, because submitit's own wait uses sacct and hangs on a site that lacks it.
    """
    gone_since: dict[str, float] = {}
    pause, silent_polls = _FIRST_POLL_SECONDS, 0
    while waiting:
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_POLL_SECONDS)
        queue = _queue(options)
        silent_polls = silent_polls + 1 if queue is None else 0
        if silent_polls > _SILENT_POLLS:
            raise BadRequest("squeue has stopped answering. What was tuned so far is in the cache")
        present = set(os.listdir(logs))  # NFS may cache that a file is missing, but not a listing
        for each in list(waiting):
            job = each.job
            if queue is None or job.job_id in queue:
                gone_since.pop(job.job_id, None)
            else:
                gone_since.setdefault(job.job_id, time.monotonic())
            absence = time.monotonic() - gone_since.get(job.job_id, math.inf)
            has_result = job.paths.result_pickle.name in present
            if has_result or absence >= LATE_RESULT_SECONDS:
                waiting.remove(each)
                yield from _results(each, has_result)
        states = collections.Counter((queue or {}).get(e.job.job_id, "ending") for e in waiting)
        announce(", ".join(f"{count} {state}" for state, count in states.items()))


def _results(submitted: _Submitted, has_result: bool) -> list[Result]:
    job = submitted.job
    if has_result and job.exception() is None:
        return job.result()
    try:
        lines = job.paths.stdout.read_text(errors="replace").strip().splitlines()
        last_line = lines[-1] if lines else "its log is empty"
    except OSError:
        last_line = "it wrote no log, so it was cancelled, or the node cannot see this folder"
    reason = f"job {job.job_id} ended without a result: {last_line}"
    return [Result(task.label, None, reason) for task in submitted.tasks]


def _queue(options: Mapping[str, Any]) -> dict[str, str] | None:
    """The state of each of our jobs, or None if Slurm does not answer."""
    flags = ("--noheader", "--array", "--all", f"--user={os.getuid()}", "--format=%i|%T|%r")
    listing = _output("squeue", options, *flags)
    if listing is None:
        return None
    rows = (line.strip().split("|", 2) for line in listing.splitlines() if line.count("|") >= 2)
    return {job: f"{state.lower()} ({why})".removesuffix(" (None)") for job, state, why in rows}


def _cores(options: Mapping[str, Any]) -> float:
    """The cores of the partition's smallest node, which a login node's count may exceed."""
    partition = options.get("partition")
    listing = _output("sinfo", options, "--noheader", "--exact", "--format=%P %c") or ""
    counts = [
        int(cores)
        for name, cores in re.findall(r"^(\S+) (\d+)", listing, re.MULTILINE)
        if (name.rstrip("*") == partition if partition else name.endswith("*"))
    ]
    return min(counts, default=math.inf)


def _output(program: str, options: Mapping[str, Any], *arguments: str) -> str | None:
    """Run a Slurm command on the cluster that these sbatch options name. None if it fails."""
    cluster = [f"--clusters={options['clusters']}"] if "clusters" in options else []
    command = [program, *cluster, *arguments]
    # Users set these to filter their own listings, and a filter would hide our jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    try:
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=120, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _texts(given: str | Iterable[str]) -> list[str]:
    texts = (text.strip() for text in ([given] if isinstance(given, str) else given))
    return list(dict.fromkeys(filter(None, texts)))
