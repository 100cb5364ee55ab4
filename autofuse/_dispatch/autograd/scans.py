"""A whole run of a loop as one node of autograd's graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from autofuse import _torch
from autofuse._capture.refusal import Refusal
from autofuse._dispatch.autograd.checkpoints import (
    CheckpointedScan,
    ForwardResult,
    LoopGradients,
    StepRange,
    store_rows,
)
from autofuse._dispatch.autograd.lazy_graphs import LazyGraphs
from autofuse._dispatch.loops import interrupts
from autofuse._errors import raising_as_is
from autofuse._gradients.dependence import Dependence, mask_of, members, needing_gradients
from autofuse._gradients.scan import Scan
from autofuse._gradients.scan_loops import StepGradient
from autofuse._graph.memory import restrided
from autofuse._units import amount


class ScanResult(NamedTuple):
    done: int
    #: For each output of the body: its value in the last step, or a list or block of all steps'.
    outputs: Sequence[Any] = ()
    #: What the next step raised.
    error: Exception | None = None


class FusedScan:
    def __init__(
        self, scan: Scan, first: Sequence[Any], needing: Collection[int], passes: LazyGraphs
    ) -> None:
        """`first` are the inputs of one step, and `needing` those that need gradients."""
        self._scan, self._device = scan, passes.device
        self._lists = set(scan.rows) - scan.blocks
        self.dependence = dependence = Dependence(scan, first, needing, self._device)
        #: For the report: how the latest run used memory.
        self.note = self._held = ""
        self.step = None
        if dependence.outputs:
            self.step = StepGradient(scan, dependence, dependence.outputs, first, self._device)
        self.sweeps = CheckpointedScan(scan, self.step.to_save() if self.step else (), passes)
        self._reversers: dict[int, Callable[..., None] | None] = {}

    def __call__(self, count: int, inputs: Sequence[Any], may_be_cut: bool = True) -> ScanResult:
        """With `may_be_cut`, Ctrl-C ends the run early."""
        scan, has_hooks = self._scan, _torch.saves_through_hooks()
        inputs = [self._taken(position, each) for position, each in enumerate(inputs)]
        stops_now = interrupts.is_pending if may_be_cut else bool
        plain = [each.detach() if torch.is_tensor(each) else each for each in inputs]
        with torch.no_grad(), _torch.without_autocast():
            # Hooks decide where saved tensors go, so they are given all that is kept: the inputs.
            sweep = self.sweeps.forward(count, plain, not has_hooks, stops_now)
            if not (done := sweep.done):
                return ScanResult(0, error=sweep.error)
            outputs = [sweep.outputs[n] for n in range(scan.lasts.stop)]
            for n in filter(self.sweeps.is_shared, (*range(len(scan.state)), *scan.lasts)):
                outputs[n] = outputs[n].clone()
            for n in scan.blocks:
                outputs[n] = outputs[n][0].data if len(outputs[n]) == 1 else torch.cat(outputs[n])
        groups = self.dependence.groups(needing := needing_gradients(inputs))
        steps = self.dependence.outputs_by_step(needing, done)
        for sources, group in groups.items():
            self._describe(sweep)
            ranges = None if has_hooks else list(sweep.ranges)
            given = (x if sources >> n & 1 else plain[n] for n, x in enumerate(inputs))
            results, constant = self._flattened(outputs, group, steps)
            with raising_as_is():
                call = self, group, done, ranges, results, constant
                attached = _torch.bare_apply(_AttachScan)(call, *given)
            for output, value in self.by_output(attached, group, done).items():
                outputs[output] = value
        return ScanResult(done, outputs, sweep.error)

    def _flattened(
        self, outputs: Sequence[Any], group: Sequence[int], steps: Sequence[int]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """A group's tensors, and those that need no gradient, as before a source reaches them."""
        results: list[torch.Tensor] = []
        constant: list[torch.Tensor] = []
        for output in group:
            is_row = output in self._lists
            results += (values := outputs[output] if is_row else [outputs[output]])
            masks = steps if is_row else steps[-1:]
            if output in self._scan.blocks:
                masks = [functools.reduce(operator.or_, steps)]
            constant += [
                x for x, mask in zip(values, masks, strict=False) if not mask >> output & 1
            ]
            constant += () if masks[-1] >> output & 1 else values[len(masks) :]
        return results, constant

    def by_output(self, flat: Sequence[Any], group: Sequence[int], count: int) -> dict[int, Any]:
        found, start = {}, 0
        for output in group:
            is_row = output in self._lists
            found[output] = flat[start : start + count] if is_row else flat[start]
            start += count if is_row else 1
        return found

    def _taken(self, position: int, value: Any) -> Any:
        """An input in the kernels' layout. With gradients a copy, as the user may change theirs."""
        if (spec := self._scan.body.inputs[position]) is None:
            return value
        if position in self._scan.sliced:
            return value.contiguous()  # it is a copy already
        laid_out = restrided(value, spec.stride)
        return value.clone() if self.step and laid_out is value else laid_out

    def _describe(self, sweep: ForwardResult) -> None:
        self._held = f"the gradient of {sweep.done:,} steps holds {amount(sweep.held_bytes, 'B')}"
        if sweep.ranges[0].history is not None:
            self.note = f"{self._held}, and computes nothing twice"
        else:
            count = len(sweep.ranges)
            whole = amount(sweep.done * self.sweeps.step_bytes, "B")
            self._held += f" in {count} checkpoint{'s' * (count > 1)}"
            self._held += f", in place of a history of {whole}"
            self.note = f"{self._held}. The backward pass computes the steps again"

    def backward(
        self, whole: StepRange, ranges: list[StepRange] | None, incoming: dict[int, Any]
    ) -> list[torch.Tensor | None]:
        """`incoming` has the tangents of some outputs, as LoopGradients has them."""
        outputs, reached, is_regular = self._follow(incoming, whole.count)
        if not outputs:
            return [None] * len(whole.inputs)
        each = (incoming[n] if n in self._lists else [incoming[n]] for n in incoming)
        present = next(x for values in each for x in values if x is not None)
        gradients = LoopGradients(dict(incoming), whole.count)
        if torch.is_grad_enabled() or _torch.active_transform() or not _torch.is_plain(present):
            self._by_autograd(gradients, whole)
            return [gradients.found.get(n) for n in range(len(whole.inputs))]
        whole.inputs = [each.detach() if torch.is_tensor(each) else each for each in whole.inputs]
        with _torch.without_autocast():
            if reverse := self._reverser(outputs, whole):
                self._sweep(ranges or [whole], functools.partial(reverse, gradients), True)
            # Zeros stood in for the gradients that some steps lack, and zero times inf is NaN.
            if not reverse or not (is_regular or not _has_nan(gradients.found.values())):
                gradients = LoopGradients(dict(incoming), whole.count)
                self._sweep([whole], functools.partial(self._by_autograd, gradients), False)
        return [
            gradients.found.get(n) if reached >> n & 1 else None for n in range(len(whole.inputs))
        ]

    def _sweep(self, ranges: list[StepRange], reverse: Any, needs_history: bool) -> None:
        count = sum(each.count for each in ranges)
        if (again := self.sweeps.backward(ranges, reverse, needs_history)) > count:
            times = f"{again / count:.1f} times more"
            self.note = f"{self._held}. The backward pass computes the steps {times}"

    def _follow(self, incoming: dict[int, Any], count: int) -> tuple[int, int, bool]:
        """Follow the incoming gradients back through the steps.

        Returns the outputs that get a gradient in some step and the inputs that are reached, as bit
        masks, and whether the same outputs get one in every step.
        """
        scan, dependence = self._scan, self.dependence
        rows, always = [0] * count, 0
        for output in (n for n in incoming if n in scan.rows):
            given = incoming[output] if output in self._lists else [incoming[output]]
            present = [row is not None for row in given]
            if all(present):
                always |= 1 << output
            elif any(present):
                rows = [
                    mask | is_there << output for mask, is_there in zip(rows, present, strict=True)
                ]
        singles = (n for n, each in incoming.items() if n not in scan.rows and each is not None)
        later, inputs, anywhere, seen = mask_of(singles), 0, 0, set[int]()
        is_uniform = not any(rows)
        for own in reversed(rows):
            outputs = (later | own | always) & dependence.outputs
            inputs, following = dependence.reached(outputs)
            seen.add(outputs)
            anywhere |= inputs
            if is_uniform and following == later:
                break
            later = following
        state = mask_of(scan.state)
        outputs = dependence.closure(mask_of(n for each in seen for n in members(each)))
        return outputs, inputs & state | anywhere & ~state, seen == {outputs}

    def _reverser(self, outputs: int, whole: StepRange) -> Callable[..., None] | None:
        if outputs not in self._reversers:
            scan, step = self._scan, self.step
            try:
                if outputs != self.dependence.outputs:
                    first = scan.at_step(whole.inputs, 0)
                    step = StepGradient(scan, self.dependence, outputs, first, self._device)
                self._reversers[outputs] = self.sweeps.reverser(step) if step else None
            except Refusal:
                self._reversers[outputs] = None
        return self._reversers[outputs]

    def _by_autograd(self, gradients: LoopGradients, span: StepRange) -> None:
        """Eager's own backward pass, which can be differentiated again."""
        scan, create_graph = self._scan, torch.is_grad_enabled()
        steps, wanted = range(span.first, span.first + span.count), self.dependence.inputs
        starts, incoming = list(span.inputs), gradients.incoming
        with torch.enable_grad(), _torch.without_autocast(), _torch.without_saved_tensor_hooks():
            for n in members(wanted):
                value = (
                    starts[n] if starts[n].requires_grad else starts[n].detach().requires_grad_()
                )
                starts[n] = value[steps.start : steps.stop] if n in scan.sliced else value
            rows = {
                n: starts[n].unbind() if wanted >> n & 1 else starts[n][steps.start : steps.stop]
                for n in scan.sliced
            }
            inputs, pairs = starts, []
            for offset, step in enumerate(steps):
                given = [rows[n][offset] if n in rows else each for n, each in enumerate(inputs)]
                outputs = scan.step(given, self._device)
                pairs += [
                    (outputs[n], incoming[n][step])
                    for n in scan.rows
                    if incoming.get(n) is not None
                ]
                inputs = scan.advanced(inputs, outputs)
            singles = [
                *range(len(scan.state)),
                *(scan.lasts if steps.stop == gradients.count else ()),
            ]
            pairs += [(outputs[n], incoming.get(n)) for n in singles]
            pairs = [(end, seed) for end, seed in pairs if seed is not None and end.requires_grad]
            found: Any = [None] * len(members(wanted))
            if pairs:
                ends, seeds = zip(*pairs, strict=True)
                leaves = [starts[n] for n in members(wanted)]
                found = torch.autograd.grad(
                    ends, leaves, seeds, None, create_graph, allow_unused=True
                )
        for position, value in zip(members(wanted), found, strict=True):
            if position in scan.state:
                gradients.incoming[scan.state.index(position)] = gradients.found[position] = value
            elif value is not None and position in scan.sliced:
                store_rows(gradients, position, span, value)
            elif value is not None:
                total = gradients.found.get(position)
                gradients.found[position] = value if total is None else total + value


