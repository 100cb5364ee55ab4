"""The runtime: takes a compiled binary and its host plan, and gives a Python callable.

`runner.load` is the entry point. An ordinary Graph becomes a generated Python function, and a loop
body becomes a NativeLoop. Nothing here imports the compiler, so a cached build loads quickly.
"""
