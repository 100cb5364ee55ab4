"""Whether another thread could notice what this one does to torch's global state."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

#: The threads of these modules never draw random numbers, convolve or wait for a whole GPU.
_BYSTANDERS = (
    *("autofuse", "rich.live", "tqdm._monitor", "multiprocessing.queues", "IPython.core.history"),
    *("ipykernel.control", "ipykernel.heartbeat", "ipykernel.iostream", "ipykernel.parentpoller"),
    *("ipykernel.shellchannel", "torch._inductor", "torch.utils.data._utils.pin_memory"),
)

_ours: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@contextlib.contextmanager
def adopting_threads() -> Iterator[None]:
    """Around a compiler's work. The pools of threads that it starts are not the user's."""
    before = set(threading.enumerate())
    try:
        yield
    finally:
        _ours.update(set(threading.enumerate()) - before)


def is_only_thread() -> bool:
    """Autograd's threads, which Python knows as dummies, run only while their caller waits."""
    return sum(not _is_bystander(thread) for thread in threading.enumerate()) <= 1


def _is_bystander(thread: threading.Thread) -> bool:
    work = getattr(thread, "_target", None) or type(thread)
    module = getattr(work, "__module__", None) or ""
    is_ours = thread in _ours or thread.name.startswith(("autofuse", "Dummy"))
    return is_ours or module.startswith(_BYSTANDERS)
