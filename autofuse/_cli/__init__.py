"""The `autofuse` command."""
