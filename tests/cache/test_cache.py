import errno
import json
import os
import platform
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import check, field, run_script

from autofuse import autofuse
from autofuse._cache import archive, folders, inventory, keys, sources

SOLVER = """
GAIN = {gain}

def helper(u):
    return u.roll({shift})

def step(u, dt=0.1):
    return u {sign} dt * GAIN * helper(u)
"""


def solver(gain=2.0, shift=1, sign="+", file="solver.py", header=""):
    namespace = {}
    exec(
        compile(header + SOLVER.format(gain=gain, shift=shift, sign=sign), file, "exec"), namespace
    )
    return namespace["step"]


def source_of(decorate, function=None, u=None):
    fused = decorate(function or solver())
    check(fused, field(4) if u is None else u, winner="pure")
    return fused.report().source


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_hit_gives_the_same_report_and_writes_nothing(fuse, races, cache_folder):
    first, second = fuse(solver()), fuse(solver())
    check(first, field(4), winner="pure")
    written = {path: path.stat().st_mtime_ns for path in files(cache_folder)}
    check(second, field(4, seed=1), winner="pure")
    assert (first.report().source, second.report().source, len(races)) == ("tuned", "cache", 1)
    assert second.report().trials == first.report().trials
    assert {path: path.stat().st_mtime_ns for path in files(cache_folder)} == written


def test_moving_the_file_or_its_lines_is_a_hit(fuse):
    source_of(fuse)
    assert source_of(fuse, solver(file="elsewhere/new.py", header="# A comment\n\n")) == "cache"


@pytest.mark.parametrize("edit", [{"sign": "-"}, {"shift": 2}, {"gain": 3.0}, {"gain": 2}])
def test_an_edit_is_a_miss(fuse, edit):
    source_of(fuse)
    assert source_of(fuse, solver(**edit)) == "tuned"
    assert source_of(fuse) == "cache"


def test_a_sweep_over_a_parameter_tunes_twice(fuse):
    sources = [source_of(fuse, solver(gain=gain)) for gain in (1.0, 2.0, 3.0, 4.0)]
    assert sources == ["tuned", "tuned", "cache", "cache"]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "9.0.0"),
        (torch, "get_num_threads", lambda: 77),
        (keys, "_processor", lambda: {"cpu": "another"}),
        (keys, "source_digest", lambda: "another release"),
        (torch.backends.cudnn, "benchmark", True),
    ],
)
def test_another_environment_is_a_miss(fuse, monkeypatch, owner, name, value):
    source_of(fuse)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        assert source_of(fuse) == "tuned"
    assert source_of(fuse) == "cache"


def test_options_are_in_the_key_but_the_budget_is_not(fuse):
    source_of(fuse)
    assert source_of(autofuse(candidates=["pure"], tolerance=1e-3)) == "tuned"
    assert source_of(autofuse(candidates=["eager", "pure"], budget=500)) == "cache"


def test_an_entry_is_versioned_json_that_names_no_host_or_path(fuse, cache_folder, device):
    source_of(fuse, solver(file="/home/somebody/solver.py"), field(4, device=device))
    (entry,) = cache_folder.glob("v1/winners/*/*/*.json")
    document = json.loads(entry.read_text(), parse_constant=pytest.fail)
    assert document["format"] == 1 and document["content"]["winner"] == "pure"
    assert document["key"]["environment"]["torch"].startswith(torch.__version__)
    text = b"".join(path.read_bytes() for path in files(cache_folder)).decode()
    assert "somebody" not in text and "cuda:" not in text and f'"{platform.node()}"' not in text


