"""A former name."""

from autofuse._capture.proxies import InlinedWrapper as Transparent  # noqa: F401
