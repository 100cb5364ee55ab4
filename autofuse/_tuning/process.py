"""Start, talk to and stop the worker. One is kept between races, since starting takes seconds."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

#: Importing torch from a busy cluster filesystem can take minutes.
START_SECONDS = 600


class WorkerDied(Exception):
    pass


class Worker:
    def __init__(self) -> None:
        if os.name != "posix" or getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("a worker needs a POSIX system and a Python executable")
        self._scratch = Path(tempfile.mkdtemp(prefix="autofuse-worker-"))
        # Not a pipe: writing to one whose reader has left kills a program that has reset SIGPIPE.
        their_socket, self._requests = socket.socketpair()
        self._requests.setblocking(True)
        their_socket.setblocking(True)  # whatever default time-out the program has set
        their_input = their_socket.detach()
        self._answers, their_output = os.pipe()
        arguments = [str(their_input), str(their_output), str(self._scratch)]
        try:
            with open(self._scratch / "log", "wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "autofuse._tuning.worker", *arguments],
                    env=environment(),
                    # An empty folder, where no file of the user's can shadow a module.
                    cwd=self._scratch,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=(their_input, their_output),
                    # Ctrl-C then reaches only us, and we can stop all that the worker started.
                    start_new_session=True,
                )
        except BaseException:
            self._release()
            raise
        finally:
            os.close(their_input)
            os.close(their_output)
        _share_cores(self._process.pid)

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        """The answer, or TimeoutError or WorkerDied. After either, the worker must be stopped."""
        deadline = time.monotonic() + seconds
        try:
            line = json.dumps(request).encode() + b"\n"
            self._requests.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))
        except ConnectionError:
            raise WorkerDied(self._cause_of_death()) from None
        received = b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            while not received.endswith(b"\n"):
                if selector.select(min(0.5, deadline - time.monotonic())):
                    if not (chunk := os.read(self._answers, 1 << 16)):
                        raise WorkerDied(self._cause_of_death())
                    received += chunk
                elif self._process.poll() is not None:  # a child of its holds the pipe open
                    raise WorkerDied(self._cause_of_death())
                elif time.monotonic() >= deadline:
                    raise TimeoutError
        return json.loads(received)

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code is not None and code < 0:
            return f"signal {-code}, {signal.strsignal(-code)}"
        try:
            last_words = (self._scratch / "log").read_text(errors="replace").splitlines()[-1:]
        except OSError:
            last_words = []
        return ": ".join([f"exit code {code}", *last_words])

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._release()

    def disown(self) -> None:
        self._requests.close()
        os.close(self._answers)

    def _release(self) -> None:
        self.disown()
        shutil.rmtree(self._scratch, ignore_errors=True)


def environment() -> dict[str, str]:
    """The user's, with a path on which the worker finds the same autofuse and torch."""
    home = str(Path(__file__).parents[2])
    path = [os.path.abspath(entry) for entry in sys.path]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path if home in path else [*path, home])}


def _share_cores(pid: int) -> None:
    """With OMP_PROC_BIND, this thread is bound to one core, and a child would inherit just that."""
    with contextlib.suppress(OSError, AttributeError):
        threads = map(int, os.listdir("/proc/self/task"))
        os.sched_setaffinity(pid, set().union(*map(os.sched_getaffinity, threads)))


_kept: list[Worker] = []


def take() -> Worker | None:
    """The kept worker, which may have left in the meantime."""
    return _kept.pop() if _kept else None


def keep(worker: Worker) -> None:
    _kept.append(worker)


@atexit.register
def stop_kept() -> None:
    while _kept:
        _kept.pop().stop()


def _disown_kept() -> None:
    while _kept:
        _kept.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_kept)
