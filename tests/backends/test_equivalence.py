"""Every fuser against eager, through the decorator, on data that the race has not seen.

A fuser is tested here as soon as it is in REGISTRY. Variants are tested in test_variants.py.
A test passes only if the fuser itself served the calls, and never because eager stood in for it.
"""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, field, marked, trial, twin
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from autofuse import autofuse
from autofuse._backends import EAGER, REGISTRY
from kernels import GALLERY

pytestmark = pytest.mark.usefixtures("rigged", "quick_inductor")

#: "pure" is the fake that interprets the pure Graph, which every fuser starts from.
FUSERS = ["pure", *(name for name in REGISTRY if name != EAGER and "+" not in name)]
SLOW = [name for name, candidate in REGISTRY.items() if candidate.slow_to_build]
#: These must take every program. Any other fuser may be unavailable, and is then skipped.
UNIVERSAL = ("pure", "jit", "stencil", "inductor", "inductor-autotune")
#: The number of generated programs, where the default is too few or takes too long.
EXAMPLES = {"pure": 100, "jit": 40, "stencil": 30, "nvfuser": 2, "inductor-autotune": 1}
#: TorchScript's fusers take minutes over the other cases.
SHORT_CASES = sorted(set(GALLERY) - {"burgers", "euler", "mhd"})


def known_faults(name, device):
    """Patterns of the reasons for which torch's own fusers are rightly rejected."""
    if device == "cuda" and name in ("legacy", "nnc", "nvfuser"):
        # They use fused multiply-adds, and CUDA's own `min` and `max`.
        return [*known_faults(name, "cpu"), "at rest", "zeros of the other sign", "NaN or inf"]
    if name == "onednn" and torch.__version__ < "2":
        return ["."]  # it overwrites its arguments, which can show as any kind of error
    return {
        "legacy": ["cannot be converted to type"],  # complex constants
        "nnc": ["at rest"],
        "onednn": ["NaN or inf", "could not add op", "doesn't have storage", "INTERNAL ASSERT"],
    }.get(name, [])


def obstacle(fused, name, device):
    """Why the fuser does not serve, if it does not. Any unknown reason fails the test."""
    result = trial(fused, name)
    if result.status == "ok":
        return None
    declines = result.status == "unavailable" and name not in UNIVERSAL
    is_known = any(re.search(fault, result.reason) for fault in known_faults(name, device))
    assert declines or is_known, result
    return f"{name}: {result.reason}"


def dtypes_of(name):
    """oneDNN computes float64 in float32. A test in test_verify.py shows that this is caught."""
    return [torch.float32] if name == "onednn" else [torch.float32, torch.float64]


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


@pytest.mark.parametrize("name", marked(*FUSERS))
def test_generated_programs(name, device):
    if name not in UNIVERSAL:
        easy = autofuse(lambda u, v: torch.sigmoid(u * v + v) * u + v, candidates=[name])
        easy(*(field(16, 16, dtype=torch.float32, device=device, seed=seed) for seed in (0, 1)))
        if trial(easy, name).status == "unavailable":
            pytest.skip(trial(easy, name).reason)
    # The legacy fuser raises on an empty tensor.
    sizes = st.sampled_from([7, 16, 3, 33, 1] + [0] * (name != "legacy"))

    @settings(max_examples=EXAMPLES.get(name, 3 if name in SLOW else 20))
    @given(
        steps=st.lists(steps, min_size=2, max_size=6),
        shape=st.tuples(sizes, sizes),
        layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
        dtype=st.sampled_from(dtypes_of(name)),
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
        assume(not obstacle(fused, name, device))  # such an example does not count
        for specials in [(), (math.nan, math.inf, -math.inf, 0.0)]:
            u, v = inputs(10, specials)
            values = torch.stack(intermediates(u, v)).abs().nan_to_num(0, 0, 0)
            largest = values.max().item() if values.numel() else None
            check(fused, u, v, winner=name, ulps=64, scale=largest)

    run()


@pytest.mark.parametrize(
    ("name", "case"),
    [
        (name, case)
        for name in FUSERS
        if name not in SLOW
        for case in (GALLERY if name in UNIVERSAL else SHORT_CASES)
    ],
)
def test_gallery(name, case, device, one_schedule):
    dtype = GALLERY[case].dtype
    follow(name, GALLERY[case], 9, dtype if dtype in dtypes_of(name) else torch.float32, device)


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
        if reason := obstacle(fused, name, device):
            (pytest.skip if trial(fused, name).status == "unavailable" else pytest.xfail)(reason)
        assert fused.report().winner == name
        assert_same((actual, ours), (expected, theirs), ulps=256)
        ours = case.advance(ours, actual)
