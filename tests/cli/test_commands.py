"""`autofuse cache ...` and `autofuse --version`"""

import dataclasses
import datetime
import importlib.metadata
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import check, field

from autofuse import autofuse
from autofuse._cache import archive, keys
from autofuse._cache.entry import Entry


def double(u):
    return u * 2


def triple(u):
    return u * 3


@pytest.fixture
def filled(fuse, mode):
    """A winner for each function, and a recording."""
    fuse(double)(field(4)), fuse(triple)(field(4))
    mode("record")
    fuse(double)(field(5))
    mode("require")


def listed(cli, *names):
    return [(e["function"], e["winner"]) for e in cli("cache", "list", "--json", *names).data]


def test_list_and_show(cli, filled):
    assert listed(cli) == [("double", "pure"), ("double", None), ("triple", "pure")]
    (entry,) = cli("cache", "list", "triple", "--json").data
    assert f"{entry['id']}  triple(float64[4] on cpu)  pure" in cli("cache", "list").output
    assert "pure wins" in cli("cache", "show", entry["id"][:6]).output
    assert "a recording" in cli("cache", "show", "double").output
    (shown,) = cli("cache", "show", "triple", "--json").data
    assert [trial["name"] for trial in shown["trials"]] == ["eager", "pure"]
    assert cli("cache", "show", "nobody").code == 2


def rewrite(cli, name, **content):
    """Change the content of a function's only entry, and return its path."""
    (described,) = cli("cache", "list", name, "--json").data
    entry = Entry.read(path := Path(described["path"]))
    path.write_bytes(dataclasses.replace(entry, content=entry.content | content).to_bytes())
    return path


def test_list_shows_the_date_and_the_file_if_the_entry_has_one(cli, fuse):
    fuse(double)(field(4)), fuse(triple)(field(4))
    rewrite(cli, "double", file=None)
    path = rewrite(cli, "triple", file="solver.py")
    then = datetime.datetime(2025, 3, 9, 14, 30).timestamp()
    os.utime(path, (then, then))
    header, without, with_file = cli("cache", "list").output.splitlines()
    assert header.split()[:5] == ["id", "call", "winner", "file", "written"]
    assert "  solver.py  2025-03-09 14:30  " in with_file and ".py" not in without
    assert "file: solver.py\n" in cli("cache", "show", "triple").output


def test_winners_and_recordings_name_their_function_s_file(cli, filled, mode):
    mode("tune")
    assert cli("tune").output == "1 tuned.\n"
    assert [entry["file"] for entry in cli("cache", "list", "--json").data] == [
        "test_commands.py"
    ] * 4


def test_list_advises_a_larger_budget_only_for_other_candidates(cli, fuse):
    fuse(double)(field(4))
    rewrite(cli, "double", exhausted_budget=1.0, unfinished=["pure", "inductor"])
    assert cli("cache", "list").output.endswith("a larger budget would also try inductor\n")
    rewrite(cli, "double", unfinished=["pure"])
    assert "budget" not in cli("cache", "list").output


def test_list_and_show_say_why_eager_won(cli, rigged):
    check(autofuse(double, candidates=["build_raises", "zeros"]), field(4), winner="eager")
    (entry,) = cli("cache", "list", "--json").data
    assert sorted(entry["caveats"].split("; ")) == [
        "build_raises failed",
        "zeros gave wrong results",
    ]
    assert cli("cache", "list").output.endswith(f"  {entry['caveats']}\n")
    assert f"eager wins, but {entry['caveats']}" in cli("cache", "show", "double").output


def test_version(cli, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"torch-autofuse": "1.2.3"}.get)
    assert cli("--version")[:2] == (0, f"autofuse 1.2.3, torch {torch.__version__}\n")


def test_an_empty_cache(cli, cache_folder):
    assert listed(cli) == [] and "nothing in" in cli("cache", "list").output
    assert (cli("cache", "verify").code, cli("cache", "prune").code) == (0, 0)
    assert cli("cache", "export", "a.zip").code == 2 and not cache_folder.exists()


def test_import_merges_and_keeps_what_is_there(cli, filled, fuse, mode, cache_folder):
    assert cli("cache", "export", "all.zip", "--json").data["exported"] == 3
    shutil.rmtree(cache_folder)
    mode("tune")
    fuse(double)(field(4)), fuse(double)(field(9))
    merge = cli("cache", "import", "all.zip", "--json").data
    assert (merge["added"], merge["kept"], len(listed(cli))) == (2, 1, 4)
    mode("require")
    check(fuse(triple), field(4), winner="pure")


def test_import_takes_a_race_that_went_further(cli, fuse, cache_folder):
    fuse(double)(field(4))
    cli("cache", "export", "full.zip")
    shutil.rmtree(cache_folder)
    check(autofuse(double, candidates=["pure"], budget=1e-9), field(4), winner="eager")
    cli("cache", "export", "hurried.zip")
    assert cli("cache", "import", "full.zip", "--json").data["replaced"] == 1
    assert cli("cache", "import", "hurried.zip", "--json").data["kept"] == 1
    assert listed(cli) == [("double", "pure")]


def test_a_site_cache_is_listed_and_exported_but_never_pruned(
    cli, filled, cache_folder, monkeypatch
):
    monkeypatch.setenv("AUTOFUSE_CACHE", f"mine{os.pathsep}{cache_folder}")
    assert cli("cache", "export", "a.zip", "triple").output == "Exported 1 entry to a.zip.\n"
    assert cli("cache", "prune", "--older-than", "0", "--json").data["files"] == 0
    assert len(listed(cli)) == cli("cache", "list").output.count(f"  {cache_folder}\n") == 3


