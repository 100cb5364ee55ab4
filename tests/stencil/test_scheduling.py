"""What the planner makes of typical programs, at sizes where it matters."""

import locale
import re

import pytest
import torch
import torch.nn.functional as F
from stencil.harness import check, extreme_schedules, job_for, noise, whole_numbers

from autofuse._graph.graph import Graph, Node, Ref, Tape, TensorSpec
from autofuse._stencil import compiler
from autofuse._stencil.planning.schedule import SCHEDULES
from kernels.gallery import GALLERY

ENCODING = locale.getpreferredencoding(False)
targets = pytest.mark.parametrize("target", list(SCHEDULES))


def translated(target, function, *args):
    graph = job_for(function, *args).graph
    return next(compiler.translations(graph, schedules=SCHEDULES[target]))


def gallery_case(target, name, n):
    case = GALLERY[name]
    return translated(target, case.function, *case.make_inputs(n, case.dtype, "cpu"))


def vector_loops(translation):
    """The body of each of the CPU's vector loops, but for the vectors at the ends of a row."""
    pattern = r"#pragma omp simd\n( *)for .*\n((?:\1 .*\n)*)"
    bodies = [body for kernel in translation.kernels for _, body in re.findall(pattern, kernel)]
    return [body for body in bodies if not re.search(r"[\d\]] \+ lane;", body)]


def operations(translation):
    return sum(len(re.findall(r" v\d+ = ", kernel)) for kernel in translation.kernels)


@targets
@pytest.mark.parametrize(
    ("name", "n", "launches"),
    [
        *(("weno5_step", 512, 1), ("heat", 64, 1), ("wave", 64, 1), ("gray_scott", 512, 1)),
        *(("shallow_water", 512, 1), ("lattice_boltzmann", 256, 1), ("jacobi", 1024, 1)),
        *(("fdtd", 64, 2), ("burgers", 512, 3)),
    ],
)
def test_a_step_takes_few_launches(target, name, n, launches):
    translation = gallery_case(target, name, n)
    assert translation.launches <= launches and translation.aten_calls == []


def test_the_interior_has_no_tests_and_a_cell_collides_once():
    (body,) = vector_loops(gallery_case("cpu", "lattice_boltzmann", 256))
    assert not re.search(r"wrap|clamp|\?|if", body)
    assert body.count("= p0[") == 9 and body.count(" / ") == 2 + 9  # and by the relaxation time


@pytest.mark.parametrize(
    "pad",
    [
        lambda u: F.pad(u[None, None], (1, 1, 1, 1), "circular")[0, 0],
        lambda u: (lambda v: torch.cat([v[:, -1:], v, v[:, :1]], 1))(torch.cat([u[-1:], u, u[:1]])),
    ],
)
def test_periodic_ghost_cells_cost_no_more_than_a_roll(pad):
    def padded(u):
        p = pad(u)
        return p[:-2, :-2] + p[2:, 2:]

    def rolled(u):
        return u.roll((1, 1), (0, 1)) + u.roll((-1, -1), (0, 1))

    u = noise(40, 50)
    assert translated("cpu", padded, u).kernels == translated("cpu", rolled, u).kernels


def test_a_strided_write_leaves_no_parity_test():
    def prolong(coarse):
        fine = coarse.new_zeros(128, 128)
        fine[::2, ::2] = coarse
        fine[1::2] = fine[::2] * 2
        return fine

    (kernel,) = translated("cpu", prolong, noise(64, 64)).kernels
    assert not re.search(r"i\d[^;\]]*[%/] 2", kernel)


def diffused(u, steps):
    for _ in range(steps):
        v = u.clone()
        v[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] - u[1:-1, :-2]
        v[0], v[:, -1] = v[1], -v[:, -2]
        u = v
    return u


def differenced(u, steps):
    return u.diff(n=steps)


def reflected(u, steps):
    for _ in range(steps):
        u = F.pad(u[None], (1, 0, 0, 1), "reflect")[0, 1:, :-1].T.reshape(u.shape)
    return u + 1


@targets
@pytest.mark.parametrize("chain", [diffused, differenced, reflected])
def test_code_grows_no_faster_than_a_chain(target, chain):
    u = noise(200, 150)
    graph = job_for(chain, u, 30).graph
    for translation in compiler.translations(graph, schedules=SCHEDULES[target][:2]):
        assert operations(translation) < 30 * 1000


