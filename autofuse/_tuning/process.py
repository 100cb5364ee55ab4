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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autofuse._tuning import allowances

#: Importing torch from a busy cluster filesystem can take minutes.
START_SECONDS = 600
_LOWEST_PRIORITY = 19


class WorkerDied(Exception):
    pass


class Worker:
    def __init__(self) -> None:
        if os.name != "posix" or getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("a worker needs a POSIX system and a Python executable")
        self.scratch = Path(tempfile.mkdtemp(prefix="autofuse-worker-"))
        # Not a pipe: writing to one whose reader has left kills a program that has reset SIGPIPE.
        their_socket, self._requests = socket.socketpair()
        self._requests.setblocking(True)
        their_socket.setblocking(True)  # whatever default time-out the program has set
        their_input = their_socket.detach()
        self._answers, their_output = os.pipe()
        arguments = [str(their_input), str(their_output), str(self.scratch)]
        try:
            with open(self.scratch / "log", "wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "autofuse._tuning.worker", *arguments],
                    env=environment(),
                    # An empty folder, where no file of the user's can shadow a module.
                    cwd=self.scratch,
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
        self.pid = self._process.pid
        self._received = b""
        # With OMP_PROC_BIND, this thread is bound to one core, and a child inherits just that.
        with contextlib.suppress(OSError, AttributeError):
            os.sched_setaffinity(self.pid, allowances.cores())

    @property
    def has_left(self) -> bool:
        return self._process.poll() is not None

    def send(self, request: dict[str, Any]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why
            line = json.dumps(request).encode() + b"\n"
            self._requests.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self, seconds: float) -> dict[str, Any]:
        """The next answer. After TimeoutError or WorkerDied, the worker must be stopped."""
        deadline = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            while b"\n" not in self._received:
                if selector.select(min(0.5, deadline - time.monotonic())):
                    if not (chunk := os.read(self._answers, 1 << 16)):
                        raise WorkerDied(self._cause_of_death())
                    self._received += chunk
                elif self.has_left:  # a child of its holds the pipe open
                    raise WorkerDied(self._cause_of_death())
                elif time.monotonic() >= deadline:
                    raise TimeoutError
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        self.send(request)
        return self.receive(seconds)

    def lower_priority(self) -> None:
        """For good, so it must not be kept for a race that the user waits for."""
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self.pid, _LOWEST_PRIORITY)
            # Linux may share the cores out among sessions first, and this one is its own.
            Path(f"/proc/{self.pid}/autogroup").write_text(str(_LOWEST_PRIORITY))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Together with the compilers that it started."""
        try:
            signal_group(self.pid, signal.SIGSTOP)
            yield
        finally:
            signal_group(self.pid, signal.SIGCONT)

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code is not None and code < 0:
            return f"signal {-code}, {signal.strsignal(-code)}"
        try:
            last_words = (self.scratch / "log").read_text(errors="replace").splitlines()[-1:]
        except OSError:
            last_words = []
        return ": ".join([f"exit code {code}", *last_words])

    def stop(self) -> None:
        signal_group(self.pid, signal.SIGKILL)
        self._process.wait()
        self._release()

    def disown(self) -> None:
        self._requests.close()
        os.close(self._answers)

    def _release(self) -> None:
        self.disown()
        shutil.rmtree(self.scratch, ignore_errors=True)


def environment() -> dict[str, str]:
    """The user's, with a path on which the worker finds the same autofuse and torch."""
    home = str(Path(__file__).parents[2])
    path = [os.path.abspath(entry) for entry in sys.path]
    found = {**os.environ, "PYTHONPATH": os.pathsep.join(path if home in path else [*path, home])}
    # The worker and Inductor's compilers run in other folders.
    found["PATH"] = os.pathsep.join(map(os.path.abspath, os.get_exec_path()))
    for name in {"CXX", "CC"} & found.keys():
        words = found[name].split(" ")
        is_file = (os.sep in word and os.path.isfile(word) for word in words)
        found[name] = " ".join(
            os.path.abspath(w) if f else w for w, f in zip(words, is_file, strict=True)
        )
    return found


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


_kept: list[Worker] = []


def start_early(count: int) -> None:
    """Unless one is kept, start workers that import torch while this process does other work."""
    if all(worker.has_left for worker in _kept):
        stop_kept()
        with contextlib.suppress(OSError):  # the race tries again, and can do without
            for _ in range(count):
                keep(Worker())
    while spare := take(leaving=count):  # started for a call that was refused after all
        spare.stop()


def take(leaving: int = 0) -> Worker | None:
    """A kept worker, which may have left in the meantime."""
    return _kept.pop() if len(_kept) > leaving else None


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
