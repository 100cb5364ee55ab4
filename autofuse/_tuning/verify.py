"""Check a candidate against eager: every output and every write, each at its own scale."""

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
from autofuse._graph.analysis import is_inexact, largest
from autofuse._graph.graph import Graph, Node, TensorSpec
from autofuse._graph.memory import copy_inputs, pack, storage_id
from autofuse._graph.operators import base_name, is_view
from autofuse._graph.replay import replay_tape
from autofuse._tuning import damping, loops, probes, rest, rounding
from autofuse._tuning.probes import Probe

#: A candidate may differ from eager by this many times the effect of one-ulp noise.
ALLOWANCE = 16
#: One sample of noise can be small by chance, so a candidate is wrong only after this many.
_NOISE_SAMPLES = 4
#: Eager rests on a uniform field by design, and not by chance, if it does so at this many levels.
_LEVELS_OF_PROOF = 24
#: With only these, IEEE 754 fixes the sign of every zero. With `max` or `sum`, eager's varies.
_FIXED_ZERO_SIGNS = rounding.MOVES | {
    *("add", "sub", "rsub", "mul", "div", "reciprocal", "sqrt", "pow", "_to_copy"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
}
_NARROW_FLOATS = ("torch.float8", "torch.float4")
_MISPLACED = "has NaN or inf in other places than eager's"


class Wrong(Exception):
    def __init__(self, reason: str, deviation: float | None = None) -> None:
        super().__init__(reason)
        self.deviation = deviation


class Verifier:
    def __init__(self, job: Job, tolerance: float | None) -> None:
        self._job, self._graph = job, job.graph
        self._tolerance = tolerance
        self._eager = replay_tape(job.graph, job.device)
        self._expected: dict[Probe, list[torch.Tensor] | None] = {}
        #: The least time that eager's operators have taken.
        self.eager_seconds = math.inf
        self._passed_over: set[Probe] = set()
        self._overflowed: dict[Probe, set[int]] = {}
        self._noise: dict[Probe, list[list[float]]] = {}
        self._names = [f"output {position}" for position in range(len(job.graph.outputs))]
        self._names += [f"the write to input {write.input}" for write in job.graph.writes]
        self._generators = effects.generators_on(job.device) if effects.has_draws(job.graph) else []
        self._names += ["the state of the random generator"] * len(self._generators)
        self._zero_signs_are_fixed = tolerance is None and all(map(_fixes_zeros, job.graph.nodes))

    def prepare(self, on: Iterable[Probe]) -> None:
        """Run eager now, as while a compiler works."""
        for probe in on:
            self._reference(probe)

    def check(self, runner: Runner, on: Sequence[Probe] | None = None) -> float:
        """The largest deviation, or Wrong."""
        earlier: list[torch.Tensor] = []

        def run(probe: Probe) -> list[torch.Tensor]:
            before = probes.probe_inputs(self._graph, self._job.inputs, probe)
            inputs = copy_inputs(before)
            with self._seeded(probe):
                outputs = list(runner(*inputs))
                self._check_layout(outputs, [*inputs, *earlier])
                actual = self._observe(outputs, inputs)
            self._check_untouched(inputs, before)
            earlier[:] = outputs
            return actual

        worst = max(self._damped(probe, run) for probe in on or probes.probes_for(self._graph))
        if worst and self._tolerance != math.inf:
            self._check_rest(run, probes.uniform_probes(self._graph, self._job.inputs))
        if self._graph.loop:
            for probe in (probes.REAL, probes.RANDOM):
                inputs = probes.probe_inputs(self._graph, self._job.inputs, probe)
                if difference := loops.difference_when_repeated(self._graph, runner, inputs):
                    raise Wrong(f"on {probe}, {difference}")
        return worst

    def _check_rest(self, run: Callable[[Probe], list[torch.Tensor]], uniform: list[Probe]) -> None:
        # Samples are uniform in patches, on which eager rests by chance.
        for probe in uniform if self._job.is_sampled else (probes.REAL, *uniform):
            if (expected := self._eager_results(probe)) is None:
                continue
            for position, (ours, eagers) in enumerate(zip(run(probe), expected, strict=True)):
                moved = ours != eagers.to(ours.device)
                if not is_inexact(ours.dtype) or not moved.any():
                    continue
                others = range(1, _LEVELS_OF_PROOF) if probe in uniform else ()
                levels = (probe._replace(seed=probe.seed + n * len(uniform)) for n in (0, *others))
                masks = (self._resting(level, position).to(ours.device) for level in levels)
                if all(
                    rest.is_disturbed(moved, m)
                    for m in itertools.accumulate(masks, torch.logical_and)
                ):
                    raise Wrong(f"{self._names[position]}, on {probe}, {rest.MOVES}")

    def _resting(self, probe: Probe, position: int) -> torch.Tensor:
        if (results := self._eager_results(probe)) is None:
            return torch.tensor(False)
        inputs = probes.probe_inputs(self._graph, self._job.inputs, probe)
        before = [inputs[write.input][write.slices] for write in self._graph.writes]
        return rest.resting(results[position], [*inputs, *before])

    def _damped(self, probe: Probe, run: Callable[[Probe], list[torch.Tensor]]) -> float:
        """Ever gentler forms of a probe, until one is not blind and needs no excuse."""
        worst, excused, forms = 0.0, None, damping.forms_of(probe)
        for form in forms:
            if form in self._passed_over or (expected := self._reference(form)) is None:
                continue
            is_blind = damping.is_blind(form, expected)
            if is_blind and form != probe:
                self._passed_over.add(form)
                del self._expected[form]
                continue
            is_settled = not is_blind
            for position, (ours, eagers) in enumerate(zip(run(form), expected, strict=True)):
                eagers = eagers.to(ours.device)
                if len(forms) > 1 and self._differs_after_overflow(ours, eagers, form, position):
                    ours = torch.where(damping.is_lost(eagers), eagers, ours)
                    excused, is_settled = self._names[position], False
                worst = max(worst, self.compare(ours, eagers, form, position))
            if is_settled:
                return worst
        if excused:
            raise Wrong(f"{excused}, on {probe}, {_MISPLACED}", math.inf)
        return worst

    def _differs_after_overflow(
        self, actual: torch.Tensor, expected: torch.Tensor, probe: Probe, position: int
    ) -> bool:
        if self._tolerance == 0 or not is_inexact(expected.dtype):
            return False
        if _same_non_finite(_real(actual), _real(expected)):
            return False
        if probe not in self._overflowed:
            self._overflowed[probe] = damping.overflowed_results(self._job, probe)
        return position in self._overflowed[probe]

    def compare(
        self, actual: torch.Tensor, expected: torch.Tensor, probe: Probe, position: int | None
    ) -> float:
        """The deviation of one result. With no position, the noisiest result sets the limit."""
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
            allowed = ALLOWANCE * info.eps * max(scale, info.tiny)
            for sample in range(_NOISE_SAMPLES):
                if error > allowed:
                    noise = self._noise_sample(probe, sample)
                    level = max(noise, default=0.0) if position is None else noise[position]
                    allowed = max(allowed, ALLOWANCE * level)
        scale = scale or allowed or error  # an exact zero has no size of its own
        if error > allowed:
            limit = f"{allowed / scale:.1e} is allowed"
            raise Wrong(f"{where}, is off by {error / scale:.1e}; {limit}", error / scale)
        return error and error / scale

    def _reference(self, probe: Probe) -> list[torch.Tensor] | None:
        if probe not in self._expected:
            results = self._eager_results(probe)
            self._expected[probe] = results and list(map(_parked, results))
        return self._expected[probe]

    def _eager_results(self, probe: Probe) -> list[torch.Tensor] | None:
        """None if eager raises on inputs that we made up."""
        if probe in self._expected:
            return self._expected[probe]
        inputs = probes.probe_inputs(self._graph, self._job.inputs, probe)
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
        written = (inputs[write.input][write.slices].clone() for write in self._graph.writes)
        return [*outputs, *written, *(generator.get_state() for generator in self._generators)]

    @contextlib.contextmanager
    def _seeded(self, probe: Probe) -> Iterator[None]:
        """Every run on a probe drops out the same elements."""
        with effects.restoring(self._generators):
            for generator in self._generators:
                generator.manual_seed(zlib.crc32(repr(probe).encode()))
            yield

    def _noise_sample(self, probe: Probe, sample: int) -> list[float]:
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
    """On every probe. None stands for eager."""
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
    """One that the Graph takes or gives, and for which torch lacks the arithmetic of a check."""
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


def _parked(tensor: torch.Tensor) -> torch.Tensor:
    """References wait in host memory when the GPU is short of it."""
    if tensor.is_cuda and torch.cuda.mem_get_info(tensor.device)[0] < 32 * _torch.nbytes(tensor):
        return tensor.cpu()
    return tensor
