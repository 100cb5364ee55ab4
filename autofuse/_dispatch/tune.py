"""From a traced call to a winner that has been checked in the user's own process."""

from __future__ import annotations

import dataclasses

from autofuse import _torch
from autofuse._backends import EAGER
from autofuse._backends.protocol import Job, Runner
from autofuse._capture.binding import Binding
from autofuse._capture.refusal import Refusal
from autofuse._capture.survey import Survey
from autofuse._dispatch import winners
from autofuse._dispatch.rehearsal import Rehearsal
from autofuse._errors import summarise
from autofuse._graph.graph import Graph
from autofuse._options import Options, strict
from autofuse._report import Trial
from autofuse._tuning import probes
from autofuse._tuning.progress import Progress
from autofuse._tuning.race import Outcome, race
from autofuse._tuning.venue import Lost
from autofuse._tuning.verify import Verifier, Wrong

#: Above this time an operator, replaying the operators costs what the user's function does.
_SLOW_OPERATOR_SECONDS = 1e-4


def tune(
    graph: Graph, binding: Binding, survey: Survey, options: Options, call: str
) -> tuple[winners.Winner, Runner | None]:
    progress = Progress(call)
    with progress.shown():
        progress.announce("checking the trace")
        with _torch.tuning_state():
            job = winners.job_for(graph, binding, survey, options.lossy)
        rehearsal = Rehearsal(survey, binding, job)
        try:
            rehearsal.check_trace()
        except Wrong as error:
            if strict():
                raise
            raise Refusal(f"its trace does not reproduce it: {error}") from None
        try:
            with _torch.tuning_state():
                outcome = race(job, options, progress.announce)
        except Lost as loss:
            if strict():
                raise
            raise Refusal(f"the race could not run eager: {loss}") from None
        progress.announce("checking the winner")
        winner, runner = _confirm(outcome, rehearsal, job, binding, options)
    progress.finish(winner.report("tuned", call)._outcome())
    return winner, runner


def _confirm(
    outcome: Outcome, rehearsal: Rehearsal, job: Job, binding: Binding, options: Options
) -> tuple[winners.Winner, Runner | None]:
    """The best candidate that loads here, is right here, and beats the function itself."""
    trials = {trial.name: trial for trial in outcome.trials}
    verifier = Verifier(job, options.tolerance)
    for name, artifact in outcome.ranking:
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
        duel = rehearsal.duel(runner)
        seconds = (trials[name].seconds or 0.0) / duel.ratio
        trials[EAGER] = dataclasses.replace(
            trials[EAGER], seconds=seconds, spread=duel.leader.spread
        )
        if not duel.challenger_wins:
            name, artifact, runner = EAGER, dict(outcome.ranking)[EAGER], None
    budget = options.budget if outcome.cut_short else None
    return winners.Winner(
        name, job.graph, binding, artifact, tuple(trials.values()), budget
    ), runner


def _eager_needs_timing(eager: Trial, winner: Trial, graph: Graph) -> bool:
    """The worker has no Python of the user's, and calls small operators more slowly than it."""
    assert eager.seconds and winner.seconds
    is_close = eager.seconds < 2 * winner.seconds
    return is_close or eager.seconds < _SLOW_OPERATOR_SECONDS * len(graph.tape.nodes)
