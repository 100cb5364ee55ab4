"""Finds out why code is slow on this machine, for `doctor`, `explain`, `diff` and `timeit`."""

TORCHSCRIPT_FUSERS = ("nnc", "legacy", "nvfuser", "onednn")
