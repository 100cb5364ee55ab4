"""Runs a Graph's race, and turns the result into a Winner.

`tune` races while a call waits. `tune_saved_call` finishes a race for `report()`, and
`race_saved_call` goes on with one in the background.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends import EAGER
from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._cache import keys
from autofuse._dispatch.graphs import winners
from autofuse._dispatch.graphs.request import GraphRequest
from autofuse._dispatch.graphs.winners import Winner
from autofuse._errors import summarise
from autofuse._graph import effects
from autofuse._graph.graph import Graph
from autofuse._graph.replay import replay_tape
from autofuse._options import Options
from autofuse._report import Trial
from autofuse._tuning import probes, timing
from autofuse._tuning.background import RaceControl
from autofuse._tuning.progress import StatusLine
from autofuse._tuning.race import RaceResult, race
from autofuse._tuning.samples import SavedCall
from autofuse._tuning.verify import Verifier, Wrong
from autofuse._tuning.worker_client import CandidateRejected

#: Times the race's winner again as a whole call. It takes the runner, eager's trial and the
#: runner's. It gives the runner's seconds, eager's, and whether the runner wins, or else None.
Retime = Callable[[Runner, Trial, Trial], tuple[float, float, bool] | None]


def tune(
    request: GraphRequest, options: Options, earlier: Winner | None
) -> tuple[Winner, Runner | None]:
    """The whole race, while the call waits."""

    def retime(runner: Runner, *_: Trial) -> tuple[float, float, bool] | None:
        if (pair := request.time_call(runner)) is None:
            return None
        return pair.challenger.seconds, pair.challenger.seconds / pair.ratio, pair.challenger_wins

    job = request.job(options)
    winner, runner = _with_progress(
        request.call, job, options, retime, earlier, request.check_trace
    )
    return dataclasses.replace(winner, numbers=request.numbers), runner


def tune_saved_call(
    saved: SavedCall, call: str, device: torch.device, options: Options, earlier: Winner
) -> Winner:
    """The rest of a race, while the user waits for the report."""

    def retime(runner: Runner, eager: Trial, challenger: Trial) -> tuple[float, float, bool]:
        with _torch.tuning_state(), effects.generators_kept(job.graph, device):
            scratch = timing.scratch_inputs(job)
            runners = replay_tape(job.graph, device), runner
            pair = timing.time_pair(*(timing.stopwatch_for(job, r, scratch).batch for r in runners))
        seconds = pair.challenger.seconds
        return _whole_call(earlier, seconds, seconds / pair.ratio)

    with _torch.tuning_state():
        inputs = saved.samples.inputs(device)
    job = Job(earlier.graph, inputs, device, options.lossy, is_sampled=not saved.is_whole)
    winner, _ = _with_progress(call, job, options, retime, earlier, saved=saved)
    return _following(earlier, winner, is_checked=saved.is_whole)


def race_saved_call(
    saved: SavedCall,
    device: torch.device,
    options: Options,
    earlier: Winner,
    control: RaceControl,
    save: Callable[[Winner], None],
) -> None:
    """More of a race, with no use of torch in this process. It saves after each candidate."""

    def retime(eager: Trial, challenger: Trial) -> tuple[float, float, bool]:
        return _whole_call(earlier, challenger.seconds or 0.0, eager.seconds or 0.0)

    def on_progress(outcome: RaceResult) -> None:
        winner = _winner(outcome, earlier.graph, earlier.threads, options.budget, retime)
        save(_following(earlier, winner, is_checked=False))

    job = Job(earlier.graph, (), device, options.lossy, is_sampled=not saved.is_whole)
    on_progress(
        race(job, options, lambda _: None, _to_resume(earlier), saved, control, on_progress)
    )


def _whole_call(earlier: Winner, ours: float, replay: float) -> tuple[float, float, bool]:
    """Estimates what a Retime gives, from the seconds of the runner and of eager's operators."""
    slowdown, overhead = earlier.call_costs or (1.0, 0.0)
    ours, eager = ours + overhead, replay * slowdown
    return ours, eager, ours < eager * (1 - timing.MARGIN)


