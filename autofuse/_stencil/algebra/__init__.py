"""Algebraic rewrites: each takes a LoweredProgram and changes it in place to save arithmetic.

`divisions.py` merges divisions, and `sharing.py` finds fields that are shifts of each other, with
the help of `formulas.py` and `differences.py`. `variants.py` applies both.
"""
