"""A whole run of a loop as one node of autograd's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from autofuse import _torch
from autofuse._capture.refusal import Refusal
from autofuse._dispatch import interrupts
from autofuse._dispatch.passes import Passes
from autofuse._dispatch.sweeps import Gradients, Stretch, Sweep, Sweeps, store_rows
from autofuse._errors import raising_as_is
from autofuse._gradients.dependence import Dependence, mask_of, members
from autofuse._gradients.scan import Scan
from autofuse._gradients.scan_loops import StepGradient
from autofuse._graph.memory import restrided
from autofuse._units import amount


class Scanned(NamedTuple):
    done: int
    #: By the body's output: its value in the last step, or for a row a sequence of all steps'.
    outputs: Sequence[Any] = ()
    #: What the next step raised.
    error: Exception | None = None


class FusedScan:
    def __init__(
        self, scan: Scan, first: Sequence[Any], needing: Collection[int], passes: Passes
    ) -> None:
        """`first` are the inputs of one step, and `needing` those that need gradients."""
        self._scan, self._device = scan, passes.device
        self.dependence = dependence = Dependence(scan, first, needing, self._device)
        #: Tells how the latest run used memory.
        self.note = ""
        self.step = None
        if dependence.outputs:
            self.step = StepGradient(scan, dependence, dependence.outputs, first, self._device)
        self.sweeps = Sweeps(scan, self.step.to_save() if self.step else (), passes)
        self._reversers: dict[int, Callable[..., None] | None] = {}

    def __call__(self, count: int, inputs: Sequence[Any], may_be_cut: bool = True) -> Scanned:
        """With `may_be_cut`, Ctrl-C ends the run early."""
        scan, has_hooks = self._scan, _torch.saves_through_hooks()
        inputs = [self._taken(position, each) for position, each in enumerate(inputs)]
        stops_now = interrupts.is_pending if may_be_cut else bool
        plain = [each.detach() if torch.is_tensor(each) else each for each in inputs]
        with torch.no_grad(), _torch.without_autocast():
            # Hooks decide where saved tensors go, so they are given all that is kept: the inputs.
            sweep = self.sweeps.forward(count, plain, not has_hooks, stops_now)
            if not (done := sweep.done):
                return Scanned(0, error=sweep.error)
            singles = [*range(len(scan.state)), *scan.lasts]
            results = [
                sweep.outputs[n].clone() if self.sweeps.is_shared(n) else sweep.outputs[n]
                for n in singles
            ]
        results += [row for output in scan.rows for row in sweep.outputs[output]]
        if self.step:
            self._describe(sweep)
            stretches = None if has_hooks else sweep.stretches
            with raising_as_is():
                results = _torch.bare_apply(_Node)((self, done, stretches, results), *inputs)
        outputs = self._by_output(results, done)
        return Scanned(done, [outputs[n] for n in range(scan.lasts.stop)], sweep.error)

    def _taken(self, position: int, value: Any) -> Any:
        """A backward pass gets copies, since eager would let the user change many of them."""
        if (spec := self._scan.body.inputs[position]) is None:
            return value
        if position in self._scan.sliced:
            return value.contiguous()  # it is a copy already
        laid_out = restrided(value, spec.stride)
        return value.clone() if self.step and laid_out is value else laid_out

    def _by_output(self, flat: Sequence[Any], count: int) -> dict[int, Any]:
        scan = self._scan
        found = dict(zip((*range(len(scan.state)), *scan.lasts), flat, strict=False))
        starts = range(len(found), len(flat), count)
        return found | {n: flat[at : at + count] for n, at in zip(scan.rows, starts, strict=True)}

    def _describe(self, sweep: Sweep) -> None:
        steps = f"the gradient of {sweep.done:,} steps holds {amount(sweep.held_bytes, 'B')}"
        if sweep.stretches[0].history is not None:
            self.note = f"{steps}, and computes nothing twice"
        else:
            whole = amount(sweep.done * self.sweeps.step_bytes, "B")
            self.note = (
                f"{steps} in {len(sweep.stretches)} checkpoints, in place of a history of {whole}. "
                "The backward pass computes the steps again"
            )

    def without_gradients(self, results: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
        """Those that need none in eager, as before a source has reached them."""
        masks, found = self.dependence.outputs_by_step(count), []
        for output, value in self._by_output(results, count).items():
            if output not in self._scan.rows:
                found += [value] * (not masks[-1] >> output & 1)
                continue
            found += [
                row for row, mask in zip(value, masks, strict=False) if not mask >> output & 1
            ]
            found += () if masks[-1] >> output & 1 else value[len(masks) :]
        return found

    def backward(
        self, whole: Stretch, stretches: list[Stretch] | None, tangents: Sequence[Any]
    ) -> list[torch.Tensor | None]:
        incoming = self._by_output(tangents, whole.count)
        outputs, reached, is_regular = self._follow(incoming, whole.count)
        gradients, present = Gradients(dict(incoming), whole.count), _first_present(tangents)
        if present is None:
            return [None] * len(whole.inputs)
        if torch.is_grad_enabled() or _torch.active_transform() or not _torch.is_plain(present):
            self._by_autograd(gradients, whole)
            return [gradients.found.get(n) for n in range(len(whole.inputs))]
        whole.inputs = [each.detach() if torch.is_tensor(each) else each for each in whole.inputs]
        with _torch.without_autocast():
            if reverse := self._reverser(outputs, whole):
                self._sweep(stretches or [whole], functools.partial(reverse, gradients), True)
            # Zeros stood in for the gradients that some steps lack, and zero times inf is NaN.
            if not reverse or not (is_regular or not _has_nan(gradients.found.values())):
                gradients = Gradients(dict(incoming), whole.count)
                self._sweep([whole], functools.partial(self._by_autograd, gradients), False)
        return [
            gradients.found.get(n) if reached >> n & 1 else None for n in range(len(whole.inputs))
        ]

    def _sweep(self, stretches: list[Stretch], reverse: Any, needs_history: bool) -> None:
        count = sum(each.count for each in stretches)
        if (again := self.sweeps.backward(stretches, reverse, needs_history)) > count:
            self.note = f"{self.note.removesuffix(' again')} {again / count:.1f} times more"

    def _follow(self, incoming: dict[int, Any], count: int) -> tuple[int, int, bool]:
        """The outputs that gradients come from, the inputs that they reach, and whether every step
        has them all.
        """
        scan, dependence = self._scan, self.dependence
        rows, always = [0] * count, 0
        for output in scan.rows:
            present = [row is not None for row in incoming[output]]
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

    def _reverser(self, outputs: int, whole: Stretch) -> Callable[..., None] | None:
        if outputs not in self._reversers:
            scan, step = self._scan, self.step
            try:
                if outputs != self.dependence.outputs:
                    first = scan.at_step(whole.inputs, 0)
                    step = StepGradient(scan, self.dependence, outputs, first, self._device)
                self._reversers[outputs] = step and self.sweeps.reverser(step)
            except Refusal:
                self._reversers[outputs] = None
        return self._reversers[outputs]

    def _by_autograd(self, gradients: Gradients, stretch: Stretch) -> None:
        """Eager's own backward pass, which can be differentiated again."""
        scan, create_graph = self._scan, torch.is_grad_enabled()
        steps, wanted = range(stretch.first, stretch.first + stretch.count), self.dependence.inputs
        starts = list(stretch.inputs)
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
                pairs += [(outputs[n], gradients.incoming[n][step]) for n in scan.rows]
                inputs = scan.advanced(inputs, outputs)
            singles = [
                *range(len(scan.state)),
                *(scan.lasts if steps.stop == gradients.count else ()),
            ]
            pairs += [(outputs[n], gradients.incoming[n]) for n in singles]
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
                store_rows(gradients, position, stretch, value)
            elif value is not None:
                total = gradients.found.get(position)
                gradients.found[position] = value if total is None else total + value


