"""`autofuse diff`"""

import dataclasses
from pathlib import Path

import pytest
import torch

from autofuse import Trial
from autofuse._cache.entry import WINNER, Entry

FORMAT_1 = Path(__file__).parents[1] / "cluster" / "format_1"
(ORIGINAL,) = map(Entry.read, FORMAT_1.glob("v1/winners/*/*/*.json"))
CALL = ORIGINAL.content["call"]


def write(folder, times, call=CALL, threads=1, code=None, signature=None, **environment):
    """The first release's entry, with other results. A time may be a status and its reason."""
    trials = [
        Trial(name, t[0], reason=t[1]) if isinstance(t, tuple) else Trial(name, "ok", t * 1e-6)
        for name, t in times.items()
    ]
    content = {
        "call": call,
        "threads": threads,
        "winner": min(trials, key=lambda trial: trial.seconds or 1).name,
        "trials": list(map(dataclasses.asdict, trials)),
    }
    key = dataclasses.replace(
        ORIGINAL.key,
        code=code or ORIGINAL.key.code,
        signature=ORIGINAL.key.signature | (signature or {}),
        environment=ORIGINAL.key.environment | environment,
    )
    entry = Entry.new(WINNER, key, [call, threads], ORIGINAL.content | content, {})
    (path := Path(folder, entry.place)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(entry.to_bytes())
    return path


def changes(kernel):
    return {candidate["name"]: candidate["change"] for candidate in kernel["candidates"]}


def test_it_names_what_changed_and_what_that_did(cli):
    missing, cut = ("unavailable", "no LLVM"), ("skipped", "the budget ran out")
    before = {"eager": 100, "nnc": 10, "jit": 50, "legacy": 40, "inductor": missing, "stencil": 30}
    after = {"eager": 104, "nnc": missing, "jit": 150, "legacy": 20, "inductor": 25, "stencil": cut}
    write("a", before, code="a" * 64, torch="1.13.1 abc", python="cpython-310")
    write("b", after, signature={"cudnn_benchmark": True})
    (kernel,) = cli("diff", "a", "b", "--json").data["kernels"]
    assert (kernel["winners"], kernel["ratio"]) == (["nnc", "legacy"], pytest.approx(2))
    assert changes(kernel) == {
        "eager": "same",
        "nnc": "lost",
        "jit": "slower",
        "legacy": "faster",
        "stencil": "untried",
        "inductor": "gained",
    }
    assert list(kernel["environment"]) == ["python", "torch", "cudnn_benchmark"]
    ran = cli("diff", "a", "b")
    assert ran.code == 0
    for words in (
        "torch: 1.13.1 -> 2.13.0+cpu\n",
        "the winner changed from nnc to legacy, 10.0 us -> 20.0 us (+100%)",
        "nnc was lost: in B it is unavailable: no LLVM",
        "stencil was not tried in B: the budget ran out",
        "3.0x slower",
        "Lost in B: nnc. Slower in B: jit.",
    ):
        assert words in ran.output


def test_a_win_of_eager_names_what_failed_on_the_same_line(cli):
    write("a", {"eager": 10, "stencil": ("failed", "no compiler")})
    write("b", {"eager": 10, "stencil": ("skipped", "the budget ran out")})
    assert (
        "eager wins in both, 10.0 us -> 10.0 us (+0%)."
        " In A, stencil failed. In B, the budget ran out for stencil\n"
    ) in cli("diff", "a", "b").output


@pytest.mark.parametrize(("threshold", "code"), [("10", 1), ("19.9%", 1), ("25", 0)])
def test_the_threshold_is_on_the_winner_s_time(cli, threshold, code):
    write("a", {"eager": 100, "jit": 10})
    write("b", {"eager": 900, "jit": 12})
    assert cli("diff", "a", "b", "--threshold", threshold).code == code
    assert len(cli("diff", "a", "b", "--threshold", threshold, "--json").data["failures"]) == code
    assert cli("diff", "b", "a", "--threshold", threshold).code == 0


def test_a_kernel_that_is_gone_fails_the_threshold_and_a_new_one_does_not(cli):
    write("a", {"eager": 1}), write("a", {"eager": 1}, call="other()"), write("b", {"eager": 1})
    ran = cli("diff", "a", "b", "--threshold", "10")
    assert ran.code == 1 and "other() has no winner in B" in ran.output
    assert cli("diff", "b", "a", "--threshold", "10").code == 0


def test_other_tensors_are_another_kernel(cli):
    write("a", {"eager": 1}), write("b", {"eager": 1}, signature={"tensors": []})
    assert "No kernel is in both" in cli("diff", "a", "b").output
    assert cli("diff", "a", "b", "--threshold", "10").code == 1


def test_each_entry_meets_its_like_and_an_old_copy_hides_nothing(cli):
    for folder in "ab":
        write(folder, {"eager": 80}, threads=1), write(folder, {"eager": 10}, threads=8)
    assert cli("diff", "a", "b", "--threshold", "0").code == 0
    write("b", {"eager": 20}, threads=8, torch="3.0 abc")
    ratios = sorted(kernel["ratio"] for kernel in cli("diff", "a", "b", "--json").data["kernels"])
    assert ratios == pytest.approx([1, 1, 2])


def test_each_graph_of_a_split_call_is_compared_with_itself(cli):
    for folder in "ab":
        write(folder, {"eager": 1}, call=f"{CALL} in step, solver.py:11")
        write(folder, {"eager": 90}, call=f"{CALL} in step, solver.py:13")
    assert [kernel["ratio"] for kernel in cli("diff", "a", "b", "--json").data["kernels"]] == [1, 1]


def test_an_edit_of_the_function_is_named(cli):
    write("a", {"eager": 1}, code="a" * 64), write("b", {"eager": 1})
    assert list(cli("diff", "a", "b", "--json").data["environment"]) == ["code"]


def test_it_reads_the_first_format_and_archives(cli, fuse, cache_folder):
    def step(u):
        return u * 2

    fuse(step)(torch.ones(5000, dtype=torch.float64))
    cli("cache", "export", "new.zip")
    for new in (cache_folder, "new.zip"):
        (kernel,) = cli("diff", FORMAT_1, new, "--json").data["kernels"]
        assert kernel["winners"] == ["jit", "pure"] and "autofuse" in kernel["environment"]


def test_real_caches_show_that_nnc_was_lost(cli):
    """The JSON of caches that each torch wrote, with `autofuse explain` on WENO5 and heat."""
    caches = [Path(__file__).with_name(name) for name in ("torch_1_13", "torch_2_13")]
    heat, weno5 = cli("diff", *caches, "--json").data["kernels"]
    assert changes(heat)["nnc"] == changes(weno5)["nnc"] == "lost"
    assert (heat["winners"], weno5["winners"]) == (["stencil", "stencil"], ["nnc", "legacy"])
    ran = cli("diff", *caches, "--threshold", "100")
    assert ran.code == 1 and "torch: 1.13.1+cu117 -> 2.13.0+cpu" in ran.output
    assert "nnc was lost: in B it is unavailable: this torch was built without LLVM" in ran.output


def test_damage_is_named_and_left_out(cli):
    write("a", {"eager": 1})
    write("a", {"eager": 1}, threads=2).write_text("{")
    ran = cli("diff", "a", "a")
    assert ran.code == 0 and "cut short" in ran.errors and "environment is the same" in ran.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "no cache folder or archive nowhere"),
        (["."], "holds no winners"),
        ([__file__], "is not a zip file"),
        (["a", "--threshold", "nan"], "takes a percentage"),
        (["a", "--threshold", "-1"], "takes a percentage"),
    ],
)
def test_a_bad_request(cli, arguments, words):
    write("a", {"eager": 1})
    ran = cli("diff", "a", *arguments)
    assert ran.code == 2 and words in ran.errors
