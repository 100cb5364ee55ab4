"""The older place of the networks."""

from bench.networks import PatchTransformer, convolutional

__all__ = ["PatchTransformer", "convolutional"]
