"""The stencil compiler, which turns a Graph into fused C++ or CUDA kernels.

    step                        from                to
    fft.py, complex_pairs.py    Graph               Graph with real arithmetic only
    lowering/                   Graph               LoweredProgram: an expression for each tensor
    algebra/                    LoweredProgram      LoweredProgram with less arithmetic
    planning/                   LoweredProgram      KernelPlan: which kernel computes what
    loops/                      each kernel         LoopKernel: its loops, blocks and threads
    emit/                       LoopKernels         source text, and a host plan in JSON
    cxx.py, nvrtc.py            source text         a shared library or a CUDA module
    runtime/                    binary, host plan   a Python callable

Start with `compiler.py`, which runs these steps, and `expression.py` and `index.py`, which define
the IR. `printing.stages` prints the result of each step. docs/stencil.md defines the terms.
"""
