"""The cache on disk, which holds race results, recordings and traces.

`keys.py` says what an entry is valid for, `entry.py` gives the file format, and `store.py` finds
and publishes entries. Many processes, on many nodes, may use one cache at the same time.
"""