def _following(earlier: Winner, winner: Winner, is_checked: bool) -> Winner:
    """The new winner, with what only the first call could know."""
    is_same = (winner.name, winner.artifact.payload) == (earlier.name, earlier.artifact.payload)
    return dataclasses.replace(
        winner,
        numbers=earlier.numbers,
        file=earlier.file,
        call_costs=earlier.call_costs,
        call_seconds=earlier.call_costs and winner.call_seconds,
        is_checked=is_checked or (is_same and earlier.is_checked),
    )


def _with_progress(
    call: str,
    job: Job,
    options: Options,
    retime: Retime,
    earlier: Winner | None,
    check: Callable[[], None] = lambda: None,
    saved: SavedCall | None = None,
) -> tuple[Winner, Runner | None]:
    progress = StatusLine(call)
    with progress.shown():
        progress.announce("checking the trace")
        check()
        torch.cuda.empty_cache()  # the worker cannot use what this process holds in reserve
        try:
            winner, runner = choose(job, options, retime, progress.announce, earlier, saved)
        except CandidateRejected as loss:
            raise RuntimeError(f"the race could not run eager: {loss}") from None
    progress.finish(winner.report("tuned", call)._outcome())
    return winner, runner


def choose(
    job: Job,
    options: Options,
    retime: Retime,
    announce: Callable[[str], None],
    earlier: Winner | None,
    saved: SavedCall | None = None,
) -> tuple[Winner, Runner | None]:
    """The best candidate that loads here, is right here, and beats the function itself."""
    with _torch.tuning_state():
        outcome = race(job, options, announce, _to_resume(earlier) if earlier else None, saved)
    announce("checking the winner")
    trials = {trial.name: trial for trial in outcome.trials}
    ranking = list(outcome.ranking)
    verifier = Verifier(job, options.tolerance)
    while True:  # it ends at eager, at the latest
        name, artifact = ranking[0]
        try:
            with _torch.tuning_state():
                runner = winners.load(name, job, artifact)
                if runner is not None:
                    verifier.check(runner, [probes.REAL, probes.PERTURBED])
        except Wrong as error:
            trials[name] = Trial(name, "wrong", None, error.deviation, f"in your process, {error}")
        except Exception as error:
            trials[name] = Trial(name, "failed", reason=f"in your process, {summarise(error)}")
        else:
            break
        del ranking[0]
    outcome = dataclasses.replace(outcome, trials=list(trials.values()), ranking=ranking)
    # The worker has none of the user's Python, and its allocator is in another state.
    again: Any = functools.partial(retime, runner)  # type: ignore[arg-type]
    winner = _winner(outcome, job.graph, keys.thread_count(job.device), options.budget, again)
    return winner, runner if winner.name != EAGER else None


def _winner(
    outcome: RaceResult,
    graph: Graph,
    threads: int | None,
    budget: float,
    retime: Callable[[Trial, Trial], tuple[float, float, bool] | None],
) -> Winner:
    trials = {trial.name: trial for trial in outcome.trials}
    (name, artifact), *others = outcome.ranking
    call_seconds = fallback = None
    if name != EAGER and (measured := retime(trials[EAGER], trials[name])):
        ours, eager, wins = measured
        trials[EAGER] = dataclasses.replace(trials[EAGER], seconds=eager)
        # Under changing load, the race's own figure could contradict this timing.
        trials[name] = dataclasses.replace(
            trials[name], seconds=min(trials[name].seconds or ours, ours)
        )
        call_seconds = (ours, eager) if wins else None
        if not wins:
            name, artifact = EAGER, Artifact(b"")
    if not winners.is_portable(name, artifact, graph):
        portable = [build for build in others if winners.is_portable(*build, graph)]
        fallback = min(portable, key=lambda build: trials[build[0]].seconds or 0.0)
    return Winner(
        name,
        graph,
        artifact,
        tuple(trials.values()),
        threads,
        exhausted_budget=budget if outcome.unfinished and not outcome.is_waiting else None,
        unfinished=outcome.unfinished,
        tools=winners.tools(),
        portable_fallback=fallback,
        limits=outcome.limits,
        call_seconds=call_seconds,
        was_busy=outcome.was_busy,
    )


def _to_resume(earlier: Winner) -> RaceResult:
    builds = [(earlier.name, earlier.artifact), *filter(None, [earlier.portable_fallback])]
    limits = None if earlier.was_busy else earlier.limits
    return RaceResult(list(earlier.trials), builds, earlier.unfinished, limits)
