from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from autofuse._cache.closest import NAMES
from autofuse._cli.common import AsJson, count, print_columns, print_json
from autofuse._diagnosis import races
from autofuse._diagnosis.comparison import Candidate, Comparison, Pair, compare
from autofuse._errors import BadRequest
from autofuse._report import Trial
from autofuse._units import duration, with_spread

_CACHE = "A cache folder, or an archive from `cache export`."
_TROUBLE = {"unavailable": "is unavailable", "failed": "fails", "wrong": "gives wrong results"}


def command(
    a: Annotated[Path, typer.Argument(metavar="CACHE_A", help=_CACHE)],
    b: Annotated[Path, typer.Argument(metavar="CACHE_B", help="The one to compare with it.")],
    threshold: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="Exit with 1 if a kernel is that much slower in B, or missing."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare the same kernels across two machines, or two versions of torch."""
    percent = None if threshold is None else _percent(threshold)
    (in_a, unread_a), (in_b, unread_b) = (races.read(path.expanduser()) for path in (a, b))
    for problem in unread_a + unread_b:
        print(f"autofuse: leaving out {problem}", file=sys.stderr)
    comparison = compare(in_a, in_b)
    failures = [] if percent is None else comparison.failures(percent)
    if as_json:
        print_json({**_as_data(comparison), "threshold": percent, "failures": failures})
    else:
        print(f"A: {a}\nB: {b}")
        _print(comparison)
        if percent is not None:
            print(f"{'Fails' if failures else 'Passes'} the threshold of {percent:g}%.")
            for failure in failures:
                print(f"  {failure}")
    raise typer.Exit(1 if failures else 0)


def _percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise BadRequest(f"--threshold takes a percentage from 0 up, such as 10, not {text!r}")
    return percent


def _shared_conditions(comparison: Comparison) -> dict[str, tuple[Any, Any]]:
    """The changes that every pair has."""
    first, *rest = [pair.conditions for pair in comparison.pairs] or [{}]
    return {name: pair for name, pair in first.items() if all(c.get(name) == pair for c in rest)}


def _print(comparison: Comparison) -> None:
    pairs, shared = comparison.pairs, _shared_conditions(comparison)
    if shared:
        print("\nWhat changed from A to B:")
        _print_conditions(shared)
    elif pairs and not any(pair.conditions for pair in pairs):
        print("\nThe environment is the same.")
    for pair in pairs:
        print(f"\n{pair.b.call}: {_headline(pair)}")
        _print_conditions({k: v for k, v in pair.conditions.items() if k not in shared})
        rows = [(c.name, _cell(c.a), _cell(c.b), _change(c)) for c in pair.candidates]
        print_columns([("candidate", "A", "B", ""), *rows], indent="  ")
        for sentence in _sentences(pair):
            print(f"  {sentence}")
    print()
    for side, alone in (("A", comparison.only_in_a), ("B", comparison.only_in_b)):
        for race in alone:
            print(f"Only in {side}: {race.call}")
    print(_summary(comparison))


def _print_conditions(conditions: Mapping[str, tuple[Any, Any]]) -> None:
    for name, values in conditions.items():
        # A key names torch by its version and its commit.
        versions = [str(value).partition(" ")[0] for value in values]
        before, after = versions if name == "torch" and len(set(versions)) == 2 else values
        print(f"  {NAMES.get(name, name)}: {before} -> {after}")


def _headline(pair: Pair) -> str:
    a, b = pair.a, pair.b
    who = f"{a.winner} wins in both"
    if a.winner != b.winner:
        who = f"the winner changed from {a.winner} to {b.winner}"
    return f"{who}, {duration(a.seconds)} -> {duration(b.seconds)} ({pair.ratio - 1:+.0%})"


def _cell(trial: Trial | None) -> str:
    if trial is None:
        return "not entered"
    return with_spread(trial.seconds, trial.spread) if trial.seconds else trial.status


def _change(candidate: Candidate) -> str:
    change, ratio = candidate.change, candidate.ratio
    if change in ("same", "untried"):
        return ""
    return f"{max(ratio, 1 / ratio):.1f}x {change}" if ratio else change


def _sentences(pair: Pair) -> Iterator[str]:
    for candidate in pair.candidates:
        name, a, b = candidate.name, candidate.a, candidate.b
        if candidate.change == "lost" and b:
            yield f"{name} was lost: in B it {_TROUBLE[b.status]}: {b.reason}"
        elif candidate.change == "gained" and a:
            yield f"{name} was gained: in A it {_TROUBLE[a.status]}: {a.reason}"
        elif candidate.change == "untried" and b and b.status == "skipped":
            yield f"{name} was not tried in B: {b.reason}"


def _summary(comparison: Comparison) -> str:
    pairs = comparison.pairs
    if not pairs:
        return "No kernel is in both. Kernels are paired by their function's name and tensors."
    changed = sum(pair.a.winner != pair.b.winner for pair in pairs)
    words = [f"Compared {count(len(pairs), 'kernel', 'kernels')}. The winner changed in {changed}."]
    for change, heading in (("lost", "CandidateRejected in B"), ("slower", "Slower in B")):
        names = {c.name for pair in pairs for c in pair.candidates if c.change == change}
        words += [f"{heading}: {', '.join(sorted(names))}."] * bool(names)
    return " ".join(words)


def _as_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "environment": _shared_conditions(comparison),
        "kernels": [
            {
                "call": pair.b.call,
                "ids": [pair.a.entry.id, pair.b.entry.id],
                "environment": pair.conditions,
                "winners": [pair.a.winner, pair.b.winner],
                "seconds": [pair.a.seconds, pair.b.seconds],
                "ratio": pair.ratio,
                "candidates": [
                    {**dataclasses.asdict(each), "change": each.change, "ratio": each.ratio}
                    for each in pair.candidates
                ],
            }
            for pair in comparison.pairs
        ],
        "only_in_a": [race.call for race in comparison.only_in_a],
        "only_in_b": [race.call for race in comparison.only_in_b],
    }
