"""Loop scheduling: takes the Nest of one kernel, and gives a LoopKernel with explicit loops.

`ir.py` defines the statements. `cpu.py`, `cuda.py` and `cuda_streaming.py` each have a list of
`PASSES`, and each pass is a function from one LoopKernel to the next.
"""
