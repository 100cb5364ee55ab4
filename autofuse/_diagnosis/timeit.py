"""`autofuse.timeit`, which times a user's function with the race's `Stopwatch`."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autofuse._units import duration, with_spread

#: TorchScript profiles on its first call and compiles on its second, and Dynamo may do so again.
_WARM_UP_CALLS = 2
_FEWEST_BATCHES, _MOST_BATCHES = 3, 45
_ENOUGH_SECONDS = 1.0


@dataclass(frozen=True, repr=False)
class Times:
    """The result of `timeit`."""

    #: The median time of one call in a steady loop.
    seconds: float
    #: Half the interquartile range of those times, relative to `seconds`.
    spread: float
    #: The time of the first call, with whatever it had to start, load or compile.
    first: float

    def __repr__(self) -> str:
        steady = with_spread(self.seconds, self.spread)
        return f"{steady} a call in a steady loop; the first call took {duration(self.first)}"


def timeit(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Times:
    """Time `function(*args, **kwargs)` as the race does: warmed up, and waiting for the GPU.

    The function is called many times on these very arguments, so what it writes accumulates.

    Returns:
        An object with `seconds`, `spread` and `first`, which prints as one line.
    """
    from autofuse._tuning import timing  # imported late, to keep `import autofuse` quick

    if not callable(function):
        raise TypeError(
            "autofuse: timeit takes a function and then its arguments, not a"
            f" {type(function).__name__}. Write timeit(f, x), not timeit(f(x))"
        )

    def call() -> Any:
        return function(*args, **kwargs)

    first = timing.once(call)
    for _ in range(_WARM_UP_CALLS):
        call()
    stopwatch, start = timing.Stopwatch(call, timing.gpus_in_use()), time.perf_counter()
    samples = [stopwatch.batch() for _ in range(_FEWEST_BATCHES)]
    while len(samples) < _MOST_BATCHES and time.perf_counter() - start < _ENOUGH_SECONDS:
        samples.append(stopwatch.batch())
    return Times(*timing.Timing.of(samples), first)
