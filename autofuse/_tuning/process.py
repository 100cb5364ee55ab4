"""Starts and stops the worker process, and exchanges lines of JSON with it.

`multiprocessing` does not fit: forking breaks CUDA and OpenMP, and spawning would run the user's
script again.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from autofuse._tuning import resources

_LOWEST_PRIORITY = 19
_POLL_SECONDS = 0.5


class WorkerDied(Exception):
    def __init__(self, how: str, was_killed: bool = False) -> None:
        super().__init__(how)
        self.was_killed = was_killed


class Worker:
    """A process that runs `worker.py`."""

    def __init__(self) -> None:
        if os.name != "posix" or getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("a worker needs a POSIX system and a Python executable")
        self._folder = Path(tempfile.mkdtemp(prefix="autofuse-worker-"))
        # Not a pipe, because writing to a closed pipe kills a program that has reset SIGPIPE.
        self._socket, theirs = socket.socketpair()
        command = [sys.executable, "-m", "autofuse._tuning.worker", str(theirs.fileno())]
        try:
            with theirs, open(self._folder / "log", "wb") as log:
                self._process = subprocess.Popen(
                    [*command, str(self._folder)],
                    env=environment(),
                    # An empty folder, where no file of the user's can shadow a module.
                    cwd=self._folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    # Ctrl-C then reaches only this process, and `kill` also ends the compilers.
                    start_new_session=True,
                )
        except BaseException:
            self._clean_up()
            raise
        self.pid = self._process.pid
        # OMP_PROC_BIND binds this thread to one core, and the worker would inherit only that core.
        with contextlib.suppress(OSError, AttributeError):
            os.sched_setaffinity(self.pid, resources.cores())

    def send(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        """Return the reply. After TimeoutError or WorkerDied, the caller must `stop` the worker."""
        deadline, reply = time.monotonic() + seconds, b""
        try:
            self._socket.settimeout(None)
            line = json.dumps(request).encode() + b"\n"
            self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))
            while not reply.endswith(b"\n"):
                reply += self._receive(deadline)
        except ConnectionError:
            raise self._death() from None
        return json.loads(reply)

    def _receive(self, deadline: float) -> bytes:
        # Poll, because a child of the worker can hold the socket open after the worker has died.
        while (seconds_left := deadline - time.monotonic()) > 0:
            self._socket.settimeout(min(seconds_left, _POLL_SECONDS))
            try:
                if chunk := self._socket.recv(1 << 16):
                    return chunk
                raise ConnectionError
            except TimeoutError:
                if not self.is_alive:
                    raise ConnectionError from None
        raise TimeoutError

    def _death(self) -> WorkerDied:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code, last_line = self._process.returncode, []
        if code is not None and code < 0:
            return WorkerDied(f"signal {-code}, {signal.strsignal(-code)}", -code == signal.SIGKILL)
        with contextlib.suppress(OSError):
            last_line = (self._folder / "log").read_text(errors="replace").splitlines()[-1:]
        return WorkerDied(": ".join([f"exit code {code}", *last_line]))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def lower_priority(self) -> None:
        """This cannot be undone, so the worker must not be kept for a race that a user waits on."""
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self.pid, _LOWEST_PRIORITY)
            # Linux may divide the CPU among sessions first, and the worker has its own session.
            Path(f"/proc/{self.pid}/autogroup").write_text(str(_LOWEST_PRIORITY))

    def kill(self) -> None:
        """End the worker and the compilers that it started. Any thread may call this."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self._clean_up()

    def _clean_up(self) -> None:
        self._socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def environment() -> dict[str, str]:
    """This process's variables, adjusted to find the same modules and tools from another folder."""
    home = str(Path(__file__).parents[2])
    path = [os.path.abspath(entry) for entry in sys.path]
    found = {**os.environ, "PYTHONPATH": os.pathsep.join(path if home in path else [*path, home])}
    found["PATH"] = os.pathsep.join(map(os.path.abspath, os.get_exec_path()))
    for name in {"CXX", "CC"} & found.keys():
        found[name] = " ".join(
            os.path.abspath(word) if os.sep in word and os.path.isfile(word) else word
            for word in found[name].split(" ")
        )
    return found


#: Workers that are kept between races, because starting one takes seconds.
_idle: list[Worker] = []


def keep_idle(worker: Worker) -> None:
    _idle.append(worker)


def take_idle() -> Worker | None:
    """A kept worker, which may have exited in the meantime."""
    return _idle.pop() if _idle else None


@atexit.register
def stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


def _forget_after_fork() -> None:
    while _idle:
        _idle.pop()._socket.close()  # the worker still belongs to the parent process


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
