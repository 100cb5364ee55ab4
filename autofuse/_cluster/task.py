"""A Task tunes one call. It can be sent to another node, and its failure stops no other task."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from autofuse._errors import BadRequest, summarise
from autofuse._graph import settings
from autofuse._report import OUT_OF_BUDGET, Report
from autofuse._tuning.race import TIMED_OUT


@dataclass(frozen=True)
class Task(abc.ABC):
    label: str
    #: The CPU threads to tune for. None for a task on a GPU.
    threads: int | None
    budget: float
    #: Torch's global switches, as they were for the call.
    settings: dict[str, Any]

    @property
    def on_gpu(self) -> bool:
        return self.threads is None

    @abc.abstractmethod
    def tune(self) -> Report:
        """Make sure that the cache has the entry, or raise."""


@dataclass(frozen=True)
class Result:
    label: str
    #: None if it failed.
    report: Report | None
    failure: str | None = None

    @property
    def status(self) -> str:
        words = {"tuned": "tuned", "cache": "already tuned", "fallback": "not fusable"}
        return words[self.report.source] if self.report else "failed"

    def __str__(self) -> str:
        report = self.report
        if report is None or report.source == "fallback":
            return f"{self.label}: {self.status}: {report.reason if report else self.failure}"
        trials = (trial for graph in report.graphs for trial in graph.trials)
        names = (t.name for t in trials if (t.reason or "").startswith((OUT_OF_BUDGET, TIMED_OUT)))
        cut = ", ".join(dict.fromkeys(names))
        hint = f" (a larger --budget would try {cut})" if cut else ""
        return f"{self.label}: {self.status}: {report._outcome()}{hint}"


def attempt(task: Task) -> Result:
    try:
        if task.on_gpu and not torch.cuda.is_available():
            raise BadRequest("it needs a GPU, and this node has none: name a --partition that has")
        with _torch_settings_of(task), variables(AUTOFUSE_QUIET="1"):
            return Result(task.label, task.tune())
    except BadRequest as error:
        return Result(task.label, None, str(error))
    except (Exception, SystemExit) as error:  # the user's code may call `sys.exit`
        return Result(task.label, None, summarise(error))


@contextlib.contextmanager
def _torch_settings_of(task: Task) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(settings.adopt, settings.current())
        settings.adopt(task.settings)
        wanted = min(task.threads or torch.get_num_threads(), os.cpu_count() or 1)
        if wanted != torch.get_num_threads():
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(wanted)
        yield


@contextlib.contextmanager
def variables(**values: str | None) -> Iterator[None]:
    """Set environment variables for a while. None unsets one."""
    before = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield
    finally:
        _assign(before)


def _assign(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
