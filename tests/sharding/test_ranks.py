"""DTensor fields on several processes. `ranks.py` has the scenarios."""

import os
import subprocess
import sys

import pytest
from helpers import search_path

pytestmark = pytest.mark.recent_torch


@pytest.mark.parametrize(
    ("mesh", "scenarios"),
    [
        ("2", "stencils loops kernels memory by_hand depths generated:0:4 generated_gradients:4:1"),
        ("2", "results_are_their_own printing alone failures lost_writes death"),
        ("3", "gradients views totals recordings generated:5:3 generated_gradients:2:1"),
        ("2,2", "stencils overlaps gradients generated:9:3 generated_gradients:9:1"),
        pytest.param("cuda:nccl:1", "stencils loops kernels gradients", marks=pytest.mark.gpu),
        pytest.param("cuda:gloo:2", "stencils loops kernels overlaps", marks=pytest.mark.gpu),
        pytest.param("cuda:gloo:2", "depths", marks=pytest.mark.gpu),
        pytest.param("cuda:gloo:2,2", "stencils generated_gradients:0:2", marks=pytest.mark.gpu),
    ],
)
def test_ranks_give_the_unsharded_result(mesh, scenarios):
    variables = {"PYTHONPATH": search_path(), "AUTOFUSE_MODE": "frozen"}
    command = [sys.executable, "-m", "sharding.ranks", mesh, *scenarios.split()]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