def _has_nan(tensors: Collection[torch.Tensor]) -> bool:
    """It waits only once for each device."""
    sums: dict[torch.device, Any] = {}
    for each in tensors:
        sums[each.device] = sums.get(each.device, 0) + each.sum()
    return any(total.isnan() for total in sums.values())


class _AttachScan(torch.autograd.Function):
    """Gives results that are already computed their place in autograd's graph."""

    @staticmethod
    def forward(context: Any, call: tuple[Any, ...], *inputs: Any) -> tuple[torch.Tensor, ...]:
        context.scan, context.group, context.count, context.ranges, results, constant = call
        context.others = [each.stride() if torch.is_tensor(each) else each for each in inputs]
        context.save_for_backward(*filter(torch.is_tensor, inputs))
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    @_torch.hide_from_dynamo
    def backward(context: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        saved, ranges = iter(context.saved_tensors), context.ranges
        # A hook may give a tensor back in another layout.
        inputs = [restrided(next(saved), x) if type(x) is tuple else x for x in context.others]
        if ranges and _torch.graph_is_kept and _torch.graph_is_kept():
            ranges = list(ranges)
        else:  # a further backward pass computes the steps again
            context.ranges = None
        incoming = context.scan.by_output(tangents, context.group, context.count)
        found = context.scan.backward(StepRange(0, context.count, inputs), ranges, incoming)
        needed = zip(found, context.needs_input_grad[1:], strict=True)
        return (None, *(gradient if is_needed else None for gradient, is_needed in needed))
