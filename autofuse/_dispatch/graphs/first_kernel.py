"""What serves until the race is run: one stencil schedule, built and checked in this process."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends import EAGER, STENCIL, candidates_for, stencil
from autofuse._backends.protocol import Artifact, Job, Runner, Unavailable
from autofuse._cache import keys
from autofuse._dispatch.graphs import winners
from autofuse._dispatch.graphs.request import GraphRequest
from autofuse._dispatch.graphs.winners import Winner
from autofuse._errors import summarise
from autofuse._graph import effects
from autofuse._graph.loops import steps_a_pass
from autofuse._graph.replay import replay_tape
from autofuse._options import DEFAULT_BUDGET, Options
from autofuse._report import NOT_YET, Trial
from autofuse._tuning import probes, timing
from autofuse._tuning.progress import StatusLine, say
from autofuse._tuning.verify import Verifier, Wrong

#: Beyond this, Python's share of a call is lost in the noise, and more calls would be a long wait.
_SLOW_SECONDS = 0.01


def first_kernel(
    request: GraphRequest, options: Options, schedule: str
) -> tuple[Winner, Runner | None]:
    """Build, verify and time it. The winner is eager if it fails, is wrong or is no faster."""
    start, job = time.monotonic(), request.job(options)
    job = dataclasses.replace(
        job, best_schedule=schedule, build_seconds=max(options.budget, DEFAULT_BUDGET)
    )
    progress = StatusLine(request.call)
    with progress.shown():
        progress.announce("building a first kernel")
        trial, artifact, runner, eager_seconds = _checked_build(request, job, options.tolerance)
        if runner and steps_a_pass(runner) > 1:
            artifact, runner = _faster_loop(job, artifact, runner)
        winner = _timed(request, job, trial, runner, eager_seconds)
    torch.cuda.empty_cache()  # checking took several copies of the fields
    others = candidates_for(job.graph, options.candidates)[1:]
    waiting = (Trial(name, "skipped", reason=NOT_YET) for name in others if name != STENCIL)
    winner = dataclasses.replace(winner, trials=(*winner.trials, *waiting), unfinished=others)
    if winner.name == EAGER:
        return winner, None
    winner = dataclasses.replace(winner, artifact=artifact)
    outcome = winner.report("tuned", request.call)._gain()
    say(f"built a kernel for {request.call} in {time.monotonic() - start:.1f} s{outcome}")
    return winner, runner


def _checked_build(
    request: GraphRequest, job: Job, tolerance: float | None
) -> tuple[Trial, Artifact, Runner | None, float]:
    """The kernel's trial, build and runner, and the seconds that eager took for the Graph.

    While the compiler runs on a thread, the trace is checked and eager computes the references.
    """
    verifier, artifact, runner = Verifier(job, tolerance), Artifact(b""), None
    trial, building = Trial(STENCIL, "skipped", reason=NOT_YET), None

    @contextlib.contextmanager
    def judging() -> Iterator[None]:
        nonlocal trial
        try:
            with _torch.tuning_state():
                yield
        except Unavailable as error:
            trial = Trial(STENCIL, "unavailable", reason=str(error))
        except Wrong as error:
            trial = Trial(STENCIL, "wrong", None, error.deviation, str(error))
        except Exception as error:
            trial = Trial(STENCIL, "failed", reason=summarise(error))

    def check(building: Future[Artifact] | None) -> None:
        nonlocal trial, artifact, runner
        if building:
            loaded: Any = winners.load(STENCIL, job, artifact := building.result())
            trial, runner = Trial(STENCIL, "ok", deviation=verifier.check(loaded)), loaded

    with ThreadPoolExecutor(1, "autofuse-build") as pool:
        with judging():
            building = _start_build(pool, stencil.BACKEND, job)
        request.check_trace()
        with _torch.tuning_state():
            verifier.prepare([probes.REAL])
            verifier.prepare(
                p for p in probes.probes_for(job.graph) if building and not building.done()
            )
        with judging():
            check(building)
        if trial.status == "wrong":  # as when the order of a sum disturbs a state of rest
            with judging():
                check(_start_build(pool, stencil.BITWISE, job))
    return trial, artifact, runner, verifier.eager_seconds


def _start_build(
    pool: ThreadPoolExecutor, backend: stencil.StencilBackend, job: Job
) -> Future[Artifact] | None:
    """None if there is nothing to fuse, or if it is not safe to try in the user's process."""
    translation = next(backend.translations(job))
    if translation.launches and translation.is_in_bounds:
        return pool.submit(backend.compiled, job, translation)
    return None


def _faster_loop(job: Job, artifact: Artifact, runner: Runner) -> tuple[Artifact, Runner]:
    """Choose between temporal blocking and single steps. One build has the kernels of both."""
    plain = stencil.one_step_at_a_time(artifact)
    single: Any = winners.load(STENCIL, job, plain)
    with _torch.tuning_state():
        scratch = timing.scratch_inputs(job)
        blocked, stepwise = (timing.stopwatch_for(job, r, scratch, True) for r in (runner, single))
        # Blocking usually wins, so one disturbed batch must not rule it out.
        is_slower = all(blocked.batch() > stepwise.batch() for _ in range(3))
    return (plain, single) if is_slower else (artifact, runner)


def _graph_seconds(job: Job, runner: Runner | None, tape: Runner) -> tuple[float, float]:
    """The kernel's time for the Graph, and eager's. Without a kernel, both are eager's."""
    scratch = timing.scratch_inputs(job)
    eager = timing.stopwatch_for(job, tape, scratch, rough=True)
    if not runner:
        seconds = min(eager.batch() for _ in range(3))
        return seconds, seconds
    kernel = timing.stopwatch_for(job, runner, scratch, rough=True)
    pair = timing.time_pair(eager.batch, kernel.batch, rough=True)
    return pair.challenger.seconds, pair.challenger.seconds / pair.ratio


def _timed(
    request: GraphRequest, job: Job, trial: Trial, runner: Runner | None, checked_seconds: float
) -> Winner:
    """The winner between the kernel and eager, by a rough timing. The race times both again.

    `checked_seconds` is what eager took during the check. A slow Graph is not run in eager again.
    """
    seconds = tape_seconds = checked_seconds
    calls, is_known = None, request.is_whole_call
    if checked_seconds < _SLOW_SECONDS:
        with _torch.tuning_state(), effects.generators_kept(job.graph, job.device):
            tape = replay_tape(job.graph, job.device)
            seconds, tape_seconds = _graph_seconds(job, runner, tape)
        calls = request.time_call(runner or tape, rough=True)
        is_known = is_known and calls is not None
    elif runner:
        with _torch.tuning_state(), effects.generators_kept(job.graph, job.device):
            seconds = timing.stopwatch_for(job, runner, timing.scratch_inputs(job)).batch()
    # The times of the user's whole call. Where it was not timed, they are the Graph's own.
    ours, eager = seconds, tape_seconds
    if calls:
        ours, eager = calls.challenger.seconds, calls.challenger.seconds / calls.ratio
    wins = runner is not None and ours < eager * (1 - timing.MARGIN)
    return Winner(
        STENCIL if wins else EAGER,
        job.graph,
        Artifact(b""),
        (Trial(EAGER, "ok", eager, 0.0), dataclasses.replace(trial, seconds=runner and seconds)),
        keys.thread_count(job.device),
        call_seconds=(ours, eager) if wins and is_known else None,
        call_costs=(eager / tape_seconds, max(ours - seconds, 0.0)) if is_known else None,
        numbers=request.numbers,
        tools=winners.tools(),
    )
