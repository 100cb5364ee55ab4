"""Holds one decorated function's specializations, and takes each call to one of them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.codegen import MISS
from autofuse._dispatch import dtensors
from autofuse._dispatch.autograd.memory_budget import is_out_of_memory
from autofuse._dispatch.back_off import SplitBackOff, problem_of
from autofuse._dispatch.entry_point import MAX_SPECIALIZATIONS, EntryPoint
from autofuse._dispatch.graphs.fallback_errors import raise_if_forbidden
from autofuse._dispatch.graphs.pending import PendingRace
from autofuse._dispatch.specialization import Specialization, mode_variable, timing_now
from autofuse._dispatch.specializer import Specializer
from autofuse._dispatch.split_call import SplitCall
from autofuse._errors import Disagreement, Fatal, UsersError, summarise
from autofuse._graph import effects
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import replay_tape
from autofuse._options import Options, forbids_fallback, mode, strict
from autofuse._report import BEING_TIMED, NO_BUDGET_LEFT, Report, fallback

#: The most sizes of problem for which anything is remembered.
_MAX_PROBLEMS = 1024
#: What `report()` leaves of the budget for each race that still waits.
_LEAST_RACE_SECONDS = 5
#: With more specializations than this, a call first tries those that have served its shapes.
_FEW_SPECIALIZATIONS = 8

# Only one thread tunes at a time, since two would spoil each other's timings.
_lock = _torch.ForkSafeLock()

#: Takes `args` and `kwargs`, and gives the result or MISS.
Serve = Callable[[Any, Any], Any]


class Dispatcher:
    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        name: str | None = None,
        is_repeatable: bool = False,
    ) -> None:
        """A repeatable dispatcher never replaces or reorders a specialization.

        It takes the calls that are made under hooks on saved tensors. `torch.utils.checkpoint` runs
        a call twice, and needs the same tensors to be saved both times.
        """
        self._function, self._options, self.is_repeatable = function, options, is_repeatable
        self._name = name or getattr(function, "__name__", type(function).__name__)
        self._under_hooks: Dispatcher | None = None
        self._for_callees: Dispatcher | None = None
        #: What served the latest call, from which `report` is made.
        self.latest: Report | Specialization | SplitCall | SplitBackOff | Dispatcher = fallback(
            "it has not been called yet", self._name
        )
        #: The value of AUTOFUSE_MODE for which the specializations were made.
        self._mode: Any = MISS
        #: What a call tries, in order. It is replaced and never changed, since threads read it.
        self.serving: tuple[Serve, ...] = ()
        self._by_problem: dict[Hashable, list[Serve]] = {}

    def _reset(self) -> None:
        """On the first call, and whenever AUTOFUSE_MODE changes."""
        self._mode, self.serving = mode_variable(), ()
        self._start = EntryPoint()
        #: The entry points within split calls, by their place in the bytecode.
        self._resume_points: dict[Hashable, EntryPoint] = {}
        #: The specializations at the start of the function that end in a split.
        self._first_parts: list[Specialization] = []
        self._back_offs: dict[Hashable, SplitBackOff] = {}
        #: Specializations that were not built for lack of budget. The next call tries again.
        self._postponed: list[tuple[EntryPoint, Specialization]] = []
        self._specializer = Specializer(
            self._function, self._name, self._options, self, self._on_race_result
        )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for serve in self.serving:
            result = serve(args, kwargs)
            if result is not MISS:
                return result
        return self.call_after_miss(args, kwargs)

    def call_after_miss(self, args: Any, kwargs: Any) -> Any:
        if self._is_under_hooks():
            return self._call_under_hooks(args, kwargs)
        if reason := _why_no_trace():
            return self.run_eagerly(fallback(reason, self._name), args, kwargs)
        start = time.perf_counter()
        with _lock.current:
            if self._mode != mode_variable():
                self._reset()
            new = self._specialize(self._start, (self._function, args, kwargs))
        if new is None:
            return self.run_eagerly(fallback(self._start.failure, self._name), args, kwargs)
        if new.is_part:
            result = self._run_split(args, kwargs, [new], time.perf_counter() - start)
        else:
            result = new.serve(args, kwargs)
        if result is not MISS:
            return result
        assert not strict(), "a specialization missed the call that it was made for"
        reason = "what it reads changed during the call, perhaps in another thread"
        return self.run_eagerly(fallback(reason, self._name), args, kwargs)

    def run_eagerly(
        self, why: Report | Specialization | SplitBackOff, args: Any, kwargs: Any
    ) -> Any:
        self.latest = why
        if forbids_fallback():
            if isinstance(why, SplitBackOff):
                why.raise_if_forbidden(self._name)
            else:
                raise_if_forbidden(why if isinstance(why, Report) else why.report)
        mesh = why.mesh if isinstance(why, Specialization) else None
        mesh = dtensors.mesh_among(args, kwargs) if mesh is None else mesh
        if mesh is None or mode() == "off":
            return self._function(*args, **kwargs)
        with contextlib.suppress(Disagreement):
            dtensors.announce_eager(mesh)
        return dtensors.run_eagerly(self._function, args, kwargs)

    # Making and replacing specializations.

    def _specialize(
        self, entry: EntryPoint, roots: Any, call: SplitCall | None = None
    ) -> Specialization | None:
        """If it returns None, `entry.failure` says why."""
        if entry.is_full() or entry.errors >= MAX_SPECIALIZATIONS:
            entry.failure = entry.failure or (
                "it has been called with too many signatures. "
                "Pass fewer distinct shapes, dtypes and constants"
            )
            return None
        may_race = not call or call.preparing_seconds + call.first_seconds < self._options.budget
        varying = {*call.varying, *call.filled} if call else ()
        try:
            new = _torch.quietly(self._specializer.specialize, entry, roots, varying, may_race)
        except Exception as error:
            entry.failure = self._specializer.graphs.explain(error)
            entry.errors += MAX_SPECIALIZATIONS // 4  # so it gives up after four
            return None
        if new.compiled and new.compiled.report.reason == NO_BUDGET_LEFT and not self.is_repeatable:
            self._postponed.append((entry, new))
        self._update_serving()
        return new

    def specialize_resumed(self, entry: EntryPoint, call: SplitCall) -> Specialization | None:
        """For a miss within a split call."""
        if _why_no_trace():
            return None
        with _lock.current:
            return self._specialize(entry, (None, call.interpreter.frames, None), call)

    def _update_serving(self) -> None:
        known = self._start.specializations
        self._first_parts = [each for each in known if each.is_part]
        serving = (self._run_split if each.is_part else each.serve for each in known)
        self._all_serving = self.serving = tuple(dict.fromkeys(serving))
        if len(self.serving) > _FEW_SPECIALIZATIONS:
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
                if len(known) < _MAX_PROBLEMS:  # keep their order, which puts the specific first
                    known[problem] = [s for s in everything if s is serve or s in likely]
                return result
        return MISS

    def _entry_points(self) -> list[EntryPoint]:
        return [self._start, *self._resume_points.values()]

    def _on_race_result(self, race: PendingRace) -> None:
        for entry in self._entry_points():
            for each in entry.specializations:
                each.is_stale |= race in each.races
        for back_off in list(self._back_offs.values()):
            back_off.reset()

    def retire(self, specialization: Specialization) -> bool:
        """Drop one whose race has a new winner. False while no new one could be made."""
        if _why_no_trace() or self.is_repeatable:
            return False
        with _lock.current:
            for entry in self._entry_points():
                entry.remove(specialization)
            self._update_serving()
        return True

    # Split calls, and checkpointing.

    def _run_split(
        self, args: Any, kwargs: Any, first: Sequence[Specialization] = (), spent: float = 0.0
    ) -> Any:
        """`first` are the parts to try at the start. Making them has taken `spent` seconds."""
        if self._is_under_hooks():
            return self._call_under_hooks(args, kwargs)
        back_off = self._back_offs.get(problem := problem_of(args))
        if back_off is None:
            if len(self._back_offs) >= _MAX_PROBLEMS:
                self._back_offs.clear()
            back_off = self._back_offs[problem] = SplitBackOff()
        if back_off.calls_left and self._mode == mode_variable():
            back_off.count_eager_call()
            return self.run_eagerly(back_off, args, kwargs)
        call, graphs = SplitCall(self._resume_points, self, spent), self._specializer.graphs
        built_before = graphs.loop_building_seconds
        is_cut_short = self.is_repeatable  # a checkpoint raises once it has what it needs
        try:
            result = call.run(first or self._first_parts, args, kwargs)
            is_cut_short = False
        finally:
            call.seconds -= graphs.loop_building_seconds - built_before
            if call.counts and not is_cut_short:
                self.latest = call
            if call.counts and not self.is_repeatable:
                back_off.count_split_call(call, self._name)
            while self._postponed:
                entry, specialization = self._postponed.pop()
                entry.remove(specialization)
        if call.counts and forbids_fallback():
            call.raise_if_forbidden(self._name)
        return result

    def _is_under_hooks(self) -> bool:
        return not self.is_repeatable and torch.is_grad_enabled() and _torch.saves_through_hooks()

    def _call_under_hooks(self, args: Any, kwargs: Any) -> Any:
        self.latest = self._under_hooks = self._under_hooks or Dispatcher(
            self._function, self._options, self._name, is_repeatable=True
        )
        return self._under_hooks.call(args, kwargs)

    def call_callee(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Fuse a function that the decorated one passes to `checkpoint`."""
        self._for_callees = self._for_callees or Dispatcher(_call, self._options, self._name)
        return self._for_callees.call((function, *args), kwargs)

    def parts_of_latest_callee(self) -> dict[Specialization, int]:
        """How often each specialization ran in the latest `call_callee`."""
        served = self._for_callees and self._for_callees._served()
        if isinstance(served, Specialization):
            return {served: 1}
        return served.counts if isinstance(served, SplitCall) else {}

    # Reports.

    def _served(self) -> Report | Specialization | SplitCall | SplitBackOff:
        return self.latest._served() if isinstance(self.latest, Dispatcher) else self.latest

    def report(self, wait: bool) -> Report:
        served = self._served()
        if isinstance(served, Report):
            return served
        if wait and mode() == "tune":
            self._finish_races(served.parts())
        return served.describe(self._name)

    def _finish_races(self, parts: Sequence[Specialization]) -> None:
        """They share the budget. The costliest goes first, and leaves a little for the others."""
        races = list({race: None for each in parts for race in each.races})
        races.sort(key=lambda race: -race.winner.seconds()[0])
        if not races or _why_no_trace() or _torch.are_transforms_active():
            return
        with _lock.current:
            left = self._options.budget
            for done, race in enumerate(races, 1):
                start, waiting = time.monotonic(), len(races) - done
                seconds = max(left - _LEAST_RACE_SECONDS * waiting, left / (waiting + 1))
                try:
                    _torch.quietly(race.finish, seconds)
                except Exception as error:
                    self._specializer.graphs.explain(error, "keeps its present winner")
                left -= time.monotonic() - start
            for each in parts:
                each.update_report()

    # Errors.

    def recover(
        self, failed: Specialization, error: Exception, inputs: Any, args: Any, kwargs: Any
    ) -> Any:
        """A runner has raised, and has changed nothing. So Python does the same work again.

        A resumed call has its frames in `args`, and None for `kwargs`. It gets None, and goes on in
        plain Python. The first part of a split call gets eager's result in a tuple.
        """
        assert failed.compiled is not None
        is_resumed, is_part = kwargs is None, failed.is_part
        if isinstance(error, Disagreement):
            if is_resumed:
                raise error
            self.latest = fallback(str(error), self._name)
            raise_if_forbidden(self.latest)
            result = dtensors.run_eagerly(self._function, args, kwargs)
            return (result,) if is_part else result
        if isinstance(error, UsersError) and error.__cause__:
            raise error.__cause__ from error.__cause__.__cause__
        if failed.compiled.writes_early or isinstance(error, Fatal):
            raise error
        eager_raises = is_out_of_memory(error) or _eager_raises(failed, inputs)
        reason = f"{failed.report.winner} raised {summarise(error)}"
        report = fallback(reason, failed.report._call, eager_raises)
        if not eager_raises:
            if strict():
                raise error
            raise_if_forbidden(report)
            self._specializer.graphs.warnings.warn("raised", report.details())
            self._disable(failed, report, (None if is_resumed else self._function, args, kwargs))
        del error, inputs  # eager may need their memory
        if is_resumed:
            return None
        result = self.run_eagerly(report, args, kwargs)
        return (result,) if is_part else result

    def _disable(self, failed: Specialization, report: Report, roots: Sequence[Any]) -> None:
        """From now on, calls that pass its guards run eagerly."""
        if values := failed.trace.link(roots):
            with _lock.current:
                failed.is_eager, failed.is_part, failed.report = True, roots[0] is None, report
                failed.notes.append(str(report.reason))
                failed.races = ()
                failed.generate(values, self)
                self._update_serving()


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _why_no_trace() -> str:
    """Why no trace can be taken at this moment. Empty if one can."""
    if transform := _torch.active_transform(allows_vmap_and_grad=True):
        return f"it is called under {transform}. Call it outside that to have it fused"
    if _torch.is_capturing():
        return "its first call is inside a CUDA graph capture; call it once before that"
    if getattr(timing_now, "is_set", False):
        return BEING_TIMED
    return "AUTOFUSE_MODE is off" if mode() == "off" else ""


def _eager_raises(failed: Specialization, inputs: Sequence[Any]) -> bool:
    assert failed.compiled is not None
    graph, device = failed.compiled.graph, failed.trace.device()
    try:
        with _torch.tuning_state(), effects.generators_kept(graph, device):
            plain = [_torch.first_sample(x) if torch.is_tensor(x) else x for x in inputs]
            replay_tape(graph, device)(*copy_inputs(plain), *failed.trace.private_draws())
    except Exception:
        return True
    return False
