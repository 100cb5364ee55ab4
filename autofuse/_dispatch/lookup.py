"""What the cache has for one Graph: a winner that loads, or else why not."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autofuse import _torch
from autofuse._backends.protocol import Job, Runner, Unavailable
from autofuse._cache import closest, folders, keys, store
from autofuse._cache.entry import RECORDING, Damaged, Entry, function_of
from autofuse._dispatch import winners
from autofuse._dispatch.winners import Compiled, Request, Winner
from autofuse._errors import WarnOnce, summarise
from autofuse._options import Options, strict

_DIFFERENCES_SHOWN = 8


class Lookup:
    def __init__(
        self, key: keys.Key, request: Request, options: Options, warnings: WarnOnce
    ) -> None:
        self.key = key
        self._request, self._options, self._warnings = request, options, warnings
        self._call, self._threads = request.call, keys.thread_count(request.device)
        #: After `load`: why entries for this very Graph did not serve, by their checksums.
        self.rejected: dict[str, str] = {}
        #: After `load`: a race that is worth resuming.
        self.outgrown: Winner | None = None

    def _is_for_this_graph(self, entry: Entry) -> bool:
        return winners.digest_of(entry) == self._request.digest

    def load(self, may_tune: bool) -> Compiled | None:
        """Where tuning is ruled out, the entry with the nearest thread count will do."""
        entries = list(filter(self._is_for_this_graph, store.find(self.key)))
        if may_tune:
            entries = [entry for entry in entries if entry.content["threads"] == self._threads]
        self.rejected, self.outgrown = {}, None
        for entry in sorted(entries, key=self._thread_distance):
            try:
                winner = Winner.read(entry)
                if may_tune and winners.is_outgrown(entry, self._request.budget):
                    self.outgrown = self.outgrown or winner
                    self.rejected[entry.checksum] = "its race was cut short"
                    continue
                winner, runner = self._load(winner)
            except Exception as error:
                if strict() and not isinstance(error, (Damaged, Unavailable, OSError)):
                    raise
                self.rejected[entry.checksum] = f"{entry.path}: {summarise(error)}"
                continue
            return Compiled(runner, winner.report("cache", self._call), winner.graph)
        return None

    def _thread_distance(self, entry: Entry) -> float:
        theirs = entry.content["threads"]
        return abs(math.log(theirs / self._threads)) if theirs and self._threads else 0.0

    def _load(self, winner: Winner) -> tuple[Winner, Runner | None]:
        if winner.threads != self._threads and winners.fixes_thread_count(
            winner.name, winner.graph
        ):
            winner = winner.with_spare_serving()
        try:
            with _torch.tuning_state():
                request = self._request
                job = Job(winner.graph, request.inputs, request.device, self._options.lossy)
                return winner, winners.load(winner.name, job, winner.artifact)
        except Exception as error:
            if not (winner.spare and winners.compiles_on_load(winner.name, winner.artifact)):
                raise
            self._warnings.warn(
                "spare",
                f"{winner.spare[0]} serves {self._call}, because {winner.name} compiles when it is"
                f" loaded, and that failed here: {summarise(error)}",
            )
        return self._load(winner.with_spare_serving())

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
