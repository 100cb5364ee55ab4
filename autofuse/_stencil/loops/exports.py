"""Statements for the exports of a streamed kernel, which `planning/streaming.py` describes.

In generated code, the export window runs from `low<n>` to `high<n>` along axis n.
"""

from __future__ import annotations

import functools

from autofuse._stencil.domain import Domain, full_box
from autofuse._stencil.expression import Field
from autofuse._stencil.loops.ir import Compute, For, If, Let, LoopKernel, Statement


def window(kernel: LoopKernel) -> list[Statement]:
    """Defines the window's bounds. Those that depend on data are totals from an earlier kernel."""
    own = kernel.nest.kernel.window
    names = {field: f"end{n}" for n, field in enumerate(own.reductions)}
    lets: list[Statement] = [Let(name, field) for field, name in names.items()]
    sides = ("low", "minimum", own.lowest), ("high", "maximum", own.highest)
    for name, extreme, ends in sides if kernel.nest.exports else ():
        for n, each in enumerate(ends):
            texts = sorted(names[end] if isinstance(end, Field) else str(end) for end in each)
            combined = functools.reduce(f"{extreme}<Index>({{}}, {{}})".format, texts)
            lets.append(Let(f"{name}{n}", combined))
    return lets


def meets_window(kernel: LoopKernel) -> str:
    """The condition that the current block overlaps the window."""
    sizes = enumerate(kernel.block)
    return " && ".join(f"b{n} <= high{n} && b{n} + {size} > low{n}" for n, size in sizes)


def of_slice(kernel: LoopKernel, phase: int) -> list[Statement]:
    """On a CPU: exports the slice that the phase has just computed at this `step`."""
    nest, extents = kernel.nest, kernel.nest.kernel.extents
    if phase not in nest.exports:
        return []
    domain = Domain(full_box(extents))
    body: list[Statement] = [Compute(nest.moved(nest.exports[phase], domain), domain)]
    for n, (size, extent) in reversed(list(enumerate(zip(kernel.block, extents, strict=True)))):
        first = f"maximum<Index>(b{n}, low{n})"
        last = f"minimum<Index>(minimum<Index>(b{n} + {size - 1}, high{n}), {extent - 1})"
        if n:
            body = [For(f"i{n}", first, last, body)]
    own = Let("i0", f"step + {nest.halos[phase][0][1]}")
    return [If([], [own, If([f"i0 >= {first}", f"i0 <= {last}"], body)])]
