"""Pausing and ending a job together with the compilers and workers that it started."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil


def family(pid: int) -> list[psutil.Process]:
    """The process, then its descendants."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


@contextmanager
def paused(pids: Iterable[int], spare: int) -> Iterator[None]:
    """Stops the families of `pids`, all but the one process `spare`."""
    roots = list(pids)
    stopped: set[psutil.Process] = set()
    try:
        # Again until nothing is new: a process can fork between being listed and being stopped.
        while found := {p for root in roots for p in family(root) if p.pid != spare} - stopped:
            stopped |= found
            for process in found:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
        yield
    finally:
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
