"""Where torch's code and ours lie, to tell the user's frames from them."""

import os

import torch

PACKAGE = os.path.dirname(__file__) + os.sep
TORCH = torch.__path__[0] + os.sep
#: With the code that we generate.
OURS = (PACKAGE, "<autofuse>")
