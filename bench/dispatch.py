"""Measures the microseconds that the decorator adds to functions and to solvers' methods."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from unittest import mock

import torch
from torch import Tensor

from autofuse import Report, Trial, autofuse
from autofuse._dispatch.graphs import Graphs
from autofuse._dispatch.winners import Compiled, Request
from autofuse._graph.memory import copy_inputs
from autofuse._graph.replay import replay_tape
from bench.environment import describe, empty_cache
from bench.options import parser_with_device_and_out
from bench.results import write_json
from bench.solvers import SOLVERS
from bench.solvers.simulation import restored_defaults
from bench.summary import table
from bench.targets import Verdict
from bench.timer import time_interleaved, torch_loop

# Many short batches: the answer is a small difference, so drift matters more than resolution.
BATCH_SECONDS = 0.005
ROUNDS = 101
TARGET_MICROSECONDS = 3
#: The solvers whose step is one graph.
WHOLE = ("fdtd", "torch_cfd", "evoxels")


def one_tensor(a: Tensor) -> Tensor:
    return a + a


def five_tensors(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    return a + b + c + d + e


def measure(function: Callable[..., Tensor], device: str) -> dict[str, float]:
    """Microseconds a call. With eager as the only candidate, the difference is all dispatch."""
    tensors = [torch.rand(8, device=device) for _ in range(function.__code__.co_argcount)]
    decorated = autofuse(function, candidates=["eager"])
    decorated(*tensors)
    if decorated.report().source == "fallback":
        raise SystemExit(f"this would time the fallback path: {decorated.report().reason}")
    loops = {
        "plain": torch_loop(partial(function, *tensors), device),
        "decorated": torch_loop(partial(decorated, *tensors), device),
    }
    timings = time_interleaved(loops, BATCH_SECONDS, ROUNDS)
    plain, with_decorator = (timings[name].seconds * 1e6 for name in loops)
    return {"plain": plain, "decorated": with_decorator, "added": with_decorator - plain}


def measure_solver(name: str, device: str) -> tuple[float, int, int]:
    """Microseconds a call with idle kernels, and how many tensors and other values it guards."""

    def idle(_: Graphs, request: Request) -> Compiled:
        graph = request.graph()
        outputs = replay_tape(graph, request.device)(*copy_inputs(request.inputs))
        trials = (Trial("eager", "ok", 1.0), Trial("idle", "ok", 0.0))
        return Compiled(lambda *_: outputs, Report("idle", "tuned", None, trials), graph)

    with restored_defaults(), mock.patch.object(Graphs, "compile", idle):
        solver = SOLVERS[name](SOLVERS[name].sizes[device]["small"], device)
        decorated = autofuse(solver.hot)
        loop = torch_loop(partial(solver.call, decorated), device)
        for _ in range(3):
            solver.call(decorated)
        seconds = time_interleaved({name: loop}, BATCH_SECONDS, ROUNDS)[name].seconds
    (segment,) = decorated._dispatcher._start.segments
    reads = [step for step in segment.trace.steps if step.op in ("attribute", "contains", "item")]
    tensors = len(segment.trace.tensors)
    return seconds * 1e6, tensors, len(reads) - tensors


def main() -> None:
    options = parser_with_device_and_out("python -m bench.dispatch", __doc__).parse_args()
    with empty_cache():
        figures = {
            "one tensor": measure(one_tensor, options.device),
            "five tensors": measure(five_tensors, options.device),
        }
        methods = {name: measure_solver(name, options.device) for name in WHOLE if find_spec(name)}
    added = figures["one tensor"]["added"]
    target = f"dispatch adds at most {TARGET_MICROSECONDS} µs with one tensor"
    verdict = Verdict(target, added <= TARGET_MICROSECONDS, f"{added:.2f} µs")
    write_json(
        options.out / "dispatch.json",
        {"environment": describe(options.device), "microseconds": figures, "target": str(verdict)},
    )
    lines = [[name, *(f"{value:.2f}" for value in row.values())] for name, row in figures.items()]
    print(table(["µs a call", "plain", "decorated", "added"], lines), verdict, sep="\n\n")
    for name, (cost, tensors, values) in methods.items():
        allowed = 5 + tensors + 0.1 * values
        target = f"{name}, {tensors} tensors and {values} other values, at most {allowed:.0f} µs"
        print(Verdict(target, cost <= allowed, f"{cost:.1f} µs"))


if __name__ == "__main__":
    main()
