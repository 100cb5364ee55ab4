"""Code generation: takes LoopKernels, and gives their source text and the host plan.

`cpu.py` and `cuda.py` print whole kernels. They share `printer.py` for loops, `body.py` for
straight-line code, `scalars.py` for operations and `symbols.py` for names and addresses. `host.py`
lists the allocations, launches and ATen calls that make up one call.
"""
