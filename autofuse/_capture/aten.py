"""Which ATen calls a Graph can hold, and the pure form of those that mutate."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import advice
from autofuse._capture.refusal import Refusal
from autofuse._graph.effects import BATCH_NORMS, draws, is_attention
from autofuse._graph.graph import Node
from autofuse._graph.operators import base_name, named_arguments

# Their results depend on strides, which a Graph does not fix for its intermediates.
_LAYOUT_READERS = ("as_strided", "as_strided_copy", "as_strided_scatter")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def check_operator(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise Refusal if a Graph cannot hold this ATen call."""
    name = base_name(str(function))
    if function.namespace != "aten":
        raise Refusal(f"it calls the operator {function}, which is not ATen's", advice.MOVE_OUT)
    if _torch.has_tag(function, "data_dependent_output"):
        raise Refusal(*advice.READS_A_VALUE)
    masks = (torch.bool, torch.uint8)
    if _torch.has_tag(function, "dynamic_output_shape") and (
        name != "index" or any(index.dtype in masks for index in tensors_in(args[1]))
    ):
        cause = f"the shape that `{name}` returns depends on the data"
        raise Refusal(cause, advice.KEEP_SHAPE, shape_varies=True)
    node = Node(str(function), args, kwargs, ())
    is_repeatable = draws(node) or is_attention(node.op)
    if _torch.has_tag(function, "nondeterministic_seeded") and not is_repeatable:
        raise Refusal(f"it draws random numbers with `{name}`", advice.DRAW)
    if name == "_efficientzerotensor":  # a kernel would read its null pointer
        raise Refusal("it has a gradient that is a zero without memory", "Use `sign` for `sgn`")
    if name == "_linalg_check_errors":
        raise Refusal(
            "it calls a function of `torch.linalg` that raises on a bad matrix",
            "Call its `_ex` form instead, such as `solve_ex`, `inv_ex` or `cholesky_ex`",
        )
    if name in _LAYOUT_READERS or name in ("resize_", "resize_as_", "set_", "as_strided_"):
        raise Refusal(
            f"it addresses memory directly with `{name}`", "Use slices, `unfold` or `view`"
        )
    if (
        "batch_norm" in name
        and node.op not in (*BATCH_NORMS, *BATCH_NORMS.values())
        and named_arguments(node).get("training")
    ):
        raise Refusal(f"it runs `{name}` in training mode", advice.MOVE_OUT)


def check_result(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Raise Refusal if replaying the call through `torch.ops` would give another dtype."""
    if getattr(result, "dtype", None) == torch.int64 and _torch.passes_bools_as_integers():
        given = named_arguments(Node(str(function), args, kwargs, ()))
        parameters = _torch.schema(function).arguments
        numbers = [given[p.name] for p in parameters if "number" in str(p.type)]
        if any(type(number) is bool for number in numbers):
            raise Refusal(
                "this torch would trace its `True` or `False` as an integer",
                "Pass a tensor of dtype bool",
            )


def repeat_interleave(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.repeat_interleave`, as `expand` and `clone` if the count is an integer.

    Older torch tags the operator's output shape as depending on data even then.
    """
    given = dict(zip(("repeats", "dim"), args, strict=False)) | kwargs
    repeats, dim = given.pop("repeats", None), given.pop("dim", None)
    if given or type(repeats) is not int or repeats < 0 or not tensor.ndim:
        return torch.repeat_interleave(tensor, *args, **kwargs)
    if dim is None:
        tensor, dim = tensor.flatten(), 0
    dim = range(tensor.ndim)[dim]
    spread = tensor.unsqueeze(dim + 1).expand(
        *tensor.shape[: dim + 1], repeats, *tensor.shape[dim + 1 :]
    )
    return spread.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)


@functools.cache
def functional_overload(function: Any) -> str:
    """The pure overload that computes what an in-place or `out=` operator stores."""

    def parameters(candidate: Any) -> list[tuple[str, bool]]:
        given = _torch.schema(candidate).arguments
        return [(str(p.type), p.kwarg_only) for p in given if not p.is_out]

    name = base_name(str(function))
    pure_name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, pure_name, None)
    for variant in packet.overloads() if packet else ():
        candidate = getattr(packet, variant)
        is_pure = not _torch.schema(candidate).is_mutable
        if is_pure and parameters(candidate) == parameters(function):
            return str(candidate)
    raise Refusal(f"`{name}` has no form without mutation", advice.OUT_OF_PLACE)
