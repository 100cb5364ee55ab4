"""Processors, folders and clusters that differ from the usual ones."""

import ast
import os
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, field

from autofuse._backends import REGISTRY, inductor
from autofuse._backends.protocol import Job
from autofuse._cache import permissions, processor, sources
from autofuse._capture.tracer import trace_graph
from autofuse._cluster import slurm
from autofuse._errors import BadRequest


def arm(*parts, maker="0x41", features="fp asimd"):
    core = "processor\t: 0\nmodel name\t: ARMv8 Processor rev 1 (v8l)\nFeatures\t: {}\n"
    core += "CPU implementer\t: {}\nCPU architecture: 8\nCPU part\t: {}\n\n"
    return "".join(core.format(features, maker, part) for part in parts)


def test_each_kind_of_processor_has_a_key_of_its_own(monkeypatch, tmp_path):
    def identity(text, system="linux"):
        (tmp_path / "cpuinfo").write_text(text)
        with monkeypatch.context() as patch:
            patch.setattr(processor, "_CPUINFO", tmp_path / "cpuinfo")
            patch.setattr(sys, "platform", system)
            patch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=text))
            return repr(processor.model_and_features.__wrapped__())

    on_linux = [
        arm("0xd0c"),
        arm("0xd4f"),
        arm("0xd0c", maker="0x48"),
        arm(*["0xd0c"] * 64, "0xd05"),
    ]
    on_linux += [arm("0xd0c", features="fp asimd sve"), "cpu\t\t: POWER9\n", "cpu\t\t: POWER10\n"]
    on_linux += [
        f"cpu family\t: 6\nmodel name\t: Xeon\nflags\t: {f}\n" for f in ("avx", "avx avx2")
    ]
    mac = "machdep.cpu.brand_string: Apple {}\nhw.optional.arm.FEAT_SME: {}\n"
    found = [*map(identity, on_linux)]
    found += [identity(mac.format(*kind), "darwin") for kind in [("M1", 0), ("M4", 0), ("M4", 1)]]
    assert len(set(found)) == len(found)
    assert identity(arm("0xd0c")) == identity(arm(*["0xd0c"] * 64))


