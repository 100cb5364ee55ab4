"""Whether another thread could notice what this one does to torch's global state."""

from __future__ import annotations

import threading

#: The threads of these modules never draw random numbers, convolve or wait for a whole GPU.
_BYSTANDERS = (
    *("autofuse", "rich.live", "tqdm._monitor", "multiprocessing.queues", "IPython.core.history"),
    *("ipykernel.control", "ipykernel.heartbeat", "ipykernel.iostream", "ipykernel.parentpoller"),
    *("ipykernel.shellchannel", "torch._inductor", "torch.utils.data._utils.pin_memory"),
)


def is_only_thread() -> bool:
    """Autograd's threads, which Python knows as dummies, run only while their caller waits."""
    return sum(not _is_bystander(thread) for thread in threading.enumerate()) <= 1


def _is_bystander(thread: threading.Thread) -> bool:
    work = getattr(thread, "_target", None) or type(thread)
    module = getattr(work, "__module__", None) or ""
    return module.startswith(_BYSTANDERS) or thread.name.startswith(("autofuse", "Dummy"))
