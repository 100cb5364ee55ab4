"""What some operators do beside their results: draw random numbers, or keep running statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from autofuse._graph.graph import Graph, Node, Ref
from autofuse._graph.operators import base_name, named_arguments, schema_of

#: In training mode they change their running statistics, though their schemas do not say so.
#: Each has its pure form, which runs the same kernel and returns the new statistics last.
BATCH_NORMS = {
    "aten.native_batch_norm.default": "aten._native_batch_norm_legit_functional.default",
    "aten.cudnn_batch_norm.default": "aten._batch_norm_with_update_functional.default",
}
_GENERATOR_STATES = ("philox_seed", "philox_offset", "rng_state")
_DROPOUTS = ("aten.native_dropout.default", "aten.bernoulli.p", "aten.bernoulli_.float")


def is_attention(op: str) -> bool:
    return base_name(op).startswith("_scaled_dot_product_")


def draws(node: Node) -> bool:
    """Whether it takes numbers from the default generator, as dropout does.

    Such nodes must all run, once and in order, even if nothing reads them.
    """
    if is_attention(node.op):
        return (
            not base_name(node.op).endswith("backward") and named_arguments(node)["dropout_p"] > 0
        )
    return node.op in _DROPOUTS


def unset_results(node: Node) -> list[int]:
    """The positions of those that hold whatever was in memory."""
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
    with contextlib.ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
        yield generators


def generators_kept(
    graph: Graph, device: torch.device
) -> contextlib.AbstractContextManager[list[torch.Generator]]:
    """Afterwards the generators that the Graph draws from, which it yields, are as they were."""
    return restoring(generators_on(device) if has_draws(graph) else [])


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