def posix_acl(group):
    """As `setfacl -m u:4242:rwx` leaves it."""
    entries = [(0x01, 7, -1), (0x02, 7, 4242), (0x04, group, -1), (0x10, 7, -1), (0x20, 5, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize(
    ("group", "inherited", "expected"), [(5, False, 0), (7, False, 2), (5, True, 0)]
)
def test_an_acl_for_one_user_gives_the_group_nothing(
    fuse, cache_folder, group, inherited, expected
):
    cache_folder.mkdir()
    try:
        for kind in ["access", *["default"] * inherited]:
            os.setxattr(cache_folder, f"system.posix_acl_{kind}", posix_acl(group))
    except (OSError, AttributeError):
        pytest.skip("this filesystem has no POSIX ACLs")
    assert cache_folder.stat().st_mode & 0o020
    umask = os.umask(0o022)
    try:
        fuse(lambda u: u + u.roll(1))(field(8))
    finally:
        os.umask(umask)
    made = list(cache_folder.rglob("*"))
    assert {permissions.mode_without_acl(path) >> 3 & 2 for path in made} == {expected}
    assert inherited or {path.stat().st_mode >> 3 & 2 for path in made} == {expected}


@pytest.mark.parametrize(("rights", "mode"), [(0x01, 0o755), (0x03, 0o775)])
def test_an_nfs_acl_is_read_too(monkeypatch, tmp_path, rights, mode):
    entries = [(0x03, b"someone@site.example"), (rights, b"GROUP@"), (0x01, b"EVERYONE@")]
    acl = struct.pack(">I", len(entries)) + b"".join(
        struct.pack(">4I", 0, 0, mask, len(who)) + who + b"\0" * (-len(who) % 4)
        for mask, who in entries
    )
    tmp_path.chmod(0o775)
    monkeypatch.setattr(permissions, "_attribute", lambda path, name: acl * ("nfs" in name))
    assert permissions.mode_without_acl(tmp_path) == mode and permissions.has_acl(tmp_path)


def test_the_source_digest_ignores_exactly_what_python_does():
    def parsed(source):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                node.body = node.body[ast.get_docstring(node) is not None :]
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = [line for line in node.value.splitlines() if line.strip()]
        return ast.dump(tree)

    for path in (ROOT / "autofuse").rglob("*.py"):
        source = path.read_bytes()
        # A body that is only a docstring would not parse without it.
        kept = sources._DOCSTRING.sub(lambda found: found[0].split(b'"')[0] + b'""', source)
        assert parsed(sources.code_of(kept)) == parsed(source), path


def test_the_source_digest_follows_code_even_when_installed_but_not_comments_or_commands(tmp_path):
    def digest(code, command="pass"):
        (package := tmp_path / "autofuse" / "_cli").mkdir(parents=True, exist_ok=True)
        (package / "app.py").write_text(command)
        (package.parent / "a.py").write_text(code)
        return sources.source_digest.__wrapped__(package.parent)

    (tmp_path / "torch_autofuse-1.0.dist-info").mkdir()
    (tmp_path / "torch_autofuse-1.0.dist-info" / "RECORD").write_text("autofuse/a.py,sha256=x,5\n")
    first = digest("def f():\n    return 1\n")
    assert digest('"""A."""\n\n# Why.\ndef f():\n    """B."""\n    return 1  # C\n', "1") == first
    assert digest("def f():\n    return 2\n") != first


@pytest.mark.parametrize("given", [{"clusters": "b"}, {"cluster": "b"}, {"account": "x"}])
def test_every_slurm_command_goes_to_the_cluster_that_was_named(monkeypatch, given):
    def run(command, **_):
        commands.append(command)
        return SimpleNamespace(stdout="CLUSTER: b\n7_0|RUNNING|None\nmain* 16\n")

    commands = []
    monkeypatch.setenv("SBATCH_CLUSTERS", "b" if "account" in given else "c")
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.chdir(Path(os.environ["AUTOFUSE_CACHE"]).parent)
    request = slurm.SlurmRequest.parse((), (), given)
    assert slurm._cores(request.options) == 16
    job = SimpleNamespace(job_id="7_0", paths=SimpleNamespace(result_pickle=Path("absent")))
    monkeypatch.setattr(slurm, "_submit", lambda _, tasks, __: [slurm._Submitted(job, tasks)])
    monkeypatch.setattr(slurm, "_FIRST_POLL_SECONDS", 0)
    monkeypatch.setattr("submitit.SlurmExecutor", lambda logs: None)
    monkeypatch.setattr("dataclasses.replace", lambda task, **_: task)

    def interrupt(state):
        assert state == "1 running"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(slurm.run([SimpleNamespace(label="", on_gpu=False)], request, interrupt))
    assert [c[:2] for c in commands] == [
        [name, "--clusters=b"] for name in ("sinfo", "squeue", "scancel")
    ]


@pytest.mark.parametrize("clusters", ["a,b", "all"])
def test_several_clusters_at_once_are_refused(clusters):
    with pytest.raises(BadRequest, match="one cluster at a time"):
        slurm.SlurmRequest.parse((), (), {"clusters": clusters})


def test_rocm_races_no_variant_that_is_for_nvidias_libraries(monkeypatch):
    on_gpu = SimpleNamespace(device="cuda", nodes=[SimpleNamespace(op="aten.convolution.default")])
    variants = [each for each in REGISTRY.values() if each.variant_of]
    assert all(each.applies_to(on_gpu) for each in variants)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert not any(each.applies_to(on_gpu) for each in variants)


@pytest.mark.gpu
@pytest.mark.inductor
def test_inductors_source_follows_the_gpu_of_each_rank(quick_inductor):
    def function(u):
        return (u + u.roll(1, 0)) @ u + torch.linspace(0, 1, 8, device=u.device).cumsum(0)

    u = field(8, 8, device="cuda:0")
    job = Job(*trace_graph(function, u), u.device)
    artifact = next(inductor.DEFAULT.build(job))
    moved = inductor.for_gpu(artifact.payload.decode(), 3)
    words = ("device", "Device", "stream(", "cuda:")
    code = [line for line in moved.splitlines() if not line.lstrip().startswith("#")]
    lines = [line for line in code if any(word in line for word in words)]
    assert any("(3)" in line for line in lines)
    assert not [
        line for line in lines if any(zero in line for zero in ("(0)", "index=0", "cuda:0"))
    ]
    runner = inductor.DEFAULT.load(job, type(artifact)(moved.encode(), artifact.details))
    torch.testing.assert_close(runner(u)[0], function(u))
