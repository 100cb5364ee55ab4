"""Suites that time one call of each kernel in `kernels/`, or of each public solver.

Each peer is set up as an expert user of it would set it up.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from bench.job import Job, Sizes, Suite, Unavailable, require
from bench.measure import Contender
from bench.results import Ratio, Table
from bench.solvers import SOLVERS, Solver
from kernels import GALLERY
from kernels.case import Arguments, tensors_in

COMPILE_MODES = {
    "compile": "default",
    "max-autotune-no-cudagraphs": "max-autotune-no-cudagraphs",
    "reduce-overhead": "reduce-overhead",
    "max-autotune": "max-autotune",
}
CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
PEERS = ("eager", "nnc", "jax", *COMPILE_MODES)
#: TorchScript and CUDA graphs each take two calls to reach their steady state.
WARM_UP_CALLS = 4
#: Of a solver. Enough for torch.compile to reach its limit of recompilations, before any timing.
WARM_UP_STEPS = 24


class Workload:
    """One kernel at one size, with its inputs and eager's answer."""

    def __init__(self, name: str, n: int, device: str) -> None:
        case = GALLERY[name]
        self.name, self.device, self.function = name, device, case.function
        self.arguments = case.make_inputs(n, case.dtype, device)
        self.tensors = tensors_in(self.arguments)
        self.scalars = self.arguments[len(self.tensors) :]  # the gallery passes tensors first
        # One step changes a smooth field little, so the usual tolerance would pass a no-op.
        self.tolerance: float = torch.finfo(case.dtype).eps ** 0.75

        before = [(tensor._version, tensor.clone()) for tensor in self.tensors]
        result = self.function(*self.arguments)
        self._initial_values = [
            (tensor, values)
            for tensor, (version, values) in zip(self.tensors, before, strict=True)
            if tensor._version != version
        ]
        self.written = [tensor for tensor, _ in self._initial_values]
        self.expected = [tensor.clone() for tensor in tensors_in(result) + self.written]
        following = case.advance(self.arguments, result)
        #: For each argument, whether a time loop passes the same object on every step.
        self.persistent = [old is new for old, new in zip(self.arguments, following, strict=True)]
        self.reset()

    @property
    def bytes_moved(self) -> int:
        """Each input read once, however many views of it there are; each output written once."""
        storages = [
            tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
            for tensor in self.tensors
        ]
        read = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return sum(read.values()) + sum(x.numel() * x.element_size() for x in self.expected)

    def reset(self) -> None:
        """Undoes the kernel's in-place writes."""
        for tensor, values in self._initial_values:
            tensor.copy_(values)

    def answer_of(self, call: Callable[[], Any]) -> list[torch.Tensor]:
        """What a call returns and writes, starting from the initial values."""
        self.reset()
        return tensors_in(call()) + self.written

    def contender(
        self, function: Callable[..., Any], arguments: Arguments, reports_memory: bool = False
    ) -> Contender:
        self.reset()
        call = partial(function, *arguments)
        return Contender(call, partial(self.answer_of, call), reports_memory=reports_memory)


