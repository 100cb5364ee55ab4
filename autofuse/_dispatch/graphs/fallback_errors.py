"""AUTOFUSE_FALLBACK=error: raise where a call or a graph would run eagerly."""

from __future__ import annotations

from autofuse._backends import EAGER, STENCIL
from autofuse._errors import FallbackError
from autofuse._options import forbids_fallback, mode
from autofuse._report import Report


def raise_if_forbidden(report: Report) -> None:
    if not forbids_fallback() or mode() in ("off", "record"):
        return
    if report.source == "fallback" and not report._is_harmless:
        raise FallbackError(report._call, str(report.reason))
    for graph in (each for each in report.graphs if each.winner == EAGER):
        for trial in graph.trials:
            if trial.name == STENCIL and trial.status in ("wrong", "failed", "unavailable"):
                raise FallbackError(graph._call, f"{STENCIL} ({trial.status}): {trial.reason}")
