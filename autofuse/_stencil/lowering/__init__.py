"""Lowering: takes a Graph of ATen nodes, and gives a LoweredProgram of fields and ATen calls.

    x1 = slice(x0, 0, 1, 100)             x3[i0] = sub(x0[i0 + 1], x0[i0])
    x2 = slice(x0, 0, 0, 99)       →      x4 = aten.lgamma(x3), left to ATen
    x3 = sub(x1, x2)
    x4 = lgamma(x3)

`program.lower` calls one *rule* for each node, with an OpContext from `context.py`. The rules are
in `pointwise`, `movement`, `short_sums`, `reduction`, `constant_indexing` and `gather_scatter`.
"""
