"""Find out what a torch function does with its arguments, without changing them."""

from __future__ import annotations

import contextlib
import enum
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autofuse import _torch
from autofuse._capture import allowed
from autofuse._capture.aten import check_operator, tensors_in
from autofuse._capture.raising import checks_values
from autofuse._capture.refusal import Refusal
from autofuse._graph.graph import Node, TensorSpec
from autofuse._graph.memory import may_overlap, overlaps_itself, storage_id
from autofuse._graph.operators import base_name, is_view, named_arguments


class Effect(enum.Enum):
    #: Its results are views of one operand.
    VIEWS = enum.auto()
    #: Its results are new tensors.
    COMPUTES = enum.auto()
    #: It changes one operand's values, and returns that operand or None.
    WRITES = enum.auto()


@dataclass(frozen=True)
class Outcome:
    effect: Effect
    #: Among the tensors of the arguments, the one that is viewed or written.
    operand: int = 0
    #: For each result: its shape, strides, dtype and device.
    results: tuple[tuple[Any, ...], ...] = ()
    #: What holds several results.
    container: type | None = None
    #: Whether its ATen operators raise for some values, as for an index that is out of range.
    checks_values: bool = False


_RESHAPES_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_")


def probe(
    function: Callable[..., Any], name: str, args: Any, kwargs: Any, unset: Collection[int]
) -> Outcome:
    """Raises Refusal if the function cannot wait. `unset` holds the storages without values."""
    operands = list(tensors_in((args, kwargs)))
    watcher = _Watcher(operands, unset)
    try:
        # It can warn only if it runs in the user's call.
        with _warnings_as_errors(), _torch.dispatch_mode(watcher.run):
            result = function(*args, **kwargs)
    except Exception as error:
        raise watcher.refusal or Refusal(f"`{name}` raises or warns") from error
    if watcher.refusal:  # torch's C++ swallows some exceptions
        raise watcher.refusal

    container = type(result) if isinstance(result, (tuple, list)) else None
    results = list(result) if container else [] if result is None else [result]
    read = operands[:1] if name in allowed.LIKE_ANOTHER else operands[name == "new_tensor" :]
    accounted_for = watcher.seen | set(map(id, results))
    if any(type(item) not in (torch.Tensor, torch.nn.Parameter) for item in results) or any(
        id(tensor) not in accounted_for for tensor in read
    ):
        raise Refusal(f"`{name}` hands values to Python")
    if oddity := next(filter(None, map(allowed.oddity, results)), None):
        raise Refusal(f"`{name}` gives a tensor that is {oddity}")
    storages = [storage_id(tensor) for tensor in operands]
    returned = [storage_id(tensor) for tensor in results]
    specs = tuple((r.shape, r.stride(), r.dtype, r.device) for r in results)
    if len(watcher.written) == 1 and not container:
        (written,) = watcher.written
        if result is None or result is returned_operand(args, kwargs):
            return Outcome(
                Effect.WRITES, storages.index(written), specs, None, watcher.checks_values
            )
    elif results and not watcher.written:
        if len(set(returned)) == 1 and returned[0] in storages and not watcher.computes:
            return Outcome(Effect.VIEWS, storages.index(returned[0]), specs, container)
        devices = {tensor.device for tensor in (*operands, *results) if tensor.ndim}
        is_fresh = len(set(returned) - set(storages)) == len(returned)
        if is_fresh and len(devices | {results[0].device}) == 1 and all(map(_is_plain, results)):
            return Outcome(Effect.COMPUTES, 0, specs, container, watcher.checks_values)
    raise Refusal(f"`{name}` does more than compute on one device")


class _OnThisThread(type):
    thread: int

    def __subclasscheck__(cls, _: type) -> bool:
        return threading.get_ident() == cls.thread


@contextlib.contextmanager
def _warnings_as_errors() -> Iterator[None]:
    """`catch_warnings` would reach other threads, and two at once can leave their filter behind."""
    category = _OnThisThread("AnyWarning", (Warning,), {"thread": threading.get_ident()})
    filters: Any = warnings.filters
    rule = ("error", None, category, None, 0)
    filters.insert(0, rule)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(rule)


def returned_operand(args: Any, kwargs: dict[str, Any]) -> Any:
    """What a function that writes returns, if not None."""
    return kwargs["out"] if "out" in kwargs else args[0] if args else None


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether `empty_strided` can make its like."""
    return not (
        tensor.requires_grad
        or overlaps_itself(TensorSpec.of(tensor))
        or (tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned())
    )


class _Watcher:
    def __init__(self, operands: list[torch.Tensor], unset: Collection[int]) -> None:
        self._storages = set(map(storage_id, operands))
        self._unset = unset
        self.seen: set[int] = set()
        self.written: set[int] = set()
        self.computes = self.checks_values = False
        self.refusal: Refusal | None = None

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if torch.is_inference_mode_enabled():  # where composite operators arrive whole
                with _torch.dispatch_mode(self.run):
                    result = operator.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            with _torch.without_function_modes():
                return self._run(operator, args, kwargs)
        except Refusal as refusal:
            self.refusal = self.refusal or refusal
            raise

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = base_name(str(operator))
        named = named_arguments(Node(str(operator), args, kwargs, ()))
        check_operator(operator, args, kwargs)
        # Trying these would leave a mark: on a generator, or on running statistics.
        if _torch.has_tag(operator, "nondeterministic_seeded"):
            raise Refusal(f"`{name}` draws random numbers")
        if "batch_norm" in name and named.get("training", True):
            raise Refusal(f"`{name}` runs in training mode")
        self.seen.update(map(id, tensors_in((args, kwargs))))
        if name in _RESHAPES_IN_PLACE or not _torch.schema(operator).returns:
            raise Refusal(f"`{name}` does more than compute")
        if is_view(str(operator)):
            return operator(*args, **kwargs)
        self.computes = True
        written = _torch.written_parameters(operator)
        targets = list(tensors_in([named[parameter.name] for parameter in written]))
        if len(targets) > 1:
            raise Refusal(f"`{name}` changes several tensors")
        stand_ins = {
            id(tensor): _zeros_like(tensor)
            for tensor in tensors_in((args, kwargs))
            # Whatever an unset tensor holds is harmless only as a float that nothing checks.
            if storage_id(tensor) in self._unset
            and (checks_values(name) or not tensor.is_floating_point())
        }
        target = targets[0] if targets else None
        if target is not None and storage_id(target) in self._storages:
            # On the stand-in, torch's own check for this would pass.
            if any(_partly_overlap(target, other) for other in tensors_in((args, kwargs))):
                raise Refusal(f"`{name}` reads memory that it writes: clone what it reads")
            self.written.add(storage_id(target))
            stand_ins[id(target)] = _zeros_like(target)
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: stand_ins.get(id(t), t), (args, kwargs)
        )
        result = operator(*args, **kwargs)
        self.checks_values |= checks_values(name, result)
        if target is None or id(target) not in stand_ins:
            return result
        if (result.shape, result.stride()) != (target.shape, target.stride()):
            raise Refusal(f"`{name}` resizes its result")
        return target


def _partly_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not overlap(first, second):
        return False
    return len({(t.storage_offset(), t.shape, t.stride()) for t in (first, second)}) > 1


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if storage_id(first) != storage_id(second) or not (first.numel() and second.numel()):
        return False
    distance = second.data_ptr() - first.data_ptr()
    return may_overlap(TensorSpec.of(first), TensorSpec.of(second), distance)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).zero_()
