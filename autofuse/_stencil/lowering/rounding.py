"""How closely a build follows eager's rounding, and which nodes a contracted build must not touch.

To *contract* is to fuse a product with a sum, as the C standard uses the word, or to make a similar
change that moves a result by about an ulp.
"""

from __future__ import annotations

import enum
import math

from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.operators import base_name


class Rounding(enum.IntEnum):
    #: Operators that kernels cannot round as eager does are left to ATen.
    BITWISE = enum.auto()
    #: Arithmetic rounds as in eager. Library functions and sums may differ in their last bits.
    EAGER = enum.auto()
    #: A product may fuse with a sum, and a division by a constant may become products. Both are
    #: avoided before a discontinuous operator, which could magnify the difference.
    CONTRACTED = enum.auto()
    #: Divisions may be merged too, and `_SENSITIVE_TO_CANCELLATION` no longer applies.
    LOSSY = enum.auto()

    @property
    def suffix(self) -> str:
        """For a schedule's name. `algebra/variants.py` uses "-lossy" where it merges divisions."""
        return "-contracted" if self >= Rounding.CONTRACTED else ""


#: These operators jump at round values, where grid coordinates and particle positions often lie.
_SENSITIVE_AT_ROUND_VALUES = {
    "floor",
    "ceil",
    "round",
    "trunc",
    "frac",
    "floor_divide",
    "remainder",
    "fmod",
}
_SENSITIVE_AT_ROUND_VALUES |= {"eq", "ne"}
#: These operators jump, or give NaN, where the terms of their operand nearly cancel.
_SENSITIVE_TO_CANCELLATION = {
    "lt",
    "le",
    "gt",
    "ge",
    "sign",
    "sgn",
    "signbit",
    "copysign",
    "heaviside",
    "threshold_backward",
    "atan2",
}
_SENSITIVE_TO_CANCELLATION |= {
    "sqrt",
    "rsqrt",
    "log",
    "log2",
    "log10",
    "log1p",
    "acos",
    "asin",
    "acosh",
    "atanh",
}
#: How many rounding operators before one of those stay uncontracted. Errors from further back
#: are like noise in its data.
_PROTECTED_ROUNDINGS = 4
_ROUNDING = {"add", "sub", "rsub", "mul", "div", "sum", "mean", "addcmul", "addcdiv"}


def uncontracted_values(graph: Graph, rounding: Rounding) -> set[int]:
    """The Graph values that must round as in eager."""
    if rounding < Rounding.CONTRACTED:
        return {ref.index for ref, _ in graph.numbered_nodes()}
    lossy = rounding is Rounding.LOSSY
    # For each value: how many more rounding operators, going backwards from it, are protected.
    reach: dict[int, float] = {}
    for ref, node in reversed(list(graph.numbered_nodes())):
        inherited = reach.get(ref.index, 0) - (base_name(node.op) in _ROUNDING)
        passed_on = max(inherited, _own_reach(node, lossy))
        for source in node.refs():
            reach[source.index] = max(reach.get(source.index, 0), passed_on)
    return {value for value, remaining in reach.items() if remaining > 0}


def _own_reach(node: Node, lossy: bool) -> float:
    """How many rounding operators before this node must stay uncontracted."""
    name = base_name(node.op)
    if name in _SENSITIVE_AT_ROUND_VALUES or node.kwargs.get("rounding_mode"):
        return math.inf
    if name == "_to_copy" and isinstance(node.spec, TensorSpec):
        return 0 if node.spec.dtype.is_floating_point or node.spec.dtype.is_complex else math.inf
    is_root = name == "pow" and _may_be_fractional(node.args[1])
    return (
        _PROTECTED_ROUNDINGS if (name in _SENSITIVE_TO_CANCELLATION or is_root) and not lossy else 0
    )


def _may_be_fractional(exponent: object) -> bool:
    return isinstance(exponent, Ref) or (isinstance(exponent, float) and not exponent.is_integer())
