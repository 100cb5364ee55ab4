"""The autotuner: it builds each candidate, verifies it against eager and times it.

Start with `race.py`. It runs in the user's process and decides what to try next. The work is done
by a `CandidateRunner` in a worker process, which the race reaches through a `WorkerClient`. The
runner verifies with `verify.py` and times with `timing.py`.
"""
