"""The older place of `peak_bytes`."""

from bench.measure import peak_bytes

__all__ = ["peak_bytes"]
