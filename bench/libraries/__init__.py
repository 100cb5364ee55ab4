"""The older place of the networks."""
