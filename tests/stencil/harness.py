"""Builds a function with the stencil fuser alone, and compares it with eager."""

import json

import torch

from autofuse._backends.protocol import Artifact, Job
from autofuse._backends.stencil import BACKEND, CONTRACTED
from autofuse._capture.tracer import trace_graph
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import replay_tape
from autofuse._stencil.planning.schedule import Schedule

#: In units of the result's epsilon. Vector math libraries are good to 4, and eager to 1 or 2.
ULPS = 8


def extreme_schedules(target):
    """Schedules that force tiling, inlining or storing. Small grids would always be inlined."""
    return [
        Schedule(target, "tiled", recompute=1e3),
        Schedule(target, "inlined", recompute=0),
        Schedule(target, "stored", tiles=False, recompute=1e6),
    ]


def job_for(function, *args, runtime_floats=False, lossy=False):
    graph, inputs = trace_graph(function, *args, runtime_floats=runtime_floats)
    devices = (value.device for value in inputs if torch.is_tensor(value) and value.is_cuda)
    return Job(graph, inputs, next(devices, torch.device("cpu")), lossy)


def load(job, artifact):
    """Loads an artifact after a round trip through JSON, as the cache does."""
    return BACKEND.load(job, Artifact(artifact.payload, json.loads(json.dumps(artifact.details))))


def first_build(function, *args, contracts=False, **options):
    job = job_for(function, *args, **options)
    artifact = next((CONTRACTED if contracts or job.lossy else BACKEND).build(job))
    return load(job, artifact), artifact.details


def outcome(runner, inputs):
    """The outputs of one call, followed by its inputs as the call left them."""
    inputs = copy_inputs(inputs)
    return [*runner(*inputs), *(value for value in inputs if torch.is_tensor(value))]


def assert_same(ours, eager, ulps, label=""):
    assert len(ours) == len(eager)
    for number, (got, expected) in enumerate(zip(ours, eager, strict=True)):
        where = f"{label} result {number}"
        assert got.stride() == expected.stride() or not got.numel(), where
        rtol = atol = 0
        if ulps and (expected.is_floating_point() or expected.is_complex()) and expected.numel():
            rtol = ulps * torch.finfo(expected.dtype).eps
            atol = rtol * float(expected.abs().nan_to_num(0, 0, 0).double().median())
        torch.testing.assert_close(
            got,
            expected,
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda m, at=where: f"{at}: {m}",
        )


def check(function, *args, runtime_floats=False, **expectations):
    return check_job(job_for(function, *args, runtime_floats=runtime_floats), **expectations)


def check_job(job, aten_calls=(), ulps=ULPS, schedules=None, contracts=False):
    """Asserts that every schedule agrees with eager and leaves exactly `aten_calls` to ATen.

    Returns the details of each build.
    """
    expected = outcome(replay_tape(job.graph, job.device), job.inputs)
    built = []
    backend = CONTRACTED if contracts or job.lossy else BACKEND
    for translation in backend.translations(job, schedules):
        assert translation.is_in_bounds
        artifact = backend.compiled(job, translation)
        details = artifact.details
        if aten_calls is not None:
            assert [op.split(".")[1] for op in details["aten_calls"]] == list(aten_calls)
        assert_same(outcome(load(job, artifact), job.inputs), expected, ulps, details["schedule"])
        built.append(details)
    assert built
    return built


def noise(*shape, device="cpu", dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def whole_numbers(*shape, device="cpu", dtype=torch.float64, seed=0):
    """Sums and products of these are exact, so results can be compared bit for bit."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 10, shape, generator=generator).to(device, dtype)
