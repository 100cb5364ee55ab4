"""From fields to kernels: what is inlined, tiled or stored, and where it lives."""
