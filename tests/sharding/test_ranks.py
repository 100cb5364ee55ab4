"""DTensor fields on several processes. `ranks.py` has the scenarios."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.recent_torch


@pytest.mark.parametrize(
    ("mesh", "scenarios"),
    [
        ("2", "stencils loops kernels printing alone failures lost_writes generated:0:4 death"),
        ("3", "gradients views totals recordings generated:5:3"),
        ("2,2", "stencils gradients generated:9:3"),
    ],
)
def test_ranks_give_the_unsharded_result(mesh, scenarios):
    tests = Path(__file__).parents[1]
    variables = {"PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}", "AUTOFUSE_MODE": "frozen"}
    command = [sys.executable, "-m", "sharding.ranks", mesh, *scenarios.split()]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
