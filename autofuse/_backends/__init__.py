"""The candidates. Each is imported only when it is raced or loaded."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from autofuse._backends.protocol import Backend

EAGER = "eager"


class Candidate(NamedTuple):
    #: "module:attribute" of its Backend.
    location: str
    #: It may take all that is left of the budget. The others count as hung after half of it.
    slow_to_build: bool = False
    #: A candidate that this one only fine-tunes, so that it is hopeless where that one is.
    refines: str | None = None
    #: Its artifacts hold no machine code, so loading one needs a compiler.
    compiles_on_load: bool = False


#: In the order of the race: the quickest to build and load first.
REGISTRY = {
    EAGER: Candidate("autofuse._backends.eager:BACKEND"),
    "stencil": Candidate("autofuse._backends.stencil:BACKEND"),
    "stencil+cudagraph": Candidate("autofuse._backends.cudagraph:STENCIL"),
    "jit": Candidate("autofuse._backends.torchscript:JIT"),
    "nnc": Candidate("autofuse._backends.torchscript:NNC", compiles_on_load=True),
    "legacy": Candidate("autofuse._backends.torchscript:LEGACY", compiles_on_load=True),
    "nvfuser": Candidate("autofuse._backends.torchscript:NVFUSER", compiles_on_load=True),
    "onednn": Candidate("autofuse._backends.torchscript:ONEDNN", compiles_on_load=True),
    "inductor": Candidate("autofuse._backends.inductor:DEFAULT", slow_to_build=True),
    "inductor-autotune": Candidate(
        "autofuse._backends.inductor:AUTOTUNE", slow_to_build=True, refines="inductor"
    ),
}


def backend_at(location: str) -> Backend:
    module, _, name = location.partition(":")
    return getattr(importlib.import_module(module), name)
