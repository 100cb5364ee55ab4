"""From a Graph to its runner. Start at `compiler.GraphCompiler.compile`.

A Graph that the cache lacks gets a *first kernel* at once (first_kernel.py). The race among all
candidates follows in the background (pending.py), or when the user asks for it (tune.py).
"""
