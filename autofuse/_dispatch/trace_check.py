"""Two checks that a new trace reproduces the user's function. Either raises Refusal if it fails."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._capture import tracer
from autofuse._capture.refusal import Refusal
from autofuse._capture.steps import ROOTS
from autofuse._graph import effects
from autofuse._graph.graph import Ref, TensorSpec
from autofuse._graph.memory import copy_inputs
from autofuse._graph.operators import evaluate
from autofuse._graph.replay import replay_tape
from autofuse._options import strict
from autofuse._tuning import probes
from autofuse._tuning.validity import constrained_inputs
from autofuse._tuning.verify import Verifier, Wrong, uncheckable_dtype


def check_tape(traced: tracer.Traced) -> None:
    """A replay of the recorded operators must give the values and strides that tracing gave."""
    trace = traced.trace
    graph, device = trace.graph, trace.device()
    if dtype := uncheckable_dtype(graph):
        raise Refusal(
            f"it takes or gives {dtype}, in which no result can be checked",
            "Convert to a wider dtype outside the function",
        )
    with _torch.tuning_state(), effects.generators_kept(graph, device):
        job = Job(graph, trace.graph_inputs(traced.values), device)
        inputs = copy_inputs(job.inputs)
        outputs = replay_tape(graph, device)(*inputs)
        known: dict[Ref, Any] = dict(zip(trace.inputs, inputs, strict=False))
        for index, (op, args, is_effect) in enumerate(trace.steps, len(ROOTS)):
            if op == "output":
                known[Ref(index)] = outputs[args[0]]
            elif op == "view" and is_effect and args[0] in known:
                known[Ref(index)] = evaluate(args[1], [known[args[0]]], device)
        verifier = Verifier(job, None)
        try:
            for expected, ref in traced.results:
                if (actual := known.get(ref)) is None:
                    continue
                if _layout(actual) != _layout(expected):
                    raise Wrong(f"it gives {TensorSpec.of(actual)} for {TensorSpec.of(expected)}")
                if not (effects.has_draws(graph) or torch.equal(actual, expected)):
                    verifier.compare(actual, expected.detach(), probes.REAL, None)
        except Wrong as error:
            _refuse(str(error))


def check_on_other_data(roots: Sequence[Any], traced: tracer.Traced) -> None:
    """Tracing again on other values must give the same Graph, or one was baked into it."""
    # Other values might make a bad index, or take another branch.
    if constrained_inputs(traced.trace.graph) or traced.trace.has_condition:
        return
    again = tracer.trace_with(roots, traced.hints, traced.stop, perturbs=True)[0].trace
    has_raised = again.split_point and again.split_point.is_error
    if again.graph_text != traced.trace.graph_text and not has_raised:
        _refuse("its operators depend on the data")


def _refuse(reason: str) -> None:
    assert not strict(), reason
    raise Refusal(
        f"its trace does not reproduce it: {reason}",
        "Look for a tensor whose data reach Python in an unusual way",
    )


def _layout(tensor: torch.Tensor) -> Sequence[Any]:
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, tensor.dtype, tensor.device, strides if tensor.numel() else None
