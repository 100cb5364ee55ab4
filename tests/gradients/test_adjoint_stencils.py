"""The gradients of pads, windows, writes and gathers leave nothing to ATen."""

import pytest
import torch
import torch.nn.functional as F
from gradients.shots import gradients, served_by
from helpers import assert_same, field


def padded(u, w):
    pads = (F.pad(u * u, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular"))
    return sum((n + 1) * each for n, each in enumerate(pads))


def convolved(u, w):
    grouped = F.conv2d(u, w[:, :1, :2], w[0, 0, 0, :2], padding=(3, 0), dilation=(2, 1), groups=2)
    return grouped[..., :4, :4] * F.conv2d(u, w.detach())[..., :4, :4]


def pooled(u, w):
    return F.avg_pool2d(F.silu(u), 2) * F.avg_pool2d(F.hardtanh(u), (3, 2), 1, 1)[..., :3, :3]


def indexed(u, w):
    v, rows = u[0, 0] * 1, (torch.arange(10, device=u.device) * 5 + w[0, 0, 0, 1].long()) % 11 - 5
    v[2, 3] += w[0, 0, 0, 0]
    v[1:-1, ::2] = (v[2:, ::2] * 2).sin()
    return v[rows, rows].sum() * v.index_add(0, rows.abs() % 6, v[rows].cos())


@pytest.mark.parametrize("function", [padded, convolved, pooled, indexed])
def test_the_backward_pass_is_all_kernels(stencil, device, function):
    def with_work(u, w):
        return function(u, w).sin().cos()

    u, w = (field(*shape, device=device).requires_grad_() for shape in ((2, 2, 6, 7), (2, 2, 3, 3)))
    fused = stencil(with_work)
    assert_same(gradients(fused, u, w), gradients(with_work, u, w), ulps=256)
    (backward,) = (g for g in served_by(fused, "stencil", False).graphs if "backward" in g._call)
    assert backward.aten_calls == ()
