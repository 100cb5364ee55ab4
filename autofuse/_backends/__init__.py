"""The registry of candidates. A candidate is a name, a Backend, and hints for the race.

"Adding a backend" in docs/architecture.md lists the steps to add one.
"""

from __future__ import annotations

import importlib
import math
from typing import NamedTuple

import torch

from autofuse._backends.protocol import Backend
from autofuse._graph.graph import Graph
from autofuse._graph.operators import CONVOLUTIONS, PRODUCTS, base_name

EAGER, STENCIL = "eager", "stencil"


class Candidate(NamedTuple):
    #: "module:attribute" of the Backend. It is imported only when it is raced or loaded.
    location: str
    #: Whether a build takes tens of seconds. It may then use all of the remaining budget, where
    #: other candidates time out after half. It gets a second build only while it leads.
    slow_to_build: bool = False
    #: Whether `load` needs a compiler. If so, the cache also keeps a build that needs none.
    compiles_on_load: bool = False
    #: Whether it changes more than rounding. Without `lossy=True` it is timed, but never serves.
    lossy: bool = False
    #: For a fuser that seldom beats the others: on a graph of more nodes than this, it is raced
    #: last once eager is far behind.
    last_above: float = math.inf

    #: The candidate of which this one is the autotuned form. It is skipped if that one is well
    #: behind the leader, and on a CPU also if the graph has no matrix product or convolution.
    refines: str | None = None

    #: The candidate whose build this one loads in another way, for example as a CUDA graph. Such
    #: variants are raced only on NVIDIA GPUs.
    variant_of: str | None = None
    #: If not empty, the variant is raced only on graphs with one of these operators.
    affects: tuple[str, ...] = ()
    #: Whether the variant takes less CPU time to launch, so that it wins a tie with its base.
    frees_host: bool = False

    #: The location of a second Backend for this candidate, which uses fused multiply-adds. Its
    #: builds round differently from eager, so they must be clearly faster to be chosen.
    contracted: str | None = None
    #: The location of a Backend that gives eager's exact bits. It is tried if no build is correct.
    bitwise: str | None = None

    @property
    def build_seconds(self) -> float:
        """A rough estimate, for deciding whether a background race has time for it."""
        return 20.0 if self.slow_to_build else 2.0

    @property
    def picks_convolutions(self) -> bool:
        """Such a variant is not verified on NaN, which each algorithm spreads differently."""
        return self.affects == CONVOLUTIONS

    def applies_to(self, graph: Graph) -> bool:
        if self.variant_of is None:
            return True
        names = {base_name(node.op) for node in graph.nodes}
        is_affected = not self.affects or not names.isdisjoint(self.affects)
        return graph.device == "cuda" and not torch.version.hip and is_affected


def _variant(
    base: str,
    attribute: str,
    affects: tuple[str, ...] = (),
    lossy: bool = False,
    frees_host: bool = False,
) -> Candidate:
    return Candidate(
        f"autofuse._backends.variants:{attribute}",
        slow_to_build=base != EAGER,
        lossy=lossy,
        variant_of=base,
        affects=affects,
        frees_host=frees_host,
    )


#: In the order of the race, which is roughly by the time that a build takes. Eager must be first.
REGISTRY = {
    EAGER: Candidate("autofuse._backends.eager:BACKEND"),
    STENCIL: Candidate(
        "autofuse._backends.stencil:BACKEND",
        contracted="autofuse._backends.stencil:CONTRACTED",
        bitwise="autofuse._backends.stencil:BITWISE",
    ),
    # It has no `variant_of`, since it makes a build of its own. So it is listed on a CPU too, where
    # it turns out to be unavailable.
    "stencil+cudagraph": Candidate("autofuse._backends.cudagraph:STENCIL"),
    "eager+tf32": _variant(EAGER, "EAGER_TF32", PRODUCTS, lossy=True),
    "eager+cudnn-benchmark": _variant(EAGER, "EAGER_BENCHMARK", CONVOLUTIONS),
    "eager+cudnn-heuristic": _variant(EAGER, "EAGER_HEURISTIC", CONVOLUTIONS),
    "eager+no-cudnn": _variant(EAGER, "EAGER_NO_CUDNN", CONVOLUTIONS),
    "eager+cudagraph": _variant(EAGER, "EAGER_CUDAGRAPH"),
    "jit": Candidate("autofuse._backends.torchscript:JIT", last_above=0),
    # On a GPU, NNC takes over 15 s to compile 1,000 nodes.
    "nnc": Candidate("autofuse._backends.torchscript:NNC", compiles_on_load=True, last_above=300),
    "legacy": Candidate(
        "autofuse._backends.torchscript:LEGACY", compiles_on_load=True, last_above=0
    ),
    "nvfuser": Candidate("autofuse._backends.torchscript:NVFUSER", compiles_on_load=True),
    "onednn": Candidate(
        "autofuse._backends.torchscript:ONEDNN", compiles_on_load=True, last_above=0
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


def candidates_for(graph: Graph, named: tuple[str, ...] | None) -> tuple[str, ...]:
    """The candidates to race, with eager first: those that the user named, or all that apply."""
    return named or tuple(name for name, each in REGISTRY.items() if each.applies_to(graph))


def backend_at(location: str) -> Backend:
    module, _, name = location.partition(":")
    return getattr(importlib.import_module(module), name)
