"""Operators' schemas and tags, with the tags that older releases lack."""

from __future__ import annotations

import functools
from typing import Any

_ADDED_LATER = {
    "dynamic_output_shape": ("_unique", "_ctc_loss"),
    "nondeterministic_seeded": (
        *("_cudnn_rnn", "_cudnn_init_dropout_state", "miopen_rnn"),
        *("_triton_scaled_dot_attention", "_flash_scaled_dot_product_attention"),
        "_scaled_dot_product_attention_forward",
    ),
    "pointwise": ("add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "sqrt", "exp", "where"),
}


def schema(operator: Any) -> Any:
    return operator._schema


def written_parameters(operator: Any) -> list[Any]:
    return [p for p in schema(operator).arguments if p.alias_info and p.alias_info.is_write]


@functools.cache
def has_tag(operator: Any, tag: str) -> bool:
    if any(each.name == tag for each in operator.tags):
        return True
    return schema(operator).name.removeprefix("aten::") in _ADDED_LATER.get(tag, ())
