"""The process in which races run, which keeps crashes, hangs and fusers' flags from the user.

It reads one JSON request a line, and answers each with one line.
"""

from __future__ import annotations

import dataclasses
import gc
import json
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._errors import summarise
from autofuse._graph import codec, settings
from autofuse._graph.memory import unpack
from autofuse._tuning.candidate_runner import CandidateRunner
from autofuse._tuning.process import signal_group
from autofuse._tuning.samples import Samples

#: The worker holds memory, on the GPU too, so it leaves when no race has come for this long.
IDLE_SECONDS = 20


def _open(request: dict[str, Any]) -> CandidateRunner:
    """Become as like the user's process as matters, and load its call."""
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None  # it remembers TMPDIR
    sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
    settings.adopt(request["settings"])
    torch.set_num_threads(request["threads"])
    device, folder = torch.device(request["device"]), Path(request["folder"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    description = json.loads((folder / "job.json").read_text())
    if "samples" in description:
        inputs = Samples(description["samples"], (folder / "samples").read_bytes()).inputs(device)
    else:
        stretches = _torch.load_tensors(folder / "inputs.pt")
        inputs = unpack(stretches, codec.decode(description["layout"]), device)
    graph = codec.decode_graph(description["graph"])
    job = Job(graph, inputs, device, request["lossy"], is_sampled=description["sampled"])
    return CandidateRunner(job, request["tolerance"], folder)


@dataclasses.dataclass
class _Duties:
    """What is left to the worker if the user's process is killed."""

    scratch: str
    #: The request that opened the race, while it lasts.
    race: dict[str, Any] = dataclasses.field(default_factory=dict)

    def leave(self) -> NoReturn:
        for folder in filter(None, (self.scratch, self.race.get("folder"))):
            shutil.rmtree(folder, ignore_errors=True)
        self.die()

    def die(self) -> NoReturn:
        if other := self.race.get("other_worker"):
            signal_group(other, signal.SIGCONT)  # while it is paused, it cannot leave
        os.killpg(0, signal.SIGKILL)  # compilers that we started go too
        raise SystemExit


def _listen(channel: TextIO, requests: queue.Queue[str], duties: _Duties) -> None:
    for line in channel:
        requests.put(line)
    duties.leave()  # the user's process is gone, even if we are in the middle of a build


def _device_is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def main() -> None:
    incoming, outgoing, scratch = sys.argv[1:]
    for descriptor in (incoming, outgoing):
        os.set_inheritable(int(descriptor), False)
    duties = _Duties(scratch)
    signal.signal(signal.SIGTERM, lambda *_: duties.die())
    requests: queue.Queue[str] = queue.Queue()
    listening = (os.fdopen(int(incoming)), requests, duties)
    threading.Thread(target=_listen, args=listening, name="autofuse-listener", daemon=True).start()
    answers = os.fdopen(int(outgoing), "w", buffering=1)
    torch.set_grad_enabled(False)
    arena: CandidateRunner | None = None
    while True:
        try:
            request = json.loads(requests.get(timeout=None if arena else IDLE_SECONDS))
        except queue.Empty:
            duties.leave()
        answer: dict[str, Any] = {"value": None}
        if request["step"] == "open":
            try:
                arena, duties.race = _open(request), request
            except Exception as error:
                answer = {"status": "failed", "reason": summarise(error)}
        elif request["step"] == "close":
            arena, duties.race = None, {}
            gc.collect()
            torch.cuda.empty_cache()
        elif arena is not None:
            answer = arena.answer(request)
            answer["spoilt"] = not _device_is_usable()
            if not answer["spoilt"]:
                torch.cuda.empty_cache()  # checking takes far more memory than the next step needs
        answers.write(json.dumps(answer) + "\n")


if __name__ == "__main__":
    main()
