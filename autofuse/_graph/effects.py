"""The side effects of some operators: drawing random numbers, and updating running statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.operators import base_name, named_arguments, place, schema_of
from autofuse._threads import is_only_thread

#: In training mode these operators update their running statistics, though their schemas do not say
#: so. Each maps to its pure form, which runs the same kernel and returns the new statistics last.
BATCH_NORMS = {
    "aten.native_batch_norm.default": "aten._native_batch_norm_legit_functional.default",
    "aten.cudnn_batch_norm.default": "aten._batch_norm_with_update_functional.default",
}
_GENERATOR_STATES = ("philox_seed", "philox_offset", "rng_state")
_DROPOUTS = ("aten.native_dropout.default", "aten.bernoulli.p", "aten.bernoulli_.float")


def is_attention(op: str) -> bool:
    return base_name(op).startswith("_scaled_dot_product_")


def draws(node: Node) -> bool:
    """Whether the node takes numbers from the default generator, as dropout does.

    Such nodes must all run, once and in order, even if nothing reads them.
    """
    if is_attention(node.op):
        return (
            not base_name(node.op).endswith("backward") and named_arguments(node)["dropout_p"] > 0
        )
    return node.op in _DROPOUTS


def unset_results(node: Node) -> list[int]:
    """The positions of the node's results that are uninitialised memory."""
    if not is_attention(node.op):
        return []
    unset = ("unused",) if draws(node) else ("unused", *_GENERATOR_STATES)
    return [i for i, result in enumerate(schema_of(node.op).returns) if result.name in unset]


def has_draws(graph: Graph) -> bool:
    return any(map(draws, graph.nodes))


def generators_on(device: torch.device) -> list[torch.Generator]:
    """The default generators that a call on this device can draw from."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@contextlib.contextmanager
def restoring(generators: list[torch.Generator]) -> Iterator[list[torch.Generator]]:
    """On exit, the generators return to their present states."""
    with contextlib.ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
        yield generators


def generators_kept(
    graph: Graph, device: torch.device
) -> contextlib.AbstractContextManager[list[torch.Generator]]:
    """Yields the default generators that the Graph draws from, and restores them on exit."""
    return restoring(generators_on(device) if has_draws(graph) else [])


def rewind(
    draws: Sequence[tuple[str, TensorSpec]], device: torch.device, states: Sequence[torch.Tensor]
) -> None:
    """Put the default generators back in these states, unless another thread has drawn too.

    That thread would get the same numbers twice, and with two threads the order is arbitrary
    anyway.
    """
    for generator, state in zip(generators_on(device), states, strict=True):
        twin, now = torch.Generator(generator.device).set_state(state), generator.get_state()
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            for method, spec in () if is_only_thread() else draws:
                if spec.device == generator.device.type:
                    draw(method, spec, device, twin)
        if is_only_thread() or twin.get_state().equal(now):
            generator.set_state(state)


def draw(
    method: str, spec: TensorSpec, device: torch.device, generator: torch.Generator | None = None
) -> torch.Tensor:
    """A new random tensor, as `torch.rand` or `torch.randn` gives it."""
    where = place(spec.device, device)
    empty = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=where)
    return (empty.normal_ if method == "normal_" else empty.uniform_)(generator=generator)


def running_statistics(node: Node) -> list[Ref]:
    """The operands that a batch normalisation changes."""
    if node.op not in BATCH_NORMS or not (arguments := named_arguments(node))["training"]:
        return []
    return [
        arguments[name] for name in ("running_mean", "running_var") if arguments[name] is not None
    ]


def unversioned_inputs(graph: Graph) -> set[int]:
    """The inputs that eager writes to without bumping their version counters."""
    changed = {ref.index for node in graph.tape.nodes for ref in running_statistics(node)}
    return changed.intersection(graph.written_inputs)
