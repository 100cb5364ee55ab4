"""Sends a split call back to eager for a while, if its splits cost more than its graphs save."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch

from autofuse._dispatch.graphs.pending import PendingRace
from autofuse._dispatch.specialization import Specialization
from autofuse._dispatch.split_call import SplitCall
from autofuse._options import mode
from autofuse._report import Report, fallback

#: Split calls may lose this much in all before they back off. Earlier gains count up to a limit.
_MOST_LOST_SECONDS, _MOST_SAVED_SECONDS = 1e-3, 0.1
#: They then run eagerly for this many calls, and each further time for 8 times as many.
FIRST_BACK_OFF = 512


class SplitBackOff:
    """For one size of problem."""

    def __init__(self) -> None:
        #: The calls that are still to run eagerly.
        self.calls_left = 0
        #: The last call that was split before that.
        self.call: SplitCall | None = None
        self._report: Report | None = None
        self._races: list[PendingRace] = []
        self._saved_seconds, self._length = 0.0, 0

    def reset(self) -> None:
        """A graph has a new winner, so splitting gets another chance."""
        self._saved_seconds, self._report, self.calls_left = 0.0, None, 0

    def count_eager_call(self) -> None:
        """Eager calls go on earning time for the races of the call's graphs."""
        self.calls_left -= 1
        for race in self._races:
            race.calls_left -= 1
            if race.calls_left <= 0:
                race.check_in()

    def count_split_call(self, call: SplitCall, name: str) -> None:
        if any(part.is_scan or part.has_dtensors for part in call.counts):
            return  # eager might run out of memory, and all ranks must decide alike
        self._saved_seconds = min(self._saved_seconds + call.seconds_saved(), _MOST_SAVED_SECONDS)
        # A run that only records saves nothing yet, and must go on seeing the calls.
        if self._saved_seconds >= -_MOST_LOST_SECONDS or mode() == "record":
            return
        report = call.describe(name)
        reason = report.reason or "its graphs do not repay the cost of splitting the call"
        self._report = dataclasses.replace(
            fallback(reason, name),
            notes=report.notes[report.source != "fallback" :],
            finished=report.finished,
            _graphs=report._graphs,
        )
        self.call, self._races = call, [race for part in call.counts for race in part.races]
        self.calls_left = self._length = 8 * self._length or FIRST_BACK_OFF
        self._saved_seconds = 0.0

    def raise_if_forbidden(self, name: str) -> None:
        """Backing off is no fallback in itself, since eager has been faster."""
        assert self.call is not None
        self.call.raise_if_forbidden(name)

    def parts(self) -> list[Specialization]:
        return self.call.parts() if self.call else []

    def describe(self, name: str) -> Report:
        assert self.call is not None
        return self._report or self.call.describe(name)


def problem_of(args: tuple[Any, ...]) -> Hashable:
    """Tells a small problem from a large one: by its tensors' shapes, or else by its solver."""
    shapes = tuple(
        [each.shape for each in args if type(each) is torch.Tensor and not each.is_nested]
    )
    return shapes or (id(args[0]) if args and type(args[0]).__dictoffset__ else None)
