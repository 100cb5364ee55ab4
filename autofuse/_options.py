"""What the user can choose: the decorator's options and the environment variables."""

from __future__ import annotations

import difflib
import numbers
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from autofuse._backends import EAGER, REGISTRY

#: For what every call reads, since `os.environ.get` costs a microsecond. Its keys are encoded.
RAW_ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_FALLBACK_VARIABLE = os.environ.encodekey("AUTOFUSE_FALLBACK")
MODES = ("tune", "frozen", "require", "record", "off")
DEFAULT_BUDGET = 60.0
_OPTIONS = ("candidates", "tolerance", "lossy", "budget")


@dataclass(frozen=True)
class Options:
    #: In the order of the race, with eager. None for all that apply.
    candidates: tuple[str, ...] | None = None
    tolerance: float | None = None
    lossy: bool = False
    budget: float = DEFAULT_BUDGET

    @staticmethod
    def parse(candidates: Any, tolerance: Any, lossy: Any, budget: Any, unknown: Any) -> Options:
        for name in unknown:
            raise TypeError(not_one_of("option", name, _OPTIONS))
        if not isinstance(lossy, bool):
            raise TypeError(f"autofuse: lossy must be True or False, not {lossy!r}")
        if tolerance is not None and not 0 <= _number("tolerance", tolerance) < 1:
            raise ValueError(
                f"autofuse: tolerance is relative, so it must be from 0 to below 1, not {tolerance}"
            )
        if lossy and tolerance is None:
            raise ValueError("autofuse: lossy=True needs a tolerance, such as tolerance=1e-4")
        if not _number("budget", budget) > 0:
            raise ValueError(f"autofuse: budget must be a positive number of seconds, not {budget}")
        return Options(
            _candidates(candidates),
            None if tolerance is None else float(tolerance),
            lossy,
            min(float(budget), 1e6),  # infinity fits neither JSON nor a time-out
        )


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"autofuse: {name} must be a number, not {value!r}")
    return float(value)


def _candidates(names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    wanted = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in wanted:
        if not isinstance(name, str) or name not in REGISTRY:
            raise ValueError(not_one_of("candidate", name, REGISTRY))
    return tuple(name for name in REGISTRY if name == EAGER or name in wanted)


def not_one_of(kind: str, given: Any, valid: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(given).lower(), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"autofuse: unknown {kind} {given!r}.{hint} The valid ones are: {', '.join(valid)}."


def _choice(variable: str, valid: tuple[str, ...]) -> str:
    """The first of the valid values is the default."""
    given = os.environ.get(variable, "")
    name = given.strip().lower() or valid[0]
    if name not in valid:
        raise ValueError(not_one_of(variable, given, valid))
    return name


def mode() -> str:
    return _choice("AUTOFUSE_MODE", MODES)


def forbids_fallback() -> bool:
    is_set = _FALLBACK_VARIABLE in RAW_ENVIRONMENT
    return is_set and _choice("AUTOFUSE_FALLBACK", ("eager", "error")) == "error"


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def quiet() -> bool:
    return _switched_on("AUTOFUSE_QUIET")


def strict() -> bool:
    """For this project's tests: an internal error is raised, instead of falling back to eager."""
    return _switched_on("_AUTOFUSE_STRICT")
