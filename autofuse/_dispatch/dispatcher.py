"""Everything that one decorated function has learned, and the way from a call to its answer."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.codegen import MISS
from autofuse._dispatch.graphs import OUT_OF_BUDGET
from autofuse._dispatch.memory_budget import is_out_of_memory
from autofuse._dispatch.preparing import Preparer
from autofuse._dispatch.segment import Segment, mode_variable, timing_now
from autofuse._dispatch.site import MAX_SEGMENTS, Site
from autofuse._dispatch.splitting import Account, SplitCall, problem_of
from autofuse._errors import Disagreement, Fatal, UsersError, WarnOnce, summarise
from autofuse._graph import effects
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import replay_tape
from autofuse._options import Options, mode, strict
from autofuse._report import Report, fallback

_MAX_ACCOUNTS = 1024
_LEAST_RACE_SECONDS = 5
#: With more segments than this, a call goes straight to those that have served its shapes.
_FEW_SEGMENTS = 8

# One race at a time, since two would spoil each other's timings.
_lock = _torch.ForkSafeLock()


class Dispatcher:
    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        name: str | None = None,
        is_repeatable: bool = False,
    ) -> None:
        """A repeatable one serves a call the same way whenever it comes, and so saves the same
        tensors for the backward pass. Checkpointing runs a call twice, and counts on that.
        """
        self._function, self._options, self.is_repeatable = function, options, is_repeatable
        self._name = name or getattr(function, "__name__", type(function).__name__)
        self._under_hooks: Dispatcher | None = None
        self._callees: Dispatcher | None = None
        self._warnings = WarnOnce()
        #: A Report, or the Segment, SplitCall or Account that served, which can give one.
        self.latest: Any = fallback("it has not been called yet", self._name)
        self._mode: Any = MISS
        #: What the hot path tries, in order. It is replaced, never changed, as threads read it.
        self.serving: tuple[Callable[..., Any], ...] = ()
        self._by_problem: dict[Hashable, list[Callable[..., Any]]] = {}

    def _start_afresh(self) -> None:
        self._mode, self.serving = mode_variable(), ()
        self._start = Site()
        self._first_parts: list[Segment] = []
        self._pauses: dict[Hashable, Site] = {}
        self._accounts: dict[Hashable, Account] = {}
        #: Segments that were not raced for lack of budget. The next call tries them again.
        self._postponed: list[tuple[Site, Segment]] = []
        self._preparer = Preparer(
            self._function,
            self._name,
            self._options,
            self._warnings,
            self._note_result,
            self.is_repeatable,
        )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for serve in self.serving:
            result = serve(args, kwargs)
            if result is not MISS:
                return result
        return self.serve_anew(args, kwargs)

    def _has_hooks(self) -> bool:
        return not self.is_repeatable and torch.is_grad_enabled() and _torch.saves_through_hooks()

    def _call_under_hooks(self, args: Any, kwargs: Any) -> Any:
        self.latest = self._under_hooks = self._under_hooks or Dispatcher(
            self._function, self._options, self._name, is_repeatable=True
        )
        return self._under_hooks.call(args, kwargs)

    def for_callees(self) -> Dispatcher:
        """One that fuses whichever function is its first argument."""
        self._callees = self._callees or Dispatcher(_call, self._options, self._name)
        return self._callees

    def call_with(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def served(self) -> Any:
        return self.latest.served() if isinstance(self.latest, Dispatcher) else self.latest

    def report(self, wait: bool) -> Report:
        latest = self.served()
        if wait and not isinstance(latest, Report) and mode() == "tune":
            self._finish_races([latest] if isinstance(latest, Segment) else latest.segments())
        if isinstance(latest, Report):
            return latest
        if not isinstance(latest, Segment):
            return latest.describe(self._name)
        latest.follow_passes()
        return latest.report

    def _finish_races(self, segments: Sequence[Segment]) -> None:
        """They share the budget. The costliest goes first, and leaves a little for each other."""
        races = list({race: None for segment in segments for race in segment.races})
        races.sort(key=lambda race: -race.winner.seconds()[0])
        if not races or _obstacle() or _torch.are_transforms_active():
            return
        with _lock.current:
            left = self._options.budget
            for done, race in enumerate(races, 1):
                start, waiting = time.monotonic(), len(races) - done
                try:
                    _torch.quietly(
                        race.finish, max(left - _LEAST_RACE_SECONDS * waiting, left / (waiting + 1))
                    )
                except Exception as error:  # what serves now still does
                    self._preparer.explain(error, "keeps its present winner")
                left -= time.monotonic() - start
            for segment in segments:
                segment.follow_races()

    def _note_result(self, race: Any) -> None:
        for site in (self._start, *self._pauses.values()):
            for segment in site.segments:
                segment.is_stale |= race in segment.races
        for account in list(self._accounts.values()):
            account.start_again()

    def retire(self, segment: Segment) -> bool:
        """False while it must go on serving, as when a CUDA graph is being captured."""
        if _obstacle() or self.is_repeatable:
            return False
        with _lock.current:
            for site in (self._start, *self._pauses.values()):
                site.remove(segment)
            self._install()
        return True

    def run_eagerly(self, description: Any, args: Any, kwargs: Any) -> Any:
        self.latest = description
        mesh = getattr(description, "mesh", None)
        mesh = _mesh_among(args, kwargs) if mesh is None else mesh
        if mesh is None or mode() == "off":
            return self._function(*args, **kwargs)
        with contextlib.suppress(Disagreement):
            self.announce_eager(mesh)
        return self._run_with_dtensors(args, kwargs)

    def announce_eager(self, mesh: Any) -> None:
        """If other ranks have a Graph here, all raise Disagreement."""
        from autofuse._sharding.communication import Intent, vote

        vote(mesh, Intent.EAGER)

    def _run_with_dtensors(self, args: Any, kwargs: Any) -> Any:
        from autofuse._sharding.fallback import as_if_unsharded

        return self.placed(as_if_unsharded(self._function)(*args, **kwargs), args, kwargs)

    def placed(self, result: Any, args: Any, kwargs: Any) -> Any:
        """With its DTensors sharded as the arguments are."""
        if _mesh_among(args, kwargs) is None:
            return result
        from autofuse._sharding.fallback import sharded_as_given

        return sharded_as_given(result, (args, kwargs))

    def serve_anew(self, args: Any, kwargs: Any) -> Any:
        if self._has_hooks():
            return self._call_under_hooks(args, kwargs)
        start, segment = time.perf_counter(), None
        if not (reason := _obstacle()):
            with _lock.current:
                if self._mode != mode_variable():
                    self._start_afresh()
                segment, reason = self._prepare(self._start, (self._function, args, kwargs))
        if segment:
            if segment.is_part:
                result = self._run_split(args, kwargs, [segment], time.perf_counter() - start)
            else:
                result = segment.serve(args, kwargs)
            if result is not MISS:
                return result
            assert not strict(), "a segment missed the call that it was made for"
            reason = "what it reads changed during the call"
        return self.run_eagerly(fallback(reason, self._name), args, kwargs)

    def _prepare(
        self, site: Site, roots: Any, call: SplitCall | None = None
    ) -> tuple[Segment | None, str]:
        """A segment, or why there is none."""
        if site.is_full() or site.errors >= MAX_SEGMENTS:
            return None, site.failure or "it has been called with too many signatures"
        may_race = not call or call.preparing_seconds + call.first_seconds < self._options.budget
        try:
            varying = {*call.varying, *call.filled} if call else ()
            segment = _torch.quietly(self._preparer.segment, site, roots, self, varying, may_race)
        except Exception as error:
            site.failure = self._preparer.explain(error)
            site.errors += MAX_SEGMENTS // 4
            return None, site.failure
        if (
            segment.compiled
            and segment.compiled.report.reason == OUT_OF_BUDGET
            and not self.is_repeatable
        ):
            self._postponed.append((site, segment))
        self._install()
        return segment, ""

    def prepare_resumed(self, site: Site, call: SplitCall) -> Segment | None:
        if _obstacle():
            return None
        with _lock.current:
            return self._prepare(site, (None, call.interpreter.frames, None), call)[0]

    def _install(self) -> None:
        segments = self._start.segments
        self._first_parts = [each for each in segments if each.is_part]
        serving = (self._run_split if each.is_part else each.serve for each in segments)
        self._all_serving = self.serving = tuple(dict.fromkeys(serving))
        if len(self.serving) > _FEW_SEGMENTS:
            self._by_problem = {}
            self.serving = (self._serve_by_problem,)

    def _serve_by_problem(self, args: Any, kwargs: Any) -> Any:
        known, problem = self._by_problem, problem_of(args)
        for serve in (likely := known.get(problem, ())):
            if (result := serve(args, kwargs)) is not MISS:
                return result
        everything = self._all_serving
        for serve in everything:
            if (result := serve(args, kwargs)) is not MISS:
                if len(known) < _MAX_ACCOUNTS:  # in their order, which puts the specific first
                    known[problem] = [s for s in everything if s is serve or s in likely]
                return result
        return MISS

    def _run_split(
        self, args: Any, kwargs: Any, first: Sequence[Segment] = (), spent: float = 0.0
    ) -> Any:
        if self._has_hooks():
            return self._call_under_hooks(args, kwargs)
        account = self._accounts.get(problem := problem_of(args))
        if account is None:
            if len(self._accounts) >= _MAX_ACCOUNTS:
                self._accounts.clear()
            account = self._accounts[problem] = Account()
        if account.calls_left and account.report and self._mode == mode_variable():
            account.calls_left -= 1
            for race in account.races:
                race.calls_left -= 1
                if race.calls_left <= 0:
                    race.check_in()
            return self.run_eagerly(account, args, kwargs)
        call = SplitCall(self._pauses, self)
        if _mesh_among(args, kwargs) is not None:
            call.interpreter.watch_dtensors()
        call.first_seconds, graphs = spent, self._preparer.graphs
        built_before = graphs.loop_building_seconds
        is_cut_short = self.is_repeatable  # a checkpoint stops once it has what it needs
        try:
            result = call.run(first or self._first_parts, args, kwargs)
            is_cut_short = False
            return result if result is MISS else self.placed(result, args, kwargs)
        finally:
            call.seconds -= graphs.loop_building_seconds - built_before
            if call.counts and not is_cut_short:
                self.latest = call
            if call.counts and not self.is_repeatable:
                account.settle(call, self._name)
            while self._postponed:
                site, segment = self._postponed.pop()
                site.remove(segment)

    def recover(
        self, segment: Segment, error: Exception, inputs: Any, args: Any, kwargs: Any
    ) -> Any:
        """A runner raised. It has changed nothing, so Python can do the same work again."""
        assert segment.compiled is not None
        is_part = segment.is_part
        if isinstance(error, Disagreement):
            if kwargs is None:
                raise error
            self.latest = fallback(str(error), self._name)
            result = self._run_with_dtensors(args, kwargs)
            return (result,) if is_part else result
        if isinstance(error, UsersError) and error.__cause__:
            raise error.__cause__ from error.__cause__.__cause__
        if segment.compiled.writes_early or isinstance(error, Fatal):
            raise error
        report = fallback(
            f"{segment.report.winner} raised {summarise(error)}", segment.report._call
        )
        if not is_out_of_memory(error) and not _eager_raises(segment, inputs):
            if strict():
                raise error
            self._warnings.warn("raised", report.details())
            self._disable(segment, report, args, kwargs)
        del error, inputs
        if kwargs is None:  # a resumed call goes on in plain Python
            return None
        result = self.run_eagerly(report, args, kwargs)
        return (result,) if is_part else result

    def _disable(self, segment: Segment, report: Report, args: Any, kwargs: Any) -> None:
        is_resumed = kwargs is None
        if values := segment.trace.link((None if is_resumed else self._function, args, kwargs)):
            with _lock.current:
                segment.is_eager, segment.is_part, segment.report = True, is_resumed, report
                segment.notes.append(str(report.reason))
                segment.races = ()
                segment.generate(values, self)
                self._install()


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _mesh_among(args: Any, kwargs: Any) -> Any:
    values = (*args, *kwargs.values()) if _torch.dtensor_class() else ()
    return _torch.mesh_of(values)


def _obstacle() -> str:
    """Why no trace can be taken now, if so."""
    if transform := _torch.active_transform(allows_vmap_and_grad=True):
        return f"it is called under {transform}"
    if _torch.is_capturing():
        return "its first call is inside a CUDA graph capture; call it once before that"
    if getattr(timing_now, "is_set", False):
        return "it is being timed as a part of its caller"
    return "AUTOFUSE_MODE is off" if mode() == "off" else ""


def _eager_raises(segment: Segment, inputs: Sequence[Any]) -> bool:
    assert segment.compiled is not None
    graph, device = segment.compiled.graph, segment.trace.device()
    try:
        with _torch.tuning_state(), effects.generators_kept(graph, device):
            plain = [_torch.first_sample(x) if torch.is_tensor(x) else x for x in inputs]
            replay_tape(graph, device)(*copy_inputs(plain), *segment.trace.private_draws())
    except Exception:
        return True
    return False
