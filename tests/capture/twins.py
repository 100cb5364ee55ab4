"""A small solver's state, and a way to run a step on it both fused and in eager."""

import torch
from helpers import assert_same, field


def laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


class State:
    def __init__(self, device="cpu"):
        self.u, self.f = field(6, 6, device=device), field(6, 6, seed=1, device=device)
        self.trace, self.dt, self.n, self.seen = field(40, device=device), 0.01, 0, []


def diffuse(s):
    """A step that writes in place, makes a new tensor and updates a counter."""
    s.u += s.dt * laplacian(s.u)
    s.f = 0.5 * s.f + 0.1 * laplacian(s.f)
    s.n += 1


def follow(fuse, step, make=State, calls=6, causes=None):
    """Run the step fused and in eager on equal states, compare after each call, and give the
    report.

    `causes` has a substring of each note on a split of the last call. None allows any splits.
    """
    ours, theirs, fused = make(), make(), fuse(step)
    for count in range(calls):
        results = []
        for function, solver in [(fused, ours), (step, theirs)]:
            torch.manual_seed(count)
            results.append((function(solver), vars(solver), torch.rand(1)))
        assert_same(*results, ulps=64)
    report = fused.report()
    assert report.winner == "pure", report
    if causes is not None:
        assert len(report.notes) == 1 + len(causes), report
        assert all(cause in note for cause, note in zip(causes, report.notes[1:], strict=True)), (
            report
        )
    return report
