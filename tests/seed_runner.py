"""What the command lines of the generators of loop programs share."""

import os
import tempfile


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
