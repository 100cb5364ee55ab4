"""The new process of `bench.startup`: prints, as JSON, how long its first result took.

It imports only torch and the gallery before the clock starts.
"""

import json
import sys
import time
from typing import Any

import torch

from kernels import GALLERY


def main(contender: str, name: str, size: str, device: str, autofuse_options: str) -> None:
    case = GALLERY[name]
    arguments = case.make_inputs(case.sizes[device][size], case.dtype, device)
    synchronize = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    synchronize()

    began = time.perf_counter()
    function: Any = case.function
    if contender == "autofuse":
        from autofuse import autofuse

        function = autofuse(function, **json.loads(autofuse_options))
    elif contender == "compile":
        function = torch.compile(function, dynamic=False)
    function(*arguments)
    synchronize()
    figures: dict[str, Any] = {"seconds": time.perf_counter() - began}

    if contender == "autofuse":
        report = function.report()
        figures.update(winner=report.winner, source=report.source)
        figures["trials"] = {trial.name: trial.reason or trial.status for trial in report.trials}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
