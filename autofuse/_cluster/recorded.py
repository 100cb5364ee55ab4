"""Tasks that race the calls saved by `AUTOFUSE_MODE=record`, without the user's code."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from autofuse import _torch
from autofuse._backends import STENCIL
from autofuse._backends.protocol import Job, Runner
from autofuse._cache import folders, inventory, keys, store
from autofuse._cache.claim import Claim
from autofuse._cache.entry import RECORDING, Damaged, Entry
from autofuse._cluster.task import Task
from autofuse._dispatch.graphs import winners
from autofuse._dispatch.graphs.recording import Recording
from autofuse._dispatch.graphs.tune import choose
from autofuse._dispatch.graphs.winners import Winner
from autofuse._errors import BadRequest
from autofuse._report import Report, Trial
from autofuse._tuning.progress import say
from autofuse._tuning.timing import MARGIN


@dataclass(frozen=True)
class RecordedTask(Task):
    entry: Entry

    def tune(self) -> Report:
        if other := self.entry.key.other_software():
            raise BadRequest(f"this node has another {' and '.join(other)} than the recording")
        on_gpu, call = self.on_gpu, self.entry.content["call"]
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        key = dataclasses.replace(self.entry.key, environment=keys.environment(device))
        with Claim(key, self.budget) as claim:
            while True:
                entry, winner = self._stored(key, keys.thread_count(device))
                if winner and not (names := self._to_race(winner)):
                    return winner.report("cache", call)
                if claim.our_turn:
                    break
                claim.take_or_wait()
            winner = self._race(device, winner and dataclasses.replace(winner, unfinished=names))
            replacing = [entry.checksum] if entry else []
            published = store.publish(*winner.to_entry(key, call), replacing=replacing)
        return Winner.read(published).report("tuned", call)

    def _to_race(self, winner: Winner) -> tuple[str, ...]:
        """The candidates left to race. This node may have the compiler that an earlier lacked."""
        return (*winner.to_race(self.budget), *[STENCIL] * bool(winner.why_no_kernel()))

    def _stored(self, key: keys.Key, threads: int | None) -> tuple[Entry | None, Winner | None]:
        """An intact result for this recording, if there is one. A finished race is preferred."""
        variant = (winners.digest_of(self.entry), threads)
        entries = [
            entry
            for entry in store.find(key)
            if (winners.digest_of(entry), entry.content["threads"]) == variant
        ]
        for entry in sorted(entries, key=lambda entry: bool(entry.content["unfinished"])):
            try:
                return entry, Winner.read(entry)
            except Damaged:
                continue
        return None, None

    def _race(self, device: torch.device, earlier: Winner | None) -> Winner:
        try:
            recording = Recording.read(self.entry)
        except Damaged as error:
            raise BadRequest(f"the recording is damaged, so record it again: {error}") from None

        def rematch(runner: Runner, eager: Trial, challenger: Trial) -> tuple[float, float, bool]:
            # The user's function is not here to be timed, so its time is estimated from the tape's.
            ours = challenger.seconds or 0.0
            theirs = (eager.seconds or 0.0) / recording.replay_slowdown
            return ours, theirs, ours < theirs * (1 - MARGIN)

        options = dataclasses.replace(recording.options, budget=self.budget)
        with _torch.tuning_state():
            inputs = recording.samples.inputs(device)
        is_sampled = not recording.samples.is_whole(inputs)
        job = Job(recording.graph, inputs, device, options.lossy, is_sampled=is_sampled)
        winner, _ = choose(job, options, rematch, lambda name: None, earlier)
        numbers, file = self.entry.content.get("numbers", {}), self.entry.content.get("file")
        return dataclasses.replace(
            winner, call_seconds=None, numbers=numbers, file=file, is_checked=not is_sampled
        )


def recorded_tasks(threads: int | None, budget: float | None) -> list[Task]:
    """One task for each distinct recording in the caches that this software can race."""
    tasks: dict[str, Task] = {}
    outdated = 0
    for item in inventory.items(folders.roots(), [RECORDING]):
        entry = item.entry
        if entry is None or item.state != "sound":
            say(f"skipping the recording {item.path}: {item.problem}")
        elif entry.key.other_software():
            outdated += 1
        else:
            content = entry.content
            count = None if content["device"] == "cuda" else threads or content["threads"]
            label = f"{content['call']} [{entry.id[:6]}]"
            task = RecordedTask(
                label, count, budget or content["budget"], content["settings"], entry
            )
            same_work = [str(entry.key.folder), winners.digest_of(entry), count]
            tasks.setdefault(keys.digest(same_work), task)
    stale = (
        f"{outdated} recorded with another autofuse, Python or torch"
        " (`autofuse cache prune --outdated` removes them)"
    )
    if not tasks:
        raise BadRequest(
            f"nothing is recorded in {folders.listed()}"
            + f", apart from {stale}" * bool(outdated)
            + ". Run your program with AUTOFUSE_MODE=record, or name a function to sweep"
        )
    if outdated:
        say(f"skipping {stale}")
    return sorted(tasks.values(), key=lambda task: task.label)
