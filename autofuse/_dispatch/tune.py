"""From a traced call to a winner that has been checked in the process that asked for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from autofuse import _torch
from autofuse._backends import EAGER
from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._cache import keys
from autofuse._capture.binding import Binding
from autofuse._capture.refusal import Refusal
from autofuse._capture.survey import Survey
from autofuse._dispatch import winners
from autofuse._dispatch.rehearsal import Rehearsal
from autofuse._dispatch.winners import Winner
from autofuse._errors import summarise
from autofuse._graph.graph import Graph
from autofuse._graph.memory import device_of
from autofuse._options import Options, strict
from autofuse._report import Trial
from autofuse._tuning import probes
from autofuse._tuning.progress import Progress
from autofuse._tuning.race import Outcome, race, start_workers
from autofuse._tuning.venue import Lost
from autofuse._tuning.verify import Verifier, Wrong, uncheckable_dtype

#: Above this time an operator, replaying the operators costs what the user's function does.
_SLOW_OPERATOR_SECONDS = 1e-4

#: From a runner, eager's trial and the runner's, to eager's trial as the user's own function would
#: have done, and whether the runner beats that.
Rematch = Callable[[Runner, Trial, Trial], tuple[Trial, bool]]


def tune(
    graph: Graph,
    binding: Binding,
    survey: Survey,
    options: Options,
    call: str,
    earlier: Winner | None,
) -> tuple[Winner, Runner | None]:
    def rematch(runner: Runner, eager: Trial, challenger: Trial) -> tuple[Trial, bool]:
        duel = rehearsal.duel(runner)
        seconds = (challenger.seconds or 0.0) / duel.ratio
        retimed = dataclasses.replace(eager, seconds=seconds, spread=duel.leader.spread)
        return retimed, duel.challenger_wins

    progress = Progress(call)
    with progress.shown():
        if earlier is None:
            start_workers(graph, device_of(survey.tensors.values), options)
        progress.announce("checking the trace")
        job, rehearsal = checked_job(graph, binding, survey, options)
        torch.cuda.empty_cache()  # the worker cannot use what this process holds in reserve
        try:
            winner, runner = choose(job, binding, options, rematch, progress.announce, earlier)
        except Lost as loss:
            if strict():
                raise
            raise Refusal(f"the race could not run eager: {loss}") from None
    progress.finish(winner.report("tuned", call)._outcome())
    return winner, runner


def checked_job(
    graph: Graph, binding: Binding, survey: Survey, options: Options
) -> tuple[Job, Rehearsal]:
    """It raises Refusal unless the trace gives what the user's function gives."""
    if dtype := uncheckable_dtype(graph):
        raise Refusal(f"it takes or gives {dtype}, in which no result can be checked")
    with _torch.tuning_state():
        job = winners.job_for(graph, binding, survey, options.lossy)
    rehearsal = Rehearsal(survey, binding, job)
    try:
        rehearsal.check_trace()
    except Wrong as error:
        if strict():
            raise
        raise Refusal(f"its trace does not reproduce it: {error}") from None
    return job, rehearsal


def choose(
    job: Job,
    binding: Binding,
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
    if runner is not None and _eager_needs_timing(trials[EAGER], trials[name], job.graph):
        trials[EAGER], wins = rematch(runner, trials[EAGER], trials[name])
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
        binding,
        artifact,
        tuple(trials.values()),
        keys.thread_count(job.device),
        exhausted_budget=options.budget if outcome.unfinished else None,
        unfinished=outcome.unfinished,
        lacked_compiler=some_unavailable and not winners.has_compiler(),
        spare=spare,
        limits=outcome.limits,
    )
    return winner, runner


def _to_resume(earlier: Winner) -> Outcome:
    unfinished = earlier.unfinished
    if earlier.lacked_compiler:
        unfinished += tuple(trial.name for trial in earlier.trials if trial.status != "ok")
    builds: list[tuple[str, Artifact]] = [earlier.spare] if earlier.spare else []
    return Outcome(list(earlier.trials), [(earlier.name, earlier.artifact), *builds], unfinished)


def _eager_needs_timing(eager: Trial, winner: Trial, graph: Graph) -> bool:
    """The worker has no Python of the user's, and calls small operators more slowly than it."""
    assert eager.seconds and winner.seconds
    is_close = eager.seconds < 2 * winner.seconds
    return is_close or eager.seconds < _SLOW_OPERATOR_SECONDS * len(graph.tape.nodes)
