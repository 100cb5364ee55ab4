"""Runs a Graph on DTensors: each rank computes its own shard, and the ranks exchange halos.

The tracer gives a Graph of the *whole* tensors. stages.py cuts it where ranks must wait for each
other. local.py turns each stage into an ordinary Graph for one rank, and runner.py runs those.

- box: a rectangular block of a tensor's elements (boxes.py)
- shard: the box that one rank owns
- piece: an input of a local Graph. It is the rank's own shard of a value, or a halo: a box of
  another rank's shard.
- local Graph: what one rank computes in one stage
"""
