"""Generates the inputs on which candidates are verified. A Probe names one set of inputs.

The real inputs are not enough, because solvers start from zeros, on which almost any code is right.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autofuse._graph.analysis import inputs_behind, is_inexact, largest, thresholds
from autofuse._graph.graph import Graph, Ref, TensorSpec
from autofuse._graph.memory import copy_inputs, overlaps_itself, storage_id
from autofuse._graph.operators import CONVOLUTIONS, PRODUCTS, base_name, operands_named
from autofuse._tuning.validity import are_surely_valid, constrained_inputs, unchecked_index_inputs

#: With fewer elements than this a probe shows little and costs little, so it gets several seeds.
_SMALL = 4096
_UNIFORM_LEVELS = 3
#: The largest input may hold this many values per grid point, as in a D3Q27 lattice.
_MOST_COMPONENTS = 27
_NON_FINITE = (math.nan, math.inf, -math.inf)
#: Whether these operators turn an inf into inf or into NaN depends on their algorithm.
_NORMALISING = ("batch_norm", "layer_norm", "group_norm", "softmax", "attention")


class Probe(NamedTuple):
    kind: str
    seed: int = 0
    #: From 0 to 1: how far each field is moved from its real values to the generated ones.
    strength: float = 1.0

    def __str__(self) -> str:
        return f"{self.kind} inputs"


REAL = Probe("the real")
PERTURBED = Probe("perturbed")
RANDOM = Probe("random")
SIGNED_ZEROS = Probe("partly zero")
NON_FINITE = Probe("partly NaN and inf")
THRESHOLDS = Probe("large")
UNIFORM = Probe("uniform")
#: Like UNIFORM, but a field that is all zero stays zero, as the velocity of a fluid at rest does.
UNIFORM_OR_ZERO = Probe("uniform and zero")


def probes_for(graph: Graph) -> list[Probe]:
    varied = [PERTURBED, RANDOM, SIGNED_ZEROS]
    if not _casts_floats_to_integers(graph):  # casting NaN to an integer is undefined
        varied.append(NON_FINITE)
    if any(abs(value) > 1 for value in thresholds(graph)):  # random inputs lie between -1 and 1
        varied.append(THRESHOLDS)
    seeds = range(3 if _largest_input(graph) < _SMALL else 1)
    return [REAL, *(Probe(probe.kind, seed) for seed in seeds for probe in varied)]


def uniform_probes(graph: Graph, real: Sequence[Any]) -> list[Probe]:
    """The probes for `at_rest.py`. Empty if the Graph normalises, which magnifies rounding."""
    fields = [real[index] for index in _fields(graph)]
    if not fields or any(word in node.op for node in graph.nodes for word in _NORMALISING):
        return []
    kinds = [UNIFORM, *[UNIFORM_OR_ZERO] * (len({bool(field.any()) for field in fields}) > 1)]
    return [Probe(probe.kind, seed) for seed, probe in enumerate(kinds * _UNIFORM_LEVELS)]


def _fields(graph: Graph) -> list[int]:
    """The positions of the inputs that are about as large as the grid, and are safe to vary."""
    largest = _largest_input(graph)
    kept = unchecked_index_inputs(graph) | constrained_inputs(graph) | _convolution_weights(graph)
    return [
        index
        for index, spec in enumerate(graph.inputs)
        if spec and is_inexact(spec.dtype) and index not in kept and not overlaps_itself(spec)
        if spec.numel >= max(min(16, largest), largest / _MOST_COMPONENTS, 1)
    ]


def probe_inputs(graph: Graph, real: Sequence[Any], probe: Probe) -> list[Any]:
    """New tensors, laid out like the real ones. The same probe always gives the same values."""
    if probe == REAL:
        return copy_inputs(real)
    if probe.kind in (UNIFORM.kind, UNIFORM_OR_ZERO.kind):
        inputs, level = copy_inputs(real), random.Random(probe.seed).uniform(0.1, 2)
        for index in _fields(graph):
            if probe.kind == UNIFORM.kind or real[index].any():
                inputs[index].fill_(level)
        return inputs
    indices = unchecked_index_inputs(graph)
    inputs = _varied(graph, real, probe, fixed=indices)
    constrained = constrained_inputs(graph)
    if constrained and not are_surely_valid(graph, inputs):
        return _varied(graph, real, probe, fixed=indices | constrained)
    return inputs


def _varied(graph: Graph, real: Sequence[Any], probe: Probe, fixed: set[int]) -> list[Any]:
    """The inputs at the positions in `fixed` keep their real values."""
    inputs = copy_inputs(real)
    fixed_storages = {storage_id(inputs[i]) for i in fixed if graph.inputs[i] is not None}
    # A deep network overflows with weights of size 1, so its inputs keep their real scale.
    is_deep = sum(base_name(node.op) in PRODUCTS for node in graph.nodes) > 2
    normalises = any(word in node.op for node in graph.nodes for word in _NORMALISING)
    stay_finite = _convolution_weights(graph) if probe.kind == NON_FINITE.kind else set()
    field_size = min(16, _largest_input(graph))
    # A number that is zero must change too. But it may be the real part of `1j * dt` in an
    # exponent, so it becomes large only in the probe that is weakened if it overflows.
    sizes = (abs(each) for each in real if not torch.is_tensor(each) and each)
    for_zero = probe.strength if probe.kind == RANDOM.kind else min([1.0, *sizes])
    for index, spec in enumerate(graph.inputs):
        seed = (index * 16 + probe.seed) * 8 + list(_CHANGES).index(probe.kind)
        if spec is None:
            if index not in fixed:
                draw = torch.rand((), generator=torch.Generator().manual_seed(seed), device="cpu")
                inputs[index] = (inputs[index] or for_zero) * (0.75 + draw.item() / 2)
        elif spec.numel and storage_id(inputs[index]) not in fixed_storages:
            tensor = inputs[index]
            if overlaps_itself(spec):
                tensor = tensor.as_strided((spec.span,), (1,))
            generator = torch.Generator(tensor.device).manual_seed(seed)
            # A coefficient is only perturbed, because a NaN in it would fill the whole result.
            is_field = spec.numel >= field_size and index not in stay_finite
            start = tensor.clone() if probe.strength < 1 else None
            _vary(tensor, probe if is_field else PERTURBED, generator)
            if not is_field or not is_inexact(spec.dtype):
                continue
            if probe.kind == THRESHOLDS.kind:
                _scale_to(thresholds(graph), tensor, generator)
            elif probe.kind in (RANDOM.kind, SIGNED_ZEROS.kind) and is_deep:
                tensor.mul_(largest(real[index]) or 1.0)
            elif probe.kind == NON_FINITE.kind and normalises:
                tensor.masked_fill_(tensor.isinf(), math.nan)
            if start is not None:
                _blend(tensor, start, probe.strength)
    return inputs


def _blend(tensor: torch.Tensor, start: torch.Tensor, strength: float) -> None:
    """Move `tensor` back towards `start`, in place. Its zeros stay, with their signs."""
    if tensor.is_complex():
        tensor, start = torch.view_as_real(tensor), torch.view_as_real(start)
    between = start.nan_to_num_(0.0, 0.0, 0.0).mul_(1 - strength).add_(tensor, alpha=strength)
    tensor.copy_(torch.where(tensor == 0, tensor, between))


def _vary(tensor: torch.Tensor, probe: Probe, generator: torch.Generator) -> None:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)

    def noise() -> torch.Tensor:
        """Uniform from -1 to 1."""
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        empty = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
        return empty.uniform_(-1, 1, generator=generator)

    if tensor.dtype == torch.bool:
        tensor.logical_xor_(noise() > 0)
    elif not tensor.is_floating_point():
        tensor.copy_(tensor.long() + (noise() * 4).long())
    else:
        _CHANGES[probe.kind](tensor, noise, generator.initial_seed())


_Noise = Callable[[], torch.Tensor]


def _perturb(tensor: torch.Tensor, noise: _Noise, seed: int) -> None:
    """Add a little positive noise: a density stays positive, but zeros and symmetries go."""
    tensor.nan_to_num_(0.0, 0.0, 0.0)
    scale = max(tensor.max().item(), -tensor.min().item()) or 1.0
    tensor.add_(noise().add_(1).mul_(scale / 32))


def _randomise(tensor: torch.Tensor, noise: _Noise, seed: int) -> None:
    tensor.copy_(noise())


def _add_zeros(tensor: torch.Tensor, noise: _Noise, seed: int) -> None:
    draw = noise().mul_(2.5)
    tensor.copy_(draw).masked_fill_(draw > 1, 0.0).masked_fill_(draw < -1, -0.0)


def _add_non_finite(tensor: torch.Tensor, noise: _Noise, seed: int) -> None:
    _perturb(tensor, noise, seed)
    # Few enough that a wide stencil leaves most of the result finite.
    count = min(tensor.numel(), 3 * (1 + tensor.numel() // _SMALL))
    flat = torch.tensor(random.Random(seed).sample(range(tensor.numel()), count), device="cpu")
    shape = tensor.shape or (1,)
    places = tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
    values = [_NON_FINITE[(seed + position) % 3] for position in range(count)]
    torch.atleast_1d(tensor)[places] = tensor.new_tensor(values)


def _scale_to(levels: list[float], tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Map values between -1 and 1 to both sides of each level that the Graph compares with."""
    choice = torch.randint(len(levels), tensor.shape, generator=generator, device=tensor.device)
    tensor.div_(2).add_(1).mul_(torch.tensor(levels, device=tensor.device).to(tensor.dtype)[choice])


