"""Torch's threads, and our locks, in a forked process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

#: One item for each fork that led to this process. OpenMP's threads do not survive a fork, so a
#: parallel loop in the child can hang for good, where eager's small operators would not.
forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: forks.append(None))


class ForkSafeLock:
    """Use `with lock.current`. A forked child gets a new lock, since the holding thread is gone."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.current = threading.RLock()


@contextlib.contextmanager
def safe_after_fork() -> Iterator[None]:
    """In a forked process, tune on one thread and for one thread."""
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as restore:
        if forks and threads > 1:
            torch.set_num_threads(1)
            restore.callback(torch.set_num_threads, threads)
        yield
