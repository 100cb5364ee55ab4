"""Why it is slow on this machine: `doctor`, `explain`, `diff` and `timeit`."""

TORCHSCRIPT_FUSERS = ("nnc", "legacy", "nvfuser", "onednn")