@pytest.mark.parametrize("suffix", [".json", ".graph", ".artifact", ".details"])
@pytest.mark.parametrize("damage", ["truncate", "alter", "delete"])
def test_damage_is_noticed_and_repaired(fuse, cache_folder, suffix, damage):
    source_of(fuse)
    (path,) = cache_folder.glob(f"v1/winners/*/*/*{suffix}")
    data = path.read_bytes()
    if damage == "delete":
        path.unlink()
    elif damage == "truncate":
        path.write_bytes(data[: len(data) // 2])
    else:
        path.write_bytes(data.replace(b'"pure"', b'"jit"') if suffix == ".json" else data + b" ")
    assert [source_of(fuse), source_of(fuse)] == ["tuned", "cache"]


def test_folders_are_searched_in_order_and_the_first_is_written(fuse, tmp_path, monkeypatch):
    site, mine = tmp_path / "site ü", tmp_path / "mine"
    monkeypatch.setenv("AUTOFUSE_CACHE", str(site))
    source_of(fuse)
    before = files(site)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AUTOFUSE_CACHE", os.pathsep.join(["~/mine", "", str(site)]))
    assert source_of(fuse) == "cache" and not mine.exists()
    assert source_of(fuse, u=field(5)) == "tuned"
    assert files(mine) and files(site) == before


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOFUSE_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert folders.roots() == [tmp_path / "autofuse"]


def test_a_cache_that_cannot_be_written_warns_once_and_serves_from_memory(
    fuse, cache_folder, races
):
    cache_folder.write_text("a file in the way")
    fused = fuse(solver())
    with pytest.warns(RuntimeWarning, match="cannot write to the cache") as caught:
        for size in (4, 5, 4):
            check(fused, field(size), winner="pure")
    assert len(caught) == 1 and len(races) == 2


def test_an_interrupted_write_leaves_no_entry(fuse, cache_folder, monkeypatch):
    def interrupted(source, target):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "link", interrupted)
        source_of(fuse)
    assert {path.suffix for path in files(cache_folder)} == {".graph", ".details", ".artifact"}
    assert source_of(fuse) == "tuned"


def test_a_folder_that_anyone_can_write_is_not_loaded_from(fuse, cache_folder):
    source_of(fuse)
    cache_folder.chmod(0o775)
    assert source_of(fuse) == "cache"
    cache_folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="anyone can write"):
        assert source_of(fuse) == "tuned"


def test_a_strangers_folder_in_a_public_place_is_refused(fuse, cache_folder, monkeypatch):
    source_of(fuse)
    cache_folder.parent.chmod(0o1777)
    if os.getuid() == 0:
        os.chown(cache_folder, 4321, 4321)
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    monkeypatch.setattr(os, "getgid", lambda: 1234)
    monkeypatch.setattr(os, "getgroups", lambda: [cache_folder.stat().st_gid])
    assert source_of(fuse) == "cache"
    monkeypatch.setattr(os, "getgroups", list)
    with pytest.warns(RuntimeWarning, match="outside your groups"):
        assert source_of(fuse) == "tuned"


def test_a_groups_cache_stays_the_groups_whatever_the_umask(fuse, cache_folder):
    cache_folder.mkdir()
    cache_folder.chmod(0o770)
    umask = os.umask(0o077)
    try:
        source_of(fuse)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in cache_folder.rglob("*")}
    assert modes == {(True, 0o770), (False, 0o660)}


@pytest.mark.parametrize(
    ("call", "code"), [("fsync", errno.ENOSPC), ("fsync", errno.EDQUOT), ("mkdir", errno.EROFS)]
)
def test_a_full_or_read_only_disk_warns_once(fuse, cache_folder, monkeypatch, call, code):
    real = getattr(os, call)

    def failing(target, *args):
        if isinstance(target, int) or str(cache_folder) in str(target):
            raise OSError(code, os.strerror(code))
        real(target, *args)

    monkeypatch.setattr(os, call, failing)
    if sys.version_info < (3, 11):  # its pathlib keeps references of its own
        monkeypatch.setattr(Path()._accessor, call, failing, raising=False)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)) as caught:
        assert [source_of(fuse), source_of(fuse, u=field(5))] == ["tuned", "tuned"]
    assert len(caught) == 1 and not files(cache_folder)


