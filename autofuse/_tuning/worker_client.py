"""Sends the steps of a race to the CandidateRunner in a worker process.

Where no worker can be used, such as on a GPU in exclusive mode, the steps run in this process.
"""

from __future__ import annotations

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any

import torch

from autofuse._backends.protocol import Job
from autofuse._graph import codec, effects, settings
from autofuse._graph.memory import pack
from autofuse._options import strict
from autofuse._report import Status
from autofuse._tuning import process
from autofuse._tuning.background import RaceControl, Stopped
from autofuse._tuning.candidate_runner import CandidateRunner, Cause
from autofuse._tuning.samples import SavedCall

#: Importing torch from a busy cluster filesystem can take minutes.
_OPEN_SECONDS = 600
_CLOSE_SECONDS = 30


class CandidateRejected(Exception):
    """A build is out of the race. The status, reason and deviation go into its Trial."""

    def __init__(
        self,
        status: Status,
        reason: str,
        deviation: float | None = None,
        cause: Cause | None = None,
    ) -> None:
        super().__init__(reason)
        self.status, self.reason, self.deviation, self.cause = status, reason, deviation, cause

    @property
    def is_temporary(self) -> bool:
        """Whether the candidate only lacked a resource, and so is worth trying again later."""
        return self.cause in ("time", "memory", "disk", "killed")


class WorkerClient:
    """The job goes to the worker as files in `folder`, and the builds come back the same way."""

    def __init__(
        self,
        job: Job,
        tolerance: float | None,
        folder: Path,
        control: RaceControl | None = None,
        saved: SavedCall | None = None,
    ) -> None:
        """With a `saved` call, the worker makes the inputs from it, and the job needs none."""
        self._job, self._tolerance, self._folder = job, tolerance, folder
        self._control, self._saved = control or RaceControl(), saved
        self._worker: process.Worker | None = None
        self._in_process: CandidateRunner | None = None

    def open(self) -> None:
        """Make sure that steps can run. After a crash or a timeout this starts a new worker."""
        if self._worker or self._in_process:
            return
        try:
            self._save_job()
            if not self._control.is_background and (idle := process.take_idle()):
                with contextlib.suppress(process.WorkerDied):  # it exits when it is idle for long
                    return self._open_in(idle)
            self._open_in(process.Worker())
        except (OSError, process.WorkerDied, CandidateRejected):
            # For example, the GPU is in exclusive mode or has no free memory, or the disk is full.
            if strict():
                raise
            self.move_in_process()

    def run_step(self, step: str, *arguments: Any, seconds: float) -> Any:
        """Call the CandidateRunner method `step`. Raises CandidateRejected or TimeoutError."""
        if self._in_process:
            if seconds <= 0:  # a step in this process cannot be interrupted once it has begun
                raise TimeoutError
            job = self._job
            with warnings.catch_warnings(), effects.generators_kept(job.graph, job.device):
                warnings.simplefilter("ignore")
                return _value(self._in_process.reply_to(step, arguments))
        try:
            return _value(self._send({"step": step, "arguments": arguments}, seconds))
        except process.WorkerDied as death:
            if death.was_killed:
                reason = "its process was killed, probably because the machine ran out of memory"
                raise CandidateRejected("failed", reason, cause="killed") from None
            raise CandidateRejected("failed", f"it crashed ({death})") from None

    @property
    def is_in_process(self) -> bool:
        return self._in_process is not None

    def move_in_process(self) -> bool:
        """Run all further steps in this process. False if they already do."""
        if self._in_process:
            return False
        self._stop_worker()
        if len(self._job.inputs) != len(self._job.graph.inputs):
            raise Stopped  # a job without inputs is one that must not run in this process
        self._in_process = CandidateRunner(self._job, self._tolerance, self._folder)
        return True

    def _save_job(self) -> None:
        if (self._folder / "job.json").exists():
            return
        job = self._job
        description = {"graph": codec.encode_graph(job.graph), "sampled": job.is_sampled}
        if self._saved:
            (self._folder / "samples").write_bytes(self._saved.samples.data)
            description["samples"] = self._saved.samples.description
        else:
            storages, layout = pack(job.inputs)
            path = self._folder / "inputs.pt"
            try:
                torch.save([each.to("cpu", copy=True) for each in storages], path)
            except RuntimeError as error:  # torch reports a failed write this way
                path.unlink(missing_ok=True)
                raise OSError(str(error)) from error
            description["layout"] = codec.encode(layout)
        (self._folder / "job.json").write_text(json.dumps(description))

    def _open_in(self, worker: process.Worker) -> None:
        self._worker = worker
        if self._control.is_background:
            worker.lower_priority()
        request = {
            "step": "open",
            "folder": str(self._folder),
            "environment": process.environment(),
            "settings": self._saved.settings if self._saved else settings.current(),
            "threads": self._saved.threads if self._saved else torch.get_num_threads(),
            "device": str(self._job.device),
            "tolerance": self._tolerance,
            "lossy": self._job.lossy,
        }
        _value(self._send(request, _OPEN_SECONDS))

    def _send(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        assert self._worker is not None
        try:
            with self._control.step(request["step"], self._worker):
                reply = self._worker.send(request, seconds)
        except BaseException:  # including Ctrl-C
            self._stop_worker()
            raise
        if reply.pop("broke_gpu", False):
            self._stop_worker()
            return {"status": "failed", "reason": "it left the GPU in an error state", **reply}
        return reply

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def __enter__(self) -> WorkerClient:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        self._in_process = None
        if error_type is None and self._worker and not self._control.is_background:
            with contextlib.suppress(process.WorkerDied, TimeoutError):
                self._send({"step": "close"}, _CLOSE_SECONDS)
                process.keep_idle(self._worker)
                self._worker = None
        self._stop_worker()


def _value(reply: dict[str, Any]) -> Any:
    if "status" in reply:
        raise CandidateRejected(
            reply["status"], reply["reason"], reply.get("deviation"), reply.get("cause")
        )
    return reply["value"]
