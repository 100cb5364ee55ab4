"""What the command lines of the generators of loop programs share."""

import math
import os
import tempfile

from autofuse import autofuse
from autofuse._tuning import timing


def run_seeds(check, first, count):
    """What `check` gave for each seed that passed, and how many did not."""
    os.environ.update(AUTOFUSE_CACHE=tempfile.mkdtemp(), AUTOFUSE_QUIET="1", _AUTOFUSE_STRICT="1")
    results = []
    for seed in range(int(first), int(first) + int(count)):
        try:
            results.append(check(seed))
        except Exception as error:
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    return results, int(count) - len(results)


def assert_none_rejected(graphs, text):
    trials = [trial for graph in graphs for trial in graph.trials]
    rejected = [trial for trial in trials if trial.status in ("wrong", "failed")]
    assert not rejected, f"{rejected}\n{text}"


def compare_loops(check, source, first, count, device="cpu"):
    """Print a summary of the seeds, and return how many differ from eager."""

    def is_compiled(seed):
        iterations, report = check(seed, autofuse, device)
        assert_none_rejected(report.graphs, source(seed))
        return iterations > 0

    timing.MARGIN = -math.inf  # a kernel serves even if it is slower
    compiled, differing = run_seeds(is_compiled, first, count)
    print(f"{count} programs, {differing} differ, {sum(compiled)} had a compiled loop")
    return differing
