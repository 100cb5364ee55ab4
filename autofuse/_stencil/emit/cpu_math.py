"""Declares the C library's functions, in vector form where the compiler and the system allow.

Glibc's vector functions round differently at each width, and differently from the scalar ones. The
ends of a row would then differ from its middle, and a uniform field would not stay uniform. So the
narrower forms are defined here, as calls of the widest.
"""

from __future__ import annotations

from collections.abc import Collection

from autofuse._stencil.emit import scalars
from autofuse._stencil.runtime.cpu import vector_math

#: The letters that x86's vector ABI uses for instruction sets, with their bytes in a vector.
_WIDTHS = {"b": 16, "d": 32, "e": 64}
_SIZES = {"float": 4, "double": 8}


def declarations(used: Collection[str]) -> list[str]:
    lines = [
        f"#define {name}{f} __builtin_{name}{f}" for name in scalars.INTRINSICS for f in ("f", "")
    ]
    for stem, arity in scalars.LIBRARY.items():
        for name, kind in (f"{stem}f", "float"), (stem, "double"):
            if name not in used and stem != "fmod":
                continue
            plain = f"{kind} {name}({', '.join([kind] * arity)}) noexcept __attribute__((const));"
            if not hasattr(vector_math(), _symbol(name, kind, arity, "d")):
                lines.append(f'extern "C" {plain}')
                continue
            # Clang calls only the scalar form, whatever is declared.
            lines += ['extern "C" {', "#if defined(__clang__) || !defined(__AVX2__)", plain]
            for test, widest in ("#elif defined(__AVX512F__)", "e"), ("#else", "d"):
                lines += [test, "#pragma omp declare simd notinbranch", plain]
                lines += _narrower_forms(name, kind, arity, widest)
            lines += ["#endif", "}"]
    return lines


def _symbol(name: str, kind: str, arity: int, width: str) -> str:
    return f"_ZGV{width}N{_WIDTHS[width] // _SIZES[kind]}{'v' * arity}_{name}"


def _narrower_forms(name: str, kind: str, arity: int, widest: str) -> list[str]:
    """Defines the scalar and narrower forms as local symbols, which override glibc's."""
    target, count = _symbol(name, kind, arity, widest), _WIDTHS[widest] // _SIZES[kind]
    whole = f"Vector<{kind}, {count}>"
    lines = [f"{whole} {target}({', '.join([whole] * arity)}) noexcept;"]
    forms = {name: 1} | {
        _symbol(name, kind, arity, width): size // _SIZES[kind]
        for width, size in _WIDTHS.items()
        if size < _WIDTHS[widest]
    }
    for symbol, lanes in forms.items():
        part = f"Vector<{kind}, {lanes}>" if lanes > 1 else kind
        header = f"{part} {name}_of_{lanes}({', '.join(f'{part} {x}' for x in 'xy'[:arity])})"
        arguments = ", ".join(f"resized<{whole}>({x})" for x in "xy"[:arity])
        lines += [
            f'static __attribute__((used)) {header} __asm__("{symbol}");',
            f"{header} {{ return resized<{part}>({target}({arguments})); }}",
        ]
    return lines


PRELUDE = """\
template <class T, int N> struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N> using Vector = typename VectorOf<T, N>::type;
// Truncates a vector, or widens it by repeating its lanes.
template <class To, class From> INLINE To resized(From from) {
  To to;
  const unsigned size = sizeof to < sizeof from ? sizeof to : sizeof from;
  for (unsigned at = 0; at < sizeof to; at += size) __builtin_memcpy((char*)&to + at, &from, size);
  return to;
}
"""
