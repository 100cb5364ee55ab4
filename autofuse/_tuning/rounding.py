"""Measures how much a Graph's results change when every operator rounds differently.

The Verifier takes its default tolerance from this, so an ill-conditioned function gets a wider one.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._graph import effects
from autofuse._graph.analysis import is_inexact
from autofuse._graph.graph import GETITEM, Graph, Node, map_refs
from autofuse._graph.operators import PRODUCTS, base_name, evaluate, is_view, named_arguments
from autofuse._graph.replay import last_uses

#: Operators that select or move values, and so add no rounding error.
EXACT_OPS = frozenset(
    """
    cat clone constant constant_pad_nd diagonal_scatter flip full gather index index_put
    index_select masked_fill reflection_pad1d reflection_pad2d reflection_pad3d repeat
    replication_pad1d replication_pad2d replication_pad3d roll scalar_tensor select_scatter
    slice_scatter stack where abs neg
    """.split()  # noqa: SIM905
)
_DISCONTINUOUS = frozenset(
    """
    angle atan2 ceil copysign floor floor_divide fmod frac heaviside remainder round sgn sign trunc
    """.split()  # noqa: SIM905
)
#: Noise can push an operand of these out of their domain, and the NaN would erase all it touches.
_LIMITED_DOMAIN = frozenset(
    "acos acosh asin atanh erfinv log log10 log1p log2 logit pow rsqrt sqrt".split()  # noqa: SIM905
)
_SUMS = ("sum", "mean", "dot", "vdot", "norm", "linalg_vector_norm")
_POOL_SLACK = 4096


def with_and_without_noise(
    graph: Graph, inputs: Sequence[Any], device: torch.device, seed: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The Graph's results with one ulp of noise on every input and rounded value, and without.

    Both runs use the plain run's comparisons and indices. If noise could flip a comparison, one
    threshold would excuse any error. The noisy run computes sums and float32 products in float64,
    so that the difference also includes eager's own error in them.
    """
    noise = _Noise(seed)
    plain: list[Any] = list(inputs)
    noisy: list[Any] = [noise.added(value) for value in inputs]
    dying = last_uses(graph.nodes, len(inputs), graph.results)
    for node, dead in zip(graph.nodes, dying, strict=True):
        exact, result = _evaluate_both(node, plain, noisy, device)
        if result is not exact:
            if base_name(node.op) in _DISCONTINUOUS or node.kwargs.get("rounding_mode"):
                result = _without_jumps(result, exact)
            elif base_name(node.op) in _LIMITED_DOMAIN:
                result = torch.where(result.isnan(), exact, result)
            if node.op == GETITEM or not (is_view(node.op) or base_name(node.op) in EXACT_OPS):
                result = noise.added(result)
        plain.append(exact)
        noisy.append(result)
        for ref in dead:
            plain[ref.index] = noisy[ref.index] = None
    return [noisy[ref.index] for ref in graph.results], [plain[ref.index] for ref in graph.results]


def _evaluate_both(
    node: Node, plain: list[Any], noisy: list[Any], device: torch.device
) -> tuple[Any, Any]:
    """The node's result in the plain run and in the noisy run."""
    if effects.draws(node):
        with effects.restoring(effects.generators_on(device)):
            result = evaluate(node, noisy, device)
        return evaluate(node, plain, device), result
    exact = evaluate(node, plain, device)
    if isinstance(exact, torch.Tensor) and not is_inexact(exact.dtype):
        return exact, exact
    operands = {ref.index: noisy[ref.index] for ref in node.refs()}
    if base_name(node.op) in _SUMS:
        return exact, _summed_accurately(node, operands, device).to(exact.dtype)
    if base_name(node.op) not in PRODUCTS or any(
        t.dtype != torch.float32 for t in operands.values()
    ):
        return exact, evaluate(node, noisy, device)
    wide: Any = {index: tensor.double() for index, tensor in operands.items()}
    result = evaluate(node, wide, device)
    if isinstance(result, torch.Tensor):
        return exact, result.float()
    return exact, [None if each is None else each.float() for each in result]


def _summed_accurately(
    node: Node, operands: dict[int, torch.Tensor], device: torch.device
) -> torch.Tensor:
    """A reduction in float64, through `sum`, which adds pairwise where `dot` and `norm` do not."""
    wide: Any = {i: t if t.is_complex() else t.double() for i, t in operands.items()}
    name, arguments = base_name(node.op), map_refs(named_arguments(node), lambda r: wide[r.index])
    first, order = arguments["self"], arguments.get("ord", arguments.get("p"))
    if name in ("dot", "vdot") and not first.is_complex():
        return torch.mul(*arguments.values()).sum()
    if order in (1, 2):
        dims, keeps = arguments.get("dim") or range(first.ndim), arguments.get("keepdim", False)
        return first.abs().pow(order).sum(tuple(dims), keeps).pow(1 / order)
    return evaluate(node, operands if arguments.get("dtype") else wide, device)  # type: ignore[arg-type]


def _without_jumps(noisy: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Undo the noise where it pushed a value across a discontinuity, such as that of `floor`."""
    if not exact.numel():
        return exact
    small = torch.finfo(exact.dtype).eps ** 0.5 * exact.abs().nan_to_num(0.0, 0.0, 0.0).max()
    return torch.where((noisy - exact).abs() <= small, noisy, exact)


class _Noise:
    """Multiplies values by 1 ± eps. Slices of one random pool cost far less than new draws."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._pools: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}

    def added(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not is_inexact(value.dtype):
            return value
        key, size = (_torch.real_dtype(value.dtype), value.device), value.numel()
        if key not in self._pools or len(self._pools[key]) < size + _POOL_SLACK:
            generator = torch.Generator(value.device).manual_seed(self._random.getrandbits(32))
            bits = torch.empty(size + 2 * _POOL_SLACK, dtype=key[0], device=value.device)
            eps = torch.finfo(key[0]).eps
            self._pools[key] = bits.random_(2, generator=generator).mul_(2 * eps).add_(1 - eps)
        start = self._random.randrange(_POOL_SLACK)
        return value * self._pools[key][start : start + size].view(value.shape)
