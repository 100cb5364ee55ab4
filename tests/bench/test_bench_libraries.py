"""The benchmark of products and networks notices a wrong answer, and a slow one."""

import pytest
import torch

from bench.libraries.__main__ import verdict
from bench.libraries.cases import CASES
from bench.results import Measurement, Outcome
from kernels.runner import deviation


def test_a_training_step_that_draws_one_number_too_many_is_wrong():
    case = CASES["conv2d-training"]

    def outcome(wrap):
        return case.workload(wrap, "cpu", batch_share=0).outcome()

    expected = outcome(lambda network: network)
    assert deviation(outcome(lambda network: network), expected) <= 1e-5
    greedy = outcome(lambda network: lambda images: network(images) + 0 * torch.rand(()))
    assert deviation(greedy, expected) > case.allowed_deviation()


@pytest.mark.parametrize(
    ("status", "seconds", "met"), [("ok", 2.09, True), ("ok", 2.11, False), ("wrong", 1.0, False)]
)
def test_the_target_is_set_by_the_best_peer(status, seconds, met):
    peers = {"eager": Outcome("ok", seconds=3.0), "reduce-overhead": Outcome("ok", seconds=2.0)}
    row = Measurement("case", "library", 0, "float32", peers)
    row.outcomes["autofuse"] = Outcome(status, seconds=seconds)
    assert verdict(row).met is met
