import dataclasses

import pytest

from autofuse._stencil.loops import cpu
from autofuse._stencil.planning import threads
from autofuse._stencil.planning.costs import MACHINES


def shrink_machines(patch):
    """Shrinks the cost model's machines, so that small grids are planned as large ones are."""
    for target, changes in {
        "cpu": {"block_points": 256, "block_width": 32, "cache_bytes": 0, "launch": 100},
        "cuda": {"fewest_points": 1, "cache_bytes": 0, "launch": 100},
    }.items():
        patch.setitem(MACHINES, target, dataclasses.replace(MACHINES[target], **changes))
    patch.setattr(cpu, "_WORTH_THREADS", 1000)
    patch.setattr(threads, "_ENOUGH_THREADS", 1)


@pytest.fixture
def small_machines(monkeypatch):
    shrink_machines(monkeypatch)