def test_a_missing_site_cache_warns_once(fuse, cache_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOFUSE_CACHE", f"{cache_folder}{os.pathsep}{tmp_path / 'typo'}")
    with pytest.warns(RuntimeWarning, match="typo: there is no such folder") as caught:
        assert [source_of(fuse), source_of(fuse)] == ["tuned", "cache"]
    assert len(caught) == 1


def test_a_filesystem_without_hard_links_works(fuse, monkeypatch):
    def unsupported(*paths):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", unsupported)
    assert [source_of(fuse), source_of(fuse)] == ["tuned", "cache"]


def test_an_entry_of_a_newer_format_is_skipped_and_left_intact(fuse, cache_folder):
    source_of(fuse)
    (path,) = cache_folder.glob("v1/[rw]*/*/*/*.json")
    path.write_text(newer := '{"format": 2, "anything": "else"}')
    assert [source_of(fuse), source_of(fuse)] == ["tuned", "cache"]
    assert path.read_text() == newer


def test_an_entry_that_was_moved_under_another_machines_key_is_not_loaded(
    fuse, cache_folder, monkeypatch
):
    source_of(fuse)
    (theirs,) = cache_folder.glob("v1/winners/*/*")
    monkeypatch.setattr(keys, "_processor", lambda: {"cpu_features": "fewer"})
    source_of(fuse)
    (ours,) = set(cache_folder.glob("v1/winners/*/*")) - {theirs}
    shutil.rmtree(ours)
    theirs.rename(ours)
    assert [source_of(fuse), source_of(fuse)] == ["tuned", "cache"]


def test_the_source_digest_follows_edits_and_reads_no_source_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    digest, package = sources.source_digest.__wrapped__, tmp_path / "autofuse"
    (package / "__pycache__").mkdir(parents=True)
    (package / "a.py").write_text("one")
    first = digest(package)
    with monkeypatch.context() as patch:
        patch.setattr(type(package), "read_bytes", pytest.fail)
        assert digest(package) == first
    (package / "a.py").write_text("three")
    assert digest(package) != first


def test_a_copied_cache_serves(fuse, cache_folder, tmp_path, monkeypatch):
    source_of(fuse)
    monkeypatch.setenv("AUTOFUSE_CACHE", str(shutil.copytree(cache_folder, tmp_path / "copy")))
    shutil.rmtree(cache_folder)
    assert source_of(fuse) == "cache"


def test_an_imported_finished_race_replaces_a_first_kernel(rigged, cache_folder, tmp_path):
    def export(name):
        archive.write([item.entry for item in inventory.items([cache_folder])], tmp_path / name)

    fused = autofuse(lambda u: u * u.roll(1), candidates=["stencil", "jit"])
    fused(field(8))
    export("unfinished.zip")
    assert fused.report().finished
    export("finished.zip")
    shutil.rmtree(cache_folder)
    assert archive.merge(tmp_path / "unfinished.zip").added == 1
    assert archive.merge(tmp_path / "finished.zip").replaced == 1
    assert archive.merge(tmp_path / "unfinished.zip").kept == 1


def test_a_second_process_starts_without_tracing_timing_or_compiling(tmp_path, device):
    script = f"""
        import sys
        import torch
        from autofuse import autofuse
        from kernels.weno5 import make_inputs, weno5

        inputs = make_inputs(16, device={device!r})
        fused = autofuse(weno5, candidates=["stencil"])
        torch.testing.assert_close(fused(*inputs), weno5(*inputs), rtol=0, atol=1e-14)
        heavy = ("autofuse._tuning.timing", "autofuse._tuning.verify", "autofuse._capture.tracer")
        heavy += ("networkx", "torch._dynamo", "typer", "submitit", "autofuse._cluster.campaign")
        print(fused.report().winner, fused.report().source, any(m in sys.modules for m in heavy))
    """
    output, errors = run_script(tmp_path / "first.py", script, PYTHONHASHSEED="1")
    assert output == "stencil tuned True\n" and errors.count("\n") == 2
    moved = "\n" + textwrap.dedent(script)
    second = run_script(tmp_path / "second.py", moved, PYTHONHASHSEED="2", PATH="", CXX="absent")
    assert second == ("stencil cache False\n", "")