@pytest.mark.usefixtures("small_machines")
@pytest.mark.parametrize(("chain", "steps"), [(diffused, 14), (differenced, 20), (reflected, 14)])
def test_a_long_chain_is_right(device, chain, steps):
    u = whole_numbers(30, 140, device=device)
    check(chain, u, steps, ulps=0, schedules=extreme_schedules(device)[::2])


@targets
def test_a_chain_of_kernels_needs_two_buffers(target):
    stored = SCHEDULES[target][-1]
    case = GALLERY["jacobi"]
    graph = job_for(case.function, *case.make_inputs(2048)).graph
    (translation,) = compiler.translations(graph, schedules=[stored])
    live = peak = 0
    for action, *arguments in translation.host["actions"]:
        live += 1 if action == "allocate" else -len(arguments[0]) if action == "free" else 0
        peak = max(peak, live)
    assert translation.launches == 6 and peak == 2


def test_depth_is_no_limit():
    spec = TensorSpec((50,), (1,), torch.float32, "cpu")
    nodes = tuple(Node("aten.add.Tensor", (Ref(n), 1.0), {}, spec) for n in range(5000))
    graph = Graph((spec,), nodes, (Ref(5000),), (), Tape(nodes, (Ref(5000),)))
    assert next(compiler.translations(graph)).launches <= 5


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery_matches_eager(device, name):
    case = GALLERY[name]
    arguments = case.make_inputs(20, case.dtype, device)
    check(case.function, *arguments, aten_calls=None, ulps=64, schedules=SCHEDULES[device][:1])


@pytest.mark.parametrize("name", ["jacobi", "lattice_boltzmann", "fdtd"])
@pytest.mark.skipif(not torch.version.cuda, reason="it needs the NVRTC of a CUDA build of torch")
def test_cuda_compiles_without_a_gpu(name):
    _, cubin = compiler.build_for_cuda(gallery_case("cuda", name, 64), (8, 0), lossy=False)
    assert cubin.startswith(b"\x7fELF") and locale.getpreferredencoding(False) == ENCODING


def smoothed(u):
    return sum(u.roll(shift, dim) for dim in range(u.ndim) for shift in (-3, -2, -1, 1, 2, 3))


@pytest.mark.parametrize("columns", [8, 13, 16, 24, 37])
def test_the_ends_of_a_periodic_row_are_vectors_too(columns):
    (details,) = check(smoothed, whole_numbers(5, columns), ulps=0, schedules=SCHEDULES["cpu"][:1])
    assert "g0[lane]" in details["code"] and "if (first <=" not in details["code"]


@pytest.mark.parametrize("planes", [64, 71])
def test_rows_that_share_their_loads_are_computed_together(small_machines, planes):
    u = whole_numbers(planes, 14, 24, dtype=torch.float32)
    alone, joined = check(smoothed, u, ulps=0, schedules=SCHEDULES["cpu"][:2])
    assert "i0 += 4" in joined["code"] and "i0 += 4" not in alone["code"]


@pytest.mark.parametrize(
    ("function", "fastest"),
    [
        (lambda u: u[1:] + u.diff(dim=1).T, "i1"),
        (lambda u: u[:, 0] * u[:, 1] + u[:, 5].flip(0), "i0"),
    ],
)
def test_neighbours_along_a_long_stride_are_read_one_by_one(function, fastest):
    """With a stride that it can see, GCC writes tens of kilobytes of shuffles for each."""
    (details,) = check(function, whole_numbers(256, 256), ulps=0, schedules=SCHEDULES["cpu"][:1])
    assert "hidden(256)" in details["code"] and f"{fastest} * 256" not in details["code"]


def test_library_functions_of_short_trailing_axes_are_vectorised():
    """GCC gives up on a loop with nine interleaved components, and then calls the scalar forms."""
    (details,) = check(
        lambda a: a.exp() * a.cos(), noise(30, 40, 3, 3), schedules=SCHEDULES["cpu"][:1]
    )
    assert "hidden(9)" in details["code"] and "i1 * 9" not in details["code"]
