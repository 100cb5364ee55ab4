"""The new process of `bench.startup`: prints, as JSON, how long its first result took.

It imports only torch and the workload before the clock starts.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from bench.solvers import SOLVERS
from kernels import GALLERY


def main(contender: str, name: str, size: str, device: str, autofuse_options: str) -> None:
    if name in GALLERY:
        case = GALLERY[name]
        arguments = case.make_inputs(case.sizes[device][size], case.dtype, device)
        function: Any = case.function
        call: Callable[[Any], Any] = lambda wrapped: wrapped(*arguments)  # noqa: E731
    else:
        kind = SOLVERS[name.removeprefix("solver:")]
        solver = kind(kind.sizes[device][size], device)
        function, call = solver.hot, solver.call
    synchronize = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    synchronize()

    before, began = set(sys.modules), time.perf_counter()
    if contender == "autofuse":
        from autofuse import autofuse

        function = autofuse(function, **json.loads(autofuse_options))
    elif contender == "compile":
        function = torch.compile(function, dynamic=False)
    call(function)
    synchronize()
    figures: dict[str, Any] = {"seconds": time.perf_counter() - began}

    if contender == "autofuse":
        report = function.report(wait=False)
        figures.update(winner=report.winner, source=report.source)
        figures["imported"] = sorted(
            {"autofuse._capture.tracer", "torch._dynamo"} & sys.modules.keys() - before
        )
        figures["trials"] = {trial.name: trial.reason or trial.status for trial in report.trials}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
