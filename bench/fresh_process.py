"""The new Python process that `starts.py` times: python -m bench.fresh_process REQUEST REPLY

Imports are part of what is timed, so each program imports only what its user's script would.
In particular, JAX's never imports torch.
"""

import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Request(NamedTuple):
    #: The name of one of the programs below, and the case that it runs.
    program: str
    case: str
    #: "eager", "autofuse", "compile" or "jax".
    tool: str
    device: str
    arguments: list[Any]
    autofuse_options: dict[str, Any]


class Reply(NamedTuple):
    #: On the clock of `time.time`: when the inputs existed, and when the answer did.
    began: float
    finished: float
    answer: Any
    #: Autofuse's winner, and whether it came from the cache.
    served_by: str = ""


def _wrap(request: Request, function: Callable[..., Any]) -> Any:
    if request.tool == "autofuse":
        from autofuse import autofuse

        return autofuse(function, **request.autofuse_options)
    if request.tool == "compile":
        import torch

        return torch.compile(function, dynamic=False)
    return function


def _now(request: Request) -> float:
    """The time, once torch has finished all that it has queued."""
    import torch

    if request.device == "cuda":
        torch.cuda.synchronize()
    return time.time()


def _reply(request: Request, began: float, finished: float, answer: Any, function: Any) -> Reply:
    import torch
    from torch.utils._pytree import tree_flatten

    leaves = [x.cpu().numpy() if torch.is_tensor(x) else x for x in tree_flatten(answer)[0]]
    if request.tool != "autofuse":
        return Reply(began, finished, leaves)
    report = function.report(wait=False)  # after the clock has stopped, and without tuning
    return Reply(began, finished, leaves, f"{report.winner} ({report.source})")


def simulation(request: Request) -> Reply:
    """A whole simulation, until its answer is in the host's memory."""
    if request.tool == "jax":
        return _jax_simulation(request)
    import torch

    from bench.simulations import BY_STEPS, SIMULATIONS

    arguments = [
        torch.from_numpy(each).to(request.device) if hasattr(each, "shape") else each
        for each in request.arguments
    ]
    began = time.time()
    if request.tool == "compile":  # it would unroll the loop, so its users compile the step
        loop, step = BY_STEPS[request.case]
        function = _wrap(request, step)
        answer = loop(function, *arguments).cpu()
    else:
        function = _wrap(request, SIMULATIONS[request.case].function)
        answer = function(*arguments).cpu()
    return _reply(request, began, _now(request), answer, function)


def _jax_simulation(request: Request) -> Reply:
    import jax
    import numpy as np

    from bench import jax_loops

    jax.config.update("jax_enable_x64", True)
    device = jax.devices(request.device)[0]  # raises, where JAX would quietly use the CPU
    arguments = [
        jax.device_put(each, device) if hasattr(each, "shape") else each
        for each in request.arguments
    ]
    began = time.time()
    answer = np.asarray(getattr(jax_loops, request.case)(*arguments)())
    return Reply(began, time.time(), [answer])


def kernel(request: Request) -> Reply:
    """One call of a kernel of the gallery."""
    from kernels import GALLERY

    case = GALLERY[request.case]
    arguments = case.make_inputs(*request.arguments, case.dtype, request.device)
    began = _now(request)
    function = _wrap(request, case.function)
    result = function(*arguments)
    answer = arguments if result is None else result  # some kernels work in place
    return _reply(request, began, _now(request), answer, function)


def solver(request: Request) -> Reply:
    """One call of a public solver's method."""
    from bench.solvers import SOLVERS

    (n,) = request.arguments
    instance = SOLVERS[request.case](n, request.device)
    began = _now(request)
    function = _wrap(request, instance.method)
    instance.step(function)
    return _reply(request, began, _now(request), instance.state(), function)


def study(request: Request) -> Reply:
    """The same time loop on grids of several sizes, with the decorator round the step."""
    from kernels import GALLERY
    from kernels.runner import simulate

    case, (sizes, steps) = GALLERY[request.case], request.arguments
    began = _now(request)
    function = _wrap(request, case.function)
    answers = [
        simulate(case, function, case.make_inputs(n, case.dtype, request.device), steps)[0].cpu()
        for n in sizes
    ]
    return _reply(request, began, _now(request), answers, function)


def main(request_path: str, reply_path: str) -> None:
    with open(request_path, "rb") as file:
        request = Request(*pickle.load(file))
    programs = {"simulation": simulation, "kernel": kernel, "solver": solver, "study": study}
    reply = programs[request.program](request)
    with open(reply_path, "wb") as file:
        pickle.dump(tuple(reply), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