def _first_present(tangents: Sequence[Any]) -> torch.Tensor | None:
    return next((each for each in tangents if each is not None), None)


def _has_nan(tensors: Collection[torch.Tensor]) -> bool:
    """With one wait for each device."""
    sums: dict[torch.device, Any] = {}
    for each in tensors:
        sums[each.device] = sums.get(each.device, 0) + each.sum()
    return any(total.isnan() for total in sums.values())


class _Node(torch.autograd.Function):
    """Gives results that are already computed their place in autograd's graph."""

    @staticmethod
    def forward(context: Any, call: tuple[Any, ...], *inputs: Any) -> tuple[torch.Tensor, ...]:
        context.scan, context.count, context.stretches, results = call
        context.others = [each.stride() if torch.is_tensor(each) else each for each in inputs]
        context.save_for_backward(*filter(torch.is_tensor, inputs))
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*context.scan.without_gradients(results, context.count))
        return tuple(results)

    @staticmethod
    @_torch.hide_from_dynamo
    def backward(context: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        saved, stretches = iter(context.saved_tensors), context.stretches
        # A hook may give a tensor back in another layout.
        inputs = [restrided(next(saved), x) if type(x) is tuple else x for x in context.others]
        if stretches and _torch.graph_is_kept and _torch.graph_is_kept():
            stretches = list(stretches)
        else:  # a further backward pass computes the steps again
            context.stretches = None
        found = context.scan.backward(Stretch(0, context.count, inputs), stretches, tangents)
        needed = zip(found, context.needs_input_grad[1:], strict=True)
        return (None, *(gradient if is_needed else None for gradient, is_needed in needed))
