import pytest
from gradients import gradient_programs

from autofuse import autofuse


@pytest.mark.parametrize(("candidate", "seeds"), [("pure", range(12)), ("stencil", range(20, 22))])
def test_generated_loops_have_eagers_gradients(rigged, one_schedule, device, candidate, seeds):
    decorate = autofuse(candidates=[candidate])
    outcomes = [gradient_programs.check(seed, decorate, device) for seed in seeds]
    assert sum(iterations > 0 for iterations, _ in outcomes) >= len(seeds) / 2
    assert {graph.winner for _, report in outcomes for graph in report.graphs} == {candidate}
