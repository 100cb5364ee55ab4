"""Verifies a candidate against eager, on the real inputs and on generated ones (`probes.py`).

Each output and each write is compared at its own scale. Without a `tolerance` from the user, the
limit is a multiple of the change that rounding noise causes in that result (`rounding.py`). The
layout of the outputs, the places of NaN and inf, and steady states (`at_rest.py`) must match too.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job, Runner
from autofuse._graph import effects
from autofuse._graph.analysis import have_same_bits, is_inexact, largest
from autofuse._graph.graph import Graph, Node, TensorSpec
from autofuse._graph.memory import copy_inputs, pack, storage_id
from autofuse._graph.operators import base_name, is_view
from autofuse._graph.replay import replay_tape
from autofuse._tuning import at_rest, loops, overflow, probes, rounding
from autofuse._tuning.probes import Probe

#: A candidate may differ from eager by this many times the effect of one-ulp noise.
NOISE_FACTOR = 16
#: One sample of noise can be small by chance, so a candidate is wrong only after this many.
_NOISE_SAMPLES = 4
#: If eager keeps uniform fields of this many values at rest, it does so by design, not by chance.
_CONFIRMING_LEVELS = 24
#: For these operators IEEE 754 fixes the sign of a zero result. For `max` or `sum` it does not.
_FIXED_ZERO_SIGNS = rounding.EXACT_OPS | {
    *("add", "sub", "rsub", "mul", "div", "reciprocal", "sqrt", "pow", "_to_copy"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
}
_NARROW_FLOATS = ("torch.float8", "torch.float4")
_MISPLACED = "has NaN or inf in other places than eager's"


class Wrong(Exception):
    """A candidate's results differ from eager's."""

    def __init__(self, reason: str, deviation: float | None = None) -> None:
        super().__init__(reason)
        self.deviation = deviation


class NotAtRest(Wrong):
    """A candidate is within the tolerance, but disturbs a steady state that eager keeps."""


class Verifier:
    """Checks runners for one job. It keeps eager's results, so later checks cost less."""

    def __init__(self, job: Job, tolerance: float | None) -> None:
        self._job, self._graph = job, job.graph
        self._tolerance = tolerance
        self._eager = replay_tape(job.graph, job.device)
        self._expected: dict[Probe, list[torch.Tensor] | None] = {}
        #: The shortest time that eager has taken on any probe.
        self.eager_seconds = math.inf
        self._latest: tuple[Probe, list[Any]] | None = None
        self._uninformative: set[Probe] = set()
        self._overflowed: dict[Probe, set[int]] = {}
        self._noise: dict[Probe, list[list[float]]] = {}
        self._names = [f"output {position}" for position in range(len(job.graph.outputs))]
        self._names += [f"the write to input {write.input}" for write in job.graph.writes]
        self._generators = effects.generators_on(job.device) if effects.has_draws(job.graph) else []
        self._names += ["the state of the random generator"] * len(self._generators)
        self._zero_signs_are_fixed = tolerance is None and all(map(_fixes_zeros, job.graph.nodes))

    def prepare(self, on: Iterable[Probe]) -> None:
        """Compute eager's results ahead of `check`, for example while a compiler runs."""
        for probe in on:
            self._reference(probe)

    def check(self, runner: Runner, on: Sequence[Probe] | None = None) -> float:
        """Return the largest deviation on these probes (by default, all), or raise Wrong."""
        earlier: list[torch.Tensor] = []  # the last call's outputs, whose memory must not be reused

        def run(probe: Probe) -> list[torch.Tensor]:
            before = self._inputs_of(probe)
            inputs = copy_inputs(before)
            with self._seeded(probe):
                outputs = list(runner(*inputs))
                self._check_layout(outputs, [*inputs, *earlier])
                actual = self._observe(outputs, inputs)
            self._check_untouched(inputs, before)
            earlier[:] = outputs
            return actual

        worst = max(self._check_probe(probe, run) for probe in on or probes.probes_for(self._graph))
        if worst and self._tolerance != math.inf:
            self._check_rest(run, probes.uniform_probes(self._graph, self._job.inputs))
        if self._graph.loop:
            for probe in (probes.REAL, probes.RANDOM):
                inputs = self._inputs_of(probe)
                if difference := loops.difference_when_repeated(self._graph, runner, inputs):
                    raise Wrong(f"on {probe}, {difference}")
        self._latest = None
        return worst

    def _inputs_of(self, probe: Probe) -> Sequence[Any]:
        """They must not be changed. The latest are kept, since they take long to generate."""
        if probe == probes.REAL:
            return self._job.inputs
        if not self._latest or self._latest[0] != probe:
            self._latest = None  # so that two sets are never in memory at once
            self._latest = probe, probes.probe_inputs(self._graph, self._job.inputs, probe)
        return self._latest[1]

    def _check_rest(self, run: Callable[[Probe], list[torch.Tensor]], uniform: list[Probe]) -> None:
        # Inputs made from samples are constant in patches, where eager is at rest only by chance.
        for probe in uniform if self._job.is_sampled else (probes.REAL, *uniform):
            if (expected := self._eager_results(probe)) is None:
                continue
            for position, (ours, eagers) in enumerate(zip(run(probe), expected, strict=True)):
                moved = ours != eagers.to(ours.device)
                if not is_inexact(ours.dtype) or not moved.any():
                    continue
                # On a uniform field, count only the elements that are at rest for every value.
                others = range(1, _CONFIRMING_LEVELS) if probe in uniform else ()
                levels = (probe._replace(seed=probe.seed + n * len(uniform)) for n in (0, *others))
                masks = (self._resting(level, position).to(ours.device) for level in levels)
                if all(
                    at_rest.is_disturbed(moved, m)
                    for m in itertools.accumulate(masks, torch.logical_and)
                ):
                    name = self._names[position]
                    raise NotAtRest(f"{name}, on {probe}, moves where eager's is at rest")

    def _resting(self, probe: Probe, position: int) -> torch.Tensor:
        if (results := self._eager_results(probe)) is None:
            return torch.tensor(False)
        inputs = self._inputs_of(probe)
        before = [inputs[write.input][write.slices] for write in self._graph.writes]
        return at_rest.resting(results[position], [*inputs, *before])

    def _check_probe(self, probe: Probe, run: Callable[[Probe], list[torch.Tensor]]) -> float:
        """The deviation on one probe, which is weakened while it blows up (see `overflow.py`).

        An overflow or underflow in eager is excused, but only if a weaker form needs no excuse.
        """
        worst, excused, forms = 0.0, None, overflow.attempts_for(probe)
        for form in forms:
            if form in self._uninformative or (expected := self._reference(form)) is None:
                continue
            is_mostly_nan = overflow.is_mostly_nan(form, expected)
            if is_mostly_nan and form != probe:
                self._uninformative.add(form)
                del self._expected[form]
                continue
            is_conclusive = not is_mostly_nan
            for position, (ours, eagers) in enumerate(zip(run(form), expected, strict=True)):
                eagers = eagers.to(ours.device)
                if have_same_bits(ours, eagers):  # the usual case, and far quicker to test
                    continue
                if len(forms) > 1 and self._differs_after_overflow(ours, eagers, form, position):
                    ours = torch.where(overflow.is_overflowing(eagers), eagers, ours)
                    reason = f"{self._names[position]}, on {probe}, {_MISPLACED}"
                    excused, is_conclusive = Wrong(reason, math.inf), False
                try:
                    worst = max(worst, self.compare(ours, eagers, form, position))
                except Wrong as error:
                    if len(forms) == 1 or not self._differs_after_underflow(ours, eagers, position):
                        raise
                    excused, is_conclusive = Wrong(str(error), error.deviation), False
            if is_conclusive:
                return worst
        if excused:
            raise excused
        return worst

    def _differs_after_underflow(
        self, actual: torch.Tensor, expected: torch.Tensor, position: int
    ) -> bool:
        """Whether both are below float16's range, and within rounding at the real result's size."""
        if self._tolerance is not None:  # the user's own limit is never widened
            return False
        if not overflow.has_underflowed(self._graph, actual, expected):
            return False
        real = self._reference(probes.REAL)
        assert real is not None
        allowed = NOISE_FACTOR * torch.finfo(torch.float16).eps * largest(real[position])
        return 0 < largest(actual - expected) <= allowed

    def _differs_after_overflow(
        self, actual: torch.Tensor, expected: torch.Tensor, probe: Probe, position: int
    ) -> bool:
        if self._tolerance == 0 or not is_inexact(expected.dtype):
            return False
        if _same_non_finite(_real(actual), _real(expected)):
            return False
        if probe not in self._overflowed:
            self._overflowed[probe] = overflow.overflowed_results(self._job, probe)
        return position in self._overflowed[probe]

    def compare(
        self, actual: torch.Tensor, expected: torch.Tensor, probe: Probe, position: int | None
    ) -> float:
        """Return one result's deviation, or raise Wrong.

        `position` is its place among the Graph's results. With None, the noisiest sets the limit.
        """
        name = "a result" if position is None else self._names[position]
        where = f"{name}, on {probe}"
        expected = expected.to(actual.device)
        if not is_inexact(expected.dtype):
            if not torch.equal(actual, expected):
                raise Wrong(f"{where}, has other values than eager's", math.inf)
            return 0.0
        actual, expected = _real(actual), _real(expected)
        if not _same_non_finite(actual, expected):
            raise Wrong(f"{where}, {_MISPLACED}", math.inf)
        has_fixed_zeros = probe.kind == probes.SIGNED_ZEROS.kind and self._zero_signs_are_fixed
        if has_fixed_zeros or self._tolerance == 0:
            flipped = (actual == 0) & (expected == 0) & (actual.signbit() != expected.signbit())
            if flipped.any():
                raise Wrong(f"{where}, has zeros of the other sign than eager's", 0.0)
        error, scale = largest(actual - expected), largest(expected)
        if self._tolerance == 0 or (self._tolerance is not None and scale > 0):
            allowed = self._tolerance * scale
        else:
            info = torch.finfo(expected.dtype)
            allowed = NOISE_FACTOR * info.eps * max(scale, info.tiny)
            for sample in range(_NOISE_SAMPLES):
                if error > allowed:
                    noise = self._noise_sample(probe, sample)
                    level = max(noise, default=0.0) if position is None else noise[position]
                    allowed = max(allowed, NOISE_FACTOR * level)
        scale = scale or allowed or error  # an exact zero has no size of its own
        if error > allowed:
            limit = f"{allowed / scale:.1e} is allowed"
            raise Wrong(f"{where}, is off by {error / scale:.1e}; {limit}", error / scale)
        return error and error / scale

    def _reference(self, probe: Probe) -> list[torch.Tensor] | None:
        if probe not in self._expected:
            results = self._eager_results(probe)
            self._expected[probe] = results and list(map(_offloaded, results))
        return self._expected[probe]

    def _eager_results(self, probe: Probe) -> list[torch.Tensor] | None:
        """None if eager itself raises on these generated inputs."""
        if probe in self._expected:
            return self._expected[probe]
        inputs = copy_inputs(self._inputs_of(probe))
        try:
            with self._seeded(probe):
                outputs: list[torch.Tensor] = []
                seconds = _seconds_of(
                    lambda: outputs.extend(self._eager(*inputs)), self._job.device
                )
                self.eager_seconds = min(self.eager_seconds, seconds)
                return self._observe(outputs, inputs)
        except (RuntimeError, IndexError) as error:
            if probe == probes.REAL or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            return None

    def _observe(
        self, outputs: Sequence[torch.Tensor], inputs: Sequence[Any]
    ) -> list[torch.Tensor]:
        """The results to compare: the outputs, the written regions and the generators' states."""
        written = (inputs[write.input][write.slices].clone() for write in self._graph.writes)
        return [*outputs, *written, *(generator.get_state() for generator in self._generators)]

    @contextlib.contextmanager
    def _seeded(self, probe: Probe) -> Iterator[None]:
        """Give dropout the same random numbers in every run on one probe."""
        with effects.restoring(self._generators):
            for generator in self._generators:
                generator.manual_seed(zlib.crc32(repr(probe).encode()))
            yield

    def _noise_sample(self, probe: Probe, sample: int) -> list[float]:
        """How far one draw of rounding noise moves each result."""
        samples = self._noise.setdefault(probe, [])
        if sample == len(samples):
            graph, count = self._graph, len(self._graph.outputs)
            inputs = probes.probe_inputs(graph, self._job.inputs, probe)
            observed = []
            with self._seeded(probe):
                both = rounding.with_and_without_noise(graph, inputs, self._job.device, sample)
            for results in both:
                for write, value in zip(graph.writes, results[count:], strict=True):
                    inputs[write.input][write.slices] = value
                observed.append(self._observe(results[:count], inputs))
            samples.append(
                [
                    largest(_real(noisy) - _real(plain)) if is_inexact(plain.dtype) else 0.0
                    for noisy, plain in zip(*observed, strict=True)
                ]
            )
        return samples[sample]

    def _check_layout(self, outputs: Sequence[Any], others: Sequence[Any]) -> None:
        specs = [self._graph.spec(ref) for ref in self._graph.outputs]
        found = [
            TensorSpec.of(item) if isinstance(item, torch.Tensor) else item for item in outputs
        ]
        if found != specs:
            raise Wrong(f"it returns {found}, where eager returns {specs}")
        taken = {storage_id(item) for item in others if isinstance(item, torch.Tensor)}
        storages = [storage_id(output) for output in outputs if output.numel()]
        if len(set(storages) - taken) < len(storages):
            raise Wrong("an output shares memory with an input or with another output")

    def _check_untouched(self, inputs: Sequence[Any], before: Sequence[Any]) -> None:
        for write in self._graph.writes:
            inputs[write.input][write.slices] = before[write.input][write.slices]
        for now, then in zip(inputs, before, strict=True):
            if not all(map(torch.equal, pack([now])[0], pack([then])[0])):
                raise Wrong("it changes a part of an input that eager leaves alone")


