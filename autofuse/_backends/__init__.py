"""The candidates. Each is imported only when it is raced or loaded."""

from __future__ import annotations

import importlib
import math
from typing import Any, NamedTuple

import torch

from autofuse._backends.protocol import Backend
from autofuse._graph.graph import Graph
from autofuse._graph.operators import CONVOLUTIONS, PRODUCTS, base_name

EAGER, STENCIL = "eager", "stencil"


class Candidate(NamedTuple):
    #: "module:attribute" of its Backend.
    location: str
    #: It may take all that is left of the budget. The others count as hung after half of it.
    #: Its later builds run the same kernels as its first, and only take less of the host's time.
    slow_to_build: bool = False
    #: A candidate that this one only fine-tunes, so that it is hopeless where that one is. On a CPU
    #: it has only matrix products and convolutions to tune.
    refines: str | None = None
    #: Its artifacts hold no machine code, so loading one needs a compiler.
    compiles_on_load: bool = False
    #: A candidate whose builds this one loads in another way. They are for NVIDIA's GPUs.
    varies: str | None = None
    #: If any, a variant is only for graphs with one of these operators.
    affects: tuple[str, ...] = ()
    #: It changes more than rounding. Without `lossy=True` it is measured, but never serves.
    lossy: bool = False
    #: It takes less of the host's time, which the rest of a step can use, so it wins a tie with
    #: what it varies.
    frees_host: bool = False
    #: It fuses less or worse than others do, so where eager is far behind its turn comes last.
    stays_near_eager: bool = False
    #: It fuses less than others do, and on a longer graph than this could use up the budget. There
    #: its turn comes last where eager is far behind.
    most_nodes_built_quickly: float = math.inf
    #: The location of further builds, which round differently and so must be clearly faster.
    contracted: str | None = None
    #: The location of builds that give eager's bits, for when the usual ones are wrong.
    bitwise: str | None = None

    @property
    def build_seconds(self) -> float:
        """What to expect of it, roughly."""
        return 20.0 if self.slow_to_build else 2.0

    @property
    def picks_convolutions(self) -> bool:
        """How far a NaN spreads in a convolution depends on the algorithm, in eager too."""
        return self.affects == CONVOLUTIONS

    def applies_to(self, graph: Graph) -> bool:
        names = {base_name(node.op) for node in graph.nodes}
        is_affected = not self.affects or not names.isdisjoint(self.affects)
        on_nvidia = graph.device == "cuda" and not torch.version.hip
        return self.varies is None or (on_nvidia and is_affected)


def _variant(of: str, name: str, affects: tuple[str, ...] = (), **traits: Any) -> Candidate:
    location = f"autofuse._backends.variants:{name}"
    return Candidate(location, slow_to_build=of != EAGER, varies=of, affects=affects, **traits)


#: In the order of the race: the quickest to build and load first.
REGISTRY = {
    EAGER: Candidate("autofuse._backends.eager:BACKEND"),
    STENCIL: Candidate(
        "autofuse._backends.stencil:BACKEND",
        contracted="autofuse._backends.stencil:CONTRACTED",
        bitwise="autofuse._backends.stencil:BITWISE",
    ),
    "stencil+cudagraph": Candidate("autofuse._backends.cudagraph:STENCIL"),
    "eager+tf32": _variant(EAGER, "EAGER_TF32", PRODUCTS, lossy=True),
    "eager+cudnn-benchmark": _variant(EAGER, "EAGER_BENCHMARK", CONVOLUTIONS),
    "eager+cudnn-heuristic": _variant(EAGER, "EAGER_HEURISTIC", CONVOLUTIONS),
    "eager+no-cudnn": _variant(EAGER, "EAGER_NO_CUDNN", CONVOLUTIONS),
    "eager+cudagraph": _variant(EAGER, "EAGER_CUDAGRAPH"),
    "jit": Candidate("autofuse._backends.torchscript:JIT", stays_near_eager=True),
    "nnc": Candidate(
        "autofuse._backends.torchscript:NNC", compiles_on_load=True, most_nodes_built_quickly=300
    ),
    "legacy": Candidate(
        "autofuse._backends.torchscript:LEGACY", compiles_on_load=True, stays_near_eager=True
    ),
    "nvfuser": Candidate("autofuse._backends.torchscript:NVFUSER", compiles_on_load=True),
    "onednn": Candidate(
        "autofuse._backends.torchscript:ONEDNN", compiles_on_load=True, stays_near_eager=True
    ),
    "inductor": Candidate("autofuse._backends.inductor:DEFAULT", slow_to_build=True),
    "inductor+cudnn-benchmark": _variant("inductor", "INDUCTOR_BENCHMARK", CONVOLUTIONS),
    "inductor+cudagraph": _variant("inductor", "INDUCTOR_CUDAGRAPH", frees_host=True),
    "inductor+cudnn-benchmark+cudagraph": _variant(
        "inductor", "INDUCTOR_BENCHMARK_CUDAGRAPH", CONVOLUTIONS, frees_host=True
    ),
    "inductor-autotune": Candidate(
        "autofuse._backends.inductor:AUTOTUNE", slow_to_build=True, refines="inductor"
    ),
}


def entrants(graph: Graph, named: tuple[str, ...] | None) -> tuple[str, ...]:
    """Eager first. Whoever names candidates wants to see them all."""
    return named or tuple(name for name, each in REGISTRY.items() if each.applies_to(graph))


def backend_at(location: str) -> Backend:
    module, _, name = location.partition(":")
    return getattr(importlib.import_module(module), name)
