"""Prints scalar operations, in C++ that both targets accept.

"fusible_add" and "fusible_sub" are sums that may fuse with a product. See `fused_product`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from autofuse._stencil.expression import HALVES, INTEGERS, Expr, Field, identity

#: The type of a variable. Half precision is held in a float.
TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.float16: "float",
    torch.bfloat16: "float",
    torch.float32: "float",
    torch.float64: "double",
}
#: The type of an element in memory.
STORED_TYPES = TYPES | {torch.bool: "unsigned char"} | dict.fromkeys(HALVES, "unsigned short")
_HALF_NAMES = {torch.float16: "half", torch.bfloat16: "bfloat"}

#: The functions of the C library that rules may call, with how many arguments each takes. CUDA must
#: have a function of the same name.
LIBRARY = dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"), 1)
LIBRARY |= dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1)
LIBRARY |= dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1)
LIBRARY |= dict.fromkeys(("pow", "atan2", "hypot", "fmod"), 2)
#: Functions that compile to an instruction or two.
INTRINSICS = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign")

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "fusible_add": "+", "fusible_sub": "-"}
_INFIX = _ARITHMETIC | {"div": "/", "mod": "%", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_HELPERS = {"min": "minimum", "max": "maximum", "remainder": "modulo", "floor_div": "floor_divide"}
_HELPERS |= {"fma": "fused"}

#: Each target first defines INLINE, INF, NOT_A_NUMBER, `fused`, `negated`, the C library's
#: functions and the float16 conversions.
PRELUDE = """
// Before 13, GCC fuses alternating sums and differences of products, whatever its flags say.
template <class T> INLINE T product_minus(T product, T other) {
#if __GNUC__ < 13 && !defined(__clang__)
  return product + negated(other);
#else
  return product - other;
#endif
}
// As in torch, NaN wins.
template <class T> INLINE T minimum(T a, T b) { T m = a < b ? a : b; return a != a ? a : m; }
template <class T> INLINE T maximum(T a, T b) { T m = a > b ? a : b; return a != a ? a : m; }
enum Combine { ADD, MAX, MIN };
template <Combine C, class T> INLINE T combine(T a, T b) {
  return C == ADD ? T(a + b) : C == MAX ? maximum(a, b) : minimum(a, b);
}
template <class T> INLINE T clamp(T i, long long first, long long last) {
  return i < T(first) ? T(first) : i > T(last) ? T(last) : i;
}
template <class T> INLINE T magnitude(T i) { return i < 0 ? -i : i; }
// For an index that is less than one period out of range.
template <class T> INLINE T wrap(T i, long long n) {
  return i < 0 ? i + T(n) : i >= T(n) ? i - T(n) : i;
}
// C rounds a quotient towards zero, and torch rounds it down.
template <class T> INLINE bool rounded_up(T r, T b) { return r != 0 && (r < 0) != (b < 0); }
template <class T> INLINE T modulo(T a, T b) { T r = a % b; return rounded_up(r, b) ? r + b : r; }
template <class T> INLINE T floor_divide(T a, T b) { return a / b - rounded_up<T>(a % b, b); }
#define FLOORED(T, f) \\
  INLINE T modulo(T a, T b) { T r = fmod##f(a, b); return rounded_up(r, b) ? r + b : r; } \\
  INLINE T floor_divide(T a, T b) { \\
    if (b == 0) return a / b; \\
    T r = fmod##f(a, b), q = (a - r) / b; \\
    if (rounded_up(r, b)) q -= 1; \\
    if (q == 0) return copysign##f(T(0), a / b); \\
    T whole = floor##f(q); \\
    return q - whole > T(0.5) ? whole + 1 : whole; \\
  }
FLOORED(float, f)
FLOORED(double, )
// The rough inverse is good to 19 bits, and BINADE is the exponent's unit in the leading bits.
#ifdef __CUDA_ARCH__
#define BINADE (1u << 20)
INLINE unsigned leading_bits(double x) { return __double2hiint(x); }
INLINE double rough_inverse(double x) {
  double r;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(r) : "d"(x));
  return r;
}
#else
#define BINADE (1ull << 52)
INLINE unsigned long long leading_bits(double x) {
  union { double f; unsigned long long i; } u = {x};
  return u.i;
}
#endif
INLINE bool trusts(bool test) { return __builtin_expect(test, true); }
INLINE float from_bfloat(unsigned short h) { return float_of_bits((unsigned)h << 16); }
INLINE unsigned short to_bfloat(float x) {
  unsigned bits = bits_of_float(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
"""


def literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if dtype in INTEGERS:
        # The most negative integer has no literal.
        return (
            f"({TYPES[dtype]})({number + 1}LL - 1)" if number < 0 else f"({TYPES[dtype]}){number}LL"
        )
    if math.isfinite(number):
        text = f"{abs(float(number))!r}{_suffix(dtype)}"
    else:
        text = f"({TYPES[dtype]}){'NOT_A_NUMBER' if math.isnan(number) else 'INF'}"
    return f"(-{text})" if math.copysign(1, number) < 0 else text


def reduction(field: Field) -> tuple[str, str, str]:
    """A reduction's C++ type, `Combine` constant and initial value. A check takes the maximum."""
    assert field.body is not None
    combine = field.body.detail or "max"
    start = literal(identity(combine, field.dtype).detail, field.dtype)
    return TYPES[field.dtype], combine.upper(), start


def _suffix(dtype: torch.dtype) -> str:
    return "" if dtype == torch.float64 else "f"


def from_memory(element: str, dtype: torch.dtype) -> str:
    if dtype in HALVES:
        return f"from_{_HALF_NAMES[dtype]}({element})"
    return f"{element} != 0" if dtype == torch.bool else element


def to_memory(value: str, dtype: torch.dtype) -> str:
    return f"to_{_HALF_NAMES[dtype]}({value})" if dtype in HALVES else value


def spell(expr: Expr, args: Sequence[str]) -> str:
    """The C++ for an operation, given the names or literals of its arguments.

    The text may have a wider type than the expression. Assigning it to a variable converts it.
    """
    op, dtype = expr.op, expr.dtype
    if op == "cast":
        return _cast(args[0], expr.args[0].dtype, dtype)
    if op == "copy":
        return args[0]
    if op == "where":
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if op == "within":
        return _within(args, *expr.detail)
    if op == "guarded":
        return f"trusts({args[0]}) ? {args[1]} : {_formula(expr.detail, args)}"
    if op == "not":
        return f"!{args[0]}" if dtype == torch.bool else f"~{args[0]}"
    if dtype in INTEGERS and op in (*_ARITHMETIC, "neg", "abs"):
        # Torch's integers wrap around on overflow. In C++ only unsigned integers do.
        unsigned = [f"(unsigned{' long long' * (dtype == torch.int64)}){arg}" for arg in args]
        if op == "abs":
            return f"{args[0]} < 0 ? 0 - {unsigned[0]} : {unsigned[0]}"
        return f"0 - {unsigned[0]}" if op == "neg" else f" {_ARITHMETIC[op]} ".join(unsigned)
    if op == "mul" and expr.args and expr.args[1].op == "constant" and expr.args[1].detail == -1:
        return negative(expr.args[0], args[0])
    if op == "sub" and expr.args and expr.args[0].op == "mul":
        return f"product_minus({', '.join(args)})"
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(args)
    if op == "neg":
        return negative(expr.args[0], args[0]) if expr.args else f"negated({args[0]})"
    name = _HELPERS.get(op) or {"abs": "fabs"}.get(op, op) + _suffix(dtype)
    return f"{name}({', '.join(args)})"


def negative(operand: Expr, text: str) -> str:
    """Negates a value. A computed value goes through `negated`, which flips its sign bit on a CPU.

    GCC would fold a plain minus into a preceding fused multiply-add, and change the sign of a zero.
    """
    return f"-{text}" if operand.op in ("constant", "scalar", "load") else f"negated({text})"


def _within(values: Sequence[str], lowest: int, width: int, has_either_sign: bool) -> str:
    """Tests that every exponent is in a range, with one mask for all of the values.

    With `lowest` subtracted, an exponent in range has no bit set at or above the bit of `width`.
    """
    counted = " | ".join(f"(leading_bits({x}) - {1023 + lowest} * BINADE)" for x in values)
    return f"(({counted}) & {(0x7FF if has_either_sign else 0xFFF) & -width} * BINADE) == 0"


def _formula(tree: int | tuple[Any, ...], args: Sequence[str]) -> str:
    if isinstance(tree, int):
        return args[tree]
    op, *operands = tree
    return f"({spell(Expr(op, torch.float64), [_formula(x, args) for x in operands])})"


def _cast(value: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{value} != 0"
    if dtype in HALVES:
        return from_memory(to_memory(f"(float){value}", dtype), dtype)
    if source == torch.bool:
        return f"{value} ? {literal(1, dtype)} : {literal(0, dtype)}"
    if source.is_floating_point and dtype == torch.uint8:
        return f"(long long){value}"  # As in torch, so that a negative number wraps.
    return f"({TYPES[dtype]}){value}"


def fused_product(expr: Expr) -> int | None:
    """The position of the product that fuses with this sum, or None if nothing fuses.

    C++ compilers decide by context, so one formula could round in two ways at neighbouring points,
    and `a*b - a*b` could differ from zero. Their contraction is therefore off, and this function
    decides from the formula alone.
    """
    if expr.op not in ("fusible_add", "fusible_sub"):
        return None
    products = [number for number, arg in enumerate(expr.args) if arg.op == "mul"]
    if len(products) == 2:
        left, right = ({abs(x.detail) for x in p.args if x.op == "constant"} for p in expr.args)
        if left == right:
            return None
    return products[-1] if products else None