def copy_contender(bytes_moved: int, device: str) -> Contender:
    """The least time that memory allows. A copy reads half of the bytes and writes the rest."""
    source = torch.rand(bytes_moved // 8, dtype=torch.float32, device=device)
    return Contender(partial(torch.empty_like(source).copy_, source))


def tuned_contender(job: Job, workload: Workload) -> Contender:
    fused = job.fuse(workload.function)
    workload.reset()
    fused(*workload.arguments)
    # Torch's allocator does not see the buffers of a CUDA graph.
    is_memory_visible = "cudagraph" not in job.finish_race(fused)
    return workload.contender(fused, workload.arguments, is_memory_visible)


def _compile(workload: Workload, mode: str) -> Contender:
    compiled = torch.compile(workload.function, mode=mode, dynamic=False)
    if mode not in CUDA_GRAPH_MODES:
        return workload.contender(compiled, workload.arguments, reports_memory=mode == "default")

    # Unless told which tensors stay put, CUDA graphs copy them all and refuse in-place kernels.
    arguments = list(workload.arguments)
    for index, persistent in enumerate(workload.persistent):
        if persistent and isinstance(arguments[index], torch.Tensor):
            arguments[index] = arguments[index].detach()  # other contenders must not see the mark
            torch._dynamo.mark_static_address(arguments[index])
    return workload.contender(compiled, tuple(arguments))


def _nnc(workload: Workload) -> Contender:
    if workload.device == "cpu" and not torch._C._llvm_enabled():
        raise Unavailable("this torch was built without LLVM, which NNC needs on a CPU")

    def with_constant_scalars(*tensors: torch.Tensor) -> Any:
        result = workload.function(*tensors, *workload.scalars)
        return tensors[0] if result is None else result  # a trace must return something

    workload.reset()
    with torch.jit.fuser("fuser1"):
        traced = torch.jit.trace(with_constant_scalars, tuple(workload.tensors), check_trace=False)
        call = partial(traced, *workload.tensors)
        for _ in range(WARM_UP_CALLS):
            call()
        if "with prim::TensorExpr" not in str(torch.jit.last_executed_optimized_graph()):
            raise Unavailable("NNC fused nothing in this kernel")
    return Contender(call, lambda: workload.answer_of(call)[-len(workload.expected) :])


def import_jax(device: str) -> Any:
    """JAX, with float64 switched on. It must have the device, or it would quietly use the CPU."""
    require("jax")
    import jax

    jax.config.update("jax_enable_x64", True)
    try:
        jax.devices(device)
    except RuntimeError as error:
        raise Unavailable(f"JAX has no {device} device: {error}") from error
    return jax


def _jax(workload: Workload) -> Contender:
    jax = import_jax(workload.device)
    from bench.jax_kernels import TWINS

    twin, tensors = TWINS[workload.name], workload.tensors
    if workload.name == "weno5":  # JAX has no views, so the twin slices the whole array under jit
        tensors = tensors_in(tensors[0]._base)
    donated = tuple(range(len(workload.written)))
    jitted = jax.jit(lambda *arrays: twin(*arrays, *workload.scalars), donate_argnums=donated)

    def initial_arrays() -> list[Any]:
        workload.reset()
        device = jax.devices(workload.device)[0]
        return [jax.device_put(tensor.cpu().numpy().copy(), device) for tensor in tensors]

    def step_in_place() -> list[Any]:
        arrays[: len(donated)] = jitted(*arrays)
        return arrays

    arrays = initial_arrays()
    call = step_in_place if donated else partial(jitted, *arrays)
    return Contender(call, lambda: jitted(*initial_arrays()), wait=jax.block_until_ready)


def measure_kernel(job: Job) -> None:
    workload = Workload(job.name, job.n, job.device)
    modes = list(COMPILE_MODES)
    if job.device != "cuda":  # without CUDA graphs, these two repeat the other two
        modes = [name for name in modes if name not in CUDA_GRAPH_MODES]
    elif job.row.size == "small":  # launches are the cost, so CUDA graphs are the peer not to miss
        modes.sort(key=lambda name: name.startswith("max-autotune"))
    # A deadline cuts off the end of this list. It cannot interrupt NNC or XLA, so they go early.
    contenders: dict[str, Callable[[], Contender]] = {
        "eager": lambda: workload.contender(workload.function, workload.arguments),
        "copy": partial(copy_contender, workload.bytes_moved, job.device),
        "nnc": partial(_nnc, workload),
        "jax": partial(_jax, workload),
        "autofuse": partial(tuned_contender, job, workload),
        **{name: partial(_compile, workload, COMPILE_MODES[name]) for name in modes},
    }
    job.time(job.prepare(contenders, lambda: workload.expected, workload.tolerance, WARM_UP_CALLS))


def measure_solver(job: Job) -> None:
    require(job.name)

    @cache
    def eager_twin() -> Solver:
        twin = SOLVERS[job.name](job.n, job.device)
        for _ in range(WARM_UP_STEPS):
            twin.step(twin.method)
        return twin

    def contender(name: str) -> Contender:
        solver = SOLVERS[job.name](job.n, job.device)
        function = job.fuse(solver.method) if name == "autofuse" else torch.compile(solver.method)
        for _ in range(WARM_UP_STEPS):
            solver.step(function)
            if name == "autofuse":
                job.finish_race(function)
        return Contender(partial(solver.call, function), solver.state)

    contenders: dict[str, Callable[[], Contender]] = {
        "eager": lambda: Contender(partial(eager_twin().call, eager_twin().method)),
        "autofuse": partial(contender, "autofuse"),
        "compile": partial(contender, "compile"),
    }
    job.time(job.prepare(contenders, lambda: eager_twin().state()))


def solver_sizes(device: str) -> Sizes:
    return {name: solver.sizes[device] for name, solver in SOLVERS.items()}


def gallery_sizes(device: str) -> Sizes:
    return {name: case.sizes[device] for name, case in GALLERY.items()}


SLOWEST = ("mhd", "elastic", "euler", "burgers", "lattice_boltzmann", "wave", "shallow_water")
SPEED_UPS = {"× eager": Ratio(["eager"]), "× compile": Ratio(["compile"])}

KERNELS = Suite(
    "one call of each kernel, against NNC, JAX and each mode of torch.compile (the default)",
    gallery_sizes,
    ("autofuse", "copy", *PEERS),
    measure_kernel,
    Table("µs a call", {**SPEED_UPS, "× best peer": Ratio(PEERS)}),
    slowest=SLOWEST,
)
PUBLIC_SOLVERS = Suite(
    "four public solvers' own methods, against eager and torch.compile",
    solver_sizes,
    ("eager", "autofuse", "compile"),
    measure_solver,
    Table("µs a call", SPEED_UPS),
    # Dynamo keeps state on the solver's code objects, which no other contender should meet.
    isolated=[("compile",)],
)
