"""Of the processes that miss one key together, let one tune while the others wait.

A claim is a file that its holder keeps rewriting. It only saves work: if two processes tune after
all, the first entry to be published stands, and both use it. Claims need no `flock`, and no clocks
that agree, since each waiter times the holder's silence by its own.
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

BEAT_SECONDS = 2.0
#: A claim that has not changed for this long has expired.
SILENCE_SECONDS = 30.0
#: A waiter allows the holder twice its own budget, and this for starting a worker and checking.
GRACE_SECONDS = 600.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 2.0


class Claim:
    """Look in the cache, and until it is `our_turn`, `take_or_wait` and look again."""

    def __init__(self, key: Key, budget: float, name: str = "") -> None:
        """Claims of different names do not wait for each other."""
        self._name = name
        self._root = folders.roots()[0]
        self._folder = self._root / folder_of(WINNER, key)
        self._deadline = time.monotonic() + 2 * budget + GRACE_SECONDS
        self._files: list[Path] = []
        self._released = threading.Event()
        self._heart: threading.Thread | None = None
        #: We hold the claim, or have waited long enough, or the cache cannot be written.
        self.our_turn = False

    def take_or_wait(self) -> None:
        """Return once it is our turn, or once another holder has finished."""
        try:
            folders.make(self._root, self._folder)
            # An expired claim is succeeded by the next number, not removed: two waiters could
            # both decide to remove it, and the slower would remove the faster one's new claim.
            for number in itertools.count():
                if self._take(number) or not self._outlast(number):
                    return
        except OSError:  # publishing will fail too, and say why
            self.our_turn = True

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}{number}.claim"

    def _take(self, number: int) -> bool:
        try:
            descriptor = folders.create(self._path(number))
        except FileExistsError:
            return False
        self._files = [self._path(earlier) for earlier in range(number + 1)]
        self._heart = threading.Thread(
            target=self._beat, args=(descriptor,), name="autofuse-claim", daemon=True
        )
        self._heart.start()
        self.our_turn = True
        return True

    def _beat(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), open(descriptor, "wb", buffering=0) as file:
            for beat in itertools.count():
                file.seek(0)
                file.write(f"{_process_table()} {os.getpid()} {beat}\n".encode())
                os.fsync(descriptor)  # or NFS would keep it on this node
                if self._released.wait(BEAT_SECONDS):
                    return

    def _outlast(self, number: int) -> bool:
        """Wait on a claim. True if it has expired."""
        seen, seen_at, pause = None, time.monotonic(), _FIRST_POLL_SECONDS
        jitter = random.Random()  # not the module's own, whose state is the user's
        while time.monotonic() < self._deadline:
            try:
                state = self._path(number).read_bytes()  # opening gets past NFS's stale attributes
            except FileNotFoundError:
                time.sleep(_FIRST_POLL_SECONDS)  # it may be a link to nowhere, which stays
                return False
            if state != seen:
                seen, seen_at = state, time.monotonic()
            is_silent = time.monotonic() - seen_at > SILENCE_SECONDS
            if is_silent or _died_here(state) or self._path(number + 1).exists():
                return True
            time.sleep(pause * jitter.uniform(0.5, 1))
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
        self.our_turn = True
        return False

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *details: object) -> None:
        self._released.set()
        if self._heart:
            self._heart.join()
        for path in self._files:
            with contextlib.suppress(OSError):
                path.unlink()


@functools.cache
def _process_table() -> str:
    """The same for two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest([boot, os.readlink("/proc/self/ns/pid")])[:16]
    except OSError:
        return os.urandom(8).hex()


def _died_here(state: bytes) -> bool:
    """On the holder's own node there is no need to wait out its silence."""
    try:
        table, pid, _ = state.decode().split()
        if table == _process_table():
            os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except (ValueError, OverflowError, PermissionError):
        pass
    return False