_CHANGES = {
    PERTURBED.kind: _perturb,
    RANDOM.kind: _randomise,
    SIGNED_ZEROS.kind: _add_zeros,
    NON_FINITE.kind: _add_non_finite,
    THRESHOLDS.kind: _randomise,
}


def _largest_input(graph: Graph) -> int:
    return max((spec.numel for spec in graph.inputs if spec), default=0)


def _convolution_weights(graph: Graph) -> set[int]:
    """These get no NaN: whether a NaN weight is multiplied by padding depends on the library."""
    convolutions = (node for node in graph.nodes if base_name(node.op) in CONVOLUTIONS)
    weights = [ref for node in convolutions for ref in operands_named(node, ("weight",))]
    size = max((graph.spec(ref).numel for ref in weights), default=0)
    behind = inputs_behind(graph, weights)  # a larger input among these only scales the weights
    return {index for index in behind if (spec := graph.inputs[index]) and spec.numel <= size}


def _casts_floats_to_integers(graph: Graph) -> bool:
    return any(
        base_name(node.op) == "_to_copy"
        and isinstance(node.spec, TensorSpec)
        and isinstance(node.args[0], Ref)
        and is_inexact(graph.spec(node.args[0]).dtype)
        and not (is_inexact(node.spec.dtype) or node.spec.dtype == torch.bool)
        for node in graph.nodes
    )
