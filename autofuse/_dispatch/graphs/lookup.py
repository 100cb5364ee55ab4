"""Looks for one Graph's winner in the cache and loads it, or says why there is none."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from autofuse import _torch
from autofuse._backends import EAGER, STENCIL
from autofuse._backends.protocol import Job, Runner, Unavailable
from autofuse._cache import closest, folders, keys, store
from autofuse._cache.entry import RECORDING, Damaged, Entry, function_of
from autofuse._dispatch.graphs import winners
from autofuse._dispatch.graphs.request import GraphRequest
from autofuse._dispatch.graphs.winners import Winner, is_waiting
from autofuse._errors import WarnOnce, summarise
from autofuse._graph.graph import Graph
from autofuse._options import Options, mode, strict
from autofuse._report import Origin, Trial

_DIFFERENCES_SHOWN = 8


class LoadedWinner(NamedTuple):
    winner: Winner
    runner: Runner | None
    #: Of the winner's cache entry.
    checksum: str
    source: Origin


class WinnerLookup:
    def __init__(
        self, key: keys.Key, request: GraphRequest, options: Options, warnings: WarnOnce
    ) -> None:
        self.key = key
        self._request, self._options, self._warnings = request, options, warnings
        self._call, self._threads = request.call, keys.thread_count(request.device)
        #: After `load`: why entries for this very Graph did not serve, by their checksums.
        self.rejected: dict[str, str] = {}
        #: After `load`: a race that is worth resuming.
        self.earlier: Winner | None = None
        #: The winners that differed from eager on this call's inputs.
        self.disproved: list[Trial] = []

    def _is_for_this_graph(self, entry: Entry) -> bool:
        return winners.digest_of(entry) == self._request.digest

    def load(self, may_tune: bool, must_be_finished: bool = False) -> LoadedWinner | None:
        """The best entry that loads. Unless it `may_tune`, one for another thread count will do."""
        entries = list(filter(self._is_for_this_graph, store.find(self.key)))
        if may_tune:
            entries = [entry for entry in entries if entry.content["threads"] == self._threads]
        self.rejected, self.earlier = {}, None
        for entry in sorted(entries, key=lambda e: (self._thread_distance(e), is_waiting(e))):
            with self._rejecting(entry.checksum, entry.path):
                winner = Winner.read(entry)
                # A compiler that is still broken says so quickly, so each run tries it again.
                retries = [STENCIL] * (may_tune and self._may_have_a_compiler_now(winner))
                retries += winner.to_race(self._request.budget) if must_be_finished else ()
                if may_tune and retries:
                    unfinished = tuple(dict.fromkeys(retries))
                    self.earlier = self.earlier or dataclasses.replace(
                        winner, unfinished=unfinished
                    )
                    self.rejected[entry.checksum] = "its race is not finished"
                elif found := self.take(winner, entry.checksum, "cache", entry.path):
                    return found
        return None

    def _may_have_a_compiler_now(self, winner: Winner) -> bool:
        if winner.name != EAGER or not winner.why_no_kernel():
            return False
        from autofuse._backends import stencil

        return stencil.why_not(winner.graph.device) is None

    def take(
        self, winner: Winner, checksum: str, source: Origin, path: object = None
    ) -> LoadedWinner | None:
        """Load a winner. One that was only checked on samples is checked on the real inputs."""
        with self._rejecting(checksum, path or self._call):
            serving, runner = self._load(winner)
            if runner and not winner.is_checked:
                self._check(serving.name, runner, winner.graph)
                if mode() == "tune":
                    checked = dataclasses.replace(winner, is_checked=True)
                    entry, parts = checked.to_entry(self.key, self._call)
                    store.publish_or_warn(entry, parts, replacing=[checksum])
                    serving, checksum = (
                        dataclasses.replace(serving, is_checked=True),
                        entry.checksum,
                    )
            return LoadedWinner(serving, runner, checksum, source)
        return None

    def _check(self, name: str, runner: Runner, graph: Graph) -> None:
        from autofuse._tuning import probes, verify

        request = self._request
        verifier = verify.Verifier(
            Job(graph, request.inputs, request.device), self._options.tolerance
        )
        try:
            with _torch.tuning_state():
                verifier.check(runner, [probes.REAL, probes.PERTURBED])
        except verify.Wrong as error:
            self.disproved.append(Trial(name, "wrong", None, error.deviation, str(error)))
            raise Unavailable(f"{name} differs from eager here: {error}") from None

    @contextlib.contextmanager
    def _rejecting(self, checksum: str, where: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if strict() and not isinstance(error, (Damaged, Unavailable, OSError)):
                raise
            self.rejected[checksum] = f"{where}: {summarise(error)}"

    def _thread_distance(self, entry: Entry) -> float:
        theirs = entry.content["threads"]
        return abs(math.log(theirs / self._threads)) if theirs and self._threads else 0.0

    def _load(self, winner: Winner) -> tuple[Winner, Runner | None]:
        if winner.threads != self._threads and winners.is_for_one_thread_count(
            winner.name, winner.graph
        ):
            winner = winner.with_portable_fallback()
        try:
            with _torch.tuning_state():
                request = self._request
                job = Job(winner.graph, request.inputs, request.device, self._options.lossy)
                return winner, winners.load(winner.name, job, winner.artifact)
        except Exception as error:
            if not (
                winner.portable_fallback and winners.compiles_on_load(winner.name, winner.artifact)
            ):
                raise
            self._warnings.warn(
                "spare",
                f"{winner.portable_fallback[0]} serves {self._call}, because {winner.name} compiles"
                f" when it is loaded, and that failed here: {summarise(error)}",
            )
        return self._load(winner.with_portable_fallback())

    def explain_miss(self) -> str:
        lines = [f"autofuse: AUTOFUSE_MODE is require, and no cache entry serves {self._call}."]
        labels = self._request.labels
        if self.rejected:
            lines += [f"Its entry does not load. {reason}" for reason in self.rejected.values()]
        elif found := closest.closest(self.key, function_of(self._call), labels):
            entry, differences = found
            if entry.key.code == self.key.code and not self._is_for_this_graph(entry):
                differences += self._number_differences(entry)
                differences = differences or [closest.OTHER_CODE]
            lines.append(f"The closest is {entry.id}, {entry.content['call']}, which differs in:")
            lines += [f"  {text}" for text in differences[:_DIFFERENCES_SHOWN]]
            if not differences:
                lines.append("  nothing, but its folder was ignored (see the warning)")
        else:
            lines.append(f"There is no entry for this function in {folders.listed()}.")
        if any(map(self._is_for_this_graph, store.find(self.key.for_any_machine(), RECORDING))):
            lines.append("The call is recorded: run `autofuse tune` on this kind of node.")
        else:
            lines.append("Run it with AUTOFUSE_MODE=record, and then run `autofuse tune`.")
        return "\n".join(lines)

    def _number_differences(self, entry: Entry) -> Iterator[str]:
        ours = self._request.symbols | self._request.numbers
        for label, theirs in entry.content.get("numbers", {}).items():
            if ours.get(label) != theirs:
                yield closest.contrast(f"the number `{label}`", ours.get(label, "absent"), theirs)
