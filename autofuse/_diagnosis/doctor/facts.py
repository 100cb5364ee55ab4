"""What the doctor knows about a machine. It is plain data, and `doctor --json` prints it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autofuse._report import Trial


@dataclass(frozen=True)
class Software:
    python: str
    torch: str
    #: The version of CUDA that torch was built with. None for a CPU build.
    cuda: str | None = None
    cudnn: int | None = None
    cudnn_error: str | None = None
    #: Machine code ("sm_80") and PTX ("compute_80") in this build of torch.
    architectures: tuple[str, ...] = ()
    #: The version of ROCm, in a build for AMD's GPUs.
    rocm: str | None = None


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    bytes: int


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    #: The newest CUDA that the driver supports.
    cuda: str | None = None
    #: The names of the GPUs that nvidia-smi lists, whether or not torch can use them.
    gpus: tuple[str, ...] = ()
    #: Why a CUDA build of torch cannot initialise the driver.
    error: str | None = None


@dataclass(frozen=True)
class Processor:
    name: str
    threads: int
    #: How many processors each of the machine, the affinity mask, the cgroup and Slurm allows.
    allowances: dict[str, float]
    threads_a_core: int = 1
    #: How many processors of the affinity mask other programs were using.
    busy_cores: float = 0.0


@dataclass(frozen=True)
class Compiler:
    version: str | None = None
    #: Why none was found, or why the one that was found cannot build a kernel.
    missing: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class CacheFolder:
    path: str
    exists: bool
    #: Why autofuse ignores the folder, and (for the first only) why it cannot be written.
    refused: str | None = None
    unwritable: str | None = None
    winners: int = 0
    #: How many of the winners another autofuse, Python or torch made.
    outdated: int = 0
    damaged: int = 0


@dataclass(frozen=True)
class Rates:
    launch_seconds: float
    bytes_a_second: float
    #: Operations per second by dtype: in matrix products (also "tf32"), and in generated kernels.
    products: dict[str, float]
    pointwise: dict[str, float]
    divisions: dict[str, float]
    #: For each kind of convolution: its time as the flags are ("default"), and under other flags.
    convolution_seconds: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Facts:
    software: Software
    processor: Processor
    #: Where the fusers and the rates were tried.
    device: str = "cpu"
    #: The type of device that the user named, if any.
    requested: str | None = None
    gpus: tuple[Gpu, ...] = ()
    driver: Driver = Driver()
    compiler: Compiler = Compiler()
    caches: tuple[CacheFolder, ...] = ()
    #: Torch's global flags, and the environment variables that matter and are set.
    flags: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    #: How each fuser did on a small pointwise function, and the one that torch.jit.script uses.
    fusers: tuple[Trial, ...] = ()
    default_fuser: str | None = None
    races_in_process: bool = False
    rates: Rates | None = None
    #: What nn.TransformerEncoder raised under autocast.
    transformer_error: str | None = None
    #: The error of each measurement that raised.
    errors: dict[str, str] = field(default_factory=dict)
