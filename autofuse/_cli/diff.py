"""`autofuse diff`: prints what changed between the races in two caches."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from autofuse._cache.closest import NAMES
from autofuse._cli.common import AsJson, print_columns, print_json
from autofuse._diagnosis.comparison import RacePair, TrialPair, calls_only_in, pair_up, read_races
from autofuse._errors import BadRequest
from autofuse._report import Trial, caveats
from autofuse._units import count, duration, with_spread

_VERBS = {"unavailable": "is unavailable", "failed": "fails", "wrong": "gives wrong results"}


def command(
    a: Annotated[Path, typer.Argument(metavar="CACHE_A", help="A cache folder, or an archive.")],
    b: Annotated[Path, typer.Argument(metavar="CACHE_B", help="The one to compare with it.")],
    threshold: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Fail if B lacks a kernel or is that much slower."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two caches, to see what another machine or an upgrade did to each kernel."""
    percent = None if threshold is None else _percent(threshold)
    (in_a, unread_a), (in_b, unread_b) = (read_races(path.expanduser()) for path in (a, b))
    for problem in unread_a + unread_b:
        print(f"autofuse: leaving out {problem}", file=sys.stderr)
    pairs = pair_up(in_a, in_b)
    only_in_a, only_in_b = calls_only_in(in_a, in_b), calls_only_in(in_b, in_a)
    failures = []
    if percent is not None:
        slowed = (pair for pair in pairs if pair.ratio > 1 + percent / 100)
        failures = [f"{pair.b.call} is {pair.ratio - 1:.1%} slower" for pair in slowed]
        # A function that now falls back to eager leaves no entry, and is the worst case of all.
        failures += [f"{call} has no winner in B" for call in only_in_a]
    if as_json:
        found = {"environment": _shared_changes(pairs), "kernels": list(map(_as_data, pairs))}
        found |= {"only_in_a": only_in_a, "only_in_b": only_in_b}
        print_json({**found, "threshold": percent, "failures": failures})
    else:
        print(f"A: {a}\nB: {b}")
        _print_pairs(pairs)
        for side, calls in (("A", only_in_a), ("B", only_in_b)):
            for call in calls:
                print(f"Only in {side}: {call}")
        print(_summary(pairs))
        if percent is not None:
            verdict = f"{'Fails' if failures else 'Passes'} the threshold of {percent:g}%."
            print(verdict, *failures, sep="\n  ")
    raise typer.Exit(1 if failures else 0)


def _percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise BadRequest(f"--threshold takes a percentage from 0 up, such as 10, not {text!r}")
    return percent


def _shared_changes(pairs: Sequence[RacePair]) -> dict[str, tuple[Any, Any]]:
    """The changes of the environment that every pair has."""
    first, *rest = [pair.changes for pair in pairs] or [{}]
    return {name: both for name, both in first.items() if all(c.get(name) == both for c in rest)}


def _print_pairs(pairs: Sequence[RacePair]) -> None:
    if shared := _shared_changes(pairs):
        print("\nWhat changed from A to B:")
        _print_changes(shared)
    elif pairs and not any(pair.changes for pair in pairs):
        print("\nThe environment is the same.")
    for pair in pairs:
        print(f"\n{pair.b.call}: {_headline(pair)}")
        _print_changes({name: both for name, both in pair.changes.items() if name not in shared})
        rows = [(c.name, _cell(c.a), _cell(c.b), _change(c)) for c in pair.candidates]
        print_columns([("candidate", "A", "B", ""), *rows], indent="  ")
        for each in pair.candidates:
            if each.change == "lost" and each.b:
                print(f"  {each.name} was lost: in B it {_VERBS[each.b.status]}: {each.b.reason}")
            elif each.change == "gained" and each.a:
                print(f"  {each.name} was gained: in A it {_VERBS[each.a.status]}: {each.a.reason}")
            elif each.b and each.b.status == "skipped":
                print(f"  {each.name} was not tried in B: {each.b.reason}")
    print()


def _print_changes(changes: Mapping[str, tuple[Any, Any]]) -> None:
    for name, values in changes.items():
        # Torch is stored as "version commit". The commit is shown only if the versions are equal.
        versions = [str(value).partition(" ")[0] for value in values]
        before, after = versions if name == "torch" and len(set(versions)) == 2 else values
        print(f"  {NAMES.get(name, name)}: {before} -> {after}")


def _headline(pair: RacePair) -> str:
    a, b = pair.a, pair.b
    text = f"{a.winner} wins in both"
    if a.winner != b.winner:
        text = f"the winner changed from {a.winner} to {b.winner}"
    text += f", {duration(a.seconds)} -> {duration(b.seconds)} ({pair.ratio - 1:+.0%})"
    for side, race in (("A", a), ("B", b)):
        if found := caveats(race.winner, list(race.trials.values())):
            text += f". In {side}, {found}"
    return text


def _cell(trial: Trial | None) -> str:
    if trial is None:
        return "not a candidate"
    return with_spread(trial.seconds, trial.spread) if trial.seconds else trial.status


def _change(candidate: TrialPair) -> str:
    change, ratio = candidate.change, candidate.ratio
    if change in ("same", "untried"):
        return ""
    return f"{max(ratio, 1 / ratio):.1f}x {change}" if ratio else change


def _summary(pairs: Sequence[RacePair]) -> str:
    if not pairs:
        return "No kernel is in both. Kernels are paired by their function's name and tensors."
    changed = sum(pair.a.winner != pair.b.winner for pair in pairs)
    text = f"Compared {count(len(pairs), 'kernel')}. The winner changed in {changed}."
    for change in ("lost", "slower"):
        if names := {c.name for pair in pairs for c in pair.candidates if c.change == change}:
            text += f" {change.capitalize()} in B: {', '.join(sorted(names))}."
    return text


def _as_data(pair: RacePair) -> dict[str, object]:
    return {
        "call": pair.b.call,
        "ids": [pair.a.entry.id, pair.b.entry.id],
        "environment": pair.changes,
        "winners": [pair.a.winner, pair.b.winner],
        "seconds": [pair.a.seconds, pair.b.seconds],
        "ratio": pair.ratio,
        "candidates": [
            {**dataclasses.asdict(each), "change": each.change, "ratio": each.ratio}
            for each in pair.candidates
        ],
    }
