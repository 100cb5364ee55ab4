"""The prefixes of autofuse's and torch's file names, to tell their stack frames from the user's."""

import os

import torch

PACKAGE = os.path.dirname(__file__) + os.sep
TORCH = torch.__path__[0] + os.sep
#: Autofuse's files, and the code that it generates.
OURS = (PACKAGE, "<autofuse>")
