"""The sliced inputs of a loop, such as `wavelet[n]`, as sequences with a tensor for each step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._graph.graph import Graph, Node, Ref, Tape, TensorSpec
from autofuse._graph.operators import evaluate, is_mutating, is_view


class Slices(Sequence[torch.Tensor]):
    """`base[key]` for each iteration, where some integers in the key change. Views are lazy."""

    def __init__(self, base: torch.Tensor, key: Sequence[Any], moving: Mapping[int, Any]) -> None:
        """`moving` maps a position in the key to its integer in each iteration."""
        self.base, self._key, self._moving = base, key, moving
        taken = [part is not None and part is not ... for part in key]
        skipped = base.ndim - sum(taken)
        #: For each of those positions: the base's axis, and the indices made non-negative.
        self._indices: dict[int, tuple[int, np.ndarray]] = {}
        is_valid: Any = True
        for place, integers in moving.items():
            axis = sum(taken[:place]) + skipped * any(part is ... for part in key[:place])
            index, extent = np.array(integers, dtype=np.int64), base.shape[axis]
            is_valid = is_valid & (index >= -extent) & (index < extent)
            self._indices[place] = axis, index % extent
        #: The sequence ends before the first index that is out of range.
        self._length = len(is_valid) if is_valid.all() else int(is_valid.argmin())

    @staticmethod
    def of_rows(block: torch.Tensor, rows: Any) -> Slices:
        return Slices(block, (0,), {0: rows})

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, iteration: Any) -> Any:
        moving = self._moving
        parts = (moving[n][iteration] if n in moving else part for n, part in enumerate(self._key))
        return self.base[tuple(parts)]

    @functools.cached_property
    def addresses(self) -> np.ndarray:
        base = self.base
        offsets: Any = sum(index * base.stride(axis) for axis, index in self._indices.values())
        return (offsets - offsets[0]) * base.element_size() + _torch.first_sample(
            self[0]
        ).data_ptr()

    def as_one_index(self, first: int, stop: int) -> tuple[torch.Tensor, Any]:
        """A view of the base, and the key that gives these iterations' slices as its rows."""
        axes, indices = zip(*self._indices.values(), strict=True)
        others = [part for place, part in enumerate(self._key) if place not in self._moving]
        view = self.base.movedim(axes, tuple(range(len(axes))))
        view = view[(*[slice(None)] * len(axes), *others)]
        if len(indices) == 1 and (np.diff(rows := indices[0][first:stop]) == 1).all():
            return view, slice(int(rows[0]), int(rows[-1]) + 1)
        return view, tuple(torch.as_tensor(i[first:stop], device=view.device) for i in indices)


class Reordered(Sequence[torch.Tensor]):
    """The tensors of `[*first, *rest]` at the positions in `order`."""

    def __init__(
        self, first: Sequence[torch.Tensor], rest: Sequence[torch.Tensor], order: np.ndarray
    ) -> None:
        self._first, self._rest, self._order = first, rest, order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, iteration: Any) -> Any:
        index, count = int(self._order[iteration]), len(self._first)
        return self._first[index] if index < count else self._rest[index - count]

    @property
    def addresses(self) -> np.ndarray:
        return np.concatenate([addresses(self._first), addresses(self._rest)])[self._order]


def addresses(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    """The `data_ptr` of each tensor."""
    if isinstance(tensors, (Slices, Reordered)):
        return tensors.addresses
    is_wrapped = _torch.are_transforms_active() or (len(tensors) and _torch.is_dtensor(tensors[0]))
    plain = map(_torch.memory_of, tensors) if is_wrapped else tensors
    return np.fromiter(map(torch.Tensor.data_ptr, plain), np.int64, len(tensors))


def packed(slices: Sequence[torch.Tensor], first: int, stop: int) -> torch.Tensor:
    """A copy of these iterations' slices, as the rows of one contiguous tensor."""
    if not isinstance(slices, Slices):
        return torch.stack(list(slices[first:stop])).contiguous()
    view, key = slices.as_one_index(first, stop)
    return view[key].clone(memory_format=torch.contiguous_format)


def unpack(slices: Sequence[torch.Tensor], first: int, rows: torch.Tensor) -> None:
    """Copy the rows back to the slices from `first` on, which must all be different."""
    if isinstance(slices, Slices):
        view, key = slices.as_one_index(first, first + len(rows))
        view[key] = rows
    else:
        for target, row in zip(slices[first:], rows, strict=False):
            target.copy_(row)


def with_input_specs(graph: Graph, specs: Mapping[int, TensorSpec]) -> Graph:
    """The same Graph for inputs with other strides. The specs of their views are updated too."""
    inputs = tuple(specs.get(position, spec) for position, spec in enumerate(graph.inputs))

    def restrided(nodes: Sequence[Node]) -> tuple[Node, ...]:
        shadows = {n: _shadow(spec) for n, spec in specs.items() if spec != graph.inputs[n]}
        result = []
        for index, node in enumerate(nodes, len(inputs)):
            first = node.args[0] if node.args else None
            if type(first) is Ref and first.index in shadows:
                if is_view(node.op):
                    shadows[index] = evaluate(node, shadows, torch.device("meta"))  # type: ignore[arg-type]
                elif is_mutating(node.op) and isinstance(node.spec, TensorSpec):
                    shadows[index] = shadows[first.index]
            if index in shadows:
                spec = dataclasses.replace(node.spec, stride=shadows[index].stride())  # type: ignore[type-var]
                node = dataclasses.replace(node, spec=spec)
            result.append(node)
        return tuple(result)

    tape = Tape(restrided(graph.tape.nodes), graph.tape.outputs)
    return dataclasses.replace(graph, inputs=inputs, nodes=restrided(graph.nodes), tape=tape)


def _shadow(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="meta")
