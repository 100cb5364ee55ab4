"""A call as a cache entry, so that it can be tuned later, elsewhere, without the user's code."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._cache import keys, store
from autofuse._cache.entry import RECORDING, Damaged, Entry
from autofuse._dispatch.graphs.request import GraphRequest
from autofuse._dispatch.graphs.winners import digest_of
from autofuse._errors import WarnOnce
from autofuse._graph import codec, settings
from autofuse._graph.analysis import checked_inputs, is_inexact
from autofuse._graph.graph import Graph
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import replay_tape
from autofuse._options import Options
from autofuse._tuning import samples
from autofuse._tuning.progress import say
from autofuse._tuning.samples import MAX_WHOLE_BYTES, Samples

#: With larger tensors, the cost of calling an operator is lost in the cost of running it.
_SMALL_ELEMENTS = 1 << 20
#: About 2 is usual for tiny tensors. Far more is the noise of a busy login node.
_MAX_REPLAY_SLOWDOWN = 3.0


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Recording:
    graph: Graph
    samples: Samples
    options: Options
    settings: dict[str, Any]
    #: How many times as long as the user's function a replay of its operators takes.
    replay_slowdown: float

    @staticmethod
    def read(entry: Entry) -> Recording:
        content, chosen = entry.content, entry.key.options
        return Recording(
            graph=codec.decode_graph(json.loads(entry.part("graph"))),
            samples=Samples(content["inputs"], entry.part("samples")),
            options=Options.parse(**chosen, budget=content["budget"], unknown=()),
            settings=content["settings"],
            replay_slowdown=content["replay_slowdown"],
        )


def _is_usable(entry: Entry) -> bool:
    """Whether a recording spares this process from making its own."""
    try:
        entry.all_parts()
    except (Damaged, OSError):
        return False
    return entry.content["threads"] in (None, torch.get_num_threads())


def record(
    key: keys.Key, request: GraphRequest, file: str | None, options: Options, warnings: WarnOnce
) -> str:
    """Store the call, unless it is there already. Returns why the call runs eagerly."""
    key, call = key.for_any_machine(), request.call
    reason = "AUTOFUSE_MODE is record; `autofuse tune` will tune this call"
    if any(digest_of(e) == request.digest and _is_usable(e) for e in store.find(key, RECORDING)):
        return reason
    request.check_trace()  # the last moment at which the user's function is at hand
    job = request.job(options)
    try:
        with _torch.tuning_state():
            kept = _sound_samples(job)
    except _TooLarge as error:
        warnings.warn("record", f"{call} is not recorded: {error}")
        return f"it could not be recorded: {error}"
    threads = keys.thread_count(job.device)
    content = {
        "call": call,
        "file": file,
        "device": job.device.type,
        "threads": threads,
        "budget": request.budget,
        "settings": settings.current(),
        "replay_slowdown": _replay_slowdown(job, request),
        "numbers": request.numbers,
        "inputs": kept.description,
    }
    parts = {"graph": json.dumps(codec.encode_graph(job.graph)).encode(), "samples": kept.data}
    entry = Entry.new(RECORDING, key, [request.digest, threads], content, parts)
    standing = store.publish_or_warn(entry, parts)
    if standing is not entry and standing.checksum == entry.checksum:  # one line for all ranks
        say(f"recorded {call}")
    return reason


def _sound_samples(job: Job) -> Samples:
    """Indices and divisors are kept whole. So is everything, if eager fails on samples."""
    tape = replay_tape(job.graph, job.device)

    def finite_shares(inputs: Sequence[Any]) -> list[float]:
        results = [*tape(*inputs), *(inputs[index] for index in job.graph.written_inputs)]
        return [
            result.isfinite().sum().item() / result.numel()
            for result in results
            if result.numel() and is_inexact(result.dtype)
        ]

    kept = _samples(job, checked_inputs(job.graph), "its indices and integer divisors")
    try:
        made_up = finite_shares(kept.inputs(job.device))
    except (RuntimeError, IndexError) as error:  # such as a matrix that is now singular
        if isinstance(error, torch.cuda.OutOfMemoryError):
            raise
    else:
        # NaN agrees with NaN, so results that are full of it would let any candidate pass.
        real = finite_shares(copy_inputs(job.inputs))
        if all(ours >= theirs / 2 for ours, theirs in zip(made_up, real, strict=True)):
            return kept
    return _samples(job, set(range(len(job.inputs))), "inputs that samples cannot stand in for")


def _samples(job: Job, whole: set[int], what: str) -> Samples:
    if samples.bytes_of(job.inputs, whole) > MAX_WHOLE_BYTES:
        raise _TooLarge(
            f"{what} take over {MAX_WHOLE_BYTES >> 20} MiB; tune it by a sweep or a normal run"
        )
    return Samples.of(job.inputs, whole)


def _replay_slowdown(job: Job, request: GraphRequest) -> float:
    if any(spec and spec.numel > _SMALL_ELEMENTS for spec in job.graph.inputs):
        return 1.0
    with _torch.tuning_state():
        tape = replay_tape(job.graph, job.device)
    pair = request.time_call(tape)
    return min(max(1.0, pair.ratio), _MAX_REPLAY_SLOWDOWN) if pair else 1.0
