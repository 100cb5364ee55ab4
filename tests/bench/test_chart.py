"""What the benchmark's chart shows, read back from the figure."""

import pytest

from bench.results import Outcome, Results, Row

pytest.importorskip("matplotlib")
from bench import chart


def row(case, size="large", **seconds):
    outcomes = {name: Outcome("ok", samples=[value]) for name, value in seconds.items()}
    return Row(case, size, 8, outcomes)


def run_of(*rows):
    return Results({"gpu": "A GPU"}, [], {row.label: row for row in rows})


def test_marks_are_speed_ups_over_eager_and_losses_come_last():
    broken = row("fdtd", eager=12, autofuse=1, compile=12)
    broken.outcomes["autofuse"].status = "wrong"
    lost, won = row("heat", eager=12, autofuse=4, jax=3), row("wave", eager=12, autofuse=2, jax=6)
    (axes,) = chart.draw([run_of(broken, lost, won)]).axes
    assert [label.get_text()[:4] for label in axes.get_yticklabels()] == ["wave", "heat", "fdtd"]
    assert {marks.get_label(): marks.get_offsets().tolist() for marks in axes.collections} == {
        "autofuse": [[6, 0], [3, 1]],
        "torch.compile": [[1, 2]],
        "JAX": [[2, 0], [4, 1]],
    }
    assert [text.get_text() for text in axes.texts[:3]] == ["3.00×", "0.75× loses", "no result"]
    assert len(axes.patches) == 2


def test_each_run_has_a_panel_for_each_size():
    large, small = row("heat", eager=2, autofuse=1), row("heat", "small", eager=2, autofuse=1)
    titles = [
        axes.get_title("left") for axes in chart.draw([run_of(small, large), run_of(small)]).axes
    ]
    assert titles == ["A GPU: large grids", "A GPU: small grids", "A GPU: small grids"]


def test_the_command_draws_a_folder_and_refuses_a_run_without_eager(tmp_path, capsys):
    arguments = [str(tmp_path), "--out", str(tmp_path / "chart.png")]
    run_of(row("heat", eager=2, autofuse=1)).save(tmp_path / "kernels.json")
    chart.main(arguments)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    run_of(row("heat", autofuse=1)).save(tmp_path / "kernels.json")
    with pytest.raises(SystemExit):
        chart.main(arguments)
    assert "no case on which eager was timed" in capsys.readouterr().err
