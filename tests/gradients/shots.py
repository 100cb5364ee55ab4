"""What the tests of gradients share."""

import torch
from helpers import field

STEPS = 40


def laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def step(u, old, c):
    return 2 * u - old + 0.1 * c * c * laplacian(u)


def shot(c, wavelet):
    rows = torch.arange(12, device=c.device) % 5 - 1
    u = old = torch.zeros_like(c)
    traces = []
    for n in range(len(wavelet)):
        u, old = step(u, old, c), u
        u[2, 3] += wavelet[n]
        traces.append(u[rows, rows * 2 - 1])
    return torch.stack(traces)


def leaves(device="cpu", steps=STEPS):
    c = 1 + 0.1 * field(6, 8, device=device)
    return c.requires_grad_(), field(steps, device=device, seed=1).requires_grad_()


def gradients(function, *inputs):
    result = function(*inputs)
    wanted = [each for each in inputs if getattr(each, "requires_grad", False)]
    return result.detach(), torch.autograd.grad(result.sin().sum(), wanted, allow_unused=True)


def served_by(fused, name, is_loop=True):
    """The report, once it is known that this candidate ran every graph."""
    report = fused.report()
    assert {graph.winner for graph in report.graphs} == {name}, report
    assert is_loop == any(note.startswith("the loop is compiled") for note in report.notes), report
    return report
