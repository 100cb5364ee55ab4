"""Every fuser against eager, through the decorator, on data that the race has not seen."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, field, marked, trial, twin
from hypothesis import given, settings
from hypothesis import strategies as st

from autofuse import autofuse
from kernels import GALLERY

pytestmark = pytest.mark.usefixtures("rigged", "quick_inductor")

#: Examples for each, by what one build costs.
EXAMPLES = {"pure": 100, "jit": 40, "legacy": 20, "nnc": 20, "nvfuser": 2, "onednn": 20}
EXAMPLES |= {"stencil": 30, "inductor": 3, "inductor-autotune": 1}
#: These must take every program. The others may decline or lose, and eager then serves.
UNIVERSAL = ("pure", "jit", "stencil", "inductor", "inductor-autotune")
#: TorchScript's fusers take minutes over the rest.
SHORT_CASES = sorted(set(GALLERY) - {"burgers", "euler", "mhd"})


def written(a, b):
    a = a.clone()
    a[1:, ::2] += b[:-1, ::2]
    return a


OPERATIONS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - 0.3 * b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / (1 + b * b),
    "abs": lambda a, b: a.abs() + 1e-3,
    "max": torch.maximum,
    "clamp": lambda a, b: a.clamp(-1, 2),
    "tanh": lambda a, b: torch.tanh(a),
    "roll": lambda a, b: a.roll(1, 0) - b.roll(-1, 1),
    "flip": lambda a, b: a.flip(1),
    "pad": lambda a, b: F.pad(a, (1, 0))[:, :-1],
    "cat": lambda a, b: torch.cat([a[1:], b[:1]]),
    "write": written,
}
LAYOUTS = {
    "dense": lambda rows, columns, make: make(rows, columns),
    "transposed": lambda rows, columns, make: make(columns, rows).t(),
    "sliced": lambda rows, columns, make: make(rows + 2, 2 * columns + 1)[1:-1, 1::2],
    "broadcast": lambda rows, columns, make: make(1, columns).expand(rows, columns),
}

steps = st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 9), st.integers(0, 9))
sizes = st.sampled_from([7, 16, 3, 33, 1, 0])


def program_of(steps, in_place):
    def intermediates(u, v):
        values = [u, v, torch.where(u > v, u, 0.5 * v)]
        for name, first, second in steps:
            values.append(OPERATIONS[name](values[-1 - first % 2], values[second % len(values)]))
        return values

    def program(u, v):
        *_, previous, last = intermediates(u, v)
        if in_place:
            u[:, 1:] = last[:, 1:]
        return last, previous * 2

    return program, intermediates


def serves(fused, name):
    """Who must serve, given how the candidate did."""
    status = trial(fused, name).status
    assert status == "ok" or name not in UNIVERSAL, fused.report()
    return name if status == "ok" else "eager"


@pytest.mark.parametrize("name", marked(*EXAMPLES))
def test_generated_programs(name, device):
    statuses = []

    @settings(max_examples=EXAMPLES[name])
    @given(
        steps=st.lists(steps, min_size=2, max_size=6),
        shape=st.tuples(sizes, sizes),
        layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
        dtype=st.sampled_from([torch.float32, torch.float64]),
        magnitude=st.sampled_from([1.0, 1e-20, 1e-3, 1e3]),
        in_place=st.booleans(),
    )
    def run(steps, shape, layouts, dtype, magnitude, in_place):
        def inputs(seed, specials):
            def make(*size):
                values = field(*size, dtype=dtype, device=device, seed=seed + len(made)) * magnitude
                for position, special in enumerate(specials if values.numel() else ()):
                    values.view(-1)[(7 * position + len(made)) % values.numel()] = special
                return values

            made = []
            for layout in layouts:
                made.append(LAYOUTS[layout](*shape, make))
            return made

        program, intermediates = program_of(steps, in_place and layouts[0] != "broadcast")
        fused = autofuse(program, candidates=[name], budget=600)
        fused(*inputs(0, ()))
        statuses.append(trial(fused, name).status)
        for specials in [(), (math.nan, math.inf, -math.inf, 0.0)]:
            u, v = inputs(10, specials)
            values = torch.stack(intermediates(u, v)).abs().nan_to_num(0, 0, 0)
            largest = values.max().item() if values.numel() else None
            check(fused, u, v, winner=serves(fused, name), ulps=64, scale=largest)

    run()
    lacking = {"nvfuser", "onednn"} if device == "cuda" else {"nvfuser"}
    if device == "cpu" and not torch._C._llvm_enabled():
        lacking.add("nnc")
    assert ("ok" in statuses) != (name in lacking)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *itertools.product(["pure", "jit", "onednn", "stencil"], GALLERY),
        *itertools.product(["legacy", "nnc"], SHORT_CASES),
    ],
)
def test_gallery(name, case, device, one_schedule):
    follow(name, GALLERY[case], 9, GALLERY[case].dtype, device)


@pytest.mark.inductor
@pytest.mark.parametrize("case", ["shallow_water", "fdtd", "spectral"])
def test_gallery_under_inductor(case, device):
    follow("inductor", GALLERY[case], 9, GALLERY[case].dtype, device)


@pytest.mark.parametrize("name", ["pure", "stencil"])
def test_gallery_at_other_sizes_and_dtypes(name, device):
    @settings(max_examples=8)
    @given(
        case=st.sampled_from(SHORT_CASES),
        n=st.integers(9, 21),
        dtype=st.sampled_from([torch.float32, torch.float64]),
    )
    def run(case, n, dtype):
        follow(name, GALLERY[case], n, dtype, device)

    run()


def follow(name, case, n, dtype, device):
    """Step a simulation beside its eager twin."""
    fused = autofuse(case.function, candidates=[name], budget=600)
    ours = case.make_inputs(n, dtype, device)
    for _ in range(3):
        theirs = twin(ours)
        actual, expected = fused(*ours), case.function(*theirs)
        assert fused.report().winner == serves(fused, name)
        assert_same((actual, ours), (expected, theirs), ulps=256)
        ours = case.advance(ours, actual)
