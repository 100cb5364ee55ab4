"""From a traced call to a winner that has been checked in the process that asked for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from autofuse import _torch
from autofuse._backends import EAGER
from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._cache import keys
from autofuse._capture.refusal import Refusal
from autofuse._dispatch import winners
from autofuse._dispatch.winners import Request, Winner
from autofuse._errors import summarise
from autofuse._options import Options, strict
from autofuse._report import Trial
from autofuse._tuning import probes
from autofuse._tuning.progress import Progress
from autofuse._tuning.race import Outcome, race, start_workers
from autofuse._tuning.venue import Lost
from autofuse._tuning.verify import Verifier, Wrong

#: From a runner, eager's trial and the runner's: the seconds of a whole call with each of the two,
#: and whether the runner wins. None leaves it at the race's own figures.
Rematch = Callable[[Runner, Trial, Trial], tuple[float, float, bool] | None]


def tune(
    request: Request, options: Options, earlier: Winner | None
) -> tuple[Winner, Runner | None]:
    def rematch(runner: Runner, *_: Trial) -> tuple[float, float, bool] | None:
        if (duel := request.duel(runner)) is None:
            return None
        return duel.challenger.seconds, duel.challenger.seconds / duel.ratio, duel.challenger_wins

    progress, job = Progress(request.call), request.job(options.lossy)
    with progress.shown():
        if earlier is None:
            start_workers(job.graph, job.device, options)
        progress.announce("checking the trace")
        request.check()
        torch.cuda.empty_cache()  # the worker cannot use what this process holds in reserve
        try:
            winner, runner = choose(job, options, rematch, progress.announce, earlier)
        except Lost as loss:
            if strict():
                raise
            raise Refusal(f"the race could not run eager: {loss}") from None
    progress.finish(winner.report("tuned", request.call)._outcome())
    return dataclasses.replace(winner, numbers=request.numbers), runner


def choose(
    job: Job,
    options: Options,
    rematch: Rematch,
    announce: Callable[[str], None],
    earlier: Winner | None,
) -> tuple[Winner, Runner | None]:
    """The best candidate that loads here, is right here, and beats the function itself."""
    with _torch.tuning_state():
        outcome = race(job, options, announce, _to_resume(earlier) if earlier else None)
    announce("checking the winner")
    trials = {trial.name: trial for trial in outcome.trials}
    ranking = list(outcome.ranking)
    verifier = Verifier(job, options.tolerance)
    while True:  # eager ends it
        name, artifact = ranking.pop(0)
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
    # The worker has none of the user's Python, and its allocator is in another state.
    call_seconds = None
    if runner is not None and (measured := rematch(runner, trials[EAGER], trials[name])):
        ours, eager, wins = measured
        trials[EAGER] = dataclasses.replace(trials[EAGER], seconds=eager)
        call_seconds = (ours, eager) if wins else None
        if not wins:
            name, artifact, runner = EAGER, dict(outcome.ranking)[EAGER], None
    spare = None
    if not winners.is_portable(name, artifact, job.graph):
        portable = [build for build in ranking if winners.is_portable(*build, job.graph)]
        spare = min(portable, key=lambda build: trials[build[0]].seconds or 0.0)
    some_unavailable = any(trial.status == "unavailable" for trial in trials.values())
    winner = Winner(
        name,
        job.graph,
        artifact,
        tuple(trials.values()),
        keys.thread_count(job.device),
        exhausted_budget=options.budget if outcome.unfinished else None,
        unfinished=outcome.unfinished,
        lacked_compiler=some_unavailable and not winners.has_compiler(),
        spare=spare,
        limits=outcome.limits,
        call_seconds=call_seconds,
    )
    return winner, runner


def _to_resume(earlier: Winner) -> Outcome:
    unfinished = earlier.unfinished
    if earlier.lacked_compiler:
        unfinished += tuple(trial.name for trial in earlier.trials if trial.status != "ok")
    builds: list[tuple[str, Artifact]] = [earlier.spare] if earlier.spare else []
    return Outcome(list(earlier.trials), [(earlier.name, earlier.artifact), *builds], unfinished)
