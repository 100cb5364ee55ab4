"""Benchmarks of autofuse against its peers. `python -m bench --help` lists the suites.

A suite is a list of cases, such as a kernel at one size, and a function that sets up the
contenders for a case: eager, autofuse, `torch.compile` and so on. All suites share the rest:

    __main__.py    reads the command line
    scheduler.py   runs each case in a worker process, and pauses the others while one is timed
    job.py         defines `Suite`, and prepares, checks and times contenders inside the worker
    measure.py     the timer, the comparison with eager, and peak memory
    results.py     the table and the JSON file

Importing this package must stay free of torch, because `fresh_process.py` times imports.
"""
