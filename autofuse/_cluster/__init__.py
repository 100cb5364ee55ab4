"""Fills the cache ahead of a run, for `autofuse.tune` and the command `autofuse tune`.

`campaign.py` turns a request into Tasks: one for each recording (`recorded.py`) or each point of
a sweep (`sweep.py`). It then runs them on this machine, or sends them to `slurm.py`.
"""
