"""A former name of escape_analysis.py."""

from autofuse._capture.escape_analysis import are_only_joined, kept_operands  # noqa: F401
