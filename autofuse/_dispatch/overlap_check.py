"""Checks on every call that no input which a Graph writes to shares memory with another input."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from autofuse import _torch
from autofuse._graph.graph import TensorSpec
from autofuse._graph.memory import byte_span, may_overlap
from autofuse._graph.source import Source, tuple_of

#: With more inputs, a test for each pair takes longer than sorting their addresses.
_MOST_TESTED_IN_PAIRS = 6

_may_overlap = functools.lru_cache(1024)(may_overlap)


@dataclass(frozen=True)
class OverlapCheck:
    #: The inputs that are not empty, by position.
    specs: dict[int, TensorSpec] = field(default_factory=dict)
    written: frozenset[int] = frozenset()
    #: Whether they are DTensors or under a transform, so that `data_ptr` cannot be called on them.
    are_wrapped: bool = False

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], written: frozenset[int]) -> OverlapCheck:
        shards = [_torch.memory_of(x) if _torch.is_dtensor(x) else x for x in tensors]
        specs = {n: TensorSpec.of(each) for n, each in enumerate(shards) if each.numel()}
        are_wrapped = _torch.are_transforms_active() or any(map(_torch.is_dtensor, tensors))
        return OverlapCheck(specs, written, are_wrapped)

    @property
    def is_needed(self) -> bool:
        return bool(self.written) and len(self.specs) > 1

    def _matters(self, first: int, second: int) -> bool:
        is_written = first in self.written or second in self.written
        return is_written and self.specs[first].device == self.specs[second].device

    def condition(self, source: Source, tensors: list[str]) -> str:
        """Source code that is true if the tensors, given as variables, do overlap."""
        if self.are_wrapped:
            return f"{source.name(self.finds_overlap)}({tuple_of(tensors)})"
        address = {index: source.assign(f"{tensors[index]}.data_ptr()") for index in self.specs}
        if len(address) > _MOST_TESTED_IN_PAIRS:
            # A solver's tensors stay where they are, or take turns in a few places.
            remembered = functools.lru_cache(32)(self._overlap_at)
            return f"{source.name(remembered)}({tuple_of(address.values())})"
        tests = []
        for first, second in itertools.combinations(self.specs, 2):
            if self._matters(first, second):
                one, other = self.specs[first], self.specs[second]
                exact = functools.lru_cache(16)(functools.partial(may_overlap, one, other))
                distance = f"{address[second]} - {address[first]}"
                near = f"-{byte_span(other)} < {distance} < {byte_span(one)}"
                tests.append(f"({near} and {source.name(exact)}({distance}))")
        return " or ".join(tests) or "False"

    def finds_overlap(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._overlap_at(
            tuple(_torch.memory_of(tensors[index]).data_ptr() for index in self.specs)
        )

    @functools.cached_property
    def _spans(self) -> list[int]:
        return [byte_span(spec) for spec in self.specs.values()]

    def _overlap_at(self, addresses: tuple[int, ...]) -> bool:
        reaching: list[tuple[int, int, int]] = []
        for start, span, index in sorted(zip(addresses, self._spans, self.specs, strict=True)):
            reaching = [each for each in reaching if each[0] + each[1] > start]
            for other_start, _, other in reaching:
                if self._matters(other, index) and _may_overlap(
                    self.specs[other], self.specs[index], start - other_start
                ):
                    return True
            reaching.append((start, span, index))
        return False
