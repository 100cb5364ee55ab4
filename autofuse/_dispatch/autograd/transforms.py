"""Calls under `torch.vmap` and `torch.func.grad`, `vjp` and `jacrev`.

Torch takes off one transform at a time, and asks for an operation's batched form or for its
gradient. Each of those is an operation again, and the last one runs on plain tensors.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._dispatch.autograd.scans import FusedScan, ScanResult
from autofuse._gradients import batching
from autofuse._gradients.dependence import Dependence, needing_gradients
from autofuse._gradients.scan import Scan
from autofuse._graph.analysis import is_inexact
from autofuse._graph.graph import Ref

#: Compiles a Scan, given the inputs of one step and the positions of those that need gradients.
Fuse = Callable[[Scan, Sequence[Any], Sequence[int]], FusedScan]


class TransformableOp(abc.ABC):
    """A pure function of tensors and numbers, which gives tensors."""

    #: Where a batch goes among the axes of each input, and of each output.
    input_axes: list[int]
    output_axes: list[int]

    @abc.abstractmethod
    def run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        """On plain tensors, which autograd may follow."""

    @abc.abstractmethod
    def batched(
        self, inputs: Sequence[Any], has_batch: Sequence[bool], size: int
    ) -> tuple[TransformableOp, list[Any], list[bool]]:
        """Its form for a batch, the inputs for that, and which of its outputs have the batch."""

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if _torch.are_transforms_active():
            return _ApplyOp.apply(self, *inputs)
        return self.run(*map(_torch.unwrap_if_dead, inputs))

    def _expanded(
        self, inputs: Sequence[Any], has_batch: Sequence[bool], wanted: Sequence[bool], size: int
    ) -> list[Any]:
        return [
            x.unsqueeze(axis).expand(*x.shape[:axis], size, *x.shape[axis:]) if want > has else x
            for x, axis, has, want in zip(inputs, self.input_axes, has_batch, wanted, strict=True)
        ]


class _ScanVariants:
    """The compiled and the batched forms of one Scan, which all its runs share."""

    def __init__(self, scan: Scan, fuse: Fuse, device: torch.device) -> None:
        self.scan, self.fuse, self.device = scan, fuse, device
        self.fused: dict[tuple[int, ...], FusedScan] = {}
        self.batched: dict[Any, _ScanVariants] = {}


class _ScanOp(TransformableOp):
    def __init__(self, forms: _ScanVariants, count: int) -> None:
        self._forms, self._count, scan = forms, count, forms.scan
        self.input_axes = [int(n in scan.sliced) for n in range(len(scan.body.inputs))]
        self.output_axes = [int(n in scan.rows) for n in range(scan.lasts.stop)]

    def run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        forms, scan = self._forms, self._forms.scan
        needing = tuple(n for n, each in enumerate(inputs) if getattr(each, "requires_grad", False))
        if (needing := needing * torch.is_grad_enabled()) not in forms.fused:
            forms.fused[needing] = forms.fuse(scan, scan.at_step(inputs, 0), needing)
        scanned = forms.fused[needing](self._count, inputs, may_be_cut=False)
        if scanned.error:
            raise scanned.error
        return tuple(scanned.outputs)

    def batched(
        self, inputs: Sequence[Any], has_batch: Sequence[bool], size: int
    ) -> tuple[TransformableOp, list[Any], list[bool]]:
        forms, scan = self._forms, self._forms.scan
        values = batching.batched_values(scan, [n for n, has in enumerate(has_batch) if has])
        wanted = [Ref(n) in values for n in range(len(inputs))]
        inputs = self._expanded(inputs, has_batch, wanted, size)
        if (key := (*wanted, size)) not in forms.batched:
            first = [_plain(each) for each in scan.at_step(inputs, 0)]
            with _torch.without_transforms():
                over_batch = batching.batched_scan(scan, values, first, size, forms.device)
            forms.batched[key] = _ScanVariants(over_batch, forms.fuse, forms.device)
        outputs = [*map(Ref, scan.state), *scan.body.outputs[len(scan.state) : scan.lasts.stop]]
        return _ScanOp(forms.batched[key], self._count), inputs, [ref in values for ref in outputs]


def _plain(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    sample = _torch.first_sample(value)
    with _torch.tuning_state():
        return sample.detach().clone(memory_format=torch.contiguous_format)


class _GradientOp(TransformableOp):
    """From an operation's inputs and some outputs' tangents to the wanted inputs' gradients.

    It runs the operation again, since under `jacrev` that is for another batch.
    """

    def __init__(self, inner: TransformableOp, outputs: list[int], wanted: list[int]) -> None:
        self._inner, self._outputs, self._wanted = inner, outputs, wanted
        self.input_axes = [*inner.input_axes, *(inner.output_axes[n] for n in outputs)]
        self.output_axes = [inner.input_axes[n] for n in wanted]

    def run(self, *given: Any) -> Sequence[torch.Tensor]:
        count = len(self._inner.input_axes)
        inputs, tangents = list(given[:count]), given[count:]
        again = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in given)
        with torch.enable_grad(), _torch.without_saved_tensor_hooks():
            for n, each in enumerate(inputs):
                if torch.is_tensor(each) and again and each.requires_grad:
                    inputs[n] = each.view_as(each)
                elif torch.is_tensor(each):
                    inputs[n] = each.detach().requires_grad_(n in self._wanted)
            outputs = self._inner.run(*inputs)
        pairs = zip((outputs[n] for n in self._outputs), tangents, strict=True)
        seeds = {end: tangent for end, tangent in pairs if end.requires_grad}
        leaves = [inputs[n] for n in self._wanted]
        found: Any = [None] * len(leaves)
        if seeds:
            found = torch.autograd.grad(
                [*seeds], leaves, [*seeds.values()], None, again, True, True
            )
        pairs = zip(found, leaves, strict=True)
        return tuple(torch.zeros_like(leaf) if each is None else each for each, leaf in pairs)

    def batched(
        self, inputs: Sequence[Any], has_batch: Sequence[bool], size: int
    ) -> tuple[TransformableOp, list[Any], list[bool]]:
        count = len(self._inner.input_axes)
        wanted = [has or n in self._wanted or n >= count for n, has in enumerate(has_batch)]
        inputs = self._expanded(inputs, has_batch, wanted, size)
        inner, own, _ = self._inner.batched(inputs[:count], wanted[:count], size)
        gradient = _GradientOp(inner, self._outputs, self._wanted)
        return gradient, [*own, *inputs[count:]], [True] * len(self._wanted)


class _ApplyOp(torch.autograd.Function):
    @staticmethod
    def forward(operation: TransformableOp, *inputs: Any) -> Any:
        results, taken = [], set(map(id, inputs))
        for each in operation.run(*inputs):  # a gradient may be a tangent, or another gradient
            results.append(each.clone() if id(each) in taken else each)
            taken.add(id(each))
        return tuple(results)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.operation, *given = inputs
        context.others = [None if torch.is_tensor(each) else each for each in given]
        context.save_for_backward(*filter(torch.is_tensor, given))
        context.save_for_forward(*filter(torch.is_tensor, given))
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *tangents: Any) -> Any:
        inputs = _inputs_of(context)
        outputs = [n for n, each in enumerate(tangents) if each is not None]
        wanted = [n for n, is_needed in enumerate(context.needs_input_grad[1:]) if is_needed]
        gradient = _GradientOp(context.operation, outputs, wanted)
        found = dict(zip(wanted, gradient(*inputs, *(tangents[n] for n in outputs)), strict=True))
        return (None, *map(found.get, range(len(inputs))))

    @staticmethod
    def jvp(context: Any, _: Any, *tangents: Any) -> Any:
        """As for `jvp` of a function that `vjp` gave. A gradient's own gradient is a `jvp`."""
        inputs, operation = _inputs_of(context), context.operation
        wanted = [n for n, each in enumerate(tangents) if each is not None]
        results = operation(*inputs)
        outputs = [n for n, each in enumerate(results) if is_inexact(each.dtype)]
        seeds = list(range(len(inputs), len(inputs) + len(outputs)))
        twice = _GradientOp(
            _GradientOp(operation, outputs, wanted), list(range(len(wanted))), seeds
        )
        zeros = (torch.zeros_like(results[n]) for n in outputs)
        found = dict(
            zip(outputs, twice(*inputs, *zeros, *(tangents[n] for n in wanted)), strict=True)
        )
        return tuple(map(found.get, range(len(results))))

    @staticmethod
    def vmap(info: Any, in_dims: Any, operation: TransformableOp, *inputs: Any) -> Any:
        has_batch = [type(axis) is int for axis in in_dims[1:]]
        moves = zip(inputs, in_dims[1:], operation.input_axes, strict=True)
        moved = [x.movedim(old, new) if type(old) is int else x for x, old, new in moves]
        batched, given, outputs = operation.batched(moved, has_batch, info.batch_size)
        axes = zip(batched.output_axes, outputs, strict=True)
        return tuple(batched(*given)), tuple(axis if has else None for axis, has in axes)


