"""The `autofuse` command. Each command's docstring is its text in `--help`."""
