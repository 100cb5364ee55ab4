"""The task of `autofuse explain`: tune one point of a sweep, and add notes about its timings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from autofuse._cluster.sweep import SweepTask, loaded
from autofuse._cluster.task import Task
from autofuse._diagnosis import TORCHSCRIPT_FUSERS
from autofuse._diagnosis.timeit import timeit
from autofuse._errors import BadRequest, summarise
from autofuse._report import Report
from autofuse._tuning import timing
from autofuse._units import duration

#: A note is added if the first call is this many times as slow as later ones, and takes this long.
_COLD, _NOTICEABLE_SECONDS = 5, 0.01
_NOISY_SPREAD = 0.2
#: A note is added if one of TorchScript's fusers takes this many times as long as another.
_FAR_BEHIND = 3


@dataclass(frozen=True)
class ExplainTask(Task):
    sweep: SweepTask

    @staticmethod
    def of(task: Task, candidates: tuple[str, ...] | None) -> ExplainTask:
        assert isinstance(task, SweepTask)
        sweep = dataclasses.replace(task, candidates=candidates)
        return ExplainTask(task.label, task.threads, task.budget, task.settings, sweep)

    def tune(self) -> Report:
        first = self._first_eager_call()  # before the race has started the libraries
        report = self.sweep.tune()
        notes = (*report.notes, *timing_notes(report, first, self._steady_eager_call(report)))
        return dataclasses.replace(report, notes=notes)

    def _steady_eager_call(self, report: Report) -> float | None:
        if report.source != "fallback" and not report._graphs:
            return report.trials[0].seconds
        # No race has timed the whole call. A solver may raise when it is stepped this often.
        with self.sweep.in_mode("off"), contextlib.suppress(Exception):
            args, kwargs = self.sweep.arguments()
            return timeit(loaded(self.sweep.function), *args, **kwargs).seconds
        return None

    def _first_eager_call(self) -> float:
        function = loaded(self.sweep.function)
        with self.sweep.in_mode("off"):
            args, kwargs = self.sweep.arguments()
            try:
                return timing.once(lambda: function(*args, **kwargs))
            except Exception as error:
                raise BadRequest(
                    f"it raises without autofuse too: {summarise(error)} (if torch or the machine"
                    " may be at fault, run `autofuse doctor`)"
                ) from None


def timing_notes(report: Report, first: float, steady: float | None) -> Iterator[str]:
    """`first` and `steady` are the seconds of the first eager call, and of later ones."""
    if steady and first > max(_COLD * steady, _NOTICEABLE_SECONDS):
        yield (
            f"Eager's first call took {duration(first)}, against {duration(steady)} in a"
            " steady loop, because it starts libraries and allocates. Time with autofuse.timeit,"
            " which warms up and waits for the GPU."
        )
    elif steady and (report.source == "fallback" or report._graphs):
        yield f"Eager takes {duration(steady)} for the whole call, in a steady loop."
    if report.source == "fallback":
        return
    timed = {trial.name: trial for trial in report.trials if trial.seconds}
    if (spread := timed[report.winner].spread or 0.0) > _NOISY_SPREAD:
        yield (
            f"The winner's times varied by {spread:.0%}, so the machine was busy with something"
            " else. To time it again, remove the entry with `autofuse cache prune`."
        )
    fusers = {name: timed[name].seconds or 0.0 for name in TORCHSCRIPT_FUSERS if name in timed}
    for name, seconds in fusers.items():
        best = min(fusers, key=fusers.__getitem__)
        if seconds > _FAR_BEHIND * fusers[best]:
            yield (
                f"{name} takes {seconds / fusers[best]:.1f}x as long as {best}, so under"
                " torch.jit.script this function's speed depends on torch's default fuser."
            )
