"""Runs `bench.first_result` in new processes, side by side on equal shares of the cores."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, TimeoutError, as_completed
from contextlib import suppress
from typing import Any

import psutil

from bench import processes
from bench.environment import ROOT, usable_cores

# TMPDIR is here because Inductor keeps its precompiled headers there, outside its cache folder.
CACHE_VARIABLES = (
    "AUTOFUSE_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TMPDIR",
)
CORE_VARIABLES = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
POLL_SECONDS = 0.2

Start = dict[str, Any]
"""What `bench.first_result` printed, or else an "error"."""


def shares_of_cores(jobs: int) -> list[list[int]]:
    """A lone job's share is empty, which means that it is not confined."""
    if jobs == 1:
        return [[]]
    cores, each = psutil.Process().cpu_affinity(), usable_cores() // jobs
    return [cores[job * each : (job + 1) * each] for job in range(jobs)]


class Starter:
    def __init__(
        self, jobs: int, repeats: int, limit: float, deadline: float | None = None
    ) -> None:
        self._jobs, self._repeats, self._limit = jobs, repeats, limit
        self._deadline = deadline
        self._stopping = threading.Event()
        self._free: queue.Queue[list[int]] = queue.Queue()
        for share in shares_of_cores(jobs):
            self._free.put(share)

    def run(self, commands: Sequence[Sequence[str]]) -> Iterator[tuple[int, list[Start]]]:
        """As each list of arguments finishes before the deadline, its position and its starts."""
        with ThreadPoolExecutor(self._jobs) as pool:
            try:
                futures = {pool.submit(self._starts, each): n for n, each in enumerate(commands)}
                with suppress(TimeoutError):
                    for future in as_completed(futures, self._deadline):
                        yield futures[future], future.result()
            finally:
                self._stopping.set()
                pool.shutdown(cancel_futures=True)

    def _starts(self, arguments: Sequence[str]) -> list[Start]:
        """One cold start in empty caches, then warm starts from what it left."""
        cores = self._free.get()
        try:
            with tempfile.TemporaryDirectory(prefix="autofuse-bench-") as scratch:
                environment = {**os.environ, "AUTOFUSE_QUIET": "1"}
                environment |= {name: tempfile.mkdtemp(dir=scratch) for name in CACHE_VARIABLES}
                environment |= dict.fromkeys(CORE_VARIABLES if cores else (), str(len(cores)))
                starts = [self._start(arguments, environment, cores)]
                while len(starts) <= self._repeats and "error" not in starts[-1]:
                    starts.append(self._start(arguments, environment, cores))
                return starts
        finally:
            self._free.put(cores)

    def _start(
        self, arguments: Sequence[str], environment: dict[str, str], cores: list[int]
    ) -> Start:
        end = time.monotonic() + self._limit
        if cores:
            os.sched_setaffinity(0, cores)  # of this thread, and so of the process that it starts
        with subprocess.Popen(
            [sys.executable, "-m", "bench.first_result", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            while time.monotonic() < end and not self._stopping.is_set():
                try:
                    output, errors = process.communicate(timeout=POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    continue
                if process.returncode:
                    return {"error": "failed", "output": errors}
                return json.loads(output.splitlines()[-1])
            processes.kill(processes.family(process.pid))
        return {"error": "timeout"}
