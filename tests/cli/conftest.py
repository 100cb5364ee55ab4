from cluster.conftest import cli, mode

__all__ = ["cli", "mode"]
