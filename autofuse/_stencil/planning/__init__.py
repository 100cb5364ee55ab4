"""Planning: takes a LoweredProgram and a Schedule, and decides which kernel computes each field.

`partition.py` gives a KernelPlan, in which each field is inlined into its readers, kept in a tile,
or stored in memory. `streaming.py` does the same for a streamed schedule. `nest.py` then expands
each kernel into assignments, and `writes.py` and `layout.py` place the stored fields in memory.
`kernel.py` defines the terms: block, tile, halo, phase and level.
"""
