"""Sends the steps of a race to a CandidateRunner, in the worker or else in this process."""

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
from autofuse._tuning.candidate_runner import CandidateRunner
from autofuse._tuning.head_start import HeadStart
from autofuse._tuning.pace import Pace, Stopped
from autofuse._tuning.samples import SavedCall

_CLOSE_SECONDS = 30


class CandidateRejected(Exception):
    """A candidate is out of the race."""

    def __init__(self, status: Status, reason: str, deviation: float | None = None) -> None:
        super().__init__(reason)
        self.status, self.reason, self.deviation = status, reason, deviation


class WorkerClient:
    def __init__(
        self,
        job: Job,
        tolerance: float | None,
        folder: Path,
        pace: Pace | None = None,
        saved: SavedCall | None = None,
    ) -> None:
        """With a `saved` call, the worker makes the inputs, and the job may have none."""
        self._job, self._tolerance, self._folder = job, tolerance, folder
        self._pace, self._saved = pace or Pace(), saved
        self._worker: process.Worker | None = None
        self._local: CandidateRunner | None = None
        self._head_start: HeadStart | None = None

    def build_ahead(self, number: int, location: str) -> bool:
        """Before `open`: begin a build in a second worker, if one was started."""
        if worker := process.take(leaving=1):
            try:
                self._save_job()
                self._head_start = HeadStart(worker, self._opening(), number, location)
            except OSError:
                pass  # `open` meets it again
            finally:
                if not self._head_start:
                    worker.stop()
        return self._head_start is not None

    def catch_up(self, seconds: float) -> bool:
        """Wait for that build, and go on in its worker, which has paid for the compiler's start.

        False if it is still to be made. It raises CandidateRejected, or TimeoutError.
        """
        if not self._head_start:
            return False
        try:
            answer = self._head_start.answer(seconds)
            if not (answer and _value(answer)) or answer.get("spoilt"):
                return False
            self._stop_worker()
            self._worker, self._head_start = self._head_start.worker, None
            return True
        except process.WorkerDied as death:
            raise _crash(death) from None
        finally:
            self._stop_head_start()

    def open(self) -> None:
        """Get ready for requests. After a crash this starts a new worker."""
        if self._worker or self._local:
            return
        try:
            self._save_job()
            if not self._pace.is_background and (kept := process.take()):
                with contextlib.suppress(process.WorkerDied):
                    return self._open_in(kept)
            self._open_in(process.Worker())
        except (OSError, process.WorkerDied, CandidateRejected):
            # Such as a GPU in exclusive mode or without free memory, or a full disk.
            if strict():
                raise
            self.move_in_process()

    @property
    def is_in_process(self) -> bool:
        return self._local is not None

    def move_in_process(self) -> bool:
        """False if the race is in this process already."""
        if self._local:
            return False
        self._stop_head_start()
        self._stop_worker()
        if len(self._job.inputs) != len(self._job.graph.inputs):
            raise Stopped
        self._local = CandidateRunner(self._job, self._tolerance, self._folder)
        return True

    def _save_job(self) -> None:
        if (self._folder / "job.json").exists():
            return
        description = {
            "graph": codec.encode_graph(self._job.graph),
            "sampled": self._job.is_sampled,
        }
        if self._saved:
            (self._folder / "samples").write_bytes(self._saved.samples.data)
            description["samples"] = self._saved.samples.description
        else:
            description["layout"] = self._save_inputs()
        (self._folder / "job.json").write_text(json.dumps(description))

    def _save_inputs(self) -> Any:
        stretches, layout = pack(self._job.inputs)
        try:
            torch.save(
                [each.to("cpu", copy=True) for each in stretches], self._folder / "inputs.pt"
            )
        except RuntimeError as error:  # how torch reports a failed write
            (self._folder / "inputs.pt").unlink(missing_ok=True)
            raise OSError(str(error)) from error
        return codec.encode(layout)

    def _opening(self) -> dict[str, Any]:
        return {
            "step": "open",
            "folder": str(self._folder),
            "environment": process.environment(),
            "settings": self._saved.settings if self._saved else settings.current(),
            "threads": self._saved.threads if self._saved else torch.get_num_threads(),
            "device": str(self._job.device),
            "tolerance": self._tolerance,
            "lossy": self._job.lossy,
            "other_worker": self._head_start.worker.pid if self._head_start else None,
        }

    def _open_in(self, worker: process.Worker) -> None:
        self._worker = worker
        if self._pace.is_background:
            worker.lower_priority()
        _value(self._ask_worker(self._opening(), process.START_SECONDS))

    def ask(self, step: str, *arguments: Any, seconds: float) -> Any:
        """The result of one step. It raises CandidateRejected, or TimeoutError."""
        request = {"step": step, "arguments": arguments}
        if self._local:
            if seconds <= 0:  # a step in this process cannot be cut short
                raise TimeoutError
            job = self._job
            with warnings.catch_warnings(), effects.generators_kept(job.graph, job.device):
                warnings.simplefilter("ignore")
                return _value(self._local.answer(request))
        try:
            with self._head_start.beside(step) if self._head_start else contextlib.nullcontext():
                return _value(self._ask_worker(request, seconds))
        except process.WorkerDied as death:
            raise _crash(death) from None

    def _ask_worker(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        assert self._worker is not None
        try:
            with self._pace.step(request["step"], self._worker):
                answer = self._worker.ask(request, seconds)
        except BaseException:  # Ctrl-C too
            self._stop_worker()
            raise
        if answer.get("spoilt"):
            self._stop_worker()
            return {"status": "failed", "reason": "it left the GPU in an error state", **answer}
        return answer

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def _stop_head_start(self) -> None:
        head_start, self._head_start = self._head_start, None
        if head_start:
            head_start.worker.stop()

    def __enter__(self) -> WorkerClient:
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        self._local = None
        self._stop_head_start()
        if kind is None and self._worker and not self._pace.is_background:
            with contextlib.suppress(process.WorkerDied, TimeoutError):
                self._ask_worker({"step": "close"}, _CLOSE_SECONDS)
                process.keep(self._worker)
                self._worker = None
        self._stop_worker()


def _crash(death: process.WorkerDied) -> CandidateRejected:
    return CandidateRejected("failed", f"it crashed ({death})")


def _value(answer: dict[str, Any]) -> Any:
    if "status" in answer:
        raise CandidateRejected(answer["status"], answer["reason"], answer.get("deviation"))
    return answer["value"]