def give_same_bits(job: Job, first: Runner | None, second: Runner | None) -> bool:
    """Whether two runners agree bit for bit on every probe. None stands for eager."""
    if first is second:
        return True
    with _torch.tuning_state():
        verifier = Verifier(job, tolerance=0)
        verifier._eager = first or verifier._eager  # type: ignore[assignment]
        try:
            verifier.check(second or replay_tape(job.graph, job.device))
        except Wrong:
            return False
    return True


def _seconds_of(call: Callable[[], Any], device: torch.device) -> float:
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else int
    wait()
    start = time.perf_counter()
    call()
    wait()
    return max(time.perf_counter() - start, 1e-9)


def uncheckable_dtype(graph: Graph) -> torch.dtype | None:
    """A dtype of an input or result for which torch lacks the operators that a check needs."""
    for spec in (*filter(None, graph.inputs), *map(graph.spec, graph.results)):
        if spec.dtype == torch.complex32 or str(spec.dtype).startswith(_NARROW_FLOATS):
            return spec.dtype
    return None


def _fixes_zeros(node: Node) -> bool:
    name = base_name(node.op)
    if name == "neg" and isinstance(node.spec, TensorSpec) and node.spec.dtype.is_complex:
        return False  # eager's vector loop computes `0 - z`, and its remainder `-z`
    return is_view(node.op) or name in _FIXED_ZERO_SIGNS


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _same_non_finite(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    # A difference that overflows must not pass for a matching pair of infinities.
    comparable = (actual - expected).isfinite()
    return bool((comparable | (actual == expected) | (actual.isnan() & expected.isnan())).all())


def _offloaded(tensor: torch.Tensor) -> torch.Tensor:
    """Keep eager's result in host memory if the GPU has little to spare."""
    if tensor.is_cuda and torch.cuda.mem_get_info(tensor.device)[0] < 32 * _torch.nbytes(tensor):
        return tensor.cpu()
    return tensor
