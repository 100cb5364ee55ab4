"""Full-waveform inversion: recovers a wave speed from recordings, with autograd as the adjoint."""

import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

if not __package__:  # run as a file
    sys.path[0] += "/.."

from kernels.case import Device
from kernels.grid import angles

Step = Callable[..., Tensor]


def damped_wave_step(
    p: Tensor,
    p_old: Tensor,
    speed: Tensor,
    sponge: Tensor | None,
    force: Tensor,
    dt: float,
    dx: float,
) -> Tensor:
    """The next pressure under p_tt + 2 s p_t = c² ∇²p + f. Without a sponge s, the walls echo."""
    q = F.pad(p, (1, 1, 1, 1))
    laplacian = (q[2:, 1:-1] + q[:-2, 1:-1] + q[1:-1, 2:] + q[1:-1, :-2] - 4 * p) / dx**2
    p_new = 2 * p - p_old + dt**2 * (speed**2 * laplacian + force)
    if sponge is not None:
        p_new = (p_new + dt * sponge * p_old) / (1 + dt * sponge)
    return p_new


class Survey:
    """A shot on one side of the unit square, and a line of receivers on the other."""

    def __init__(self, n: int = 128, device: Device = "cpu") -> None:
        x, y = (angle / (2 * math.pi) for angle in angles(n, 2, device))
        self.dx, self.dt = 1 / n, 0.4 / n
        self.steps, self.frequency = 3 * n, n / 12
        self.receivers = 3 * n // 4
        self.true_speed = 1 + 0.1 * torch.exp(-((x - 0.5) ** 2 + (y - 0.55) ** 2) / 0.02)
        self.shot = torch.exp(-((x - 0.25) ** 2 + (y - 0.5) ** 2) * n**2 / 2) * n**2
        depth = torch.maximum((x - 0.5).abs(), (y - 0.5).abs()) - 0.35
        self.sponge: Tensor | None = 2000 * depth.clamp(min=0) ** 2

    def wavelet(self, t: float) -> float:
        """Ricker's."""
        phase = (math.pi * (self.frequency * t - 1)) ** 2
        return (1 - 2 * phase) * math.exp(-phase)

    def record(self, speed: Tensor, step: Step = damped_wave_step) -> Tensor:
        """The pressure at the receivers, a row for each time step."""
        p = p_old = torch.zeros_like(speed)
        traces = []
        for count in range(self.steps):
            force = self.wavelet(count * self.dt) * self.shot
            p, p_old = step(p, p_old, speed, self.sponge, force, self.dt, self.dx), p
            traces.append(p[self.receivers])
        return torch.stack(traces)

    def misfit(self, speed: Tensor, observed: Tensor, step: Step = damped_wave_step) -> Tensor:
        return (self.record(speed, step) - observed).square().sum() / observed.square().sum()


def invert(
    survey: Survey, iterations: int, step: Step = damped_wave_step
) -> tuple[Tensor, list[float]]:
    """The speed found from a uniform guess, and the misfit before each iteration."""
    observed = survey.record(survey.true_speed, step)
    speed = torch.ones_like(survey.true_speed, requires_grad=True)
    optimiser = torch.optim.Adam([speed], lr=0.003)
    misfits = []
    for _ in range(iterations):
        optimiser.zero_grad()
        misfit = survey.misfit(speed, observed, step)
        misfit.backward()
        optimiser.step()
        misfits.append(misfit.item())
    return speed.detach(), misfits


def main(iterations: int = 15) -> None:
    from autofuse import autofuse

    step = autofuse(damped_wave_step)
    survey = Survey(device="cuda" if torch.cuda.is_available() else "cpu")
    _, misfits = invert(survey, iterations, step)
    print(step.report())
    print(f"the misfit went from {misfits[0]:.2e} to {misfits[-1]:.2e} in {iterations} iterations")


if __name__ == "__main__":
    main()
