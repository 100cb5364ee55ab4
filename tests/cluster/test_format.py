"""`format_1` is a cache as the first release wrote it. Never regenerate it.

It holds a recording and a winner of `step` below, on 5,000 float64 points, with a changing `dt`.
"""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same, field

from autofuse import tune
from autofuse._backends.protocol import Job
from autofuse._cache import folders, inventory, keys, store
from autofuse._cache.entry import WINNER
from autofuse._dispatch.graphs import winners

FIXTURE = Path(__file__).with_name("format_1")


def step(u, dt):
    u[0] = 0
    return u + dt * u.roll(1)


@pytest.fixture
def entries(cache_folder):
    shutil.copytree(FIXTURE, cache_folder)
    for path in (cache_folder, *cache_folder.rglob("*")):
        path.chmod(0o755)  # whatever the umask of the checkout
    return {item.entry.kind: item.entry for item in inventory.items(folders.roots())}


def test_its_winner_is_found_by_its_key_and_runs(entries):
    (entry,) = store.find(entries[WINNER].key)
    winner, u, twin = winners.Winner.read(entry), field(5000), field(5000)
    inputs = [u, 0.7]
    runner = winners.load(winner.name, Job(winner.graph, inputs, u.device), winner.artifact)
    assert winner.name == "jit"
    assert_same((*runner(*inputs), u), (step(twin, 0.7), twin))
    again, parts = winner.to_entry(entry.key, entry.content["call"])
    assert parts == entry.all_parts() and entry.to_bytes() == entry.path.read_bytes()
    unused = {"binding", "lacked_compiler"}
    assert all(again.content[k] == v for k, v in entry.content.items() if k not in unused)


def test_its_recording_is_tuned(entries, rigged, monkeypatch):
    monkeypatch.setattr(keys, "software", lambda: entries["recording"].key.environment)
    monkeypatch.setattr(keys, "_processor", lambda: {"cpu": "a later one"})
    assert [(report.winner, report.source) for report in tune()] == [("jit", "tuned")]


def test_the_commands_read_it(entries, cli, cache_folder):
    assert cli("cache", "verify")[:2] == (0, "Checked 2 entries: 2 sound.\n")
    assert "jit wins" in cli("cache", "show", "step").output
    cli("cache", "export", "a.zip")
    shutil.rmtree(cache_folder)
    assert cli("cache", "import", "a.zip", "--json").data["added"] == 2
    for path in FIXTURE.rglob("*.*"):
        assert (cache_folder / path.relative_to(FIXTURE)).read_bytes() == path.read_bytes()
