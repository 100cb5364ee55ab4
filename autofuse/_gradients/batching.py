"""Rewrite a Scan to run a batch of samples, as `torch.vmap` would.

u: [n], c: [n];  u + c * u.roll(1, 0)    →    u: [batch, n], c: [n];  u + c * u.roll(1, 1)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._gradients.adjoint import recording_of
from autofuse._gradients.scan import Scan
from autofuse._graph.graph import GETITEM, Node, Ref
from autofuse._graph.operators import base_name, evaluate, named_arguments, overload
from autofuse._graph.rewrite import with_all_results


def batched_values(scan: Scan, inputs: Collection[int]) -> set[Ref]:
    """The values that differ between samples in some step, if these inputs differ in the first."""
    found, count = set(map(Ref, inputs)), -1
    while len(found) > count:
        count = len(found)
        for ref, node in scan.body.numbered_nodes():
            found.update([] if found.isdisjoint(node.refs()) else [ref])
        pairs = zip(scan.state, scan.body.outputs, strict=False)
        found.update(Ref(position) for position, ref in pairs if ref in found)
    return found


def batched_scan(
    scan: Scan, values: Collection[Ref], inputs: Sequence[Any], size: int, device: torch.device
) -> Scan:
    """The Scan in which `values` have a leading batch axis. `inputs` are one step's, and
    contiguous.
    """
    body, known = scan.body, [torch.clone(x) if torch.is_tensor(x) else x for x in inputs]
    recorder, scalar_tensors = recording_of(body, known, (), device)
    recorder.keep_dependences()
    with _torch.tuning_state(), _torch.dispatch_mode(recorder.run):
        for ref, node in body.numbered_nodes():
            if ref in scalar_tensors:
                known.append(scalar_tensors[ref])
            elif ref in values and node.op != GETITEM:
                known.append(_over_batch(node, known, values, size, device))
            else:
                known.append(evaluate(node, known, device))
        outputs = [known[ref.index] for ref in body.outputs]
        for output, position in enumerate(scan.state):
            outputs[output] = outputs[output].expand(known[position].shape)
        outputs = [each.clone(memory_format=torch.contiguous_format) for each in outputs]
    graph = recorder.finish([recorder.view(each).buffer for each in outputs])
    return dataclasses.replace(scan, body=with_all_results(graph))


def _over_batch(
    node: Node, known: Sequence[Any], batched: Collection[Ref], size: int, device: torch.device
) -> Any:
    # vmap would turn these into general scatters, which fuse badly.
    if base_name(node.op) in ("slice_scatter", "select_scatter"):
        whole, part, dim, *rest = named_arguments(node).values()
        pair = (known[r.index] for r in (whole, part))
        pair = (
            x if r in batched else x.expand(size, *x.shape)
            for r, x in zip((whole, part), pair, strict=True)
        )
        return overload(node.op)(*pair, dim + (dim >= 0), *rest)
    operands = [ref.index for ref in dict.fromkeys(node.refs()) if ref in batched]

    def on_one_sample(*samples: Any) -> Any:
        given = dict(zip(operands, samples, strict=True))
        values: Any = {ref.index: given.get(ref.index, known[ref.index]) for ref in node.refs()}
        return evaluate(node, values, device)

    return torch.vmap(on_one_sample)(*(known[index] for index in operands))