def _inputs_of(context: Any) -> list[Any]:
    saved = iter(context.saved_tensors)
    return [next(saved) if each is None else each for each in context.others]


class TransformedScan:
    """Takes the place of a FusedScan, on wrapped tensors."""

    def __init__(
        self, scan: Scan, dependence: Dependence, fuse: Fuse, device: torch.device
    ) -> None:
        self._lists, self._dependence = set(scan.rows) - scan.blocks, dependence
        self._forms = _ScanVariants(
            dataclasses.replace(scan, blocks=frozenset(scan.rows)), fuse, device
        )

    def __call__(self, count: int, inputs: Sequence[Any]) -> ScanResult:
        run, needing = _ScanOp(self._forms, count), needing_gradients(inputs)
        if needing:  # they are saved, and the caller may go on to change them
            inputs = [
                x.clone() if torch.is_tensor(x) and not _torch.is_leaf_or_its_view(x) else x
                for x in inputs
            ]
        outputs: list[Any] = []
        for sources, group in (self._dependence.groups(needing) or {0: []}).items():
            others = needing & ~sources
            results = run(*(x.detach() if others >> n & 1 else x for n, x in enumerate(inputs)))
            outputs = outputs or [each.detach() if needing else each for each in results]
            for output in group:
                outputs[output] = results[output]
        for output in self._lists:
            outputs[output] = _rows_of(outputs[output])
        return ScanResult(count, outputs)


def _rows_of(block: torch.Tensor) -> Sequence[torch.Tensor]:
    """Copies, since autograd forbids changing the views that `unbind` gives."""
    return [row.clone() for row in block.unbind()]