def test_export_overwrites_nothing_but_an_archive(cli, filled, tmp_path):
    (tmp_path / "solver.py").write_text("precious")
    assert cli("cache", "export", "solver.py").code == 2
    assert (tmp_path / "solver.py").read_text() == "precious"


@pytest.fixture
def import_edited(cli, filled, cache_folder):
    """Import, into an empty cache, an archive whose files went through `edit`."""

    def run(edit):
        cli("cache", "export", "a.zip")
        shutil.rmtree(cache_folder)
        with zipfile.ZipFile("a.zip") as source, zipfile.ZipFile("b.zip", "w") as target:
            for name, data in edit({n: source.read(n) for n in source.namelist()}).items():
                target.writestr(name, data)
        return cli("cache", "import", "b.zip")

    return run


def test_an_archive_that_was_packed_again_on_a_mac(cli, import_edited):
    junk = {"__MACOSX/cache/._a.json": b"\0", "cache/.DS_Store": b"\0", "cache/": b""}
    ran = import_edited(lambda files: {f"cache/{n}": d for n, d in files.items()} | junk)
    assert ran.code == 0 and len(listed(cli)) == 3


def test_damaged_and_newer_entries_of_an_archive_are_left_out(cli, import_edited):
    ran = import_edited(
        lambda files: (
            {name: data + b"x" * name.endswith(".samples") for name, data in files.items()}
            | {"v2/a.json": b'{"format": 2}'}
        )
    )
    assert ran.code == 1 and "checksum" in ran.errors and "format 2" in ran.errors
    assert listed(cli) == [("double", "pure"), ("triple", "pure")]


@pytest.mark.parametrize("name", ["../outside", "v1/../../outside", "ABSOLUTE/outside"])
def test_a_path_that_leads_outside_is_refused(import_edited, cache_folder, tmp_path, name):
    ran = import_edited(lambda files: files | {name.replace("ABSOLUTE", str(tmp_path)): b"x"})
    assert ran.code == 2 and "leads outside" in ran.errors
    assert not cache_folder.exists() and not (tmp_path / "outside").exists()


def test_an_entry_cannot_choose_its_own_path(import_edited, cache_folder, tmp_path):
    def escape(files):
        for name in [name for name in files if name.endswith(".json")]:
            entry = Entry.parse(files[name], tmp_path)
            files[name] = dataclasses.replace(entry, variant=str(tmp_path / "outside")).to_bytes()
        return files

    assert import_edited(escape).code == 1
    assert not cache_folder.exists() and not (tmp_path / "outside.json").exists()


def test_an_archive_has_a_size_limit(import_edited, cache_folder, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 100_000)
    ran = import_edited(lambda files: files | {"padding": bytes(100_000)})
    assert ran.code == 2 and "the limit" in ran.errors and not cache_folder.exists()


def test_what_is_not_an_archive_is_named(cli, filled, tmp_path):
    cli("cache", "export", "a.zip")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-40])
    assert "cut short" in cli("cache", "import", "a.zip").errors
    assert "no file" in cli("cache", "import", "absent.zip").errors


def test_verify_finds_damage_and_prune_removes_only_that(cli, filled, fuse, cache_folder):
    assert cli("cache", "verify")[:2] == (0, "Checked 3 entries: 3 sound.\n")
    (entry,) = cli("cache", "list", "triple", "--json").data
    folder = (cache_folder / entry["path"]).parent
    next(folder.glob("*.artifact")).write_bytes(b"cut")
    ran = cli("cache", "verify", "--json")
    assert ran.code == 1 and [problem["id"] for problem in ran.data["problems"]] == [entry["id"]]
    assert "Would remove 1 entry (4 files" in cli("cache", "prune", "--dry-run").output
    assert folder.exists() and cli("cache", "prune").code == 0 and not folder.exists()
    assert cli("cache", "verify").code == 0
    check(fuse(double), field(4), winner="pure")


def test_prune_spares_newer_formats_and_files_that_are_being_written(cli, filled, cache_folder):
    first, second = cache_folder.glob("v1/winners/*/*")
    (first / "newer.json").write_text('{"format": 2}')
    paths = [first / "its.part", second / ".young.partial", second / ".old.partial"]
    for path in paths:
        path.touch()
    for path in (paths[0], paths[2]):
        os.utime(path, (0, 0))
    assert cli("cache", "prune", "--json").data["files"] == 1
    assert [path.exists() for path in paths] == [True, True, False]
    assert cli("cache", "verify").code == 0 and (first / "newer.json").exists()


@pytest.mark.parametrize(
    ("conditions", "left"),
    [
        (["double"], 1),
        (["--recordings"], 2),
        (["triple", "--recordings"], 3),
        (["--older-than", "1"], 3),
        (["--older-than", "0"], 0),
        (["--outdated"], 3),
    ],
)
def test_prune_takes_what_meets_all_conditions(cli, filled, conditions, left):
    assert cli("cache", "prune", *conditions).code == 0 and len(listed(cli)) == left


def test_prune_takes_other_releases_on_request(cli, filled, monkeypatch):
    monkeypatch.setattr(keys, "source_digest", lambda: "the next release")
    assert "another autofuse" in cli("cache", "list").output
    assert len(cli("cache", "prune", "--outdated", "--json").data["entries"]) == 3
