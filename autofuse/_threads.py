"""Tells whether the program has another thread that could notice a change to torch's globals."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

#: The threads of these modules never draw random numbers, convolve or wait for a whole GPU.
_HARMLESS_MODULES = (
    *("autofuse", "rich.live", "tqdm._monitor", "multiprocessing.queues", "IPython.core.history"),
    *("ipykernel.control", "ipykernel.heartbeat", "ipykernel.iostream", "ipykernel.parentpoller"),
    *("ipykernel.shellchannel", "torch._inductor", "torch.utils.data._utils.pin_memory"),
)

_ours: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@contextlib.contextmanager
def adopting_threads() -> Iterator[None]:
    """Count the threads that start inside this context, such as a compiler's pool, as harmless."""
    before = set(threading.enumerate())
    try:
        yield
    finally:
        _ours.update(set(threading.enumerate()) - before)


def is_only_thread() -> bool:
    return sum(not _is_harmless(thread) for thread in threading.enumerate()) <= 1


def _is_harmless(thread: threading.Thread) -> bool:
    work = getattr(thread, "_target", None) or type(thread)
    module = getattr(work, "__module__", None) or ""
    # Python names autograd's threads "Dummy-N". They run only while their caller waits.
    is_ours = thread in _ours or thread.name.startswith(("autofuse", "Dummy"))
    return is_ours or module.startswith(_HARMLESS_MODULES)
