"""Rules for operators that work element by element.

    y = torch.sigmoid(u) * v      →      s[i0] = div(1.0, add(exp(neg(u[i0])), 1.0))
                                         y[i0] = mul(s[i0], v[i0])

Each rule follows the formula of eager's kernel, so that it rounds in the same places.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import torch

from autofuse import _torch
from autofuse._graph.graph import Ref
from autofuse._stencil.expression import (
    COMPARISONS,
    DTYPES,
    Expr,
    NotLowered,
    apply,
    cast,
    constant,
    where,
)
from autofuse._stencil.lowering.context import OpContext, arithmetic_dtype, lowers

_SMALLEST_INVERTED = 2.0**-60


def _like(model: Expr, number: float) -> Expr:
    return constant(number, model.dtype)


def _inverse(x: Expr) -> Expr:
    return apply("div", 1, x)


def _sign(x: Expr) -> Expr:
    one, zero = _like(x, 1), _like(x, 0)
    return where(apply("gt", x, 0), one, zero) - where(apply("lt", x, 0), one, zero)


_FORMULAS: dict[str, Callable[[Expr], Expr]] = {
    "neg": lambda x: -x,
    "abs": lambda x: apply("abs", x),
    "sign": _sign,
    "sgn": _sign,
    "reciprocal": _inverse,
    "relu": lambda x: apply("max", x, 0),
    "frac": lambda x: x - apply("trunc", x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
}


@lowers(*(f"{name}.default" for name in _FORMULAS))
def _formula(op: OpContext) -> Expr:
    return _FORMULAS[op.name](op.operand("self"))


@lowers("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc")
@lowers("sin", "cos", "tan", "asin", "acos", "atan")
@lowers("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
def _function(op: OpContext) -> Expr:
    return op.library(op.name, op.operand("self"))


@lowers("rsqrt.default")
def _inverse_root(op: OpContext) -> Expr:
    op.is_approximate = op.device == "cuda"
    return _inverse(apply("sqrt", op.operand("self")))


@lowers("sigmoid.default", "silu.default")
def _logistic(op: OpContext) -> Expr:
    x = op.operand("self")
    return apply("div", x if op.name == "silu" else 1, op.library("exp", -x) + 1)


@lowers("floor", "ceil", "trunc", "round.default")
def _to_whole(op: OpContext) -> Expr:
    x = op.operand("self")
    name = "rint" if op.name == "round" else op.name
    return apply(name, x) if x.dtype.is_floating_point else x


@lowers("atan2", "hypot")
def _function_of_two(op: OpContext) -> Expr:
    return op.library(op.name, op.operand("self"), op.operand("other"))


@lowers("copysign")
def _copysign(op: OpContext) -> Expr:
    return apply("copysign", op.operand("self"), op.operand("other"))


@lowers("clone", "_to_copy", "lift_fresh_copy")
def _convert(op: OpContext) -> Expr:
    return op.read("self", op.point)


@lowers("full.default")
def _full(op: OpContext) -> Expr:
    return constant(op["fill_value"], op.dtype)


@lowers("scalar_tensor")
def _scalar(op: OpContext) -> Expr:
    if isinstance(op["s"], Ref):
        return Expr("scalar", torch.float64, detail=op["s"].index)
    return constant(op["s"], op.dtype)


@lowers("arange")
def _arange(op: OpContext) -> Expr:
    start, step = op.arguments.get("start", 0), op.arguments.get("step", 1)
    if not isinstance(start, int) or not isinstance(step, int) or _torch.itemsize(op.dtype) < 4:
        raise NotLowered("how it rounds depends on the device and the vector width")
    return Expr("index", torch.int64, detail=op.point[0].scaled(step).shifted(start))


@lowers("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar", "rsub")
def _add(op: OpContext) -> Expr:
    read = op.factor if op.device == "cuda" else op.operand
    left, right = read("self"), read("other")
    if op.name == "rsub":
        left, right = right, left
    if op["alpha"] != 1:
        alpha = _like(right, op["alpha"])
        return op.multiply_add(right, alpha if op.name == "add" else -alpha, left)
    return op.add(left, right) if op.name == "add" else op.sub(left, right)


@lowers("mul.Tensor", "mul.Scalar")
def _multiply(op: OpContext) -> Expr:
    return op.factor("self") * op.factor("other")


@lowers("div", "floor_divide")
def _divide(op: OpContext) -> Expr:
    mode = "floor" if op.name == "floor_divide" else op.arguments.get("rounding_mode")
    if not op.dtype.is_floating_point:
        return apply("floor_div" if mode == "floor" else "div", *_integer_division(op))
    x, y = op.operand("self"), op.factor("other")
    if mode and x.dtype != op.dtype:
        raise NotLowered("eager rounds to half precision part of the way through")
    if mode == "floor":
        return apply("floor_div", x, y)
    if op.device == "cuda" and op.is_host_number("other"):
        # Eager multiplies by the inverse.
        wide = _torch.inverts_divisors_in_double(op.device) and not mode
        quotient = x * cast(_inverse(op.operand("other", torch.float64) if wide else y), x.dtype)
    else:
        quotient = x / y if mode or y.op != "constant" else _divide_by_constant(op, x, y.detail)
    return apply("trunc", quotient) if mode else quotient


def _divide_by_constant(op: OpContext, x: Expr, divisor: float) -> Expr:
    """Replaces `x / divisor` with products, where that is exact or contraction is allowed.

    A single rounded inverse would err in the same direction at every time step, which shifts the
    speed of a wave. So the inverse is split into two terms, whose products with x nearly always sum
    to the true quotient. The terms have the same sign, so that inf stays inf.
    """
    is_moderate = _SMALLEST_INVERTED < abs(divisor) < 1 / _SMALLEST_INVERTED
    if is_moderate and abs(math.frexp(divisor)[0]) == 0.5:
        return x * (1 / divisor)
    if op.exact or not is_moderate:
        return x / divisor
    inverse = 1 / Fraction(divisor)
    unit = Fraction(torch.finfo(x.dtype).eps) * Fraction(2) ** (math.frexp(inverse)[1] - 1)
    leading = math.trunc(inverse / unit) * unit
    return apply("fma", x, float(leading), x * float(inverse - leading))


def _integer_division(op: OpContext) -> tuple[Expr, Expr]:
    divisor = op.operand("other")
    if divisor.op != "constant" or divisor.detail in (0, -1):
        raise NotLowered("it may divide an integer by zero")
    return op.operand("self"), divisor


@lowers("remainder", "fmod")
def _remainder(op: OpContext) -> Expr:
    if op.dtype.is_floating_point:
        return apply(op.name, op.operand("self"), op.operand("other"))
    return apply("remainder" if op.name == "remainder" else "mod", *_integer_division(op))


@lowers("pow")
def _power(op: OpContext) -> Expr:
    base, exponent = op.operand("self"), op["exponent"]
    if not isinstance(exponent, Ref) and exponent in range(9):
        op.is_approximate = exponent > 3 and op.dtype.is_floating_point
        return _repeated_product(base, int(exponent))
    if not op.dtype.is_floating_point:
        raise NotLowered("it is a high or unknown power of an integer")
    if exponent in (-1, -2):
        return _inverse(_repeated_product(base, int(-exponent)))
    if exponent in (0.5, -0.5):
        return op.library("sqrt", base) if exponent > 0 else _inverse_root(op)
    return op.library("pow", base, op.operand("exponent"))


def _repeated_product(base: Expr, count: int) -> Expr:
    if count < 2:
        return base if count else _like(base, 1)
    half = _repeated_product(base, count // 2)
    return half * half * base if count % 2 else half * half


@lowers("addcmul", "addcdiv")
def _add_scaled(op: OpContext) -> Expr:
    addend, x, y = map(op.operand, ("self", "tensor1", "tensor2"))
    value = _like(x, op["value"])
    if not _torch.scales_first(op.name, op["value"] == 1, op.device):
        return op.multiply_add(x * y if op.name == "addcmul" else x / y, value, addend)
    scaled = x if op["value"] == 1 else x * value
    return op.multiply_add(scaled, y, addend) if op.name == "addcmul" else addend + scaled / y


@lowers("lerp")
def _lerp(op: OpContext) -> Expr:
    start, end, weight = op.operand("self"), op.operand("end"), op.factor("weight")
    is_signed = _torch.lerps_negative_weights_from_start(op.device)
    is_near_start = apply("lt", weight if is_signed else apply("abs", weight), 0.5)
    slope = where(is_near_start, weight, weight - 1)
    return op.multiply_add(slope, end - start, where(is_near_start, start, end))


@lowers("maximum", "minimum")
def _extreme(op: OpContext) -> Expr:
    return apply(op.name[:3], op.operand("self"), op.operand("other"))


@lowers("fmax", "fmin")
def _extreme_number(op: OpContext) -> Expr:
    x, y = op.operand("self"), op.operand("other")
    return where(apply("ne", x, x), y, where(apply("ne", y, y), x, apply(op.name[1:], x, y)))


@lowers("clamp", "clamp_min", "clamp_max", "hardtanh")
def _clamp(op: OpContext) -> Expr:
    x = op.operand("self")
    for bound, extreme in ("min", "max"), ("min_val", "max"), ("max", "min"), ("max_val", "min"):
        if op.arguments.get(bound) is not None:
            x = apply(extreme, x, op.operand(bound))
    return x


@lowers("where.self")
def _where(op: OpContext) -> Expr:
    chosen, otherwise = op.converted("self", op.dtype), op.converted("other", op.dtype)
    return where(op.converted("condition", torch.bool), chosen, otherwise)


@lowers("masked_fill")
def _masked_fill(op: OpContext) -> Expr:
    return where(op.broadcast("mask"), op.converted("value", op.dtype), op.broadcast("self"))


@lowers("heaviside")
def _heaviside(op: OpContext) -> Expr:
    x = op.operand("self")
    return where(apply("eq", x, 0), op.operand("values"), cast(apply("gt", x, 0), x.dtype))


@lowers("nan_to_num")
def _nan_to_num(op: OpContext) -> Expr:
    result = x = op.operand("self")
    if not op.dtype.is_floating_point:
        return x
    largest = torch.finfo(op.dtype).max
    for name, found, default in (
        ("nan", apply("ne", x, x), 0.0),
        ("posinf", apply("eq", x, math.inf), largest),
        ("neginf", apply("eq", x, -math.inf), -largest),
    ):
        result = where(found, _like(x, default if op[name] is None else op[name]), result)
    return result


@lowers(*(f"{name}.{overload}" for name in COMPARISONS for overload in ("Tensor", "Scalar")))
def _compare(op: OpContext) -> Expr:
    def stand_in(name: str) -> torch.Tensor:
        if not isinstance(op[name], Ref):
            return op[name]
        return torch.empty(op.spec(name).shape, dtype=op.spec(name).dtype, device="meta")

    dtype = torch.result_type(stand_in("self"), stand_in("other"))
    if dtype not in DTYPES:
        raise NotLowered(f"it compares in {dtype}")
    return apply(op.name, op.operand("self", dtype), op.operand("other", dtype))


@lowers("isnan", "isinf", "isposinf", "isneginf", "signbit")
def _classify(op: OpContext) -> Expr:
    dtype = op.spec().dtype
    x = op.operand("self", arithmetic_dtype(dtype) if dtype.is_floating_point else torch.float32)
    if op.name == "isnan":
        return apply("ne", x, x)
    if op.name == "signbit":
        return apply("lt", apply("copysign", 1, x), 0)
    size = {"isinf": apply("abs", x), "isposinf": x, "isneginf": -x}[op.name]
    return apply("eq", size, math.inf)


@lowers("logical_and", "logical_or", "logical_xor", "logical_not")
@lowers("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
def _bits(op: OpContext) -> Expr:
    kind, name = op.name.split("_")
    dtype = torch.bool if kind == "logical" else op.dtype
    return apply(name, *(op.converted(argument, dtype) for argument in op.arguments))


@lowers("threshold_backward")
def _threshold_backward(op: OpContext) -> Expr:
    gradient = op.operand("grad_output")
    return where(apply("le", op.operand("self"), op["threshold"]), _like(gradient, 0), gradient)


@lowers("tanh_backward", "sigmoid_backward")
def _activation_backward(op: OpContext) -> Expr:
    gradient, y = op.operand("grad_output"), op.operand("output")
    if op.name == "tanh_backward":
        return gradient * op.multiply_add(-y, y, _like(y, 1))
    return gradient * apply("sub", 1, y) * y
