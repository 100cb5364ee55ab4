import pytest
from dispatch import loop_programs

from autofuse import autofuse


@pytest.mark.parametrize(("candidate", "seeds"), [("pure", range(14)), ("stencil", range(30, 36))])
def test_generated_loops_leave_what_eager_leaves(rigged, device, candidate, seeds):
    decorate = autofuse(candidates=[candidate])
    results = [loop_programs.check(seed, decorate, device) for seed in seeds]
    assert sum(iterations > 0 for iterations, _ in results) >= 0.7 * len(seeds)
    trials = [trial for _, report in results for graph in report.graphs for trial in graph.trials]
    assert not [trial for trial in trials if trial.status in ("wrong", "failed")]
