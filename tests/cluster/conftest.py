import json
import sys
from typing import NamedTuple

import pytest

from autofuse._cli.app import main
from autofuse._cluster import named


class Ran(NamedTuple):
    code: int
    output: str
    errors: str

    @property
    def data(self):
        return json.loads(self.output)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capsys.readouterr()
        named._imported.cache_clear()
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        return Ran(end.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def mode(monkeypatch):
    return lambda name: monkeypatch.setenv("AUTOFUSE_MODE", name)
