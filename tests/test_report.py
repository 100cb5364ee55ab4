"""How a report prints: on one screen, and never hiding why eager won."""

import dataclasses
import re

import pytest
from helpers import check, field

from autofuse import Report, Trial, autofuse
from autofuse._backends import REGISTRY
from autofuse._report import NOT_YET, OUT_OF_BUDGET, combined, fallback

EAGER = Trial("eager", "ok", 4e-3, 0.0)
STENCIL = Trial("stencil", "ok", 1e-3, 0.0, spread=0.02)
FAILED = Trial("stencil", "failed", reason="RuntimeError: g++ failed")
LINE = "(/home/user/solver.py:12: print(u.max()))"
LONG = "a reason that goes on " * 100 + LINE


def raced(winner, *trials, call="step(float64[8] on cpu)", **fields):
    return Report(winner, "tuned", trials=(EAGER, *trials), _call=call, **fields)


def assert_fits(report):
    lines = str(report).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100
    return lines


@pytest.mark.parametrize(
    ("trial", "words"),
    [
        (FAILED, ", but stencil failed"),
        (Trial("nnc", "failed", reason="it did not finish in 30.0 s"), ", but nnc timed out"),
        (Trial("nnc", "wrong", reason="it is off by 1e-2"), ", but nnc gave wrong results"),
        (Trial("nnc", "skipped", reason=OUT_OF_BUDGET), ", but the budget ran out for nnc"),
        (
            Trial("nnc", "ok", 1.0, reason=f"build 2: {OUT_OF_BUDGET}"),
            ", but the budget ran out for nnc",
        ),
        (Trial("nnc", "skipped", reason=NOT_YET), ", but nnc has not run yet"),
        (Trial("stencil", "unavailable", reason="no g++"), ", but stencil could not be used"),
        (Trial("nvfuser", "unavailable", reason="it needs a GPU"), ""),
        (Trial("nnc", "ok", 1.0), ""),
    ],
)
def test_the_line_that_says_that_eager_won_says_what_went_wrong(trial, words):
    first = str(raced("eager", trial)).splitlines()[0]
    assert first == f"step(float64[8] on cpu): eager wins{words} (just tuned)"


def test_only_a_winner_that_fuses_nothing_gets_the_caveat():
    assert "but stencil failed" in str(raced("jit", FAILED, Trial("jit", "ok", 3e-3)))
    assert "but" not in str(raced("nnc", FAILED, Trial("nnc", "ok", 1e-3)))


def test_a_long_call_does_not_part_the_winner_from_its_caveats():
    waiting = [Trial(name, "skipped", reason=NOT_YET) for name in ("jit", "nnc", "inductor")]
    report = raced("eager", *waiting, FAILED, call="x" * 60, finished=False)
    assert assert_fits(report)[1].startswith(
        "  eager leads the unfinished race, but stencil failed; 3 candidates have not run yet"
    )


def test_a_split_call_names_failures_in_a_graph_that_is_not_the_costliest():
    report = combined([raced("stencil", STENCIL), raced("eager", FAILED)], "step")
    split = report._of_split_call(3, 6, (1e-3, 2e-3), [])
    for each in (report, split):
        assert each.winner == "stencil" and "but in 1 of 2 graphs stencil failed" in str(each)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"candidates": ["build_raises"]}, "build_raises failed"),
        ({"candidates": ["pure"], "budget": 1e-9}, "the budget ran out for pure"),
    ],
)
def test_the_message_after_a_real_race_has_the_caveat(rigged, capsys, options, words):
    check(autofuse(lambda u: u * 2, **options), field(4), winner="eager")
    assert f"eager wins, but {words}\n" in capsys.readouterr().err


def test_a_small_report_is_printed_whole():
    nnc = Trial("nnc", "unavailable", reason="no LLVM")
    report = raced("stencil", STENCIL, nnc, kernels=1, notes=("a note",))
    assert str(report) == repr(report) == report.details()
    assert str(report).splitlines() == [
        "step(float64[8] on cpu): stencil wins, 4.0x as fast as eager (just tuned)",
        "candidate | status      |        time | speed-up | of limit | deviation",
        "----------|-------------|-------------|----------|----------|----------",
        "stencil * | ok          | 1.0 ms +-2% |     4.0x |          |         0",
        "eager     | ok          |      4.0 ms |     1.0x |          |         0",
        "nnc       | unavailable | no LLVM",
        "Generated kernels: 1. Operators left unfused: none.",
        "- a note",
    ]
    assert "<details>" not in report._repr_html_()


@pytest.fixture
def crowded():
    """A split call with 40 graphs, in each of which nearly every candidate failed at length."""
    failed = [Trial(name, "failed", reason=LONG) for name in list(REGISTRY)[2:]]
    graphs = [
        raced("stencil", STENCIL, *failed, call=f"graph{n}(" + "float64[8], " * 12 + ")")
        for n in range(40)
    ]
    graphs[7] = dataclasses.replace(graphs[7], trials=(Trial("eager", "ok", 1.0), STENCIL, *failed))
    causes = [f"cause {n}: {LONG}" for n in range(30)]
    return combined(graphs, "step")._of_split_call(80, 90, (1e-3, 2e-3), causes)


def test_a_crowded_report_keeps_the_headline_the_first_cause_and_the_costliest_graph(crowded):
    lines = assert_fits(crowded)
    assert lines[0] == "step: 40 graphs, 2.0x as fast as eager (just tuned)"
    assert "report.details()" in lines[-1]
    text = " ".join(str(crowded).split())
    assert "80 of the 90 operators" in text and "cause 0:" in text and LINE in text
    assert "graph7(" in text and re.search(r"(?m)^stencil[ *]+\| ok", str(crowded))


def test_details_have_every_note_graph_and_reason(crowded):
    details = crowded.details()
    assert all(note in details for note in crowded.notes)
    assert all(graph.details() in details for graph in crowded.graphs)
    assert crowded.graphs[0].details().count(LONG) == len(REGISTRY) - 2


def test_a_notebook_shows_the_same_screen_and_folds_the_details(crowded):
    screen, details = crowded._repr_html_().split("<details>")
    assert screen.count("<table>") == 1 and "graph7(" in screen and "cause 29:" not in screen
    assert "cause 29:" in details and "graph39(" in details


@pytest.mark.parametrize("reason", [LONG, "x" * 5000 + f" {LINE}", "line\n" * 200 + LINE])
def test_a_long_fallback_keeps_the_user_s_line(reason):
    report = fallback(reason, "step")
    assert "report.details()" in assert_fits(report)[-1]
    assert LINE in " ".join(str(report).split())
    assert report.details() == f"step runs eagerly: {' '.join(reason.split())}"
