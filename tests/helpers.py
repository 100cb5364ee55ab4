"""Comparisons with eager that owe nothing to autofuse's own verifier."""

import copy
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils._pytree import tree_flatten

ROOT = Path(__file__).parents[1]


def field(*shape, dtype=torch.float64, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).to(device, dtype)


def twin(arguments):
    """A deep copy, which keeps strides, offsets and shared storage."""
    return copy.deepcopy(arguments)


def assert_same(actual, expected, ulps=16, scale=None):
    """Same structure, strides and non-finite values, and within `ulps` of each tensor's scale."""
    (ours, our_structure), (theirs, their_structure) = tree_flatten(actual), tree_flatten(expected)
    assert our_structure == their_structure
    for a, e in zip(ours, theirs, strict=True):
        assert type(a) is type(e)
        if not isinstance(e, torch.Tensor):
            assert callable(e) or repr(a) == repr(e)
            continue
        assert a.stride() == e.stride() or e.numel() == 0
        bound = 0
        if e.numel() and (e.is_floating_point() or e.is_complex()):
            largest = scale or e.abs().nan_to_num(0, 0, 0).max().item()
            bound = ulps * torch.finfo(e.dtype).eps * largest
        torch.testing.assert_close(a, e, rtol=0, atol=bound, equal_nan=True)


def check(fused, *args, winner, ulps=16, scale=None, **kwargs):
    """Call it, and compare the result and the arguments afterwards with eager's."""
    twin_args, twin_kwargs = twin((args, kwargs))
    expected = fused.__wrapped__(*twin_args, **twin_kwargs)
    actual = fused(*args, **kwargs)
    report = fused.report()
    assert report.winner == winner, report
    assert not any(trial.reason for trial in report.trials if trial.status == "ok"), report
    assert_same((actual, args, kwargs), (expected, twin_args, twin_kwargs), ulps, scale)
    return actual


def check_fallback(fused, *args, because, **kwargs):
    result = check(fused, *args, winner="eager", ulps=0, **kwargs)
    assert fused.report().source == "fallback"
    assert because in fused.report().reason
    return result


def trial(fused, name):
    return next(trial for trial in fused.report().trials if trial.name == name)


def marked(*candidates):
    """Candidates' names as a test's parameters, each with the marker that it needs."""
    return [
        pytest.param(name, marks=[pytest.mark.inductor] * name.startswith("inductor"))
        for name in candidates
    ]


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def search_path():
    """PYTHONPATH for another process. The one that is set may be how it finds our dependencies."""
    folders = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, folders))


def start_script(path, text, **environment):
    path.write_text(textwrap.dedent(text))
    return subprocess.Popen(
        [sys.executable, str(path)],
        env={**os.environ, "PYTHONPATH": search_path(), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(path, text, **environment):
    """The standard output and error of a script that must succeed."""
    process = start_script(path, text, **environment)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output, errors
