"""Benchmarks. `python -m bench` times the gallery against autofuse's peers."""
