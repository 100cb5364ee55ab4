"""Each family of operators that move or combine elements is lowered, and agrees with eager."""

import pytest
import torch
import torch.nn.functional as F
from stencil.harness import check, noise, whole_numbers


def views(u):
    return (
        *(u[1:, ::2, -3:] + 1, u[2, :, 5] + 1, u.permute(2, 0, 1) + 1, u.mT + 1, u[0].t() + 1),
        *(u[:, None].expand(-1, 3, -1, -1) + 1, u[:1].squeeze() + 1, u.reshape(9, -1) + 1),
        *(u.flip(0, 2), u.diagonal(1, 2, 1) + 1, u.unfold(2, 3, 2) + 1, u.repeat(2, 1, 1, 2)),
        *(u.mT.contiguous(), u.mT.flatten() + 1, u.diff(n=2), u.split(4, 1)[1] + 1),
    )


def rolls_and_joins(u):
    return (
        *(u.roll(1, 0), u.roll((-2, 25), (1, 2)), u.roll(5), u.roll((1, 1), (2, 2))),
        *(torch.cat([u[..., -2:], u, u[..., :0], u[..., :2]], -1), torch.cat([u, -u])),
        *(torch.stack([u, 2 * u, u.flip(1)], -1), torch.stack(u.unbind(1)), torch.gradient(u)[1]),
    )


def pads(u):
    return (
        *(F.pad(u, (1, 2, 0, 3), value=7), F.pad(u, (-1, 2, 1, -2, 1, 1))),
        *(F.pad(u, (3, 1), "reflect"), F.pad(u, (1, 2, 4, 0), "reflect")),
        *(F.pad(u, (3, 1), "replicate"), F.pad(u[None], (1, 1, 2, 2, 0, 3), "replicate")),
        F.pad(u[None], (2, 1, 1, 2), "circular"),
    )


def slice_writes(u):
    v = torch.zeros_like(u)
    v[1:-1, 1:-1] = u[2:, :-2]
    v[0] = v[1]
    v[:, :, 1::3] += 2
    v[2, 3, 4] = 5
    v.mT[:, -1] *= u[:, :, 0]
    return v


def known_indices(u):
    around = (torch.arange(u.shape[2], device=u.device) + 1) % u.shape[2]
    near = (torch.arange(u.shape[1], device=u.device) - 1).clamp(min=0)
    v = u.clone()
    v[[0, 3]] = u[[1, 1]]
    v[:, [1, 2], [5, -1]] = 4
    v[u > 5] = -1
    v.index_put_((torch.tensor([4, 1, 4], device=u.device),), u[:3], accumulate=True)
    return (
        *(u[[3, 0, -1, 1]], u[:, :, around], u[:, near[:, None], around], u[[0, 1], :, [2, 4]]),
        *(u.index_select(1, near), v, u + torch.arange(2, 38, 2, device=u.device)),
    )


def short_reductions(u):
    return (
        *(u.sum(0), u.sum(-1, keepdim=True), u[:2, :2].sum((0, 1)), u[:4].mean(0), u.cumsum(1)),
        *(u.amax(0), u.amin(1), u[:3].prod(0), (u > 7).any(0), (u > -7).all(1), (u > 0).sum(0)),
        *(u[0, 0].sum(), u[0, 0].max(), u[:3].norm(dim=0).square().round(), u.norm(1, dim=0)),
    )


def contractions(u):
    weights = torch.tensor([[1, 0, -1, 2, 3], [0, 2, 1, -1, 1]], dtype=u.dtype, device=u.device)
    return (
        torch.einsum("dq,qxy->dxy", weights, u),
        torch.einsum("qxy,qxy->xy", u, u),
        u.permute(1, 2, 0) @ weights.T,
        u[:, 0].T @ weights[0],
        torch.linalg.cross(u[:3], u[2:], dim=0),
    )


def windows(u):
    kernel = torch.tensor([[0, 1, 0], [1, -4, 1], [0, 2, 0]], dtype=u.dtype, device=u.device)
    return (
        F.conv2d(u[:, None], kernel[None, None], padding=1),
        F.conv2d(u[None], kernel.expand(5, 1, 3, 3), u[:, 0, 0], stride=2, groups=5),
        F.conv1d(u[:, :3], kernel[None].expand(2, 3, 3), dilation=2),
        F.avg_pool2d(u, 2),
        F.avg_pool2d(36 * u, 3, 1, 1, count_include_pad=False),
        F.avg_pool3d(u[None], (1, 2, 2), 1),
    )


@pytest.mark.parametrize(
    "family",
    [
        views,
        rolls_and_joins,
        pads,
        slice_writes,
        known_indices,
        short_reductions,
        contractions,
        windows,
    ],
)
def test_a_family_is_lowered(device, family):
    check(family, whole_numbers(5, 9, 18, device=device), ulps=0)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (1, 1, 7), (2, 3, 5, 6, 7)])
def test_any_rank(device, shape):
    check(lambda u: (u * u + 1, u.flatten().roll(1)), noise(*shape, device=device))


def test_any_strides(device):
    u = whole_numbers(40, 50, device=device)
    overlapping, repeated = u.flatten().unfold(0, 20, 3)[:10], u[0, :20].expand(10, 20)
    check(
        lambda a, b, c, d: a.roll(1, 0) * b + c - d,
        u[3:33:3, 5:45:2],
        u.T[:10, :20],
        overlapping,
        repeated,
    )


def test_other_operators_run_between_kernels(device):
    def step(u, matrix):
        smooth = torch.cummax(u * 2, 0)[0] / 4
        return (smooth.roll(1, 0) + 1) @ matrix - u.sum(), u.sort(0)[1] + 1

    u = noise(40, 40, device=device)
    check(step, u, torch.eye(40, device=device).double(), aten_calls=["cummax", "mm", "sort"])


def test_a_lazily_negated_view_is_read_with_its_sign(device):
    z = torch.complex(noise(8, 8, device=device), noise(8, 8, device=device, seed=1))
    check(lambda z: z.conj().imag * 2 + z.real, z, aten_calls=None, ulps=0)


def test_a_view_is_not_copied_for_an_aten_call(device):
    u = noise(40, 41, device=device)
    (details,) = check(lambda u: u[:, 1:] @ u[:, :-1].T, u, aten_calls=None)
    assert details["kernels"] == 0


def test_grids_of_coordinates_are_made_once(device):
    def source(u):
        x = torch.linspace(0, 1, 50, device=u.device)
        return u * (x > 0.3) + torch.arange(0, 5, 0.1, device=u.device), torch.eye(
            3, device=u.device
        )

    check(source, noise(50, device=device).float(), aten_calls=None, ulps=0)


@pytest.mark.torch_has("ops.aten.linspace.Tensor_Tensor")
def test_a_grid_between_tensors_is_made_on_every_call(device):
    def source(u):
        return u * torch.linspace(u[0], u[1] * 2, 50, dtype=u.dtype, device=u.device)

    check(source, noise(50, device=device), aten_calls=["select", "linspace"], ulps=0)


@pytest.mark.gpu
def test_cpu_tensors_in_a_cuda_graph():
    def mixed(u, dt, table):
        table += 1
        return u * dt + (2 * table).to(u.device), u[:2].cpu(), dt * 2, u * table.float().sum()

    check(mixed, noise(30, device="cuda"), noise(), noise(30), aten_calls=None)
