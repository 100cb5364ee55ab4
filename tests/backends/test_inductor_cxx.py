"""What shortens the C++ compiler's part of an AOTInductor build."""

import shlex
import subprocess
from types import SimpleNamespace

import pytest
import torch
from helpers import check, field

from autofuse import autofuse

pytestmark = pytest.mark.inductor


@pytest.fixture(autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def test_the_wrapper_compiles_beside_the_kernels_and_no_header_before_them(rigged, monkeypatch):
    started, running = {}, {}

    class Watched(subprocess.Popen):
        def __init__(self, command, *args, **kwargs):
            super().__init__(command, *args, **kwargs)
            if "-o" in command:
                made = command[command.index("-o") + 1].rpartition("/")[2].partition(".")[2]
                running[made] = [name for name, each in started.items() if each.returncode is None]
                started[made] = self

    monkeypatch.setattr(subprocess, "Popen", Watched)
    fused = autofuse(lambda u: u.roll(1) * 3, candidates=["inductor"], budget=600)
    check(fused, field(9), winner="inductor")
    assert (running["kernel.o"], running["wrapper.so"]) == (["wrapper.o"], [])
    assert "h.gch" not in started


@pytest.mark.parametrize(("command", "again"), [("true", []), ("false", ["a.wrapper.o"])])
def test_the_link_waits_for_the_wrapper_and_inductor_repeats_a_failure(
    monkeypatch, tmp_path, command, again
):
    from autofuse._backends.inductor_cxx import CppBuilder, side_by_side

    built, done = [], tmp_path / "done"

    def build(builder):
        assert done.exists()
        built.append(builder.get_target_file_path())

    line = shlex.join(["sh", "-c", f'sleep 0.2; touch "$0"; {command}', str(done)])
    monkeypatch.setattr(CppBuilder, "build", build)
    with side_by_side():
        for target in ("a.wrapper.o", "a.wrapper.so"):
            paths = SimpleNamespace(
                get_target_file_path=target.__str__, get_command_line=line.__str__
            )
            CppBuilder.build(paths)
    assert built == [*again, "a.wrapper.so"] and CppBuilder.build is build
