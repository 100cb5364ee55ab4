"""In-place writes, aliasing and strides."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, check_fallback, field

from autofuse import _torch
from autofuse._capture.tracer import trace_graph
from autofuse._graph.graph import TensorSpec
from autofuse._graph.memory import copy_inputs, may_overlap, overlaps_itself

STATEMENTS = [
    "u += v",
    "u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1])",
    "u[0] = u[1]; u[:, -1] = u[:, -2]; u[0, 0] = 5",
    "u[::2, 1::3] = 0; u[1] *= u[0]",
    "u[1:][1:, None][..., 2].fill_(3); u.mul_(u)",
    "w = u.clone(); u.copy_(v); v.copy_(w)",
    "u[:] = v[0]",
    "u.t()[1:3] += v.t()[:2]",
    "u[None].permute(2, 0, 1)[1].zero_()",
    "u.view(-1)[3:9] -= 1",
    "u.diagonal().add_(1)",
    "a, b = u.chunk(2); a += b; b -= a",
    "u.unbind(1)[2].neg_()",
    "u[u > 0] = 0",
    "u[[0, 2]] = v[:2]",
    "u.masked_fill_(v > 0, 1.5).clamp_(-1, 1).pow_(2)",
    "torch.add(u, v, out=u); torch.where(u > 0, u, v, out=v)",
    "u += v.float(); u[0] = v[0].long()",
    "w = u.float(); w += v; return w",
    "w = u > 0; w &= v > 0; return w",
    "row = u[0]; before = row * 1; u += 1; return before, row * 1",
    "u[2:2] = 1; u.detach()[0] = 2",
    "w = torch.tensor([1.0, 2.0], device=u.device); w *= u[0, 0]; return w",
    "w = torch.empty_like(u); w[:2] = u[2:]; w[2:] = v[:2]; return w",
    "return F.pad(u[None, None], (1, 2, 2, 1), mode='circular')",
    "u.index_add_(0, torch.tensor([0, 1], device=u.device), v[:2])",
    "return u[:, 0] @ v",
]


def function_of(statement):
    namespace = {"torch": torch, "F": F}
    exec(f"def step(u, v):\n    {statement}", namespace)
    return namespace["step"]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_writes_match_eager(fuse, device, statement):
    fused, u, v = fuse(function_of(statement)), field(4, 6), field(4, 6, seed=1)
    u, v = u.to(device), v.to(device)
    for _ in range(2):
        check(fused, u, v, winner="pure", ulps=0)


def test_only_the_region_is_written():
    graph, _ = trace_graph(function_of("u[0] = 1; u[1:3, ::2] += 1; u[0] = 2"), field(4, 6), 0)
    assert [write.region for write in graph.writes] == [
        ((1, 3, 1), (0, 5, 2)),
        ((0, 1, 1), (0, 6, 1)),
    ]
    assert not [node for node in graph.nodes if node.op.split(".")[1:2] == ["add_"]]


def test_results_keep_eagers_aliasing(fuse):
    @fuse
    def step(u):
        u += 1
        w = (u * 2).t()
        return u, u[1:, ::2], u.detach(), w, w, w[0], u.clone(), u.clone()

    for offset in (0, 12):
        u = field(24)[offset : offset + 12].view(3, 4)
        same, part, alias, w, w_again, row, first, second = check(step, u, winner="pure")
        assert same is u and alias is not u and w is w_again
        assert alias.data_ptr() == u.data_ptr() and part.data_ptr() == u[1].data_ptr()
        assert row.data_ptr() == w.data_ptr()
        assert len({u.data_ptr(), first.data_ptr(), second.data_ptr()}) == 3


def test_a_returned_constant_is_new_each_time(fuse):
    fused = fuse(lambda u: torch.tensor([1.0, 2.0]))
    fused(field(1)).zero_()
    check(fused, field(1), winner="pure")


def test_complex_views(fuse):
    fused = fuse(lambda u: (torch.fft.ifft(u).real, torch.fft.fft(u).conj() * 2, torch.fft.ifft(u)))
    check(fused, field(8), winner="pure")


def test_a_write_bumps_the_version_so_autograd_notices(fuse):
    fused, u = fuse(function_of("u[0] = 1")), field(3)
    check(fused, u, 0, winner="pure")
    loss = (torch.ones(3, dtype=u.dtype, requires_grad=True) * u).sum()
    fused(u, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tuning_does_not_advance_an_outside_tensor(fuse):
    state = torch.zeros(3)
    fused = fuse(lambda: state.add_(1))
    assert fused() is state and fused() is state
    assert state.tolist() == [2, 2, 2] and fused.report().winner == "pure"


@pytest.mark.parametrize("overlap_first", [False, True])
def test_overlap_is_checked_on_every_call(fuse, races, overlap_first):
    fused, memory = fuse(function_of("u += 1; return v * 2")), field(20)
    for overlaps in (overlap_first, not overlap_first) * 2:
        if overlaps:
            check_fallback(fused, memory[:8], memory[7:15], because="overlaps")
        else:
            check(fused, memory[:8], memory[8:16], winner="pure")
    assert len(races) == 1


def test_interleaved_components_do_not_count_as_overlap(fuse):
    fused, components = fuse(function_of("u += v; v *= u")), field(5, 2)
    check(fused, components[:, 0], components[:, 1], winner="pure")
    check_fallback(fused, components[:, 0], components[:, 0], because="overlaps")


def test_the_same_tensor_twice(fuse):
    u = field(4)
    check(fuse(function_of("u += 1; return v * 2")), u, u, winner="pure")


def test_a_write_whose_result_depends_on_eagers_order_stays_eager(fuse):
    fused = fuse(function_of("u[:, 1:] += u[:, :-1]"))
    check(fused, field(4, 6), 0, winner="eager", ulps=0)
    assert fused.report().trials[1].status == "wrong"


def test_expanded_inputs(fuse):
    wide = field(1, 4).expand(3, 4)
    check(fuse(lambda u: u * 2), wide, winner="pure")
    check_fallback(fuse(function_of("u[0] += 1; return u * 2")), wide, 0, because="share memory")
    with pytest.raises(RuntimeError, match="more than one element"):
        fuse(function_of("u += 1"))(wide, 0)


def test_copies_keep_layout_and_leave_out_the_rest_of_the_storage():
    history = field(1000, 4, 6)
    originals = [history[500, :, :-1], history[500, :, 1:].t(), history[3], history[0, :0], 0.5]
    copies = copy_inputs(originals)
    assert_same(copies, originals, ulps=0)
    assert copies[1].data_ptr() - copies[0].data_ptr() == 8
    assert _torch.storage_of(copies[0]).nbytes() <= 4 * 6 * 8 + 64
    assert [c.data_ptr() % 64 for c in copies[:3]] == [o.data_ptr() % 64 for o in originals[:3]]


def test_overlap_arithmetic_against_brute_force():
    memory = torch.arange(60.0).view(6, 10)
    views = [memory, memory[::2], memory[1::2], memory[:, :5], memory[:, 5:], memory[2:, ::3].t()]
    for first in views:
        assert not overlaps_itself(TensorSpec.of(first))
        for second in views:
            shared = set(first.flatten().tolist()) & set(second.flatten().tolist())
            specs = TensorSpec.of(first), TensorSpec.of(second)
            assert may_overlap(*specs, second.data_ptr() - first.data_ptr()) == bool(shared)
    assert overlaps_itself(TensorSpec.of(memory.unfold(1, 3, 1)))


def test_memory_that_is_left_unwritten(fuse):
    def interior(u):
        result = torch.empty_like(u)
        result[1:-1] = u[2:] - u[:-2]
        return result

    fused, u = fuse(interior), field(500)
    assert_same(fused(u)[1:-1], interior(u)[1:-1])
    assert fused.report().winner == "pure"


def test_overlap_is_noticed_among_many_arguments(fuse):
    def step(*fields):
        for index in range(6):
            fields[index].add_(fields[index + 1].flip(0))

    def rows(*starts):
        memory = field(80)
        return [memory[start : start + 8 : 2] for start in starts]

    fused = fuse(step)
    check(fused, *rows(0, 1, 10, 20, 30, 40, 50), winner="pure")
    for starts in [(0, 1, 10, 20, 30, 40, 4), (46, 1, 10, 20, 30, 60, 50)]:
        ours, theirs = rows(*starts), rows(*starts)
        fused(*ours), step(*theirs)
        assert_same(ours, theirs)
        assert fused.report().source == "fallback"
    check(fused, *rows(70, 60, 61, 20, 30, 40, 0), winner="pure")
    assert len(fused.report().notes) == 1
