"""The worker process. It shields the user's program from candidates' crashes, hangs and flags.

It reads one JSON request a line from a socket, and replies to each with one line. The step "open"
begins a race and "close" ends it. Every other step is a method of CandidateRunner.
"""

from __future__ import annotations

import gc
import json
import os
import queue
import shutil
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._graph import codec, settings
from autofuse._graph.memory import unpack
from autofuse._tuning.candidate_runner import CandidateRunner, rejection_for
from autofuse._tuning.samples import Samples

#: The worker holds memory, on the GPU too, so it exits when no race has come for this long.
IDLE_SECONDS = 20


def main() -> None:
    descriptor, own_folder = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    connection.setblocking(True)
    connection.set_inheritable(False)
    requests: queue.Queue[str] = queue.Queue()
    #: The temporary folders to remove if the user's process cannot, because it was killed.
    folders = [own_folder]
    listener = threading.Thread(
        target=_listen, args=(connection, requests, folders), name="autofuse-listener", daemon=True
    )
    listener.start()
    torch.set_grad_enabled(False)
    runner: CandidateRunner | None = None
    while True:
        try:
            request = json.loads(requests.get(timeout=None if runner else IDLE_SECONDS))
        except queue.Empty:
            return _exit(folders)
        reply: dict[str, Any] = {"value": None}
        if request["step"] == "open":
            folders[1:] = [request["folder"]]
            try:
                runner = _open(request)
            except Exception as error:
                reply = rejection_for(error)
        elif request["step"] == "close":
            runner, folders[1:] = None, []
            gc.collect()
        elif runner is not None:
            reply = runner.reply_to(request["step"], request["arguments"])
        if _gpu_is_usable():
            torch.cuda.empty_cache()  # verifying takes far more memory than the next step needs
        else:
            reply["broke_gpu"] = True
        try:
            connection.sendall(json.dumps(reply).encode() + b"\n")
        except ConnectionError:
            return _exit(folders)


def _listen(connection: socket.socket, requests: queue.Queue[str], folders: list[str]) -> None:
    """Runs on its own thread, to notice the end of the user's process even during a build."""
    try:
        for line in connection.makefile():
            requests.put(line)
    finally:
        _exit(folders)


def _exit(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # the whole group, so that running compilers end too


def _open(request: dict[str, Any]) -> CandidateRunner:
    """Take on the environment and torch settings of the user's process, and load its job."""
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None  # or it would remember the old TMPDIR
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
        storages = _torch.load_tensors(folder / "inputs.pt")
        inputs = unpack(storages, codec.decode(description["layout"]), device)
    graph = codec.decode_graph(description["graph"])
    job = Job(graph, inputs, device, request["lossy"], is_sampled=description["sampled"])
    return CandidateRunner(job, request["tolerance"], folder)


def _gpu_is_usable() -> bool:
    """After a device-side assertion or a bad address, every CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    main()
