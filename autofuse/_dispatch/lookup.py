"""What the cache has for one call: a Route that serves it, or else why not."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autofuse import _torch
from autofuse._backends.protocol import Runner, Unavailable
from autofuse._cache import closest, folders, keys, store
from autofuse._cache.entry import RECORDING, Damaged, Entry, function_of
from autofuse._capture.scalars import ScalarProgram, same_number
from autofuse._capture.survey import Survey
from autofuse._dispatch import winners
from autofuse._dispatch.plan import Route
from autofuse._dispatch.winners import Winner
from autofuse._errors import WarnOnce, summarise
from autofuse._graph.memory import device_of
from autofuse._options import Options, strict

_DIFFERENCES_SHOWN = 8


class Lookup:
    def __init__(
        self, key: keys.Key, survey: Survey, options: Options, call: str, warnings: WarnOnce
    ) -> None:
        self.key = key
        self._survey, self._options, self._call, self._warnings = survey, options, call, warnings
        self._threads = keys.thread_count(device_of(survey.tensors.values))
        #: After `route`: the numbers that each entry under the key admits.
        self.stored: list[ScalarProgram] = []
        #: After `route`: why entries for this very call did not serve, by their checksums.
        self.rejected: dict[str, str] = {}
        #: After `route`: a race that is worth resuming.
        self.outgrown: Winner | None = None

    def route(self, may_tune: bool) -> Route | None:
        """Where tuning is ruled out, the entry with the nearest thread count will do."""
        entries = store.find(self.key)
        if may_tune:
            entries = [entry for entry in entries if entry.content["threads"] == self._threads]
        stored = [(entry, winners.scalars_of(entry)) for entry in entries]
        self.stored, self.rejected, self.outgrown = [scalars for _, scalars in stored], {}, None
        stored.sort(key=lambda pair: (self._thread_distance(pair[0]), -len(pair[1].pinned)))
        for entry, scalars in stored:
            if scalars.evaluate(self._survey.numbers.values) is None:
                continue
            try:
                winner = Winner.read(entry)
                if may_tune and winners.is_outgrown(entry, self._options.budget):
                    self.outgrown = self.outgrown or winner
                    self.rejected[entry.checksum] = "its race was cut short"
                    continue
                winner, runner = self._load(winner)
            except Exception as error:
                if strict() and not isinstance(error, (Damaged, Unavailable, OSError)):
                    raise
                self.rejected[entry.checksum] = f"{entry.path}: {summarise(error)}"
                continue
            report = winner.report("cache", self._call)
            return winner.route(runner, report, len(self._survey.tensors.values))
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
                lossy = self._options.lossy
                job = winners.job_for(winner.graph, winner.binding, self._survey, lossy)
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
        labels = self._survey.tensors.labels
        if self.rejected:
            lines += [f"Its entry does not load. {reason}" for reason in self.rejected.values()]
        elif found := closest.closest(self.key, function_of(self._call), labels):
            entry, differences = found
            if entry.key.code == self.key.code:
                differences += self._number_differences(winners.scalars_of(entry))
            lines.append(f"The closest is {entry.id}, {entry.content['call']}, which differs in:")
            lines += [f"  {text}" for text in differences[:_DIFFERENCES_SHOWN]]
            if not differences:
                lines.append("  nothing, but its folder was ignored (see the warning)")
        else:
            lines.append(f"There is no entry for this function in {folders.listed()}.")
        recordings = map(winners.scalars_of, store.find(self.key.for_any_machine(), RECORDING))
        if any(scalars.evaluate(self._survey.numbers.values) is not None for scalars in recordings):
            lines.append("The call is recorded: run `autofuse tune` on this kind of node.")
        else:
            lines.append("Run it with AUTOFUSE_MODE=record, and then run `autofuse tune`.")
        return "\n".join(lines)

    def _number_differences(self, scalars: ScalarProgram) -> Iterator[str]:
        numbers = self._survey.numbers
        pinned = [i for i, n in scalars.pinned.items() if not same_number(n, numbers.values[i])]
        for index in pinned:
            what = f"the number `{numbers.labels[index]}`"
            yield closest.contrast(what, numbers.values[index], scalars.pinned[index])
        if not pinned and scalars.evaluate(numbers.values) is None:
            yield "numbers: they take another branch, or give another size or index"
