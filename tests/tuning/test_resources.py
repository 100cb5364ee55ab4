"""The cores and memory that a background worker may count on."""

import types

import pytest
import torch
from helpers import field

from autofuse._capture.tracer import trace_graph
from autofuse._tuning import resources

GIB = 1 << 30
CPU = torch.device("cpu")


def graph_of(size):
    return trace_graph(lambda u: u.roll(1, 0) * u.sum(), field(size, size))[0]


@pytest.mark.parametrize(
    ("cores", "size", "is_spare"), [(1, 8, False), (2, 8, True), (2, 256, False), (3, 256, True)]
)
def test_a_core_is_spare_only_if_the_graphs_threads_leave_it(monkeypatch, cores, size, is_spare):
    graph = graph_of(size)
    monkeypatch.setattr(resources, "processors", lambda: {"machine": 64, "job": cores})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert resources.has_spare_core(graph, CPU) == is_spare


@pytest.mark.parametrize(
    ("free", "copies", "fits"), [(8 * GIB, 12, True), (2 * GIB, 12, False), (8 * GIB, 4096, False)]
)
def test_a_worker_may_take_a_quarter_of_the_free_memory(monkeypatch, free, copies, fits):
    monkeypatch.setattr(resources, "memory", lambda: free)
    assert resources.has_memory(graph_of(256), CPU, copies) == fits


@pytest.mark.parametrize(("limit", "allowed"), [("max", 8 * GIB), (str(3 * GIB), GIB)])
def test_memory_is_the_machines_or_the_jobs(tmp_path, monkeypatch, limit, allowed):
    (tmp_path / "job").mkdir()
    files = {"own": "0::/job/step", "job/memory.max": limit}
    files["job/memory.stat"] = f"anon {2 * GIB}\nfile {GIB}\n"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=8 * GIB))
    assert resources.memory() == allowed
