"""Tuning ahead of a run: recordings and sweeps, here or through Slurm."""
