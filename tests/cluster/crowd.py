"""Many processes on one cache: `crowd.py together 16` or `crowd.py kill 50`. It prints JSON.

They are forked after the imports, which would otherwise take most of the time.
"""

import json
import os
import random
import signal
import sys
import time
import traceback

import torch

from autofuse import autofuse
from autofuse._dispatch.graphs import tune
from autofuse._tuning import timing
from autofuse._tuning.worker_client import WorkerClient
from kernels.weno5 import make_inputs, weno5


def fork(work):
    """The child's id, and a file of the lines that it yields."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, os.fdopen(reading)
    try:
        for line in work():
            os.write(writing, json.dumps(line).encode() + b"\n")
    except BaseException:
        os.write(writing, json.dumps({"error": traceback.format_exc()}).encode() + b"\n")
    os._exit(0)


def finish(pid, lines):
    os.waitpid(pid, 0)
    with lines:
        return [json.loads(line) for line in lines]


def together(count):
    def rank():
        races, race = [], tune.race
        tune.race = lambda *arguments: races.append(1) or race(*arguments)
        fused = autofuse(weno5, candidates=["stencil", "jit"], budget=600)
        bits = fused(*make_inputs(16)).numpy().tobytes()
        report = fused.report()
        yield {"races": len(races), "outcome": [report.winner, repr(report.trials), hash(bits)]}

    return [finish(*child)[0] for child in [fork(rank) for _ in range(count)]]


def step(u):
    return u + 0.5 * u.roll(1)


def call(size):
    fused, u = autofuse(step, candidates=["jit"]), torch.arange(size, dtype=torch.float64)
    is_right = torch.equal(fused(u), step(u))
    return {"size": size, "right": is_right, "served": fused.report().source}


def kill(count):
    # With no worker and no timing, much of a victim's life is spent writing to the cache.
    WorkerClient.open = WorkerClient.move_in_process
    second = timing.Timing(1.0, 0.0)
    timing.Stopwatch.alone = lambda self: second
    timing.time_pair = lambda *_, **__: timing.PairedTiming(second, second, 0.25, True)
    call(2)
    chance, calls = random.Random(0), []
    for _ in range(count):
        start = calls[-1].get("size", 2) if calls else 2
        pid, lines = fork(lambda start=start: map(call, range(start, 10**6)))
        calls.append(json.loads(lines.readline()))
        time.sleep(chance.uniform(0, 0.2))
        os.kill(pid, signal.SIGKILL)
        calls += finish(pid, lines)
    os.environ["AUTOFUSE_MODE"] = "require"
    return {"before": calls, "after": [call(size) for size in sorted({c["size"] for c in calls})]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({"together": together, "kill": kill}[sys.argv[1]](int(sys.argv[2]))))
