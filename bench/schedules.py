"""Every schedule of the stencil fuser on every gallery kernel, beside a copy of the same bytes.

    python -m bench.schedules --device cuda --size large heat wave

It checks each against eager, and is the tool for tuning the cost model.
"""

import argparse
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from autofuse._backends.protocol import Artifact, Job, Runner
from autofuse._backends.stencil import BACKEND
from autofuse._capture.tracer import trace_graph
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import replay_tape
from bench.timer import BATCH_SECONDS, time_interleaved, torch_loop
from kernels.gallery import GALLERY


def job_for(name: str, size: str, device: str, lossy: bool) -> Job:
    case = GALLERY[name]
    arguments = case.make_inputs(case.sizes[device][size], case.dtype, device)
    graph, inputs = trace_graph(case.function, *arguments)
    return Job(graph, inputs, arguments[0].device, lossy)


def build(job: Job) -> list[tuple[Artifact, float]]:
    builds, began = [], time.perf_counter()
    for artifact in BACKEND.build(job):
        builds.append((artifact, time.perf_counter() - began))
        began = time.perf_counter()
    return builds


def compare(title: str, job: Job, builds: Sequence[tuple[Artifact, float]]) -> None:
    graph, device = job.graph, job.device.type

    def results(runner: Runner) -> list[torch.Tensor]:
        inputs = copy_inputs(job.inputs)
        return [*runner(*inputs), *(inputs[number] for number in graph.written_inputs)]

    expected = results(replay_tape(graph, job.device))
    moved = sum(tensor.nbytes for tensor in [*job.inputs, *expected] if torch.is_tensor(tensor))
    source, destination = torch.ones(2, moved // 8, device=job.device)
    loops = {"copy": torch_loop(lambda: destination.copy_(source), device)}
    notes = {"copy": ""}
    for artifact, seconds in builds:
        runner, details = BACKEND.load(job, artifact), artifact.details
        pairs = zip(results(runner), expected, strict=True)
        error = max(float((ours - eager).abs().max() / eager.abs().max()) for ours, eager in pairs)
        label = details["schedule"]
        loops[label] = torch_loop(functools.partial(runner, *copy_inputs(job.inputs)), device)
        notes[label] = (
            f"{details['kernels']:3} kernels  error {error:.0e}  built in {seconds:.1f} s"
        )
    timings = time_interleaved(loops, BATCH_SECONDS[device] / 2, rounds=5)
    for label, timing in timings.items():
        ratio = timing.seconds / timings["copy"].seconds
        print(f"{title:24} {label:14} {timing.seconds * 1e6:9.1f} µs {ratio:6.2f}× {notes[label]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(GALLERY))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", nargs="+", default=["large"])
    parser.add_argument("--lossy", action="store_true", help="as with lossy=True")
    options = parser.parse_args()
    jobs = {
        f"{name} {size}": job_for(name, size, options.device, options.lossy)
        for size in options.size
        for name in options.kernels
        if size in GALLERY[name].sizes[options.device]
    }
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        builds = list(pool.map(build, jobs.values()))
    for (title, job), built in zip(jobs.items(), builds, strict=True):
        compare(title, job, built)


if __name__ == "__main__":
    main()
