import pytest
from capture import stateful_programs


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_random_solvers_follow_their_eager_twins(device, first):
    tally = stateful_programs.Tally()
    with stateful_programs.pure_graphs():
        for seed in range(first, first + 10):
            stateful_programs.run(seed, tally, device)
    assert tally.fused_operators > 0.7 * tally.operators and tally.whole > tally.calls / 4
