"""Find where gradients flow in a Scan, over any number of steps.

Sets of inputs and of outputs are bit masks, in which bit n stands for position n.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._gradients import adjoint
from autofuse._gradients.scan import Scan
from autofuse._graph.analysis import is_inexact


def mask_of(positions: Iterable[int]) -> int:
    return functools.reduce(operator.or_, (1 << position for position in positions), 0)


def members(mask: int) -> list[int]:
    return [position for position in range(mask.bit_length()) if mask >> position & 1]


class Dependence:
    def __init__(
        self, scan: Scan, inputs: Sequence[Any], needing: Collection[int], device: torch.device
    ) -> None:
        """`needing` are the inputs that need gradients in the first step."""
        self._scan = scan
        specs = enumerate(scan.body.inputs)
        inexact = [
            n for n, s in specs if s and n in (*needing, *scan.state) and is_inexact(s.dtype)
        ]
        with torch.enable_grad(), _torch.plain_operators():
            leaves = adjoint.leaves(inputs, inexact)
            edges = {_torch.gradient_edge(leaves[n]): n for n in inexact}
            outputs = scan.step(leaves, device)
        reads = [mask_of(adjoint.nearest(each.grad_fn, edges)) for each in outputs]
        #: The inputs that need gradients in some step. `outputs` is the same for the outputs.
        self.inputs, self._reads = mask_of(needing), reads
        while (wider := self.inputs | self._as_inputs(self._affected(self.inputs))) != self.inputs:
            self.inputs = wider
        self._reads = [mask & self.inputs for mask in reads]
        self.outputs = self._affected(self.inputs)
        self.reached, self.groups = functools.cache(self._reached), functools.cache(self._groups)

    def _affected(self, inputs: int) -> int:
        """The outputs that depend on these inputs, within one step."""
        return mask_of(output for output, read in enumerate(self._reads) if read & inputs)

    def _as_inputs(self, outputs: int) -> int:
        """The inputs that these outputs become in the next step."""
        return mask_of(n for output, n in enumerate(self._scan.state) if outputs >> output & 1)

    def _reached(self, outputs: int) -> tuple[int, int]:
        """The inputs that these outputs' gradients reach, and the previous step's outputs among
        them.
        """
        inputs = functools.reduce(operator.or_, (self._reads[n] for n in members(outputs)), 0)
        state = (output for output, n in enumerate(self._scan.state) if inputs >> n & 1)
        return inputs, mask_of(state) & self.outputs

    def closure(self, outputs: int) -> int:
        """The outputs that have a gradient in some step, if these have one in the last step."""
        while (wider := outputs | self.reached(outputs)[1]) != outputs:
            outputs = wider
        return outputs

    def outputs_by_step(self, inputs: int, count: int) -> list[int]:
        """For each step, the outputs that need gradients if these inputs do in the first.

        The list ends early once all later steps are alike.
        """
        masks: list[int] = []
        fixed = inputs & ~mask_of(self._scan.state)
        while len(masks) < count:
            masks.append(self._affected(inputs))
            inputs, before = fixed | self._as_inputs(masks[-1]), inputs
            if inputs == before:
                break
        return masks

    def _groups(self, needing: int) -> dict[int, list[int]]:
        """Group the outputs by which of the `needing` inputs their gradients can reach.

        Each group needs its own autograd node. Otherwise a backward pass would visit, and free, the
        graph of inputs that it has no gradient for.
        """
        groups: dict[int, list[int]] = {}
        for output in members(self.outputs):
            if sources := self.reached(self.closure(1 << output))[0] & needing:
                groups.setdefault(sources, []).append(output)
        return groups


def needing_gradients(inputs: Sequence[Any]) -> int:
    needs = (torch.is_tensor(each) and _torch.needs_gradient(each) for each in inputs)
    return mask_of(n for n, has in enumerate(needs) if has) * torch.is_grad_enabled()
