"""When several processes miss the same key, lets one of them tune while the others wait.

A claim is a lock file that its holder keeps rewriting, and that expires if the holder stops. It
needs neither `flock` nor synchronised clocks, because each waiter watches the file by its own
clock. Claims only save work: if two processes tune after all, both use the first entry published.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import random
import threading
import time
from pathlib import Path

from autofuse._cache import folders
from autofuse._cache.entry import WINNER, folder_of
from autofuse._cache.keys import Key, digest

HEARTBEAT_SECONDS = 2.0
#: A claim that has not changed for this long has expired.
EXPIRY_SECONDS = 30.0
#: A waiter tunes by itself after twice its budget plus this, which covers starting a worker.
GRACE_SECONDS = 600.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 2.0


class Claim:
    """The right to tune one key.

    Use it after a miss:

        with Claim(key, budget) as claim:
            while not claim.our_turn:
                claim.take_or_wait()
                ...  # look in the cache again, and return on a hit
            ...  # tune and publish
    """

    def __init__(self, key: Key, budget: float, name: str = "") -> None:
        """Claims of different names do not wait for each other."""
        self._name = name
        self._root = folders.roots()[0]
        self._folder = self._root / folder_of(WINNER, key)
        self._deadline = time.monotonic() + 2 * budget + GRACE_SECONDS
        self._files: list[Path] = []
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None
        #: We hold the claim, or have waited long enough, or the cache cannot be written.
        self.our_turn = False

    def take_or_wait(self) -> None:
        """Return once it is our turn, or once another holder has finished."""
        try:
            folders.make(self._root, self._folder)
            # An expired claim is succeeded by the next number, not removed: two waiters could
            # both decide to remove it, and the slower would remove the faster one's new claim.
            for number in itertools.count():
                if self._take(number) or not self._wait_for_expiry(number):
                    return
        except OSError:  # publishing will fail too, and will tell the user why
            self.our_turn = True

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}{number}.claim"

    def _take(self, number: int) -> bool:
        try:
            descriptor = folders.create(self._path(number))
        except FileExistsError:
            return False
        self._files = [self._path(earlier) for earlier in range(number + 1)]
        self._heartbeat = threading.Thread(
            target=self._keep_alive, args=(descriptor,), name="autofuse-claim", daemon=True
        )
        self._heartbeat.start()
        self.our_turn = True
        return True

    def _keep_alive(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), open(descriptor, "wb", buffering=0) as file:
            for beat in itertools.count():
                file.seek(0)
                file.write(f"{_pid_namespace()} {os.getpid()} {beat}\n".encode())
                os.fsync(descriptor)  # or NFS would not show the write to other nodes
                if self._released.wait(HEARTBEAT_SECONDS):
                    return

    def _wait_for_expiry(self, number: int) -> bool:
        """True if the claim has expired. False if it was released, or the wait took too long."""
        seen, seen_at, pause = None, time.monotonic(), _FIRST_POLL_SECONDS
        jitter = random.Random()  # the global generator's state belongs to the user
        while time.monotonic() < self._deadline:
            try:
                state = self._path(number).read_bytes()  # on NFS, `stat` could be out of date
            except FileNotFoundError:
                time.sleep(_FIRST_POLL_SECONDS)  # or a dangling link would cause a busy loop
                return False
            if state != seen:
                seen, seen_at = state, time.monotonic()
            has_expired = time.monotonic() - seen_at > EXPIRY_SECONDS
            if has_expired or _holder_is_dead(state) or self._path(number + 1).exists():
                return True
            time.sleep(pause * jitter.uniform(0.5, 1))
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
        self.our_turn = True
        return False

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *details: object) -> None:
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()
        for path in self._files:
            with contextlib.suppress(OSError):
                path.unlink()


@functools.cache
def _pid_namespace() -> str:
    """An id that two processes share only if they run on one node and see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest([boot, os.readlink("/proc/self/ns/pid")])[:16]
    except OSError:
        return os.urandom(8).hex()


def _holder_is_dead(state: bytes) -> bool:
    """A waiter on the holder's own node can tell this without waiting for the claim to expire."""
    try:
        namespace, pid, _ = state.decode().split()
        if namespace == _pid_namespace():
            os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except (ValueError, OverflowError, PermissionError):
        pass
    return False
