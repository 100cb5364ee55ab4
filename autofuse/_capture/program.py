"""The former home of these names."""

# ruff: noqa: F401

from autofuse._capture.codegen import MISS, Emitter
from autofuse._capture.constants import describe_constant, is_constant
from autofuse._capture.steps import ARGS, FUNCTION, KWARGS, ROOTS
from autofuse._graph.memory import shares_memory
